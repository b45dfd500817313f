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

from offbeat.policies import heads
from offbeat.policies.inputs import NetworkInputs
from offbeat.ppo.engine import ACTOR_STATS, Batch, Demonstrations, Descent, Plan, Reference
from offbeat.ppo.fused_engine import FusedEngine
from offbeat.ppo.torch_engine import TorchEngine

on_both_engines = pytest.mark.parametrize("engine", [FusedEngine, TorchEngine])
UNCLIPPED = Descent(1e-3, 1e9)


def make_spec(gaussians=2, choices=(3, 2), hidden=(5, 4), activation="tanh"):
    parts = [spaces.Box(-1, 1, (gaussians,))] * bool(gaussians) + [spaces.Discrete(n) for n in choices]
    return spec_of(spaces.Box(-1, 1, (3,)), spaces.Tuple(parts), hidden, activation)


def make_plan(rows, epochs=1, minibatches=1, **changes):
    order = np.random.default_rng(0).permuted(np.tile(np.arange(rows), (epochs, 1)), axis=1)
    return replace(Plan(order, minibatches, 0.2, 0.05, 0.5, math.inf, UNCLIPPED, UNCLIPPED), **changes)


def mlp(spec, weights, network, x):
    for layer in range(len(spec.hidden) + 1):
        x = x if layer == 0 else np.tanh(x) if spec.activation == "tanh" else x.clip(min=0)
        x = x @ weights[f"{network}.layers.{layer}.weight"].T + weights[f"{network}.layers.{layer}.bias"]
    return x


def make_batch(spec, weights, rng, rows=12, masked=True, held=True, shown=5):
    def floats(*shape, scale=1.0):
        return rng.normal(0, scale, shape).astype(np.float32)

    def play(count):
        features, masks = floats(count, 3), None
        if masked:
            masks = rng.random((count, spec.action.width - spec.action.n_continuous)) < 0.6
            masks[:, spec.action.choice_offsets[:-1] - spec.action.n_continuous] = True
        outputs, log_std = mlp(spec, weights, "actor", features), weights["actor.log_std"]
        actions = heads.choose(spec.action, outputs, log_std, masks, rng)
        return features, actions, masks, heads.log_prob(spec.action, outputs, log_std, actions, masks)

    features, actions, masks, logp = play(rows)
    batch = Batch(
        NetworkInputs(features),
        actions,
        logp + floats(rows, scale=0.3),
        floats(rows),
        floats(rows),
        abs(floats(rows)),
        masks,
    )
    if held:
        reference = Reference(floats(rows, spec.action.width), floats(spec.action.n_continuous, scale=0.3), 0.3)
        batch = replace(batch, reference=reference)
    if shown:
        features, actions, masks, _ = play(shown)
        batch = replace(
            batch, demonstrations=Demonstrations(NetworkInputs(features), actions, abs(floats(shown)), masks)
        )
    return batch


def updated(engine, spec, weights, batch, plan, optimiser_state=None):
    with closing(engine(spec, weights, optimiser_state)) as learner:
        return learner.update(batch, plan), learner.weights(), learner.optimiser_state()


def gradients(engine, spec, weights, batch):
    """After one step from rest, Adam's first moment is a tenth of the gradient."""
    statistics, _, state = updated(engine, spec, weights, batch, make_plan(len(batch.inputs)))
    return statistics, {name: 10 * state[f"first.{name}"] for name in weights}


