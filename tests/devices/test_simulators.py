"""Simulators in torch and JAX: the device's rollouts and updates against the host's, and learning on real ones."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import metrics, settings_of, spec_of
from tensor_envs import CONVENTIONS, Points, rsl_rl_points

import offbeat
from offbeat.cuda.transfers import read
from offbeat.envs.arrays import ArrayKind
from offbeat.envs.probe import probe_env
from offbeat.envs.sources import make_env_source, make_vec_env
from offbeat.on_device.rollout import DeviceRollout, collect_rollout, summarise
from offbeat.on_device.simulator import Simulator
from offbeat.ppo.defaults import resolve
from offbeat.ppo.device_learner import DevicePPO
from offbeat.ppo.learner import Learner
from offbeat.ppo.schedules import stage_at
from offbeat.ranks import ALONE
from offbeat.sac.device_replay import DeviceReplay
from offbeat.sampling.episodes import RolloutEpisodeTracker
from offbeat.sampling.local import LocalSampler, SamplerSpec
from offbeat.sampling.rollout import RolloutRequest, draw_noise
from offbeat.training.devices import settings_from_simulator

QUIET = {"progress": False, "engine": "torch"}
SAC = {"algo": "sac", "hidden": (32,), "critic_hidden": (32,), "batch_size": 64}


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize(("discrete", "limit"), [(False, 1.2), (True, 1e9)])
def test_the_device_collects_and_learns_as_the_host_does(convention, discrete, limit):
    source = make_env_source(partial(Points, convention=convention, discrete=discrete, limit=limit))
    spec = spec_of(Points.single_observation_space, Points(discrete=discrete).single_action_space)
    given = {"envs": 4, "rollout_steps": 20, "minibatch_size": 80, "epochs": 3, "steps": 320, "time_baseline": True}
    config = resolve(given | {"workers": 0, "learning_rate": 0.01, "target_kl": None}, source, spec)
    with (
        closing(Learner(config, spec)) as host,
        closing(DevicePPO(config, spec, ALONE, None)) as learner,
        closing(LocalSampler(SamplerSpec(source, spec, 0, range(4), 4, ("distance",)))) as sampler,
        closing(make_vec_env(source, 4, 0)) as envs,
    ):
        simulator, tracker = Simulator(envs, "Points", ("distance",), obeys_masks=True), RolloutEpisodeTracker(4)
        open_episodes = torch.zeros(2, 4, dtype=torch.float64)
        for update in range(3):
            noise = draw_noise(spec.action, 20, 4, np.random.default_rng(update))
            sampler.submit(RolloutRequest(host.weights, host.normaliser, update, noise, 0))
            expected = sampler.collect()
            rollout = collect_rollout(simulator, learner.act, torch.from_numpy(noise))
            np.testing.assert_allclose(rollout.rewards, expected.rewards, atol=1e-3)
            np.testing.assert_allclose(rollout.next_obs[rollout.done], np.hstack(expected.final_obs), atol=1e-3)

            values = read(summarise(rollout, open_episodes) | learner.update(rollout, 80 * update, torch.Generator()))
            learner.accept(values)
            host_metrics = host.update(expected, stage_at(config, 80 * update, 20)).metrics
            assert learner.metrics() == pytest.approx(host_metrics, rel=0.01, abs=1e-3)
            episodes = tracker.add_rollout(expected)
            assert (values["transitions"], values["episodes"]) == (expected.valid.sum(), len(episodes))
            assert values["episode_sums"] == pytest.approx(episodes[:, :2].sum(axis=0), abs=0.01)
            assert values["info_sums"][0, 0] == pytest.approx(expected.info[expected.valid].sum(), abs=0.01)
            assert values["info_sums"][1, 1] == episodes[:, 2].sum()

        state, host_state = learner.state(), host.state()
        for name in state:
            np.testing.assert_allclose(state[name], host_state[name], rtol=1e-3, atol=1e-3, err_msg=name)


@pytest.mark.parametrize("make", [*(partial(Points, convention=name) for name in CONVENTIONS[:-1]), rsl_rl_points])
def test_an_episode_ends_in_its_true_final_observation_or_else_the_one_before(make):
    with closing(make_vec_env(make_env_source(make), 4, 0)) as envs:
        simulator = Simulator(envs, "Points", (), obeys_masks=True)
        still = torch.tensor(envs.action_layout.space.high - (1 if make is rsl_rl_points else 2)).expand(4, 1)
        steps = [simulator.step([still]) for _ in range(6)]
    assert [bool(step.done[0]) for step in steps] == [False] * 4 + [True, False]
    assert not steps[4].terminated.any()
    assert steps[4].next_obs[0, 1] == (4 if make is rsl_rl_points else 5)  # its time


def test_the_replay_buffer_on_the_device_gives_worked_returns_uniformly():
    # One environment, whose observation is its step: 2 terminates, 3 only resets, 5 is truncated, and 0 is overwritten.
    t, flags = torch.arange(8.0)[:, None], lambda *steps: torch.isin(torch.arange(8), torch.tensor(steps))[:, None]
    rollout = DeviceRollout(t[..., None], t[..., None], t[..., None] + 0.5, t, flags(2), flags(2, 5), ~flags(3), t)
    replay = DeviceReplay(7, {}, torch.device("cpu"))
    for part in (slice(5), slice(5, 8)):
        replay.add(DeviceRollout(*(field[part] for field in rollout)))
    expected = {1: (2, 0, 2.5), 2: (2, 0, 2.5), 4: (6.5, 0.25, 5.5), 5: (5, 0.5, 5.5), 6: (9.5, 0.25, 7.5)}
    expected[7] = (7, 0.5, 7.5)

    resumed = DeviceReplay(8, replay.tensors(), torch.device("cpu"))
    resumed.add(DeviceRollout(*(field[3:4] for field in rollout)))
    for buffer in (replay, resumed):
        sample = buffer.sample(6000, 3, 0.5, torch.Generator().manual_seed(0))
        rows = torch.column_stack([sample.obs, sample.returns, sample.discounts, sample.next_obs])
        distinct, counts = rows.unique(dim=0, return_counts=True)
        assert {row[0]: tuple(row[1:]) for row in distinct.tolist()} == expected
        assert counts.tolist() == pytest.approx([1000] * 6, abs=150)


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 30_000, "learning_rate": 0.003, "epochs": 4, "activation": "elu", "desired_kl": 0.01},
        {"steps": 8_000, "update_ratio": 0.1, "learning_rate": 0.003, "gamma": 0.8, **SAC},
    ],
    ids=["ppo", "sac"],
)
def test_an_rsl_rl_environment_trains_resumes_and_acts_without_its_privileged_group(settings, device):
    make = partial(rsl_rl_points, 64, final_obs=True, device=device)
    stop_halfway = lambda row: row["steps"] < settings["steps"] / 2  # noqa: E731
    offbeat.train(make, out="run", info_keys=["/distance"], callback=stop_halfway, **QUIET, **settings)
    result = offbeat.resume("run", env=make, progress=False)

    stored = settings_of("run")
    assert (stored["on_device"], stored["critic_keys"], stored["device"]) == (True, ["critic"], device)
    assert result.mean_return > -1.5  # doing nothing gives -4.25
    assert metrics("run")[-1]["info//distance"] < metrics("run")[0]["info//distance"]
    policy = offbeat.load("run")
    assert policy.act({"actor": np.float32([0.8])}) < 0 < policy.act({"actor": np.float32([-0.8])})


@pytest.mark.parametrize(
    "train",
    [
        partial(offbeat.train, steps=200, frames=2, engine="torch"),
        partial(offbeat.train, steps=200),
        partial(offbeat.train, steps=200, algo="dqn", hidden=(8,)),
        partial(offbeat.dream, steps=40),
    ],
    ids=["frames", "fused", "dqn", "dream"],
)
def test_what_cannot_stay_on_the_device_still_gives_the_simulator_tensors(train):
    run = train(partial(Points, discrete=True), progress=False)
    assert not settings_of(run).get("on_device")
    assert offbeat.evaluate(run, env=partial(Points, discrete=True), episodes=4).mean_length <= 6.5


@pytest.mark.parametrize(("fault", "words"), [("reward", "reward is nan"), ("obs", r"\['critic'\]\[1\] is nan")])
def test_a_number_that_is_not_finite_is_named(fault, words, device):
    with pytest.raises(offbeat.RunError, match=f"{words}, in environment 2, near step 24 "):
        offbeat.train(partial(Points, fault=fault, device=device), steps=200, rollout_steps=4, **QUIET)


def test_an_update_that_diverges_ends_the_run_and_keeps_the_checkpoint(device):
    settings = {"learning_rate": 1e38, "rollout_steps": 4, "target_kl": None}
    with pytest.raises(offbeat.RunError, match="made the weights non-finite"):
        offbeat.train(partial(Points, device=device), steps=200, **settings, **QUIET)


def test_the_device_follows_the_simulator_and_another_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    probe = probe_env(make_env_source(Points))._replace(arrays=ArrayKind("torch", "cuda:1"))
    assert settings_from_simulator({}, probe, "Points") == {"device": "cuda:1"}
    assert settings_from_simulator({"device": "cuda", "on_device": False}, probe, "Points") == {}
    for other in ("cpu", "cuda"):
        with pytest.raises(offbeat.InputError, match=r"Points computes on cuda:1, but .* Give --device cuda:1"):
            settings_from_simulator({"device": other}, probe, "Points")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # as with JAX beside a CPU build of torch
    assert settings_from_simulator({}, probe, "Points") == {}
    with pytest.raises(offbeat.InputError, match="but it takes only Box observations"):
        offbeat.train(Points, on_device=True, frames=2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_card_gets_one_paragraph(cli):
    result = cli("train", "CartPole-v1", "--device", "cuda")
    assert result.status == 2
    assert result.err.count("\n") == 1 and "nvidia-smi" in result.err


@pytest.mark.parametrize(("settings", "advice"), [({}, "--minibatch-size"), (SAC, "--replay-size")])
def test_running_out_of_memory_names_the_setting_to_lower(settings, advice):
    class Greedy(Points):
        def step(self, actions):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    with pytest.raises(offbeat.RunError, match=f"ran out of memory. Lower {advice}"):
        offbeat.train(Greedy, **settings, **QUIET)


def test_only_groups_that_are_named_as_privileged_are_kept_from_the_actor():
    env = rsl_rl_points()
    groups = env.get_observations()
    groups["proprio"], groups["teacher"] = groups["critic"], groups["critic"]
    env.get_observations = lambda: groups
    assert probe_env(make_env_source(env)).critic_keys == ("critic", "teacher")


def jax_cartpoles(count):
    return gym.make_vec("phys2d/CartPole-v1", count, vectorization_mode="vector_entry_point")


def test_gymnasiums_jax_copies_all_move_while_one_resets():
    with closing(make_vec_env(make_env_source(jax_cartpoles(2)), 2, 0)) as envs:
        (obs,) = envs.reset()
        for t in range(60):
            step = envs.step([np.array([1, t % 2])])
            if step.idle:
                break
            (obs,) = step.obs
    assert step.idle == [0]
    assert step.obs[0][1, 0] == pytest.approx(obs[1, 0] + 0.02 * obs[1, 1])
    assert abs(step.obs[0][1, 1] - obs[1, 1]) > 0.1


@pytest.mark.parametrize("engine", ["torch", "fused"])
def test_gymnasiums_jax_cartpole_is_learned(engine):
    settings = {"steps": 12_000, "learning_rate": 0.002, "final_episodes": 0, "progress": False}
    run = offbeat.train(jax_cartpoles(16), engine=engine, **settings)
    assert settings_of(run)["on_device"] == (engine == "torch")
    assert offbeat.evaluate(run, env="CartPole-v1", episodes=10).mean_return > 60
