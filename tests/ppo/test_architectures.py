"""Images, memory, masks and encoders: alone and together, through training, cloning and a warm start."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from encoders import Reader
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import ROOT, SMALL, assert_same_weights, metrics, settings_of
from toys import Counter, Quiz, Spaces, toy

import offbeat
from offbeat.envs.probe import probe_env
from offbeat.envs.sources import make_env_source
from offbeat.policies.spec import new_spec, with_custom_encoder
from offbeat.ppo.defaults import resolve
from offbeat.ppo.learner import Learner
from offbeat.ppo.schedules import Stage
from offbeat.ppo.trainer import RolloutCollector
from offbeat.sampling.local import SamplerSpec

QUICK = {"envs": 8, "rollout_steps": 16, "epochs": 4, "learning_rate": 3e-3, "hidden": (16,), "progress": False}
READER = f"{ROOT}/tests/encoders.py:Reader"
# Each is the Quiz's arguments, and the settings without which it scores a third.
ARCHITECTURES = {
    "image": ({"shape": (16, 20, 3)}, {}),
    "frames": ({"delay": 2}, {"frames": 3}),
    "memory": ({"delay": 2, "masks": "method"}, {"memory": "gru", "memory_size": 16}),
    "all": ({"shape": (1, 16, 16), "dtype": "float32", "delay": 2, "masks": "info"}, {"memory": "gru", "frames": 2}),
    "encoder": ({"shape": (16, 16), "delay": 1, "masks": "obs"}, {"memory": "gru", "encoder": READER}),
}
for_every_architecture = pytest.mark.parametrize(("quiz", "settings"), ARCHITECTURES.values(), ids=ARCHITECTURES)


def learner_and_rollouts(env, count=3, encoder=None, **settings):
    source, given = make_env_source(env), {"workers": 0, "envs": 2, "rollout_steps": 11, **settings}
    probe = probe_env(source, look_for_masks=True)
    spec = replace(new_spec(given, probe.obs, probe.action, is_atari=False), uses_masks=probe.has_masks)
    spec = with_custom_encoder(spec, encoder, 0)
    config = resolve(given, source, spec)
    sampler = SamplerSpec(source, spec, 0, range(config.envs), config.envs)
    with closing(Learner(config, spec)) as learner, closing(RolloutCollector(config, sampler)) as collector:
        for _ in range(count):
            yield learner, collector.collect(learner, 0)


@for_every_architecture
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_the_learner_gets_the_samplers_log_probabilities(quiz, settings, mode):
    env = partial(Quiz, **quiz) if mode is None else SyncVectorEnv([partial(Quiz, **quiz)] * 2, autoreset_mode=mode)
    frozen_actor = {"learning_rate": 0.0, "critic_learning_rate": 0.1, "normalise_obs": False, "actor_gain": 1.0}
    for learner, rollout in learner_and_rollouts(
        env, correction="token", sequence_length=2, **frozen_actor, **settings
    ):
        update = learner.update(rollout, Stage())
        np.testing.assert_allclose(update.batch.importance_weights, 1, atol=1e-4)
        assert update.metrics["kl"] < 1e-8  # in shuffled BPTT chunks too
        assert rollout.obs[-1].dtype == np.uint8


def test_with_memory_a_time_limit_bootstraps_from_the_whole_episode():
    raw = {"normalise_obs": False, "scale_rewards": False, "gamma": 0.5, "gae_lambda": 1.0, "hidden": ()}
    for learner, rollout in learner_and_rollouts(partial(Counter, length=3), memory="gru", sequence_length=2, **raw):
        weights = {name: torch.tensor(values) for name, values in learner.weights.items()}
        gru = torch.nn.GRUCell(1, 64)
        gru.load_state_dict({name: weights[f"actor.trunk.gru.{name}_l0"] for name in gru.state_dict()})
        h = torch.zeros(64)
        for obs in torch.arange(4.0)[:, None]:
            h = gru(obs, h).detach()
        final_value = float(weights["critic.layers.0.weight"] @ torch.cat([obs, h]))
        batch = learner.update(rollout, Stage(learning_rate_factor=0)).batch
        last_steps = batch.returns[batch.inputs.features[:, 0] == 2]
        assert len(last_steps) >= 6 and last_steps == pytest.approx(3 + final_value / 2, abs=1e-5)


@for_every_architecture
def test_each_architecture_learns_is_cloned_and_warm_starts(quiz, settings):
    env, encoder_argument = partial(Quiz, **quiz), {"encoder": settings.get("encoder")}
    run = offbeat.train(env, steps=12_000, stop_at_return=0.97, **QUICK, **settings)
    assert offbeat.evaluate(run, env=env, episodes=60, **encoder_argument).mean_return == 1

    demos = offbeat.record(run, env=env, episodes=60, **encoder_argument)
    # The expert's early actions may give the cue away, but the clone is never shown them.
    clone = offbeat.clone(demos, env=env, steps=150, learning_rate=3e-3, hidden=(16,), progress=False, **settings)
    assert clone.mean_return == 1
    tuned = offbeat.train(
        env, init=clone, demos=[clone.run], steps=512, **encoder_argument, **QUICK | {"learning_rate": 1e-4}
    )
    assert offbeat.evaluate(tuned, env=env, episodes=30, **encoder_argument).mean_return == 1
    assert metrics(tuned)[0]["clone_loss"] > 0
    assert offbeat.resume(tuned, env=env, steps=768, progress=False, **encoder_argument).steps == 768


def test_without_memory_the_cue_is_lost():
    run = offbeat.train(partial(Quiz, delay=2), steps=3000, **QUICK)
    assert offbeat.evaluate(run, env=partial(Quiz, delay=2), episodes=200).mean_return < 0.5


def test_act_and_act_batch_keep_the_same_state():
    run = offbeat.train(partial(Quiz, delay=2), memory="gru", frames=2, steps=64, actor_gain=5.0, **SMALL)
    batch, single_policies = offbeat.load(run), [offbeat.load(run) for _ in range(3)]
    rng, state, chosen = np.random.default_rng(0), None, set()
    for _ in range(30):
        obs, first = {"phase": rng.integers(4, size=3), "screen": rng.integers(256, size=(3, 3))}, rng.random(3) < 0.2
        actions, state = batch.act_batch(obs, state, first=first)
        for row, policy in enumerate(single_policies):
            if first[row]:
                policy.reset()
            assert policy.act({key: values[row] for key, values in obs.items()}) == actions[row]
        chosen.update(actions)
    assert len(chosen) > 1
    with pytest.raises(offbeat.InputError, match="what act_batch returned for 1 observations"):
        batch.act_batch({key: values[:1] for key, values in obs.items()}, state)
    with pytest.raises(offbeat.InputError, match="cannot evaluate a single observation"):
        batch.value(obs)


@pytest.mark.parametrize("place", ["obs", "info", "method"])
@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_masks_are_found_and_obeyed(place, engine):
    run = offbeat.train(toy("Quiz"), env_kwargs={"masks": place, "delay": 1}, engine=engine, steps=256, **SMALL)
    assert settings_of(run)["masks"]
    assert metrics(run)[0]["entropy"] == pytest.approx(np.log(3), abs=0.01)
    assert offbeat.evaluate(run, deterministic=False).episodes == 20  # the Quiz refuses an illegal action


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_with_no_legal_action_names_the_step(workers):
    env = partial(Quiz, masks="info", delay=4, dead_end_at=23)
    with pytest.raises(offbeat.RunError, match=r"no legal action, in environment \d at its step 23 \(step 46 of"):
        offbeat.train(env, steps=256, workers=workers, **SMALL)


def test_masks_that_are_missing_or_wrong_are_named():
    class Short(Quiz):
        def info(self):
            return {"action_mask": [1, 1]}

    with pytest.raises(offbeat.InputError, match="needs 4 flags"):
        offbeat.train(Short, steps=64, **SMALL)
    assert offbeat.train(Short, steps=64, masks=False, **SMALL).steps == 64
    with pytest.raises(offbeat.InputError, match="gives no action mask"):
        offbeat.train(Quiz, masks=True, **SMALL)
    run = offbeat.train(partial(Quiz, masks="info"), steps=64, **SMALL)
    with pytest.raises(offbeat.InputError, match="trained with action masks"):
        offbeat.evaluate(run, env=Quiz)
    with pytest.warns(UserWarning, match="Without mask="):
        offbeat.load(run).act(Quiz().reset()[0])


@pytest.mark.parametrize("name", ["demos.npz", "demos.csv", "demos-v0"])
def test_recorded_masks_reach_the_clone(name):
    run = offbeat.train("Taxi-v4", steps=64, **SMALL)
    demos = offbeat.record(run, episodes=10, out=name, deterministic=False)
    masked, plain = (
        offbeat.clone(demos, env="Taxi-v4", steps=1, masks=masks, eval_episodes=0, progress=False).details
        for masks in (True, False)
    )
    assert plain["validation_loss"] == pytest.approx(np.log(6), abs=0.02)
    assert masked["validation_loss"] < np.log(4.2)


def test_a_demonstration_of_an_illegal_action_is_a_bad_row():
    rows = {"obs": np.zeros((4, 1)), "action": [0, 1, 1, 0], "action_mask": [[1, 1], [1, 1], [1, 0], [1, 0]]}
    with pytest.raises(offbeat.InputError, match=r"row 3: its action mask rules its action out"):
        offbeat.clone(rows, progress=False)


def test_a_clone_remembers_across_bptt_chunks_whatever_the_order_of_the_rows():
    rng = np.random.default_rng(0)
    cues, steps = rng.integers(2, size=(60, 1)).repeat(6, axis=1), np.tile(np.arange(6), (60, 1))
    rows = {"cue": (2.0 * cues - 1) * (steps == 0), "action": cues, "step": steps, "episode": np.indices(cues.shape)[0]}
    order = rng.permutation(cues.size)
    rows = {name: values.ravel()[order] for name, values in rows.items()}
    run = offbeat.clone(
        rows, memory="gru", sequence_length=3, steps=200, validate_every=20, learning_rate=0.01, progress=False
    )
    policy = offbeat.load(run)
    for cue in (0, 1):
        policy.reset()
        assert [policy.act([value]) for value in (2.0 * cue - 1, 0, 0, 0, 0, 0)] == [cue] * 6


def test_images_are_recognised_in_data_without_an_environment():
    labels = np.arange(40) % 2
    pixels = np.zeros((40, 3, 16, 16), np.uint8) + (200 * labels).astype(np.uint8)[:, None, None, None]
    policy = offbeat.load(offbeat.clone({"obs": pixels, "action": labels}, steps=30, progress=False))
    assert len(policy.spec.preprocessor.image_fields) == 1
    assert policy.act_batch(pixels)[0].tolist() == labels.tolist()


def test_an_encoder_is_given_again_and_never_changed(cli):
    encoder = Reader()
    encoder.eval()({"screen": torch.zeros(2, 3), "phase": torch.zeros(2, 2)})
    before = {name: values.numpy().copy() for name, values in encoder.train().state_dict().items()}
    run = offbeat.train(toy("Quiz"), encoder=encoder, steps=128, **SMALL)
    assert_same_weights(before, {name: values.numpy() for name, values in encoder.state_dict().items()})
    assert encoder.training

    weights = offbeat.load(run, encoder=Reader).weights
    assert not np.array_equal(weights["actor.trunk.encoder.screen.1.weight"], before["screen.1.weight"])
    assert weights["actor.trunk.encoder.gain"] == 1
    assert cli("eval", run.run, "--encoder", READER).status == 0
    for command in ("eval", "resume", "export"):
        result = cli(command, run.run)
        assert result.status == 2 and "Give it again" in result.err
    with pytest.raises(offbeat.InputError, match="gives 7 features, but the policy's gave 14"):
        offbeat.load(run, encoder=Reader(5))
    with pytest.raises(offbeat.InputError, match="not the encoder that the policy was trained with"):
        offbeat.load(run, encoder=type("Other", (Reader,), {"state_dict": lambda self: {}}))
    with pytest.raises(offbeat.InputError, match=r"must be a torch\.nn\.Module"):
        offbeat.train(Quiz, encoder="resnet", **SMALL)


class Awkward(torch.nn.Module):
    """A layer with two names, a random buffer, an infinite one, and work done in place."""

    def __init__(self, space):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)
        self.again = torch.nn.Sequential(self.layer)
        self.register_buffer("waves", torch.randn(np.prod(space.shape), 16))
        self.register_buffer("floor", torch.full((16,), -torch.inf))

    def forward(self, obs):
        return self.again(obs.mul_(0.5).flatten(1).matmul(self.waves).sin().maximum(self.floor))


def test_an_awkward_encoder_is_saved_and_resumed_whole():
    obs = np.random.default_rng(0).normal(size=(400, 4))
    rows = {"obs": obs, "action": (obs[:, 0] > 0).astype(int)}
    np.savez("rows.npz", **rows)
    clone = offbeat.clone("rows.npz", env="CartPole-v1", encoder=Awkward, seed=1, steps=200, progress=False)
    offbeat.resume(clone, encoder=Awkward, steps=201, progress=False)
    policy = offbeat.load(clone, encoder=Awkward)
    assert (policy.act_batch(obs)[0] == rows["action"]).mean() > 0.95
    assert np.array_equal(*(policy.weights[f"actor.trunk.encoder.{name}.weight"] for name in ("layer", "again.0")))

    tuned = offbeat.train("CartPole-v1", init=clone, encoder=Awkward, steps=1024, envs=2, progress=False)
    assert metrics(tuned)[0]["kl"] < 1e-9
    assert offbeat.train("CartPole-v1", encoder=Awkward, frames=3, steps=32, **SMALL).steps == 32


def test_a_mask_in_gymnasiums_form_skips_the_continuous_part():
    class Mixed(Spaces):
        def action_masks(self):
            return {"pick": (np.int8([0, 1]), np.int8([0, 0, 1])), "push": None}

    actions = gym.spaces.Dict(push=gym.spaces.Box(-1, 1), pick=gym.spaces.MultiDiscrete([2, 3]))
    policy = offbeat.load(offbeat.train(partial(Mixed, action_space=actions), steps=32, **SMALL))
    assert policy.act([0.0], deterministic=False, mask=Mixed().action_masks())["pick"].tolist() == [1, 2]
    assert policy.act([0.0], mask=[[1, 0], [0, 1, 0]])["pick"].tolist() == [0, 1]


def test_a_mask_reveals_actions_that_were_never_taken():
    rows = {"obs": np.zeros((4, 1)), "action": [0, 1, 1, 0], "action_mask": np.ones((4, 5))}
    assert offbeat.load(offbeat.clone(rows, steps=1, progress=False)).action_space.n == 5


def test_an_image_of_another_brightness_is_refused_unless_it_is_no_image():
    run = offbeat.train(partial(Quiz, (16, 16)), steps=32, **SMALL)
    with pytest.raises(offbeat.InputError, match="observation space"):
        offbeat.evaluate(run, env=partial(Quiz, (16, 16), "float32"))
    assert settings_of(offbeat.train(partial(Quiz, (16, 16)), images=False, steps=32, **SMALL))["engine"] == "fused"


def test_an_encoder_from_a_file_reaches_workers():
    settings = {"env_kwargs": {"delay": 2}, "encoder": READER, "memory": "gru", "steps": 96, **SMALL}
    local, in_worker = (offbeat.load(offbeat.train(toy("Quiz"), workers=n, **settings), encoder=Reader) for n in (0, 1))
    for name, values in local.weights.items():
        np.testing.assert_allclose(in_worker.weights[name], values, atol=1e-5)


def test_a_small_network_learns_on_one_thread_and_gives_the_others_back():
    """A second thread only spins, and on a busy machine that makes an update tens of times slower."""
    previous, thread_counts = torch.get_num_threads(), []
    torch.set_num_threads(2)
    try:
        settings = {"steps": 32, "callback": lambda _: thread_counts.append(torch.get_num_threads()), **SMALL}
        offbeat.train("CartPole-v1", memory="gru", **settings)
        assert (thread_counts, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(previous)
