"""Action masks in every supported form, given from the start or only later."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import SMALL, metrics
from toys import Toy

import offbeat


class LateMask(Toy):
    """Gives a mask only in `step`, and only from `first_masked_step` on, counted across episodes."""

    action_space = spaces.Discrete(4)

    def __init__(self, first_masked_step=1):
        super().__init__()
        self.first_masked_step = first_masked_step

    def reset(self, *, seed=None, options=None):
        self.legal = np.ones(4, bool)
        return super().reset(seed=seed)

    def reward(self, action):
        assert self.legal[action], "illegal"
        return 1.0

    def info(self):
        if self.lifetime < self.first_masked_step:
            return {}
        self.legal = np.arange(4) == self.np_random.integers(4)
        return {"action_mask": self.legal}


class TianshouMask(Toy):
    action_space = spaces.Discrete(3)

    def __init__(self, key="mask"):
        super().__init__()
        self.key = key
        self.observation_space = spaces.Dict({"obs": spaces.Box(0, 1, (1,)), key: spaces.MultiBinary(3)})

    def observe(self):
        self.legal = np.int8(np.arange(3) == self.np_random.integers(3))
        return {"obs": np.zeros(1, np.float32), self.key: self.legal}

    def reward(self, action):
        return float(self.legal[action])


class MultiBinaryMask(Toy):
    """0 forces 0, 1 forces 1, and 2 leaves a bit free."""

    action_space = spaces.MultiBinary(4)
    MASK = np.int8([0, 1, 2, 2])

    def __init__(self, place):
        super().__init__()
        self.place = place
        if place == "obs":
            self.observation_space = spaces.Dict(action_mask=spaces.Box(0, 2, (4,), np.int8))

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info()

    def observe(self):
        return {"action_mask": self.MASK} if self.place == "obs" else super().observe()

    def info(self):
        return {"action_mask": self.MASK} if self.place == "info" else {}

    def reward(self, action):
        assert action[:2].tolist() == [0, 1], "illegal"
        return 1.0


@pytest.mark.parametrize("first_masked_step", [1, 40])
@pytest.mark.parametrize("variant", ["single", "workers", "vector", "memory"])
def test_a_late_mask_is_applied_from_then_on(first_masked_step, variant):
    env = partial(LateMask, first_masked_step)
    settings = {"workers": {"workers": 2}, "memory": {"memory": "gru"}}.get(variant, {})
    training_env = (lambda: SyncVectorEnv([env, env])) if variant == "vector" else env
    run = offbeat.train(training_env, steps=160, **SMALL, **settings)
    assert metrics(run)[-1]["entropy"] < 0.35 * np.log(4)  # only an episode's first action is free
    offbeat.resume(run, env=training_env, steps=192, progress=False)
    assert offbeat.load(run).spec.uses_masks
    assert offbeat.evaluate(run, env=env, deterministic=False).mean_return == 5


def test_a_late_mask_is_recorded_and_exported():
    run = offbeat.train(LateMask, steps=32, **SMALL)
    masks = np.load(offbeat.record(run, env=partial(LateMask, 7), episodes=2))["action_mask"]
    assert masks.sum(axis=1).tolist() == [4] * 7 + [1] * 3
    assert "mask" in offbeat.export(run).inputs


def test_no_masks_holds_in_evaluation_too():
    run = offbeat.train(TianshouMask, steps=32, masks=False, **SMALL)
    assert offbeat.evaluate(run, env=TianshouMask).mean_return < 4


def test_a_tianshou_mask_is_applied_and_a_lookalike_gets_a_notice():
    run = offbeat.train(TianshouMask, steps=64, **SMALL)
    assert run.mean_return == offbeat.evaluate(run, env=TianshouMask).mean_return == 5
    assert offbeat.load(run).act({"obs": [0], "mask": [0, 0, 1]}) == 2
    with pytest.warns(UserWarning, match=r"observation\['legal_moves'\] .* looks like an action mask"):
        offbeat.train(partial(TianshouMask, "legal_moves"), steps=32, **SMALL)


@pytest.mark.parametrize("file", ["demos.npz", "demos.csv"])
def test_a_clone_applies_a_tianshou_mask(file):
    demos = offbeat.record(lambda obs: obs["mask"].argmax(), env=TianshouMask, out=file)
    run = offbeat.clone(demos, env=TianshouMask, steps=1, learning_rate=0, progress=False)
    assert offbeat.evaluate(run, env=TianshouMask, deterministic=False).mean_return == 5


@pytest.mark.parametrize("place", ["info", "obs"])
def test_a_multibinary_mask_forces_bits_or_leaves_them_free(place):
    run = offbeat.train(partial(MultiBinaryMask, place), steps=64, **SMALL)
    assert metrics(run)[0]["entropy"] == pytest.approx(2 * np.log(2), abs=0.01)
    policy, forced = offbeat.load(run), np.int8([1, 0, 0, 1])
    if place == "info":
        assert policy.act([0], mask=forced).tolist() == [1, 0, 0, 1]
        with pytest.raises(offbeat.InputError, match="has 8 options"):  # booleans would mean something else
            policy.act([0], mask=forced.astype(bool))
    else:
        assert policy.act({"action_mask": forced}).tolist() == [1, 0, 0, 1]
        session = onnxruntime.InferenceSession(offbeat.export(run))
        assert session.run(["action"], {"obs.action_mask": forced[None]})[0].tolist() == [[1, 0, 0, 1]]
