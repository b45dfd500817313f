"""Rows line up with what really happened. A shift by one would leave every loss looking healthy."""

import contextlib

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toys import Toy

from offbeat.dreamer.actor import Actor
from offbeat.dreamer.collector import Collector
from offbeat.dreamer.policy import Agent
from offbeat.dreamer.preprocessing import ObsPreprocessor
from offbeat.dreamer.replay import ReplayBuffer
from offbeat.dreamer.spec import SIZES, AgentSpec
from offbeat.dreamer.world import WorldModel
from offbeat.envs.layout import make_layout
from offbeat.envs.sources import make_env_source, make_vec_env


class Echo(Toy):
    """Shows its step and the action that led there, and pays the number of the step."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(5)

    def step(self, action):
        self.action = action
        return super().step(action)

    def observe(self):
        return np.float32([self.t, self.action if self.t else -1])

    def reward(self, action):
        return float(self.t)


def spec_of(repeat=1):
    layouts = make_layout(Echo.observation_space, "observation"), make_layout(Echo.action_space, "action")
    return AgentSpec(*layouts, SIZES["nano"], action_repeat=repeat)


def collected(env, ticks, repeat=1, capacity=200, rewarder=None):
    spec = spec_of(repeat)
    world, replay = WorldModel(spec), ReplayBuffer(spec, 2, capacity, length=3)
    with contextlib.closing(make_vec_env(make_env_source(env), 2, 0)) as envs:
        collector = Collector(
            envs,
            "Echo",
            Agent(spec, world.encoder, world.rssm, Actor(spec)),
            replay,
            np.random.default_rng(0),
            rewarder=rewarder,
        )
        return replay, [collector.step(contextlib.nullcontext()) for _ in range(ticks)]


def numbered(rows, capacity):
    """Each row's reward is its number, plus 1000 in the second stream."""
    replay = ReplayBuffer(spec_of(), 2, capacity, length=3)
    for row in range(rows):
        replay.add(np.arange(2), [np.zeros((2, 2))], reward=np.array([row, 1000 + row]), first=row == 0)
    return replay


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize(
    ("repeat", "steps", "rewards"), [(1, [0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5]), (2, [0, 2, 4, 5], [0, 3, 7, 5])]
)
def test_an_episode_is_its_decisions_and_a_final_row(mode, terminates, repeat, steps, rewards):
    makers = [lambda length=length: Echo(length, terminates) for length in (5, 3)]
    replay, ticks = collected(SyncVectorEnv(makers, autoreset_mode=mode) if mode else makers[0], 12, repeat)
    rows = {name: values[: 2 * len(steps)] for name, values in replay.tensors().items()}
    ends = [0] * (len(steps) - 1) + [1]
    assert rows["obs.0"][:, 0].tolist() == 2 * steps and rows["reward"].tolist() == 2 * rewards
    assert rows["first"].tolist() == 2 * ends[::-1] and rows["last"].tolist() == 2 * ends
    assert rows["terminal"].tolist() == [end * terminates for end in 2 * ends]
    goes_on = ~rows["last"][:-1]
    assert rows["action"][:-1, 0][goes_on].tolist() == rows["obs.0"][1:, 1][goes_on].tolist()
    assert not rows["action"][rows["last"]].any()
    assert (15, 5) in [episode[:2] for tick in ticks for episode in tick.episodes]


def test_unseen_rows_come_first_and_the_rest_are_uniform_over_what_is_kept():
    replay, rng = numbered(25, capacity=20), np.random.default_rng(0)
    assert sorted(replay.sample(6, rng)[1]["reward"][0]) == [15, 18, 21, 1015, 1018, 1021]
    rewards = replay.sample(14_000, rng)[1]["reward"]
    starts, counts = np.unique(rewards[0], return_counts=True)
    assert (np.diff(rewards, axis=0) == 1).all() and len(replay) == 20
    assert starts.tolist() == [*range(15, 22), *range(1015, 1022)] and counts == pytest.approx(1000, rel=0.12)


