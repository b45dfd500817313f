"""The fused engines' hand-derived gradients against autograd, and both against worked values."""

import contextlib
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same_weights, random_weights
from hypothesis import given
from hypothesis import strategies as st
from offpolicy_runs import config_of, off_policy_spec

from offbeat import storage
from offbeat.dqn import method as dqn
from offbeat.offpolicy import team
from offbeat.offpolicy.engine import Batches, UpdatePlan, initial_state
from offbeat.policies import squashed_gaussian
from offbeat.sac import method as sac
from offbeat.sac.torch_engine import project, sample_actions

METHODS = {"sac": sac, "dqn": dqn}
ENGINES = ("fused", "torch")
OBS = spaces.Box(-1, 1, (3,))
DISCRETE = [spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([5, 4, 4]), spaces.MultiBinary(7)]


def algo_of(spec):
    return "sac" if spec.action.n_continuous else "dqn"


def random_state(spec, rng):
    extra = {"log_temperature": np.float32([-1.5])} if algo_of(spec) == "sac" else {}
    targets = storage.with_prefix("target.", random_weights(spec, rng))
    return initial_state(random_weights(spec, rng) | extra) | targets


def random_batches(spec, rng, count, size, *, masked=False, imitates=False):
    layout, shape = spec.action, (count, size)

    def normal(*more):
        return rng.standard_normal((*shape, *more), np.float32)

    def actions():
        if layout.n_continuous:
            return np.tanh(normal(layout.width))
        return rng.integers(layout.choice_sizes, size=(*shape, len(layout.choice_sizes))).astype(np.float32)

    def masks(legal_actions):
        flags = rng.random((*shape, layout.options if masked else 0)) < 0.5
        if flags.size:
            np.put_along_axis(flags, legal_actions.astype(int) + layout.choice_offsets[:-1], True, axis=2)
        return flags

    starting = actions()
    return Batches(
        features=normal(3),
        next_features=normal(3),
        actions=actions(),
        returns=2 * normal(),
        discounts=rng.choice(np.float32([0, 0.9, 1]), shape),
        masks=masks(starting),
        next_masks=masks(actions()),
        starting_actions=starting if imitates else starting[:, :, :0].copy(),
        noise=normal(layout.n_continuous),
        next_noise=normal(layout.n_continuous),
        cost_returns=normal(int(spec.has_cost_critics)),
    )


def run(engine, spec, state, batches, plan, **settings):
    config = config_of(algo_of(spec), spec, engine=engine, batch_size=batches.returns.shape[1], **settings)
    make_engine = METHODS[algo_of(spec)].make_engine
    with contextlib.closing(make_engine(config, spec, state, plan.updates_before)) as made:
        return made.update(batches, plan), made.state()


def assert_engines_agree(spec, rng, size, plan, masked=False, **settings):
    """After one step at a learning rate of 0, Adam's first moment is a tenth of the gradient."""
    state = random_state(spec, rng)
    batches = random_batches(spec, rng, 1, size, masked=masked, imitates=plan.imitation_coef > 0)
    (fused_stats, fused), (torch_stats, autograd) = (run(e, spec, state, batches, plan, **settings) for e in ENGINES)
    np.testing.assert_allclose(fused_stats, torch_stats, rtol=1e-3, atol=1e-4)
    assert fused.keys() == autograd.keys()
    for name, expected in autograd.items():
        np.testing.assert_allclose(fused[name], expected, atol=2e-3 * np.abs(expected).max() + 1e-7, err_msg=name)
    assert all(np.abs(values).max() > 0 for name, values in autograd.items() if name.startswith("first."))


hidden_layers = st.lists(st.integers(6, 40), max_size=3).map(tuple)


