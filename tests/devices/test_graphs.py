"""Every captured update and action: a replay gives what eager code does. On the CPU the graphs are recorded ones."""

import contextlib
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import metrics
from recorded_graphs import Methods, recorded_graphs
from tensor_envs import Points
from toys import Toy

import offbeat
from offbeat.cuda import graphs
from offbeat.cuda.graphs import Graphed
from offbeat.on_device.trainer import DeviceTrainer
from offbeat.runs.folder import RunFolder

PPO = {"steps": 320, "rollout_steps": 16, "minibatch_size": 24, "epochs": 3, "hidden": (8,), "engine": "torch"}
REPLAY = {"steps": 160, "hidden": (8,), "batch_size": 8, "update_ratio": 0.25, "engine": "torch", "log_every": 32}
SAC = {"algo": "sac", "critic_hidden": (8,), **REPLAY}
DREAMER = {"steps": 80, "batch_size": 2, "batch_length": 4, "horizon": 3, "learning_starts": 40, "train_ratio": 2}


class Pictures(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (16, 16, 1), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {"action_mask": np.ones(3, bool)}

    def step(self, action):
        return (
            self.observation_space.sample(),
            action,
            action == 0,
            False,
            {"action_mask": np.array([1, 1, action % 2])},
        )


def demonstrations():
    obs = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    return {"obs": obs, "action": np.tanh(obs[:, :1])}


def clone(**settings):
    return offbeat.clone(demonstrations(), steps=24, effective_batch=32, validate_every=2, hidden=(8,), **settings)


def warm_start(**settings):
    start = offbeat.train("Pendulum-v1", steps=64, hidden=(8,), progress=False)
    offbeat.record(start, out=f"{settings['out']}.npz", episodes=1)
    demos = [f"{settings['out']}.npz"]
    return offbeat.train("Pendulum-v1", init=start, demos=demos, envs=2, hold_steps=300, **PPO, **settings)


def on_device(points, common, device, **settings):
    return offbeat.train(partial(Points, device=device, **points), device=device, **common, **settings)


RUNS = {
    "ppo": partial(offbeat.train, "Pendulum-v1", envs=4, learning_rate=0.03, **PPO),
    "ppo-images": partial(offbeat.train, Pictures, envs=4, learning_rate=0.01, **PPO),
    "ppo-warm-start": warm_start,
    "ppo-on-device": partial(on_device, {"convention": "next_step"}, PPO | {"desired_kl": 0.01, "time_baseline": True}),
    "ppo-on-device-discrete": partial(on_device, {"discrete": True}, PPO | {"learning_rate": 0.1}),
    "sac": partial(offbeat.train, "Pendulum-v1", **SAC),
    "sac-on-device": partial(on_device, {}, SAC),
    "dqn": partial(offbeat.train, Pictures, algo="dqn", **REPLAY),
    "clone": clone,
    "dream": partial(offbeat.dream, Toy, explore="pure", engine="torch", precision="fp32", **DREAMER),
}


@contextlib.contextmanager
def graphs_on(device, monkeypatch, replays):
    if device == "cpu":
        with recorded_graphs(monkeypatch, replays) as counts:
            yield counts
        return
    counts, capture = {"captures": 0}, graphs.capture

    def counted(*arguments):
        result = capture(*arguments)
        counts["captures"] += 1
        return result

    with monkeypatch.context() as patch:
        patch.setattr(graphs, "capture", counted)
        patch.setattr(graphs, "MAX_GRAPHS", graphs.MAX_GRAPHS if replays else 0)
        patch.setattr(torch.backends.cudnn, "deterministic", True)
        yield counts


@pytest.mark.filterwarnings("error:A CUDA graph could not be captured")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_replays_graphs_equals_an_eager_one(name, device, monkeypatch):
    states = []
    for out, replays in (("graphed", True), ("eager", False)):
        with graphs_on(device, monkeypatch, replays) as counts:
            RUNS[name](out=out, device=device, progress=False)
        assert bool(counts["captures"]) == replays
        states.append(RunFolder(Path(out)).read_checkpoint().tensors)
    tolerance = 0 if device == "cpu" else 1e-3
    for key, values in states[1].items():
        np.testing.assert_allclose(states[0][key], values, rtol=tolerance, atol=tolerance, err_msg=key)


@pytest.mark.parametrize("name", ["ppo", "ppo-images", "ppo-on-device-discrete"])
def test_the_flag_on_the_device_stops_the_actor_where_leaving_the_loop_does(name, monkeypatch):
    plain = metrics(RUNS[name](out="plain", device="cpu", progress=False))
    with recorded_graphs(monkeypatch):
        graphed = metrics(RUNS[name](out="graphed", device="cpu", progress=False))
    assert min(row["epochs"] for row in plain) < PPO["epochs"]
    for ours, theirs in zip(graphed[:2], plain, strict=False):
        for key in ("epochs", "kl", "value_loss", "learning_rate"):
            assert ours[key] == pytest.approx(theirs[key], rel=0.01)


@pytest.mark.parametrize("name", ["ppo-on-device", "ppo-on-device-discrete", "sac-on-device"])
def test_an_iteration_reads_from_the_device_once_and_holds_its_memory(name, device, monkeypatch):
    train, reads, allocated = DeviceTrainer.train, [], []

    def counted(trainer):
        iterations = train(trainer)
        while not trainer.is_finished:
            reads.append([])
            with Methods(reads[-1].append):
                next(iterations)
            allocated.append(torch.cuda.memory_allocated() if device == "cuda" else 0)
            yield

    monkeypatch.setattr(DeviceTrainer, "train", counted)
    with graphs_on(device, monkeypatch, replays=True):
        on_device(*RUNS[name].args[:1], RUNS[name].args[1] | {"steps": 1280}, device, progress=False)
    assert all(each == ["numpy"] for each in reads[1:])
    assert max(allocated[10:-3]) <= min(allocated[10:-3]) + 2**16


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x + torch.tensor([1.0]),
        lambda x: x if x.any() else -x,
    ],
)
def test_the_recorded_graphs_refuse_what_cuda_does(fault, monkeypatch):
    with recorded_graphs(monkeypatch), pytest.raises(AssertionError, match="cannot be captured"):
        graphed = Graphed(fault, torch.device("cpu"))
        for _ in range(3):
            graphed(torch.ones(2))


