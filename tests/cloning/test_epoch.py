"""`train_epoch`, against gradients computed by hand."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from offbeat.cloning import train_epoch


class TabularActor(torch.nn.Module):
    """A row of logits for each facing. It records the ids of each forward pass."""

    def __init__(self, facings=1, actions=2, dtype=torch.float64):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(facings, actions, dtype=dtype))
        self.calls = []

    def forward(self, ids, facing):
        assert self.training and isinstance(ids, list) and isinstance(facing, list)
        self.calls.append(ids)
        return self.logits[facing].log_softmax(dim=1)


def row(target=0, weight=1.0, ids=(1,), facing=0, **overrides):
    return {"ids": list(ids), "facing": facing, "target": target, "weight": weight, "split": "train", **overrides}


def run_epoch(actor, rows, learning_rate=1.0, seed=0, **settings):
    optimiser = torch.optim.SGD(actor.parameters(), lr=learning_rate)
    return train_epoch(actor, rows, optimiser, random.Random(seed), **({"max_grad_norm": math.inf} | settings))


@pytest.mark.parametrize(("denominator", "divisor"), [("effective_batch", 8), ("actual_batch", 2)])
def test_one_step_matches_a_hand_computed_gradient(denominator, divisor):
    # At even odds each row's loss is log 2, and its gradient in the target's logit -1/2.
    actor = TabularActor().eval()
    [step] = run_epoch(actor, [row(0, 3.0), row(1, 1.0)], effective_batch=8, loss_denominator=denominator)
    assert step == pytest.approx(
        {"examples": 2, "weighted_ce": 4 * math.log(2) / divisor, "gradient_norm": math.sqrt(2) / divisor}
    )
    assert actor.logits[0].tolist() == pytest.approx([1 / divisor, -1 / divisor])


def test_a_weight_counts_in_a_batch_of_one():
    light, heavy = (run_epoch(TabularActor(), [row(weight=weight)], effective_batch=1)[0] for weight in (0.5, 2.0))
    assert heavy["gradient_norm"] == pytest.approx(4 * light["gradient_norm"])


def test_clipping_comes_once_after_accumulation():
    actor = TabularActor()
    rows = [row(0, 100.0), row(1, 60.0)]  # clipped one by one, they would cancel
    [step] = run_epoch(actor, rows, effective_batch=2, microbatch=1, max_grad_norm=0.5)
    assert step["gradient_norm"] == pytest.approx(10 * math.sqrt(2))
    assert actor.logits.norm().item() == pytest.approx(0.5) and actor.logits[0, 0] > 0


@given(st.integers(1, 40), st.integers(1, 12), st.integers(0, 99), st.sampled_from(["effective_batch", "actual_batch"]))
def test_every_row_is_visited_once_and_the_microbatch_changes_nothing(n_rows, batch_size, seed, denominator):
    rng = random.Random(seed)
    rows = [row(rng.randrange(3), rng.random(), [n] * rng.randint(1, 9), rng.randrange(2)) for n in range(n_rows)]
    untouched, results = copy.deepcopy(rows), []
    for microbatch in {1, rng.randint(1, batch_size), batch_size}:
        actor = TabularActor(2, 3)
        steps = run_epoch(
            actor, rows, 0.5, seed, effective_batch=batch_size, microbatch=microbatch, loss_denominator=denominator
        )
        assert sorted(ids[0] for call in actor.calls for ids in call) == list(range(n_rows))
        assert max(map(len, actor.calls)) <= microbatch
        full_batches, remainder = divmod(n_rows, batch_size)
        short_batch = [remainder] if remainder else []
        assert sorted(step["examples"] for step in steps) == short_batch + [batch_size] * full_batches
        results.append(np.append(actor.logits.detach().numpy(), [step["weighted_ce"] for step in steps]))
    np.testing.assert_allclose(results, [results[0]] * len(results), atol=1e-12)
    assert rows == untouched


def test_similar_lengths_share_a_batch_and_membership_varies():
    rows, actor, rng = [row(ids=range(length)) for length in range(1, 201)], TabularActor(), random.Random(0)
    for _ in range(2):
        train_epoch(actor, rows, torch.optim.SGD(actor.parameters(), lr=0), rng, effective_batch=10, microbatch=10)
    batches = [frozenset(map(len, call)) for call in actor.calls]
    assert sum(10 * max(batch) for batch in batches) < 1.25 * sum(map(sum, batches))  # at random it would be 1.8
    assert len(set(batches)) > 35
    assert [max(batch) for batch in batches[:20]] != sorted(max(batch) for batch in batches[:20])


@pytest.mark.parametrize(
    ("last_row", "settings", "message"),
    [
        (row(), {"microbatch": 0}, "microbatch"),
        (row(), {"microbatch": 3}, "microbatch"),
        (row(), {"effective_batch": 0}, "effective_batch"),
        (row(), {"loss_denominator": "weights"}, "loss_denominator"),
        (row(), {"max_grad_norm": math.nan}, "max_grad_norm"),
        (row(split="validation"), {}, "Row 9 has the split 'validation'"),
        ({"ids": [1], "facing": 0, "target": 0, "weight": 1}, {}, "Row 9 has no 'split'"),
        (row(target=-1), {}, "Row 9 has the target -1"),
        *((row(weight=weight), {}, "Row 9 has the weight") for weight in (-0.1, math.nan, math.inf)),
    ],
)
def test_bad_input_is_refused_before_any_update(last_row, settings, message):
    actor = TabularActor()
    with pytest.raises(ValueError, match=message):
        run_epoch(actor, [row()] * 9 + [last_row], **({"effective_batch": 2} | settings))
    assert not actor.calls


def test_no_rows_or_no_trainable_parameter_is_refused():
    with pytest.raises(ValueError, match="no rows"):
        run_epoch(TabularActor(), [])
    with pytest.raises(ValueError, match="no trainable parameter"):
        run_epoch(TabularActor().requires_grad_(False), [row()])


@pytest.mark.parametrize("quantity", ["loss", "gradient", "parameter"])
def test_a_non_finite_number_leaves_the_last_finite_weights(quantity):
    actor, logits_by_step = TabularActor(), []
    actor.register_buffer("running", torch.zeros(1))
    optimiser = torch.optim.SGD(actor.parameters(), lr=0.1)

    def spoil_the_third_step(_module, _inputs, logp):
        logits_by_step.append(actor.logits.detach().clone())
        if len(logits_by_step) < 3:
            return logp
        if quantity == "gradient":
            logp.register_hook(lambda gradient: gradient * math.inf)
        elif quantity == "parameter":
            optimiser.param_groups[0]["lr"] = math.inf
        actor.running += math.nan
        return logp * math.nan if quantity == "loss" else logp

    actor.register_forward_hook(spoil_the_third_step)
    with pytest.raises(ValueError, match=f"{quantity}.* not finite"):
        train_epoch(actor, [row()] * 5, optimiser, random.Random(0), effective_batch=1)
    assert logits_by_step[2].any() and torch.equal(actor.logits, logits_by_step[2]) and actor.running == 0


def test_a_row_of_weight_zero_may_have_an_infinite_loss():
    actor = TabularActor(actions=3)
    actor.register_forward_hook(lambda *call: call[2].masked_fill(torch.tensor([False, False, True]), -math.inf))
    [step] = run_epoch(actor, [row(0), row(2, 0.0)], effective_batch=2, microbatch=2)
    assert step["weighted_ce"] == pytest.approx(math.log(3) / 2)


def test_frozen_parameters_and_stale_gradients_stay_out():
    actor = TabularActor()
    actor.frozen = torch.nn.Parameter(torch.ones(3), requires_grad=False)
    actor.logits.grad = torch.full_like(actor.logits, 1e6)
    with torch.no_grad():
        [step] = run_epoch(actor, [row()], effective_batch=1)
    assert step["gradient_norm"] == pytest.approx(math.sqrt(0.5)) and actor.frozen.tolist() == [1, 1, 1]


def test_half_precision_is_summed_in_float32():
    [step] = run_epoch(TabularActor(dtype=torch.bfloat16), [row(weight=1.001)] * 3, effective_batch=3, microbatch=3)
    assert step["weighted_ce"] == pytest.approx(1.001 * torch.tensor(math.log(2)).bfloat16().item(), rel=1e-6)


def test_it_learns_the_weighted_frequencies():
    actor, rng = TabularActor(), random.Random(0)
    optimiser = torch.optim.SGD(actor.parameters(), lr=1.0)
    for _ in range(60):
        train_epoch(actor, [row(0, 3.0), row(1, 0.5), row(1, 0.5)], optimiser, rng, effective_batch=3)
    assert actor.logits.softmax(dim=1)[0].tolist() == pytest.approx([0.75, 0.25], abs=1e-4)


def test_sparse_gradients_and_lazy_layers_are_clipped():
    class Actor(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = torch.nn.Embedding(5, 3, sparse=True), torch.nn.LazyLinear(2)

        def forward(self, ids, facing):
            return self.head(self.words(torch.tensor(ids)).sum(dim=1)).log_softmax(dim=1)

    actor = Actor()
    run_epoch(actor, [row(ids=(1, 1))], learning_rate=0)
    before = torch.nn.utils.parameters_to_vector(actor.parameters()).detach()
    run_epoch(actor, [row(weight=1e3, ids=(1, 1)), row(1, ids=(1, 2))], max_grad_norm=0.01)
    after = torch.nn.utils.parameters_to_vector(actor.parameters())
    assert (after - before).norm().item() == pytest.approx(0.01, rel=1e-3)


def test_an_out_of_range_target_is_refused_before_any_update():
    actor = TabularActor()
    with pytest.raises(ValueError, match="Row 9 has the target 2, but there are 2 actions"):
        run_epoch(actor, [row()] * 9 + [row(2)], effective_batch=1)
    assert not actor.logits.any()
