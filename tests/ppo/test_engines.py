"""Both engines against worked values and finite differences, and against each other."""

import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same_weights, random_weights, spec_of
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from offbeat.policies import distributions
from offbeat.policies.inputs import NetworkInputs
from offbeat.ppo.engine import ACTOR_STATS, Batch, Demonstrations, OptimiserSettings, Reference, UpdatePlan
from offbeat.ppo.fused_engine import FusedEngine
from offbeat.ppo.torch_engine import TorchEngine

on_both_engines = pytest.mark.parametrize("engine", [FusedEngine, TorchEngine])
ACTIVATIONS = {
    "tanh": np.tanh,
    "relu": lambda x: x.clip(min=0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x.clip(max=0))),
}
UNCLIPPED = OptimiserSettings(1e-3, 1e9)


def make_spec(gaussians=2, choices=(3, 2), hidden=(5, 4), activation="tanh"):
    parts = [spaces.Box(-1, 1, (gaussians,))] if gaussians else []
    parts += [spaces.Discrete(n) for n in choices]
    return spec_of(spaces.Box(-1, 1, (3,)), spaces.Tuple(parts), hidden, activation)


def make_plan(batch_size, epochs=1, n_minibatches=1, **changes):
    permutations = np.random.default_rng(0).permuted(np.tile(np.arange(batch_size), (epochs, 1)), axis=1)
    plan = UpdatePlan(
        permutations,
        n_minibatches,
        clip=0.2,
        entropy_coef=0.05,
        value_coef=0.5,
        max_kl=math.inf,
        actor=UNCLIPPED,
        critic=UNCLIPPED,
        bound_coef=0.7,
    )
    return replace(plan, **changes)


def mlp(spec, weights, network, x):
    for layer in range(len(spec.hidden) + 1):
        if layer:
            x = ACTIVATIONS[spec.activation](x)
        x = x @ weights[f"{network}.layers.{layer}.weight"].T + weights[f"{network}.layers.{layer}.bias"]
    return x


def make_batch(spec, weights, rng, batch_size=12, masked=True, with_reference=True, n_demos=5):
    def floats(*shape, scale=1.0):
        return rng.normal(0, scale, shape).astype(np.float32)

    def sample_actions(count):
        features, masks = floats(count, 3), None
        if masked:
            masks = rng.random((count, spec.action.width - spec.action.n_continuous)) < 0.6
            masks[:, spec.action.choice_offsets[:-1] - spec.action.n_continuous] = True
        outputs, log_std = mlp(spec, weights, "actor", features), weights["actor.log_std"]
        actions = distributions.select_actions(spec.action, outputs, log_std, masks, rng)
        return features, actions, masks, distributions.log_prob(spec.action, outputs, log_std, actions, masks)

    features, actions, masks, logp = sample_actions(batch_size)
    batch = Batch(
        inputs=NetworkInputs(features),
        actions=actions,
        logp_train=logp + floats(batch_size, scale=0.3),
        advantages=floats(batch_size),
        returns=floats(batch_size),
        importance_weights=abs(floats(batch_size)),
        masks=masks,
    )
    if with_reference:
        reference = Reference(floats(batch_size, spec.action.width), floats(spec.action.n_continuous, scale=0.3), 0.3)
        batch = replace(batch, reference=reference)
    if n_demos:
        features, actions, masks, _ = sample_actions(n_demos)
        batch = replace(
            batch, demonstrations=Demonstrations(NetworkInputs(features), actions, abs(floats(n_demos)), masks)
        )
    return batch


def run_update(engine, spec, weights, batch, plan, optimiser_state=None):
    with closing(engine(spec, weights, optimiser_state)) as instance:
        return instance.update(batch, plan), instance.weights(), instance.optimiser_state()


def gradients(engine, spec, weights, batch):
    """After one step from zero moments, Adam's first moment is a tenth of the gradient."""
    statistics, _, state = run_update(engine, spec, weights, batch, make_plan(len(batch.inputs)))
    return statistics, {name: 10 * state[f"first.{name}"] for name in weights}