def test_frontier_windows_end_at_the_novel_row():
    replay, rng = numbered(200, capacity=400), np.random.default_rng(0)
    place, rows = replay.sample(2000, rng)
    replay.store(place, {"novelty": np.where(rows["reward"][1:] == 1077, 0.05, 0.001)})
    ends = replay.sample(40, rng, at_frontier=10)[1]["reward"][-1]
    assert (ends[30:] == 1077).all() and len(set(ends[:30])) > 20


def test_a_sample_is_a_copy_and_only_fresh_states_go_back():
    replay = numbered(4, capacity=8)
    place, rows = replay.sample(2, np.random.default_rng(0))
    for values in rows.values():
        values[...] = 1
    replay.store(place, {"h": np.full((3, 2, 32), 0.5), "z": np.full((3, 2, 4), 3)})
    kept = replay.tensors()
    assert kept["reward"][:4].tolist() == [0, 1, 2, 3] and not kept["last"].any()
    assert kept["h"][:4, 0].tolist() == [0, 0.5, 0.5, 0.5] and kept["z"][:4, 0].tolist() == [0, 3, 3, 3]


def test_a_restored_replay_samples_alike_and_ends_the_episode_that_was_cut():
    replay, again = numbered(25, capacity=20), ReplayBuffer(spec_of(), 2, 100, length=3)
    replay.sample(1, np.random.default_rng(0))
    again.restore(replay.tensors())
    np.testing.assert_array_equal(*(own.sample(9, np.random.default_rng(1))[1]["reward"] for own in (replay, again)))
    again.add(np.arange(2), [np.zeros((2, 2))], first=True)
    rows = again.sample(500, np.random.default_rng(0))[1]
    assert set(rows["reward"][:-1][rows["last"][:-1]]) == {24, 1024}


def test_relabelling_sees_each_transition_and_no_other_pair():
    replay, _ = collected(lambda: Echo(3), 20, capacity=30)

    def rewarder(before, actions, after):
        assert (after[0][:, 0] == before[0][:, 0] + 1).all() and (after[0][:, 1] == actions[:, 0]).all()
        return 100 + after[0][:, 0]

    replay.relabel(rewarder)
    rows = {name: values[1:15] for name, values in replay.tensors().items()}
    assert rows["reward"].tolist() == np.where(rows["first"], 0, 100 + rows["obs.0"][:, 0]).tolist()


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("repeat", [1, 2])
def test_relabelling_while_collecting_equals_relabelling_afterwards(mode, repeat):
    def rewarder(before, actions, after):
        return 100 * before[0][:, 0] + 10 * actions[:, 0] + after[0][:, 0]

    env = SyncVectorEnv([lambda: Echo(5), lambda: Echo(1)], autoreset_mode=mode)
    replay, _ = collected(env, 14, repeat, rewarder=rewarder)
    while_collecting = replay.tensors()["reward"]
    replay.relabel(rewarder)
    assert while_collecting.tolist() == replay.tensors()["reward"].tolist() and while_collecting.max() > 400


@pytest.mark.parametrize("shape", [(64, 32, 3), (3, 64, 32), (64, 32)])
def test_images_are_averaged_down_whichever_axis_has_the_channels(shape):
    preprocessor = ObsPreprocessor(make_layout(spaces.Box(0, 255, shape, np.uint8), "observation"), 16)
    stripes = np.tile(np.uint8([[0, 200]]), (64, 16)) + np.uint8(np.arange(64) // 4)[:, None]
    image = stripes[..., None] if shape[-1] == 3 else stripes
    [kept] = preprocessor.shrink([np.broadcast_to(image, shape)[None]])
    assert kept.shape == (1, 16, 16, 3 if len(shape) == 3 else 1) and kept[0, :, 5, 0].tolist() == list(range(100, 116))
    assert preprocessor.unshrink([kept])[0].shape[1:] == tuple(3 if side == 3 else 16 for side in shape)