@given(
    seed=st.integers(0, 2**32),
    dimensions=st.integers(1, 5),
    hidden=hidden_layers,
    critic_hidden=hidden_layers,
    atoms=st.integers(2, 60),
    size=st.integers(2, 33),
    pessimism=st.sampled_from([0.0, 0.3, 1.0]),
    coefs=st.sampled_from([(0.0, 1.0), (0.7, 1.0), (0.7, 0.0)]),
)
def test_sacs_losses_and_gradients_agree(seed, dimensions, hidden, critic_hidden, atoms, size, pessimism, coefs):
    spec = off_policy_spec(OBS, spaces.Box(-1, 1, (dimensions,)), hidden, critic_hidden=critic_hidden, atoms=atoms)
    assert_engines_agree(spec, np.random.default_rng(seed), size, UpdatePlan(0, 0.0, *coefs), pessimism=pessimism)


@given(seed=st.integers(0, 2**32), multiplier=st.sampled_from([0.1, 3.0]), size=st.integers(2, 33))
def test_sacs_gradients_agree_with_cost_critics_and_a_key_that_only_critics_see(seed, multiplier, size):
    obs = spaces.Dict(seen=spaces.Box(-1, 1, (2,)), secret=spaces.Box(-1, 1, (1,)))
    spec = off_policy_spec(obs, spaces.Box(-1, 1, (2,)), has_cost_critics=True, critic_keys=("secret",))
    assert_engines_agree(spec, np.random.default_rng(seed), size, UpdatePlan(0, 0.0, cost_multiplier=multiplier))


def test_the_engines_agree_without_an_entropy_bonus():
    spec = off_policy_spec(OBS, spaces.Box(-1, 1, (2,)), (8,))
    assert_engines_agree(spec, np.random.default_rng(0), 6, UpdatePlan(0, 0.0, 0.5, entropy_coef=0.0))


@given(
    seed=st.integers(0, 2**32),
    space=st.sampled_from(DISCRETE),
    hidden=hidden_layers,
    size=st.integers(2, 33),
    masked=st.booleans(),
    imitation_coef=st.sampled_from([0.0, 0.7]),
)
def test_dqns_losses_and_gradients_agree(seed, space, hidden, size, masked, imitation_coef):
    spec, plan = off_policy_spec(OBS, space, hidden), UpdatePlan(0, 0.0, imitation_coef)
    assert_engines_agree(spec, np.random.default_rng(seed), size, plan, masked)


SPECS = [off_policy_spec(OBS, space, (16, 16)) for space in (spaces.Box(-1, 1, (2,)), DISCRETE[2])]


@pytest.mark.parametrize("spec", SPECS, ids=algo_of)
def test_either_engine_goes_on_from_the_others_state(spec):
    rng = np.random.default_rng(0)
    state, first, second = random_state(spec, rng), random_batches(spec, rng, 3, 32), random_batches(spec, rng, 4, 32)
    results = []
    for one, other in (ENGINES, ENGINES[::-1]):
        halfway = run(one, spec, state, first, UpdatePlan(0, 1e-3), tau=0.3)[1]
        results.append(run(other, spec, halfway, second, UpdatePlan(3, 1e-3), tau=0.3))
    np.testing.assert_allclose(results[0][0], results[1][0], rtol=1e-3, atol=1e-4)
    for name, values in results[0][1].items():
        np.testing.assert_allclose(values, results[1][1][name], rtol=1e-3, atol=1e-4, err_msg=name)
    assert np.abs(results[0][1]["weights.actor.layers.0.weight"] - state["weights.actor.layers.0.weight"]).max() > 2e-3


@pytest.mark.parametrize("spec", SPECS, ids=algo_of)
def test_one_thread_gives_the_same_bits_as_two(spec, monkeypatch):
    rng, states = np.random.default_rng(0), []
    state, batches = random_state(spec, rng), random_batches(spec, rng, 300, 17)
    for cores in (1, 2):
        monkeypatch.setattr(team, "usable_cores", lambda cores=cores: cores)
        states.append(run("fused", spec, state, batches, UpdatePlan(0, 1e-3))[1])
    assert_same_weights(*states)


