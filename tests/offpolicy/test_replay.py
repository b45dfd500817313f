"""The replay buffer and n-step returns, against a plain list of what happened."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from offpolicy_runs import off_policy_spec

from offbeat import storage
from offbeat.offpolicy import replay as replay_module
from offbeat.offpolicy.experience import sample_transitions
from offbeat.offpolicy.replay import ReplayBuffer, Transitions
from offbeat.offpolicy.returns import RewardScale, n_step_returns
from offbeat.policies.preprocessing import Preprocessing
from offbeat.sampling.held_noise import HeldNoise

GAMMA = 0.5


def spec_with(frames):
    obs = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    return off_policy_spec(obs, spaces.Discrete(2), preprocessing=Preprocessing(frames=frames))


class World:
    """Random episodes in which every observation is a new number. It keeps each as lists."""

    def __init__(self, envs, rng):
        self.rng, self.count, self.episodes = rng, 0, []
        self.current = [self.new_episode() for _ in range(envs)]

    def new_obs(self):
        self.count += 1
        return float(self.count)

    def new_episode(self):
        self.episodes.append({"obs": [self.new_obs()], "rewards": [], "terminated": False})
        return self.episodes[-1]

    def step(self, env):
        episode, reward = self.current[env], float(self.rng.integers(1, 100))
        end = self.rng.choice(["", "terminated", "truncated", "unknown", "idle"], p=[0.7, 0.08, 0.08, 0.04, 0.1])
        obs = episode["obs"][-1]
        if end == "idle" and not episode["rewards"]:
            return -1.0, -1.0, 0.0, False, False, False, True
        next_obs, done = self.new_obs(), end in ("terminated", "truncated", "unknown")
        if end != "unknown":
            episode["obs"].append(next_obs)
            episode["rewards"].append(reward)
            episode["terminated"] = end == "terminated"
        if done:
            self.current[env] = self.new_episode()
        return obs, next_obs, reward, end == "terminated", done, True, end != "unknown"

    def transitions(self, length):
        steps = np.array([[self.step(env) for env in range(len(self.current))] for _ in range(length)])
        obs, next_obs, rewards, *flags = np.moveaxis(steps, 2, 0)
        terminated, done, valid, is_whole = (flag.astype(bool) for flag in flags)
        return Transitions(
            obs=[obs[..., None]],
            next_obs=[next_obs[..., None]],
            actions=-obs[..., None],
            rewards=rewards,
            terminated=terminated,
            done=done,
            valid=valid,
            is_whole=is_whole,
            extras=np.empty((*obs.shape, 0)),
            masks=np.dstack([obs % 3 == 0, obs > 0]),
            next_masks=np.dstack([next_obs % 3 == 0, next_obs > 0]),
        )

    def expected(self, n_step, frames):
        """By each transition's observation: its stack, return, discount and next stack."""
        table = {}
        for episode in self.episodes:
            obs, rewards = episode["obs"], episode["rewards"]
            stacks = [[obs[max(0, t - lag)] for lag in reversed(range(frames))] for t in range(len(obs))]
            for t in range(len(rewards)):
                end = min(t + n_step, len(rewards))
                total = sum(GAMMA**i * reward for i, reward in enumerate(rewards[t:end]))
                discount = 0.0 if episode["terminated"] and end == len(rewards) else GAMMA ** (end - t)
                table[obs[t]] = (stacks[t], total, discount, stacks[end])
        return table


def assert_samples_match(replay, world, n_step, frames, rng):
    sample, expected = sample_transitions(replay, 3000, n_step, GAMMA, None, rng), world.expected(n_step, frames)
    obs, next_obs = (leaves[0].reshape(-1, frames) for leaves in (sample.obs, sample.next_obs))
    rows = zip(obs.tolist(), sample.returns, sample.discounts, next_obs.tolist(), strict=True)
    assert all(row == expected[row[0][-1]] for row in rows)
    assert (sample.actions[:, 0] == -obs[:, -1]).all()
    assert (sample.masks[:, 0] == (obs[:, -1] % 3 == 0)).all()
    assert (sample.next_masks[:, 0] == (next_obs[:, -1] % 3 == 0)).all()
    return set(obs[:, -1]), expected.keys()


