"""The ensemble over states, against visit counts and against a Gaussian process's exact variance."""

import numpy as np
import pytest
from gymnasium import spaces

from offbeat.envs.layout import make_layout
from offbeat.exploration.bonus import BONUS_COEF, optimistic_bonus
from offbeat.exploration.ensemble import StateEnsemble, StateTransitions, action_vectors

TWO_OPTIONS, THROTTLE = make_layout(spaces.Discrete(2), "action"), make_layout(spaces.Box(-1, 1, (1,)), "action")


@pytest.fixture
def many_members(monkeypatch):
    monkeypatch.setattr("offbeat.exploration.ensemble.MEMBERS", 4000)


def fitted(transitions, action, counts=None):
    """An ensemble that has been shown the first so many transitions, for each of `counts` in turn."""
    ensemble = StateEnsemble(transitions.states.shape[1], action, np.random.default_rng(0))
    for count in counts or [len(transitions.states)]:

        def find(since, count=count):
            rows = np.arange(np.sum(since), count)
            return 0 * rows, rows

        ensemble.update(
            np.array([count]), find, lambda _, rows: StateTransitions(*(part[rows] for part in transitions))
        )
    return ensemble


def random_walk(steps, rng):
    """Two numbers that drift about 0, and whose next values follow from them."""
    states = np.zeros((steps + 1, 2))
    for t, kick in enumerate(rng.normal(size=(steps, 2))):
        states[t + 1] = 0.98 * states[t] + 0.2 * kick
    return StateTransitions(states[:-1], np.zeros((steps, 1), np.float32), states[1:])


def test_in_a_table_the_disagreement_is_one_over_one_more_than_the_visits(many_members):
    visits = np.array([[0, 1], [3, 0], [9, 99], [30, 30], [0, 0]])
    pairs = np.argwhere(visits >= 0).repeat(visits.ravel(), axis=0)
    states = np.eye(5)[pairs[:, 0]]
    ensemble = fitted(StateTransitions(states, action_vectors(TWO_OPTIONS, pairs[:, 1:]), states), TWO_OPTIONS)
    np.testing.assert_allclose(ensemble.disagreement(np.eye(5)), 1 / (1 + visits), rtol=0.12)
    taken = ensemble.of_actions(ensemble.disagreement(np.eye(5)), np.eye(2)[[1, 0, 0, 1, 0]])
    np.testing.assert_allclose(taken, [1 / 2, 1 / 4, 1 / 10, 1 / 31, 1], rtol=0.12)


@pytest.mark.parametrize("counts", [[900], [750, 830, 900]], ids=["at once", "in parts"])
def test_the_members_variance_is_the_gaussian_processes(many_members, counts):
    rng = np.random.default_rng(0)
    transitions, queries = random_walk(900, rng), rng.normal(scale=2, size=(50, 2))
    ensemble = fitted(transitions, THROTTLE, counts)
    seen, asked = (ensemble._features(states).astype(float) for states in (transitions.states, queries))
    covariances = seen @ asked.T
    expected = 1 - (covariances * np.linalg.solve(seen @ seen.T + np.eye(900), covariances)).sum(axis=0)
    assert expected.max() > 10 * expected.min()
    np.testing.assert_allclose(ensemble.disagreement(queries)[:, 0], expected, rtol=0.1)


@pytest.mark.parametrize(("scale", "offset"), [([1e-9, 1e9], [0, 0]), ([1e-3, 1], [1e6, -300])])
def test_the_disagreement_does_not_depend_on_units(scale, offset):
    rng = np.random.default_rng(0)
    plain, queries = random_walk(500, rng), rng.normal(size=(50, 2))
    scaled = StateTransitions(plain.states * scale + offset, plain.actions, plain.next_states * scale + offset)
    np.testing.assert_allclose(
        fitted(scaled, THROTTLE).disagreement(queries * scale + offset),
        fitted(plain, THROTTLE).disagreement(queries),
        rtol=1e-2,
    )


def test_noise_in_the_observation_neither_looks_new_nor_hides_what_is():
    rng = np.random.default_rng(0)
    walk, noise = random_walk(3000, rng), rng.normal(scale=100, size=(3001, 10))
    noisy = StateTransitions(
        np.hstack([walk.states, noise[:-1]]), walk.actions, np.hstack([walk.next_states, noise[1:]])
    )
    ensemble, fresh_noise = fitted(noisy, THROTTLE), rng.normal(scale=100, size=(20, 10))
    assert ensemble.disagreement(np.hstack([np.zeros((20, 2)), fresh_noise])).max() < 0.05
    assert ensemble.disagreement(np.hstack([np.full((20, 2), 6), fresh_noise])).min() > 0.4


def test_a_rare_state_is_remembered_in_a_buffer_so_large_that_its_units_come_from_a_sample(monkeypatch, many_members):
    monkeypatch.setattr("offbeat.exploration.ensemble._MAX_NUMBERS_FOR_UNITS", 200)
    transitions = random_walk(9000, np.random.default_rng(0))
    transitions.states[5000:5009] = 8
    assert fitted(transitions, THROTTLE).disagreement(np.full((1, 2), 8)).item() == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("gamma", [0.9, 0.97])
def test_an_untried_action_is_worth_as_much_as_any_loop_and_no_ending_is_paid_for(gamma):
    disagreement = np.linspace(0, 1, 11)
    bonus = optimistic_bonus(disagreement, gamma)
    loop_values = bonus / (1 - gamma * (1 - disagreement))
    np.testing.assert_allclose(loop_values, BONUS_COEF * disagreement / (1 - gamma))
    assert bonus[-1] == pytest.approx(loop_values.max())  # even if it ends the episode
    assert (bonus >= 0).all() and (bonus <= loop_values + 1e-9).all()