def oracle_loss(spec, weights, batch, plan):
    """The two losses that `offbeat.ppo.engine` states, summed, in float64 from SciPy's distributions."""
    gaussians, cuts = spec.action.n_continuous, np.cumsum(spec.action.choice_sizes)[:-1]

    def distribution(outputs, log_std, masks):
        logits = np.where(masks, outputs[:, gaussians:], -np.inf)
        tables = [special.softmax(part, axis=1) for part in np.split(logits, cuts, axis=1)]
        return stats.norm(outputs[:, :gaussians], np.exp(log_std)), tables

    def current_policy(examples):
        normal, tables = distribution(
            mlp(spec, weights, "actor", examples.inputs.features), weights["actor.log_std"], examples.masks
        )
        chosen = examples.actions[:, gaussians:].astype(int).T
        logp = sum(np.log(table[np.arange(len(table)), index]) for table, index in zip(tables, chosen, strict=True))
        return normal, tables, logp + normal.logpdf(examples.actions[:, :gaussians]).sum(axis=1)

    normal, tables, logp = current_policy(batch)
    ratio = np.exp(logp - batch.logp_train)
    surrogate = np.minimum(ratio * batch.advantages, ratio.clip(0.8, 1.2) * batch.advantages)
    entropy = normal.entropy().sum(axis=1) + sum(stats.entropy(table, axis=1) for table in tables)
    reference, reference_tables = distribution(
        batch.reference.outputs.astype(float), batch.reference.log_std.astype(float), batch.masks
    )
    nodes, masses = np.polynomial.hermite_e.hermegauss(3)  # exact for the quadratic log-ratio
    points = reference.mean() + reference.std() * nodes[:, None, None]
    kl = np.tensordot(masses / masses.sum(), reference.logpdf(points) - normal.logpdf(points), 1).sum(axis=1)
    kl += sum(stats.entropy(q, p, axis=1) for q, p in zip(reference_tables, tables, strict=True))
    actor = np.mean(-batch.importance_weights * surrogate - plan.entropy_coef * entropy + batch.reference.coef * kl)
    actor += plan.bound_coef * np.mean(((abs(normal.mean()) - 1).clip(min=0) ** 2).sum(axis=1))
    cloning = np.mean(-batch.demonstrations.loss_weights * current_policy(batch.demonstrations)[2])
    return (
        actor
        + cloning
        + plan.value_coef * np.mean((mlp(spec, weights, "critic", batch.inputs.features)[:, 0] - batch.returns) ** 2)
    )


@on_both_engines
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("batch_size", [12, 510])  # with the demonstrations, the second takes three chunks
def test_gradients_match_finite_differences(engine, activation, batch_size):
    rng, spec = np.random.default_rng(1), make_spec(activation=activation)
    weights = random_weights(spec, rng)
    weights["actor.layers.2.bias"][0] = 1.2
    batch = make_batch(spec, weights, rng, batch_size)
    statistics, grads = gradients(engine, spec, weights, batch)
    assert statistics.actor[0, ACTOR_STATS.index("bound_loss")] > 0
    assert 0 < statistics.actor[0, ACTOR_STATS.index("clip_fraction")] < 1

    for name, value in weights.items():
        direction = rng.normal(size=value.shape)
        exact = {key: array.astype(float) for key, array in weights.items()}
        ahead, behind = (
            oracle_loss(spec, exact | {name: value + h * direction}, batch, make_plan(12)) for h in (1e-6, -1e-6)
        )
        assert np.sum(grads[name] * direction) == pytest.approx((ahead - behind) / 2e-6, rel=1e-3, abs=1e-5), name