def oracle_loss(spec, weights, batch, plan):
    """The contract's two losses, summed, in float64 from SciPy's distributions."""
    gaussians, cuts = spec.action.n_continuous, np.cumsum(spec.action.choice_sizes)[:-1]

    def law(outputs, log_std, masks):
        logits = np.where(masks, outputs[:, gaussians:], -np.inf)
        tables = [special.softmax(part, axis=1) for part in np.split(logits, cuts, axis=1)]
        return stats.norm(outputs[:, :gaussians], np.exp(log_std)), tables

    def live(rows):
        normal, tables = law(mlp(spec, weights, "actor", rows.inputs.features), weights["actor.log_std"], rows.masks)
        chosen = rows.actions[:, gaussians:].astype(int).T
        logp = sum(np.log(table[np.arange(len(table)), index]) for table, index in zip(tables, chosen, strict=True))
        return normal, tables, logp + normal.logpdf(rows.actions[:, :gaussians]).sum(axis=1)

    normal, tables, logp = live(batch)
    ratio = np.exp(logp - batch.logp_train)
    surrogate = np.minimum(ratio * batch.advantages, ratio.clip(0.8, 1.2) * batch.advantages)
    entropy = normal.entropy().sum(axis=1) + sum(stats.entropy(table, axis=1) for table in tables)
    anchor, anchor_tables = law(
        batch.reference.outputs.astype(float), batch.reference.log_std.astype(float), batch.masks
    )
    nodes, masses = np.polynomial.hermite_e.hermegauss(3)  # exact for the quadratic log-ratio
    points = anchor.mean() + anchor.std() * nodes[:, None, None]
    kl = np.tensordot(masses / masses.sum(), anchor.logpdf(points) - normal.logpdf(points), 1).sum(axis=1)
    kl += sum(stats.entropy(q, p, axis=1) for q, p in zip(anchor_tables, tables, strict=True))
    actor = np.mean(-batch.weights * surrogate - plan.entropy_coef * entropy + batch.reference.coef * kl)
    cloning = np.mean(-batch.demonstrations.weights * live(batch.demonstrations)[2])
    return (
        actor
        + cloning
        + plan.value_coef * np.mean((mlp(spec, weights, "critic", batch.inputs.features)[:, 0] - batch.targets) ** 2)
    )


@on_both_engines
@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_gradients_match_finite_differences(engine, activation):
    rng, spec = np.random.default_rng(1), make_spec(activation=activation)
    weights = random_weights(spec, rng)
    batch = make_batch(spec, weights, rng)
    statistics, found = gradients(engine, spec, weights, batch)
    assert 0 < statistics.actor[0, ACTOR_STATS.index("clip_fraction")] < 1

    for name, value in weights.items():
        direction = rng.normal(size=value.shape)
        exact = {key: array.astype(float) for key, array in weights.items()}
        ahead, behind = (
            oracle_loss(spec, exact | {name: value + h * direction}, batch, make_plan(12)) for h in (1e-6, -1e-6)
        )
        assert np.sum(found[name] * direction) == pytest.approx((ahead - behind) / 2e-6, rel=1e-3, abs=1e-5), name