def constant_state(spec, biases):
    """Networks whose outputs are these biases, whatever their inputs."""
    weights = random_weights(spec, np.random.default_rng(0), scale=0)
    state = initial_state(weights | ({"log_temperature": np.log(np.float32([0.5]))} if spec.atoms else {}))
    return state | {f"{name}.layers.0.bias": np.float32(values) for name, values in biases.items()}


@pytest.mark.parametrize("engine", ENGINES)
def test_dqns_target_is_the_target_networks_value_of_the_best_legal_action(engine):
    spec = off_policy_spec(OBS, spaces.Discrete(3), ())
    # Q is (7, 4, 1) for the network, and (0, 1, 5) for its target.
    state = constant_state(spec, {"weights.actor": [6, 3, 0, 4], "target.actor": [0, 1, 5, 2]})
    batches = random_batches(spec, np.random.default_rng(0), 1, 2)._replace(
        actions=np.float32([[[2], [0]]]),
        returns=np.float32([[1, 3]]),
        discounts=np.float32([[0.5, 0]]),
        next_masks=np.array([[[False, True, True]] * 2]),
    )
    stats, _ = run(engine, spec, state, batches, UpdatePlan(0, 0.0))
    errors = np.array([1 - (1 + 0.5 * 1), 7 - 3])
    assert stats[0] == pytest.approx([np.mean(errors**2) / 2, 4, 0])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("pessimism", "next_value"), [(1.0, -1.0), (0.0, 0.5)])
def test_sacs_target_has_the_mean_of_the_soft_bellman_backup(engine, pessimism, next_value):
    spec = off_policy_spec(OBS, spaces.Box(-1, 1, (1,)), (), critic_hidden=(), atoms=11)
    sure_of = 50 * np.eye(11)  # the atoms are -5 to 5
    log_std_of_0 = math.atanh(1.5 / 3.5)
    biases = {"target.critic": sure_of[7], "target.second_critic": sure_of[4], "weights.actor": [0, log_std_of_0]}
    batches = random_batches(spec, np.random.default_rng(0), 1, 2)._replace(
        returns=np.float32([[0.3, 0.3]]), discounts=np.float32([[0.9, 0.9]]), next_noise=np.zeros((1, 2, 1), "f")
    )
    _, state = run(engine, spec, constant_state(spec, biases), batches, UpdatePlan(0, 0.0), pessimism=pessimism)
    # The gradient of the last bias is the critic's uniform distribution less the target's.
    target = 1 / 11 - 10 * state["first.critic.layers.0.bias"]
    logp_at_the_mean = -0.5 * math.log(2 * math.pi)
    assert target.sum() == pytest.approx(1, abs=1e-5)
    assert target @ np.arange(-5, 6) == pytest.approx(0.3 + 0.9 * (next_value - 0.5 * logp_at_the_mean), abs=1e-4)


def test_projection_of_worked_returns():
    projected = project(torch.tensor([[-9.0, 1.0, 5.0]]), torch.tensor([[0.2, 0.5, 0.3]]))  # atoms -5, 0 and 5
    assert projected[0].tolist() == pytest.approx([0.2, 0.4, 0.4])


def test_the_squashed_density_integrates_to_one_and_is_the_one_that_trains():
    outputs, grid = np.float32([[0.4, 0.2]]), np.linspace(-1, 1, 20_001)[1:-1, None]
    density = np.exp(squashed_gaussian.log_prob(outputs.repeat(len(grid), axis=0), grid))
    assert density.sum() * 1e-4 == pytest.approx(1, abs=1e-3)

    noise = np.float32([[-2], [0], [1.5]])
    actions, logp = sample_actions(torch.tensor(outputs).expand(3, 2), torch.tensor(noise))
    np.testing.assert_allclose(actions, squashed_gaussian.sample(outputs, noise), rtol=1e-5)
    np.testing.assert_allclose(logp, squashed_gaussian.log_prob(outputs, actions.numpy()), atol=1e-4)