@given(
    seed=st.integers(0, 2**32),
    envs=st.integers(1, 3),
    capacity=st.sampled_from([16, 23, 1000]),
    n_step=st.integers(1, 5),
    frames=st.integers(1, 4),
)
def test_samples_are_what_happened(seed, envs, capacity, n_step, frames):
    rng = np.random.default_rng(seed)
    world, replay = World(envs, rng), ReplayBuffer(spec_with(frames), capacity, envs)
    for _ in range(12):
        replay.add(world.transitions(int(rng.integers(1, 6))))
        if rng.random() < 0.2:
            lost = int(rng.integers(envs))
            replay.abandon_episodes(np.array([lost]))
            world.current[lost] = world.new_episode()
    sampled, all_transitions = assert_samples_match(replay, world, n_step, frames, rng)
    assert max(all_transitions) in sampled
    if capacity == 1000:
        assert sampled == all_transitions


@pytest.mark.parametrize("capacity", [20, 1000])
def test_a_restored_buffer_ends_its_open_episodes_and_goes_on(capacity, tmp_path, monkeypatch):
    monkeypatch.setattr(replay_module, "_PIECE_BYTES", 56)
    rng = np.random.default_rng(0)
    world, (before, after) = World(2, rng), (ReplayBuffer(spec_with(2), capacity, 2) for _ in range(2))
    for _ in range(9):
        before.add(world.transitions(5))
    storage.save_tensors(tmp_path / "file", storage.with_prefix("replay.", before.tensors()), {})
    saved = storage.load_tensors(tmp_path / "file")[0]
    after.restore(saved, "replay.")
    assert not saved
    world.current = [world.new_episode() for _ in range(2)]
    after.add(world.transitions(3))
    sampled, all_transitions = assert_samples_match(after, world, 3, 2, rng)
    assert sampled == all_transitions if capacity == 1000 else 20 < len(sampled) < 40


def test_sampling_is_uniform_over_transitions():
    rng = np.random.default_rng(0)
    world, replay = World(3, rng), ReplayBuffer(spec_with(1), 100, 3)
    replay.add(world.transitions(20))
    counts = np.unique(replay.observations(*replay.sample_rows(200_000, rng))[0], return_counts=True)[1]
    assert np.abs(counts / counts.mean() - 1).max() < 0.08


def test_worked_n_step_returns():
    rewards, terminated = np.tile([1.0, 2.0, 4.0], (4, 1)), np.array([[0, 0, 0], [0, 1, 1], [0, 0, 1], [1, 0, 0]], bool)
    returns, discounts, lengths = n_step_returns(rewards, terminated, np.array([9, 3, 2, 3]), 0.5)
    assert (returns.tolist(), discounts.tolist(), lengths.tolist()) == (
        [3, 2, 2, 1],
        [1 / 8, 0, 1 / 4, 0],
        [3, 2, 2, 1],
    )


@pytest.mark.parametrize(("terminates", "largest"), [(True, 1.9), (False, 10.0)])
def test_the_reward_scale_covers_values_that_bootstrap_through_a_truncation(terminates, largest):
    scale = RewardScale(gamma=0.9)
    for _ in range(100):
        scale.update(-np.ones((2, 3)), np.tile([[False], [terminates]], 3))
    assert scale.largest_return == pytest.approx(largest)


def test_held_noise_lasts_by_the_zeta_distribution_across_rollouts():
    rng, noise = np.random.default_rng(0), HeldNoise(50, max_steps=4)
    held = np.concatenate([noise.hold(rng.standard_normal((3, 50, 2)), rng) for _ in range(700)])[:, :, 0]
    durations = np.concatenate([np.diff(np.flatnonzero(np.diff(column))) for column in held.T])
    assert np.bincount(durations)[1:] / len(durations) == pytest.approx(np.array([144, 36, 16, 9]) / 205, abs=0.01)
    assert held.std() == pytest.approx(1, abs=0.02)
