"""GAE and running returns, against worked values and their definitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import offbeat
from offbeat.ppo.advantages import time_baseline, value_offset
from offbeat.sampling.scans import running_returns

REWARDS, VALUES, NEXT_VALUES = [1, 2, 3], [4, 2, 6], [2, 10, 8]
NEVER, MIDDLE = [False] * 3, [False, True, False]


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [
        # With gamma = lam = 1/2, the deltas are -2, 5 (0 if that step terminates) and 1.
        (NEVER, NEVER, [-0.6875, 5.25, 1]),
        (NEVER, MIDDLE, [-0.75, 5, 1]),
        (MIDDLE, NEVER, [-2, 0, 1]),
        (MIDDLE, MIDDLE, [-2, 0, 1]),
    ],
)
def test_worked_values(terminated, truncated, expected):
    advantages, returns = offbeat.ppo.gae(REWARDS, VALUES, NEXT_VALUES, terminated, truncated, gamma=0.5, lam=0.5)
    assert advantages.tolist() == expected
    assert (returns - VALUES).tolist() == expected


@given(seed=st.integers(0, 10**6), length=st.integers(1, 40), gamma=st.floats(0, 1), lam=st.floats(0, 1))
def test_returns_are_the_lambda_mixture_of_n_step_returns(seed, length, gamma, lam):
    rng = np.random.default_rng(seed)
    rewards, values, next_values = rng.normal(size=(3, length, 2))
    terminated, truncated = rng.random((2, length, 2)) < 0.1
    done = terminated | truncated
    next_values[:-1] = np.where(done[:-1], next_values[:-1], values[1:])
    _, returns = offbeat.ppo.gae(rewards, values, next_values, terminated, truncated, gamma, lam)

    for start, env in np.ndindex(length, 2):
        n_step = []
        for t in range(start, length):
            discounted_rewards = sum(gamma ** (k - start) * rewards[k, env] for k in range(start, t + 1))
            n_step.append(
                discounted_rewards + gamma ** (t + 1 - start) * next_values[t, env] * (not terminated[t, env])
            )
            if done[t, env]:
                break
        weights = [(1 - lam) * lam**n for n in range(len(n_step) - 1)] + [lam ** (len(n_step) - 1)]
        assert returns[start, env] == pytest.approx(np.dot(weights, n_step), abs=1e-9)


def test_the_value_after_a_termination_is_never_read():
    assert offbeat.ppo.gae([1], [0], [np.nan], [True], [False])[0].tolist() == [1]


def test_unequal_shapes_are_refused():
    with pytest.raises(ValueError, match="one shape"):
        offbeat.ppo.gae([1, 2], [1, 2, 3], [1, 2], [0, 0], [0, 0])


def test_running_returns_carry_over_and_restart():
    done = np.array([[False], [True], [False], [False]])
    returns = running_returns(np.ones((4, 1)), done, initial=np.array([4.0]), gamma=0.5)
    assert returns.ravel().tolist() == [3, 2.5, 1, 1.5]


def test_the_value_offset_takes_a_constant_critic_to_the_true_level():
    """With rewards that average 2, every value is 2 / (1 - 0.9)."""
    values = np.full(4, 7.0)
    assert 7 + value_offset(np.array([1.0, 3, 0, 4]), values, values, gamma=0.9) == pytest.approx(20)
    assert value_offset(np.ones(4), values, values, gamma=1.0) == 0


def test_the_time_baseline_is_each_steps_mean_over_its_transitions_less_the_overall_mean():
    advantages, valid = np.array([[1.0, 3], [8, 100], [0, 3]]), np.array([[1, 1], [1, 0], [1, 1]], bool)
    assert time_baseline(advantages, valid).ravel().tolist() == [-1, 5, -1.5]
