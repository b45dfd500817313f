"""The explorer: what it is paid, when it collects, and what it finds."""

from functools import partial

import numpy as np
import pytest
from dreamer_runs import TINY, checkpoint
from gymnasium import spaces
from helpers import ROOT, assert_same_weights, metrics, settings_of
from toys import Spaces, Toy

import offbeat
from offbeat import InputError
from offbeat.dreamer.replay import ReplayBuffer
from offbeat.dreamer.spec import SIZES, AgentSpec
from offbeat.dreamer.state_bonus import StateBonus
from offbeat.envs.layout import make_layout
from offbeat.storage import load_tensors, without_prefix


def test_the_bonus_finds_a_reward_behind_a_cost_and_the_saved_policy_takes_it():
    """Chance finds it once in 256 episodes, and far less often once the cost of trying has been learned."""
    sea = {"env_kwargs": {"size": 8}, "size": "micro", "horizon": 8, "batch_length": 8, "imagine_every": 4}
    env = f"{ROOT}/examples/deep_sea.py:DeepSea"
    run = offbeat.dream(env, steps=5000, explore="bonus", train_ratio=40, learning_rate=3e-3, progress=False, **sea)
    assert offbeat.evaluate(run, episodes=2).mean_return == pytest.approx(0.99)


class Paying(Toy):
    def __init__(self, pay):
        super().__init__()
        self.pay = pay

    def reward(self, action):
        return self.pay * (1 + action)


def test_the_explorer_is_paid_the_same_in_any_units_of_reward():
    small, large = (
        offbeat.dream(partial(Paying, pay), steps=80, explore="bonus", **TINY) for pay in (2.0**-30, 2.0**40)
    )
    assert_same_weights(*(without_prefix("weights.explorer.", checkpoint(run)) for run in (small, large)))


def test_the_explorer_and_the_task_policy_take_turns_and_each_has_its_own_return():
    run = offbeat.dream(Toy, steps=1000, explore="bonus", **TINY | {"train_ratio": 0})
    header = load_tensors(run.run / "checkpoint.safetensors")[1]
    # Its share is 0.8 for a fifth of the run, falls to 0.1 by nine tenths, and so averages 0.485.
    assert header["explorer_episodes"]["count"] == pytest.approx(0.485 * 200, abs=2)
    assert metrics(run)[-1]["episodes"] == 200 and {"mean_return", "explorer_return"} <= metrics(run)[-1].keys()


def test_labels_line_up_with_their_steps_and_random_actions_are_legal_and_prefer_the_untried():
    spec = AgentSpec(
        make_layout(spaces.Discrete(3), "observation"), make_layout(spaces.Discrete(3), "action"), SIZES["nano"]
    )
    replay, rng = ReplayBuffer(spec, 1, 400, batch_length=2), np.random.default_rng(0)
    for episode in range(100):  # action 0 always, but for one action 1 in state 1
        for state in range(3):
            action = np.float32([[state == 1 and episode == 0]])
            ends = state == 2
            replay.add(np.arange(1), [np.array([state])], action=action, first=state == 0, last=ends, terminal=ends)
    bonus = StateBonus(spec, replay, rng)
    disagreement, novelty = bonus.label(replay.sample(1, rng)[1])
    np.testing.assert_allclose(disagreement[:, 0], [[1 / 101, 1, 1], [1 / 100, 1 / 2, 1], [0, 0, 0]], rtol=0.5)
    assert novelty[:, 0].tolist() == [disagreement[0, 0, 0], disagreement[1, 0, 1]]
    replay.enable_masks()  # which leaves those of the stored steps unknown
    assert bonus.label(replay.sample(50, rng)[1])[0].max() > 0.5

    def choose(mask):
        masks, noise = np.tile(np.array(mask, bool), (4000, 1)), rng.random((4000, 1), np.float32)
        is_new, actions = bonus.random_actions([np.zeros(4000, int)], masks, noise, rng)
        return is_new.mean(), np.bincount(actions[:, 0].astype(int), minlength=3) / 4000

    share, frequencies = choose([1, 1, 0])
    assert 0.1 < share < 0.3 and frequencies[1] > 0.99 and frequencies[2] == 0
    share, frequencies = choose([1, 0, 0])
    assert share < 0.01 and frequencies[0] == 1


@pytest.mark.parametrize(
    ("space", "settings", "ensemble"),
    [
        (spaces.Box(-1, 1, (3,)), {}, "states"),
        (spaces.Box(-1, 1, (3,)), {"ensemble_size": 3}, "latent"),
        (spaces.Discrete(2000), {}, "latent"),
        (spaces.Box(0, 255, (16, 16, 1), np.uint8), {}, "latent"),
    ],
)
def test_the_ensemble_reads_states_where_it_can(space, settings, ensemble):
    run = offbeat.dream(partial(Spaces, space), steps=40, explore="bonus", **TINY | settings)
    assert settings_of(run)["ensemble"] == ensemble and metrics(run)[-1]["intrinsic_reward"] > 0
    if ensemble == "latent" and not settings:
        with pytest.raises(InputError, match="Use --ensemble latent"):
            offbeat.dream(partial(Spaces, space), explore="bonus", ensemble="states", **TINY)
