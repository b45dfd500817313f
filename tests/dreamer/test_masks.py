"""Dreamer never takes an illegal action: these environments refuse one."""

import json
from pathlib import Path

import numpy as np
import pytest
from dreamer_runs import TINY, checkpoint
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import assert_same_weights, metrics, settings_of
from toys import Quiz, Toy

import offbeat
from offbeat import InputError, RunError
from offbeat.storage import load_tensors, save_tensors


class Gates(Toy):
    """From its `masked_from`-th step on, opens two random gates of four. It counts attempts at the shut ones."""

    action_space = spaces.Discrete(4)
    illegal = 0

    def __init__(self, masked_from=0, length=6):
        super().__init__(length)
        self.masked_from = masked_from

    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def reward(self, action):
        Gates.illegal += not self.legal[action]
        return float(action)

    def info(self):
        if self.lifetime < self.masked_from:
            self.legal = np.ones(4, bool)
            return {}
        self.legal = self.np_random.permutation([True, True, False, False])
        return {"action_mask": self.legal}


class Fork(Toy):
    """One way leads to a room where the prize of 3 is never legal, and the other to one where the prize of 1 is.

    So a model that imagined without masks would take the wrong way.
    """

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def __init__(self):
        super().__init__(length=2, terminates=True)

    def reset(self, **options):
        self.room = 0
        return super().reset(**options)

    def observe(self):
        return self.room

    def action_masks(self):
        return np.array([[1, 1, 1], [1, 0, 0], [1, 1, 0]], bool)[self.room]

    def reward(self, action):
        assert self.action_masks()[action], "an illegal action"
        pay = 3.0 if action == 2 else float(action)
        if self.t == 1:
            self.room = 2 if action == 0 else 1
            return 0.0
        return pay


@pytest.fixture(autouse=True)
def no_illegal_action():
    Gates.illegal = 0
    yield
    assert Gates.illegal == 0


@pytest.mark.parametrize(("place", "explore"), [("obs", "none"), ("info", "pure"), ("method", "bonus")])
def test_every_command_obeys_a_mask_wherever_it_is(place, explore):
    def make():
        return Quiz(masks=place, delay=3)

    run = offbeat.dream(make, steps=80, explore=explore, action_repeat=2, eval_every=40, **TINY)
    assert settings_of(run)["masks"] is True and "mask_loss" in metrics(run)[-1]
    assert offbeat.resume(run, env=make, steps=120, progress=False).steps == 120
    assert offbeat.evaluate(run, env=make, episodes=10, deterministic=False).episodes == 10
    assert Path(offbeat.record(run, env=make, episodes=10)).exists()
    relabelled = offbeat.dream(make, init=run, relabel=lambda obs, *_: obs["phase"], updates=1, steps=40, **TINY)
    assert all("mask_loss" in row for row in metrics(relabelled))


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_stored_step_holds_the_mask_that_its_action_was_chosen_under(mode):
    env = SyncVectorEnv([lambda: Quiz(masks="obs", delay=2)] * 2, autoreset_mode=mode)
    saved = checkpoint(offbeat.dream(env, steps=40, action_repeat=2, **TINY))
    np.testing.assert_array_equal(saved["replay.mask"], saved["replay.obs.0"])
    acted = ~saved["replay.last"]
    assert np.take_along_axis(saved["replay.mask"], saved["replay.action"].astype(int), 1)[acted].all()


def test_a_policy_reads_the_mask_in_the_observation_even_beside_a_final_one():
    policy = offbeat.load(offbeat.dream(lambda: Quiz(masks="obs"), steps=10, **TINY), seed=0)
    masks = np.vstack([np.eye(4, dtype=np.int8), np.zeros((1, 4), np.int8)])
    obs = {"action_mask": masks, "phase": np.zeros(5, int), "screen": np.zeros((5, 3))}
    assert policy.act_batch(obs, deterministic=False)[0][:4].tolist() == [1, 2, 3, 4]
    assert [policy.act({key: part[i] for key, part in obs.items()}) for i in range(4)] == [1, 2, 3, 4]


def test_a_policy_that_is_given_no_mask_says_so():
    policy = offbeat.load(offbeat.dream(Gates, steps=10, **TINY))
    with pytest.warns(UserWarning, match="trained with action masks"):
        policy.act([0])


def test_a_late_mask_is_obeyed_and_predicted_from_then_on():
    run = offbeat.dream(Gates, env_kwargs={"masked_from": 30}, steps=120, log_every=50, explore="bonus", **TINY)
    assert ["mask_loss" in row for row in metrics(run)] == [False, True, True]
    saved = checkpoint(run)
    offbeat.resume(run, env=Gates, progress=False)
    assert_same_weights(saved, checkpoint(run))
    offbeat.resume(run, env=Gates, steps=200, progress=False)
    assert set(checkpoint(run)["replay.mask"].sum(axis=1)) == {0, 2, 4}  # unknown, masked, and free again on resuming
    offbeat.evaluate(run, env=Gates, episodes=10)


def test_no_masks_ignores_them_everywhere():
    run = offbeat.dream(Gates, steps=60, masks=False, **TINY)
    assert Gates.illegal > 0 and "replay.mask" not in checkpoint(run)
    Gates.illegal = 0
    offbeat.evaluate(run, env=Gates, episodes=10)
    assert Gates.illegal > 0
    masked_run = offbeat.dream(Gates, steps=40, **TINY)
    child = offbeat.dream(Gates, init=masked_run, steps=40, masks=False, **TINY)
    assert "mask_loss" not in metrics(child)[-1]
    Gates.illegal = 0


def test_a_run_from_before_masks_obeys_them_from_now_on():
    run = offbeat.dream(Gates, steps=60, masks=False, **TINY).run
    record = json.loads((run / "config.json").read_text())
    tensors, header = load_tensors(run / "policy.safetensors")
    del record["settings"]["masks"], header["masks"], header["trained_with_masks"]
    (run / "config.json").write_text(json.dumps(record))
    save_tensors(run / "policy.safetensors", tensors, header)
    Gates.illegal = 0
    offbeat.evaluate(run, env=Gates, episodes=10)
    offbeat.resume(run, env=Gates, steps=120, progress=False)
    assert "mask_loss" in metrics(run)[-1]


def test_masks_that_are_asked_for_must_be_there():
    with pytest.raises(InputError, match="gives no action mask"):
        offbeat.dream(Toy, steps=10, masks=True, **TINY)


def test_a_state_with_no_legal_action_stops_the_run_which_is_saved():
    with pytest.raises(RunError, match="leaves no legal action, in environment 0 at its step 15"):
        offbeat.dream(lambda: Quiz(masks="info", delay=3, dead_end_at=15), steps=99, out="run", **TINY)
    assert metrics("run")[-1]["steps"] == 28


def test_it_plans_for_the_masks_that_it_will_meet():
    learning = {"batch_size": 16, "batch_length": 6, "train_ratio": 24, "learning_rate": 5e-3, "warmup_updates": 10}
    run = offbeat.dream(Fork, steps=800, entropy_coef=0.1, **TINY | learning)
    assert offbeat.evaluate(run, env=Fork, episodes=1).mean_return == 1
