"""Observations and rewards are learned whatever their units, and images whatever their layout."""

import json
from pathlib import Path

import numpy as np
import pytest
from dreamer_runs import TINY
from gymnasium import spaces
from helpers import assert_same_weights, metrics
from toys import Toy

import offbeat
from offbeat.dreamer.preprocessing import ObsPreprocessor, ObsScaling
from offbeat.envs.layout import make_layout
from offbeat.storage import load_tensors, save_tensors, without_prefix


class Gauge(Toy):
    """Reads `offset + scale` or `offset - scale`, and pays 1 for saying which. The two mistakes cost differently."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, scale=1.0, offset=0.0, still_for=0, pay=1.0):
        super().__init__(length=1, terminates=True)
        self.scale, self.offset, self.still_for, self.pay = scale, offset, still_for, pay

    def observe(self):
        self.is_high = int(self.np_random.integers(2)) if self.t == 0 else self.is_high
        return np.array([self.offset + self.scale * (2 * self.is_high - 1) * (self.lifetime >= self.still_for)])

    def reward(self, action):
        return self.pay * float([[1, -1], [0, 1]][self.is_high][action])


def saved_tensors(run, name="checkpoint"):
    return load_tensors(Path(run, f"{name}.safetensors"))[0]


def refit(scaling, low, high, is_untrained):
    result = scaling.refit(np.array([low], float), np.array([high], float), is_untrained=is_untrained)
    return result.centre.item(), result.radius.item()


def test_a_tiny_change_on_a_large_offset_is_learned_for_a_tiny_reward():
    learning = {"batch_size": 16, "batch_length": 6, "train_ratio": 24, "learning_rate": 5e-3, "warmup_updates": 10}
    units = {"scale": 1e-9, "offset": 1000.0, "pay": 2.0**-30}
    run = offbeat.dream(Gauge, env_kwargs=units, steps=1000, entropy_coef=0.1, **TINY | learning | {"size": "micro"})
    assert offbeat.evaluate(run, env=Gauge, episodes=40).mean_return == 2.0**-30


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1e-60, 0), (1e60, 0), (0.5, 1e9), (2, -300)])
def test_in_any_units_the_networks_read_ordinary_numbers(scale, offset):
    run = offbeat.dream(Gauge, env_kwargs={"scale": scale, "offset": offset}, steps=30, **TINY)
    assert metrics(run)[-1]["reconstruction_loss"] < 200  # 20 times a squared error of about 1
    weights, header = load_tensors(run.run / "policy.safetensors")
    del weights["scaling.centre"], weights["scaling.radius"]
    save_tensors(Path("unscaled.safetensors"), weights, header)
    states = []
    for policy, readings in ((run, [[offset - scale], [offset + scale]]), ("unscaled.safetensors", [[-2], [2]])):
        policy = offbeat.load(policy, seed=0)
        states.append(policy.act_batch(readings * 50, deterministic=False)[1].z.tolist())
    assert states[0] == states[1]
    assert np.abs(saved_tensors(run, "foresight")["real"][:, 1] - offset) == pytest.approx(scale, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (-0.2, 0.2, (0, 0.1)),
        (-28, 28, (0, 1)),
        (0, 1, (0, 0.25)),
        (7, 7, (7, 0.25)),
        (0, 4e-9, (0, 1e-9)),
        (-1e9, 3e9, (0, 1e9)),
        (9, 11, (10, 0.5)),
        (290, 310, (300, 5)),
        (1e9, 1e9, (1e9, 0.25)),
    ],
)
def test_a_range_is_made_4_wide_unless_it_is_wider_and_suits_symlog(low, high, expected):
    assert refit(ObsScaling.identity(1), low, high, is_untrained=True) == pytest.approx(expected, rel=1e-9, abs=0)


def test_trained_networks_keep_their_units_unless_an_entry_is_unresolved_or_has_outgrown_them():
    magnified = ObsScaling(np.zeros(1), np.full(1, 1e-9))
    assert refit(ObsScaling.identity(1), 0, 5000, is_untrained=False) == (0, 1)
    assert refit(magnified, -1e-9, 3e-9, is_untrained=False) == (0, 1e-9)
    assert refit(magnified, -1e-6, 1e-6, is_untrained=False) == (0, 5e-7)
    assert refit(magnified, -2, 3, is_untrained=False) == (0, 1)


def test_an_entry_that_first_moves_after_learning_has_begun_is_scaled_then_and_for_good():
    run = offbeat.dream(Gauge, env_kwargs={"scale": 1e-9, "still_for": 20}, steps=200, **TINY)
    offbeat.resume(run, env=Gauge, steps=220, progress=False)
    child = offbeat.dream(Gauge, init=run, updates=1, **TINY)
    assert saved_tensors(run, "policy")["scaling.radius"] == saved_tensors(child, "policy")["scaling.radius"] == 5e-10


@pytest.mark.parametrize("pay", [2.0**-30, 2.0**40])
def test_rewards_in_any_units_train_the_same_networks_and_are_reported_in_the_environments(pay):
    ordinary = offbeat.dream(Gauge, env_kwargs={"pay": 1.0}, steps=40, **TINY)
    other = offbeat.dream(Gauge, env_kwargs={"pay": pay}, steps=40, **TINY)
    for run in (ordinary, other):
        offbeat.resume(run, env=Gauge, steps=80, progress=False)
    assert_same_weights(
        without_prefix("weights.", saved_tensors(ordinary)), without_prefix("weights.", saved_tensors(other))
    )
    assert metrics(other)[-1]["imagined_return"] == pay * metrics(ordinary)[-1]["imagined_return"] != 0
    relabelled = offbeat.dream(Gauge, init=other, relabel=lambda obs, *_: 50 * obs, updates=1, **TINY)
    assert "reward_unit" not in saved_tensors(relabelled)


def test_a_run_from_before_scaling_goes_on_without_it():
    run = offbeat.dream(
        Gauge, env_kwargs={"scale": 1e-9, "pay": 1e-9}, steps=40, normalise_obs=False, scale_rewards=False, **TINY
    ).run
    record = json.loads((run / "config.json").read_text())
    del record["settings"]["normalise_obs"], record["settings"]["scale_rewards"]
    (run / "config.json").write_text(json.dumps(record | {"format": 1}))
    child = offbeat.dream(Gauge, init=run, updates=1, **TINY)
    offbeat.resume(run, env=Gauge, steps=200, progress=False)
    assert not without_prefix(
        "scaling.", saved_tensors(run) | saved_tensors(child)
    ) and "reward_unit" not in saved_tensors(run)


@pytest.mark.parametrize("shape", [(64, 32, 3), (3, 64, 32), (64, 32)])
def test_images_are_averaged_down_whichever_axis_has_the_channels(shape):
    preprocessor = ObsPreprocessor(make_layout(spaces.Box(0, 255, shape, np.uint8), "observation"), 16)
    stripes = np.tile(np.uint8([[0, 200]]), (64, 16)) + np.uint8(np.arange(64) // 4)[:, None]
    image = stripes[..., None] if shape[-1] == 3 else stripes
    [stored] = preprocessor.to_stored([np.broadcast_to(image, shape)[None]])
    assert stored.shape == (1, 16, 16, 3 if len(shape) == 3 else 1) and stored[0, :, 5, 0].tolist() == list(
        range(100, 116)
    )
    assert preprocessor.from_stored([stored])[0].shape[1:] == tuple(3 if side == 3 else 16 for side in shape)