@given(
    seed=st.integers(0, 10**6),
    head=st.tuples(st.integers(0, 3), st.lists(st.integers(1, 5), max_size=3)).filter(any),
    hidden=st.lists(st.integers(1, 20), max_size=3).map(tuple),
    activation=st.sampled_from(["tanh", "relu"]),
    extras=st.fixed_dictionaries(
        {
            "rows": st.integers(1, 40),
            "masked": st.booleans(),
            "held": st.booleans(),
            "shown": st.integers(0, 6),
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
    batch = make_batch(spec, start, rng, rows=23, shown=3)
    plan = make_plan(23, epochs=3, minibatches=4, actor=Descent(1e-3, 0.5), critic=Descent(3e-3, 0.2))
    ends = []
    for first, second in ((FusedEngine, FusedEngine), (FusedEngine, TorchEngine), (TorchEngine, FusedEngine)):
        _, weights, state = updated(first, spec, start, batch, plan)
        ends.append(updated(second, spec, weights, batch, plan, state)[1])
    for name in start:
        assert np.abs(ends[0][name] - start[name]).max() > 1e-3
        for other in ends[1:]:
            np.testing.assert_allclose(other[name], ends[0][name], atol=2e-5, err_msg=name)


def coin(logp_train, advantages):
    """A fair coin that came up 0 in every row."""
    spec, rows = make_spec(0, [2], hidden=()), len(advantages)
    weights = random_weights(spec, np.random.default_rng(0), scale=0)
    arrays = np.zeros((rows, 3)), np.zeros((rows, 1)), logp_train, advantages, np.full(rows, 3), np.ones(rows)
    return spec, weights, Batch(NetworkInputs(np.float32(arrays[0])), *map(np.float32, arrays[1:]))


@on_both_engines
def test_worked_losses(engine):
    # Ratios 2, 2, 1/2, 1/2 and 1: the surrogate takes 1.2, -2, 0.5, -0.8 and 1.
    spec, weights, batch = coin(np.log([0.25, 0.25, 1, 1, 0.5]), [1, -1, 1, -1, 1])
    statistics, found = gradients(engine, spec, weights, batch)
    assert statistics.actor[0, :4] == pytest.approx([0.1 / 5, math.log(2), 0.2, 0.8], abs=1e-6)
    assert statistics.critic[0, 0] == pytest.approx(9)
    # Only the unclipped -2, 0.5 and 1 pull, each through d logp / d logit = 1/2.
    assert found["actor.layers.0.bias"] == pytest.approx([0.05, -0.05], abs=1e-6)
    assert found["critic.layers.0.bias"] == pytest.approx([-3])


@on_both_engines
def test_the_log_ratio_is_clamped(engine):
    statistics, found = gradients(engine, *coin([-500.0], [-1]))
    assert statistics.actor[0, 0] == pytest.approx(math.exp(20), rel=1e-5)
    assert not found["actor.layers.0.bias"].any()


@on_both_engines
def test_the_kl_stop_judges_the_current_policy_and_spares_the_critic(engine):
    spec, weights, batch = coin(np.log([0.5]), [1])
    plan = make_plan(1, epochs=50, clip=10.0, entropy_coef=0.0, max_kl=0.03, actor=Descent(0.02, 1e9))
    statistics, after, state = updated(engine, spec, weights, batch, plan)
    kl = statistics.actor[:, ACTOR_STATS.index("kl")]
    assert kl[-2] <= 0.03 < kl[-1]
    assert kl.mean() < 0.03  # an average over the epochs would not have fired yet
    ratio = 2 * special.softmax(after["actor.layers.0.bias"])[0]
    assert kl[-1] == pytest.approx(ratio - 1 - math.log(ratio), rel=1e-3)
    assert (state["steps.actor"], state["steps.critic"]) == (len(kl) - 1, 50)


@on_both_engines
def test_minibatches_are_even_and_cover_each_row_once(engine):
    spec, weights, batch = coin(np.zeros(65), np.ones(65))
    batch = replace(batch, targets=np.float32(np.arange(65) == 7))
    statistics, *_ = updated(engine, spec, weights, batch, make_plan(65, minibatches=2, critic=Descent(0.0, 1.0)))
    smaller, larger = sorted(statistics.critic[:, 0])
    assert smaller == 0
    assert round(1 / larger) in (32, 33)


@on_both_engines
@pytest.mark.parametrize("frozen", ["actor", "critic"])
def test_either_network_can_be_frozen_and_each_is_clipped_alone(engine, frozen):
    rng, spec = np.random.default_rng(3), make_spec()
    weights, moving = random_weights(spec, rng), "critic" if frozen == "actor" else "actor"
    plan = make_plan(12, **{frozen: Descent(0.0, 1.0), moving: Descent(1e-3, 0.01)})
    _, after, state = updated(engine, spec, weights, make_batch(spec, weights, rng), plan)
    assert_same_weights(*({name: w[name] for name in spec.shapes(frozen)} for w in (weights, after)))
    norm = math.hypot(*(np.linalg.norm(10 * state[f"first.{name}"]) for name in spec.shapes(moving)))
    assert norm == pytest.approx(0.01, rel=1e-3)


@on_both_engines
def test_a_mask_over_1400_actions_is_stable(engine):
    rng, spec = np.random.default_rng(4), make_spec(0, [1400], hidden=())
    weights = random_weights(spec, rng, scale=30)
    masks = np.tile(np.arange(1400) < 2, (12, 1))
    batch = replace(make_batch(spec, weights, rng, shown=0), masks=masks, actions=np.zeros((12, 1), np.float32))
    statistics, found = gradients(engine, spec, weights, batch)
    assert np.isfinite(statistics.actor).all()
    assert statistics.actor[0, ACTOR_STATS.index("entropy")] <= math.log(2)
    assert not found["actor.layers.0.weight"][2:].any()


def test_the_compiled_tanh_is_good_to_float32():
    spec = spec_of(spaces.Box(-1, 1, (1,)), spaces.Discrete(2), hidden=(1,))
    weights = {
        name: value * 0 + name.endswith("weight")
        for name, value in random_weights(spec, np.random.default_rng(0)).items()
    }
    x = np.float32([*np.linspace(-12, 12, 100_001), 1e30, -1e30])[:, None]
    with closing(FusedEngine(spec, weights)) as engine:
        np.testing.assert_allclose(engine.outputs("critic", x), np.tanh(x.astype(float)), rtol=1e-6)