@given(
    seed=st.integers(0, 10**6),
    head=st.tuples(st.integers(0, 3), st.lists(st.integers(1, 5), max_size=3)).filter(any),
    hidden=st.lists(st.integers(1, 20), max_size=3).map(tuple),
    activation=st.sampled_from(list(ACTIVATIONS)),
    extras=st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 40),
            "masked": st.booleans(),
            "with_reference": st.booleans(),
            "n_demos": st.integers(0, 6),
        }
    ),
)
def test_the_engines_have_equal_losses_and_gradients(seed, head, hidden, activation, extras):
    rng, spec = np.random.default_rng(seed), make_spec(*head, hidden, activation)
    weights = random_weights(spec, rng, scale=0.3)
    batch = make_batch(spec, weights, rng, **extras)
    fused_stats, fused = gradients(FusedEngine, spec, weights, batch)
    torch_stats, torch = gradients(TorchEngine, spec, weights, batch)
    np.testing.assert_allclose(np.hstack(fused_stats), np.hstack(torch_stats), rtol=1e-4, atol=1e-5)
    for name in weights:
        np.testing.assert_allclose(fused[name], torch[name], rtol=1e-3, atol=2e-5, err_msg=name)


def test_the_engines_agree_over_epochs_and_can_swap_optimisers():
    rng, spec = np.random.default_rng(2), make_spec()
    start = random_weights(spec, rng)
    batch = make_batch(spec, start, rng, batch_size=23, n_demos=3)
    plan = make_plan(
        23, epochs=3, n_minibatches=4, actor=OptimiserSettings(1e-3, 0.5), critic=OptimiserSettings(3e-3, 0.2)
    )
    final_weights = []
    for first, second in ((FusedEngine, FusedEngine), (FusedEngine, TorchEngine), (TorchEngine, FusedEngine)):
        _, weights, state = run_update(first, spec, start, batch, plan)
        final_weights.append(run_update(second, spec, weights, batch, plan, state)[1])
    for name in start:
        assert np.abs(final_weights[0][name] - start[name]).max() > 1e-3
        for other in final_weights[1:]:
            np.testing.assert_allclose(other[name], final_weights[0][name], atol=2e-5, err_msg=name)


def coin(logp_train, advantages):
    """A fair coin that came up 0 in every transition."""
    spec, batch_size = make_spec(0, [2], hidden=()), len(advantages)
    weights = random_weights(spec, np.random.default_rng(0), scale=0)
    batch = Batch(
        inputs=NetworkInputs(np.zeros((batch_size, 3), np.float32)),
        actions=np.zeros((batch_size, 1), np.float32),
        logp_train=np.float32(logp_train),
        advantages=np.float32(advantages),
        returns=np.full(batch_size, 3, np.float32),
        importance_weights=np.ones(batch_size, np.float32),
    )
    return spec, weights, batch


@on_both_engines
def test_worked_losses(engine):
    # Ratios 2, 2, 1/2, 1/2 and 1: the surrogate takes 1.2, -2, 0.5, -0.8 and 1.
    spec, weights, batch = coin(np.log([0.25, 0.25, 1, 1, 0.5]), [1, -1, 1, -1, 1])
    statistics, grads = gradients(engine, spec, weights, batch)
    assert statistics.actor[0, :4] == pytest.approx([0.1 / 5, math.log(2), 0.2, 0.8], abs=1e-6)
    assert statistics.critic[0, 0] == pytest.approx(9)
    # Only the unclipped -2, 0.5 and 1 pull, each through d logp / d logit = 1/2.
    assert grads["actor.layers.0.bias"] == pytest.approx([0.05, -0.05], abs=1e-6)
    assert grads["critic.layers.0.bias"] == pytest.approx([-3])


@on_both_engines
def test_the_log_ratio_is_clamped(engine):
    statistics, grads = gradients(engine, *coin([-500.0], [-1]))
    assert statistics.actor[0, 0] == pytest.approx(math.exp(20), rel=1e-5)
    assert not grads["actor.layers.0.bias"].any()


@on_both_engines
def test_early_stopping_uses_the_current_policys_kl_and_spares_the_critic(engine):
    spec, weights, batch = coin(np.log([0.5]), [1])
    plan = make_plan(1, epochs=50, clip=10.0, entropy_coef=0.0, max_kl=0.03, actor=OptimiserSettings(0.02, 1e9))
    statistics, after, state = run_update(engine, spec, weights, batch, plan)
    kl = statistics.actor[:, ACTOR_STATS.index("kl")]
    assert kl[-2] <= 0.03 < kl[-1]
    assert kl.mean() < 0.03  # an average over the epochs would not have fired yet
    ratio = 2 * special.softmax(after["actor.layers.0.bias"])[0]
    assert kl[-1] == pytest.approx(ratio - 1 - math.log(ratio), rel=1e-3)
    assert (state["steps.actor"], state["steps.critic"]) == (len(kl) - 1, 50)


