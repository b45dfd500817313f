"""Stored steps line up with what really happened. A shift by one would leave every loss looking healthy."""

import contextlib

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toys import Toy

from offbeat.dreamer.actor_critic import Actor
from offbeat.dreamer.collector import Collector
from offbeat.dreamer.policy import Agent
from offbeat.dreamer.replay import Frontier, ReplayBuffer
from offbeat.dreamer.spec import SIZES, AgentSpec
from offbeat.dreamer.world_model import WorldModel
from offbeat.envs.layout import make_layout
from offbeat.envs.sources import make_env_source
from offbeat.sampling.stepping import StepperSpec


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


def make_spec(repeat=1):
    layouts = make_layout(Echo.observation_space, "observation"), make_layout(Echo.action_space, "action")
    return AgentSpec(*layouts, SIZES["nano"], action_repeat=repeat)


def collect(env, env_steps, repeat=1, capacity=200, reward_function=None):
    spec = make_spec(repeat)
    world, replay = WorldModel(spec), ReplayBuffer(spec, 2, capacity, batch_length=3)
    stepper = StepperSpec(make_env_source(env), 0, range(2), spec.preprocessor.to_stored)
    with contextlib.closing(stepper.start()) as sampler:
        agent, summaries = Agent(spec, world.encoder, world.rssm, Actor(spec)), []
        collector = Collector(sampler, agent, replay, np.random.default_rng(0), reward_function=reward_function)
        for step in range(env_steps):
            collector.send_actions(step)
            summaries.append(collector.receive(contextlib.nullcontext()))
        return replay, summaries


def numbered_replay(length, capacity):
    """Each step's reward is its position, plus 1000 in the second environment."""
    replay = ReplayBuffer(make_spec(), 2, capacity, batch_length=3)
    for position in range(length):
        replay.add(np.arange(2), [np.zeros((2, 2))], reward=np.array([position, 1000 + position]), first=position == 0)
    return replay


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize(
    ("repeat", "steps", "rewards"), [(1, [0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5]), (2, [0, 2, 4, 5], [0, 3, 7, 5])]
)
def test_an_episode_is_its_decisions_and_a_final_step(mode, terminates, repeat, steps, rewards):
    makers = [lambda length=length: Echo(length, terminates) for length in (5, 3)]
    replay, summaries = collect(SyncVectorEnv(makers, autoreset_mode=mode) if mode else makers[0], 12, repeat)
    stored = {name: values[: 2 * len(steps)] for name, values in replay.state_dict().items()}
    ends = [0] * (len(steps) - 1) + [1]
    assert stored["obs.0"][:, 0].tolist() == 2 * steps and stored["reward"].tolist() == 2 * rewards
    assert stored["first"].tolist() == 2 * ends[::-1] and stored["last"].tolist() == 2 * ends
    assert stored["terminal"].tolist() == [end and terminates for end in 2 * ends]
    continues = ~stored["last"][:-1]
    assert stored["action"][:-1, 0][continues].tolist() == stored["obs.0"][1:, 1][continues].tolist()
    assert not stored["action"][stored["last"]].any()
    assert (15, 5) in [episode[:2] for summary in summaries for episode in summary.episodes]


def test_the_online_queue_comes_first_and_the_rest_are_uniform_over_what_is_stored():
    replay, rng = numbered_replay(25, capacity=20), np.random.default_rng(0)
    assert sorted(replay.sample(6, rng)[1]["reward"][0]) == [15, 18, 21, 1015, 1018, 1021]
    rewards = replay.sample(14_000, rng)[1]["reward"]
    starts, counts = np.unique(rewards[0], return_counts=True)
    assert (np.diff(rewards, axis=0) == 1).all() and len(replay) == 20
    assert starts.tolist() == [*range(15, 22), *range(1015, 1022)] and counts == pytest.approx(1000, rel=0.12)