def test_each_shape_has_a_graph_which_freezes_python_numbers_and_clones_its_outputs(device, monkeypatch):
    factor = 2
    with graphs_on(device, monkeypatch, replays=True) as counts:
        graphed = Graphed(lambda x: factor * x, torch.device(device))
        results = [graphed(torch.full((size,), float(i), device=device)) for i in range(5) for size in (1, 2)]
        factor = 3
        results.append(graphed(torch.ones(1, device=device)))
    assert counts["captures"] == 2
    assert [result[0].item() for result in results] == [0, 0, 2, 2, 4, 4, 6, 6, 8, 8, 2]


def test_a_capture_that_fails_falls_back_to_eager_steps(monkeypatch):
    def fail(function, device):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nmore")

    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(graphs, "capture", fail)
    total = torch.zeros(())
    graphed = Graphed(total.add_, total.device)
    with pytest.warns(offbeat.errors.Notice, match="not permitted when stream is capturing"):
        for _ in range(5):
            graphed(torch.ones(()))
    assert total == 5


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_cuda_still_works_after_a_capture_that_read_a_value(device):
    graphed, stream = Graphed(lambda x: x * x.sum().item(), torch.device(device)), torch.cuda.current_stream()
    with pytest.warns(offbeat.errors.Notice, match="could not be captured"):
        results = [graphed(torch.ones(2, device=device)).tolist() for _ in range(4)]
    assert results == [[2, 2]] * 4
    assert torch.cuda.current_stream() == stream
    assert 0 <= torch.rand((), device=device) < 1


def test_tf32_is_on_only_inside_an_update():
    before = torch.backends.cuda.matmul.allow_tf32
    with graphs.tf32(torch.device("cuda")):
        assert torch.backends.cuda.matmul.allow_tf32 and torch.get_float32_matmul_precision() == "high"
    assert torch.backends.cuda.matmul.allow_tf32 == before