@on_both_engines
@pytest.mark.parametrize(
    ("logp_train", "rates"),
    [
        (0.5, [0.003] * 4),  # no KL at all
        (0.48, [0.0045, 0.00675, 0.01, 0.01]),  # 0.0008
        (0.44, [0.003] * 4),  # 0.0085
        (0.4, [0.002, 0.002 / 1.5, 0.002 / 1.5**2, 0.002 / 1.5**3]),  # 0.027
    ],
)
def test_the_learning_rate_adapts_to_the_kl(engine, logp_train, rates):
    plan = make_plan(1, epochs=4, entropy_coef=0.0, desired_kl=0.01, actor=OptimiserSettings(0.003, 1e9))
    statistics, *_ = run_update(engine, *coin(np.log([logp_train]), [0]), plan)
    assert statistics.actor[:, ACTOR_STATS.index("learning_rate")] == pytest.approx(rates)


@on_both_engines
def test_minibatches_are_even_and_cover_each_transition_once(engine):
    spec, weights, batch = coin(np.zeros(65), np.ones(65))
    batch = replace(batch, returns=np.float32(np.arange(65) == 7))
    statistics, *_ = run_update(
        engine, spec, weights, batch, make_plan(65, n_minibatches=2, critic=OptimiserSettings(0.0, 1.0))
    )
    smaller, larger = sorted(statistics.critic[:, 0])
    assert smaller == 0
    assert round(1 / larger) in (32, 33)


@on_both_engines
@pytest.mark.parametrize("frozen", ["actor", "critic"])
def test_either_network_can_be_frozen_and_each_is_clipped_alone(engine, frozen):
    rng, spec = np.random.default_rng(3), make_spec()
    weights, moving = random_weights(spec, rng), "critic" if frozen == "actor" else "actor"
    plan = make_plan(12, **{frozen: OptimiserSettings(0.0, 1.0), moving: OptimiserSettings(1e-3, 0.01)})
    _, after, state = run_update(engine, spec, weights, make_batch(spec, weights, rng), plan)
    assert_same_weights(*({name: w[name] for name in spec.shapes(frozen)} for w in (weights, after)))
    norm = math.hypot(*(np.linalg.norm(10 * state[f"first.{name}"]) for name in spec.shapes(moving)))
    assert norm == pytest.approx(0.01, rel=1e-3)


@on_both_engines
def test_a_mask_over_1400_actions_is_stable(engine):
    rng, spec = np.random.default_rng(4), make_spec(0, [1400], hidden=())
    weights = random_weights(spec, rng, scale=30)
    masks = np.tile(np.arange(1400) < 2, (12, 1))
    batch = replace(make_batch(spec, weights, rng, n_demos=0), masks=masks, actions=np.zeros((12, 1), np.float32))
    statistics, grads = gradients(engine, spec, weights, batch)
    assert np.isfinite(statistics.actor).all()
    assert statistics.actor[0, ACTOR_STATS.index("entropy")] <= math.log(2)
    assert not grads["actor.layers.0.weight"][2:].any()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_compiled_activations_are_good_to_float32(activation):
    spec = spec_of(spaces.Box(-1, 1, (1,)), spaces.Discrete(2), (1,), activation)
    weights = {
        name: value * 0 + name.endswith("weight")
        for name, value in random_weights(spec, np.random.default_rng(0)).items()
    }
    x = np.float32([*np.linspace(-20, 20, 100_001), 1e30, -1e30])[:, None]
    with closing(FusedEngine(spec, weights)) as engine:
        np.testing.assert_allclose(engine.outputs("critic", x), ACTIVATIONS[activation](x.astype(float)), rtol=1e-6)