def test_frontier_sequences_end_at_the_novel_step():
    replay, rng = numbered_replay(200, capacity=400), np.random.default_rng(0)
    indices, sequences = replay.sample(2000, rng)
    replay.write_back(indices, {"novelty": np.where(sequences["reward"][1:] == 1077, 0.05, 0.001)})
    ends = replay.sample(40, rng, Frontier(10, novelty_exponent=4))[1]["reward"][-1]
    assert (ends[30:] == 1077).all() and len(set(ends[:30])) > 20


def test_half_of_the_frontier_is_drawn_by_the_reward_above_the_usual_one():
    replay, rng = ReplayBuffer(make_spec(), 1, 400, batch_length=3), np.random.default_rng(0)
    for position in range(400):
        reward = {100: -4, 200: -2, 250: -90}.get(position, -5)
        replay.add(np.arange(1), [np.float32([[position, 0]])], reward=reward, novelty=position == 300)
    replay.sample(200, rng)  # which empties the online queue
    ends = np.concatenate([replay.sample(50, rng, Frontier(50, 1, True))[1]["obs.0"][-1, :, 0] for _ in range(100)])
    positions, counts = np.unique(ends, return_counts=True)
    assert positions.tolist() == [100, 200, 300] and counts / 5000 == pytest.approx([0.125, 0.375, 0.5], abs=0.03)


def test_a_sample_is_a_copy_and_only_new_model_states_are_written_back():
    replay = numbered_replay(4, capacity=8)
    indices, sequences = replay.sample(2, np.random.default_rng(0))
    for values in sequences.values():
        values[...] = 1
    replay.write_back(indices, {"h": np.full((3, 2, 32), 0.5), "z": np.full((3, 2, 4), 3)})
    saved = replay.state_dict()
    assert saved["reward"][:4].tolist() == [0, 1, 2, 3] and not saved["last"].any()
    assert saved["h"][:4, 0].tolist() == [0, 0.5, 0.5, 0.5] and saved["z"][:4, 0].tolist() == [0, 3, 3, 3]


def test_a_restored_buffer_samples_alike_and_ends_the_episode_that_was_cut():
    replay, restored = numbered_replay(25, capacity=20), ReplayBuffer(make_spec(), 2, 100, batch_length=3)
    replay.sample(1, np.random.default_rng(0))
    restored.load_state_dict(replay.state_dict())
    _, expected = replay.sample(9, np.random.default_rng(1))
    _, actual = restored.sample(9, np.random.default_rng(1))
    np.testing.assert_array_equal(actual["reward"], expected["reward"])

    restored.add(np.arange(2), [np.zeros((2, 2))], first=True)
    sequences = restored.sample(500, np.random.default_rng(0))[1]
    assert set(sequences["reward"][:-1][sequences["last"][:-1]]) == {24, 1024}


def test_relabelling_sees_each_transition_and_no_other_pair():
    replay, _ = collect(lambda: Echo(3), 20, capacity=30)

    def reward_function(obs, actions, next_obs):
        assert (next_obs[0][:, 0] == obs[0][:, 0] + 1).all() and (next_obs[0][:, 1] == actions[:, 0]).all()
        return 100 + next_obs[0][:, 0]

    replay.relabel(reward_function)
    stored = {name: values[1:15] for name, values in replay.state_dict().items()}
    assert stored["reward"].tolist() == np.where(stored["first"], 0, 100 + stored["obs.0"][:, 0]).tolist()


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("repeat", [1, 2])
def test_relabelling_while_collecting_equals_relabelling_afterwards(mode, repeat):
    def reward_function(obs, actions, next_obs):
        return 100 * obs[0][:, 0] + 10 * actions[:, 0] + next_obs[0][:, 0]

    env = SyncVectorEnv([lambda: Echo(5), lambda: Echo(1)], autoreset_mode=mode)
    replay, _ = collect(env, 14, repeat, reward_function=reward_function)
    while_collecting = replay.state_dict()["reward"]
    replay.relabel(reward_function)
    assert while_collecting.tolist() == replay.state_dict()["reward"].tolist() and while_collecting.max() > 400
