"""Tokens for which a side has no log-probability."""

import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from planted import CAUSES, plant, synthetic_bank

import offbeat
from offbeat.mismatch import MODES, importance_weights

BANK = synthetic_bank(np.random.default_rng(0), rows=1000)
# Raw weights of 3/2, a missing one and 6/5. The last token is masked.
TRAIN, MASK = np.log([[0.6, 0.5, 0.6, np.nan]]).tolist(), [[1, 1, 1, 0]]
TOKEN_WEIGHTS, SEQUENCE_WEIGHTS = [1.5, 1, 1.2, 0], [1.8, 1.8, 1.8, 0]
WORKED = {
    "none": [1, 1, 1, 0],
    **dict.fromkeys(("token", "token_tis", "token_mask"), TOKEN_WEIGHTS),
    **dict.fromkeys(("seq", "seq_tis", "seq_mask"), SEQUENCE_WEIGHTS),
    "geometric": np.cbrt(SEQUENCE_WEIGHTS),
    "prefix": [1.5, 1.5, 1.8, 0],
}
LIBRARIES = {
    "lists": lambda rows: rows,
    "objects": lambda rows: np.array(rows, object),
    "numpy": np.float32,
    "torch": lambda rows: torch.tensor(np.float32(rows)),
    "jax": lambda rows: jnp.asarray(np.float32(rows)),
}


def sampler_with(value):
    return [[math.log(0.4), value, math.log(0.5), math.nan]]


@pytest.mark.parametrize("array", LIBRARIES.values(), ids=LIBRARIES)
@pytest.mark.parametrize("value", [math.nan, None, math.inf, -math.inf])
def test_a_missing_token_has_weight_1_and_is_counted(array, value):
    for mode in MODES:
        with pytest.warns(UserWarning, match=r"infinite\): 1\. ") as notices:
            weights = importance_weights(array(TRAIN), array(sampler_with(value)), mode, mask=MASK, veto=0.1)
        np.testing.assert_allclose(np.asarray(weights)[0], WORKED[mode], rtol=1e-5)
        assert len(notices) == 1


def test_a_missing_token_does_not_spoil_self_normalisation():
    with pytest.warns(UserWarning, match=r": 2\. "):
        weights = importance_weights([[-1, np.nan], [0, -1]], [[np.nan, -1], [-math.log(3), -1]], "seq", normalise=True)
    np.testing.assert_allclose(weights, [[0.5, 0.5], [1.5, 1.5]], rtol=1e-6)


@pytest.mark.filterwarnings("error")
def test_a_token_that_the_trainer_rules_out_is_not_missing():
    assert importance_weights([[-np.inf, -1]], [[-1, -1]], "token").tolist() == [[0, 1]]


def test_traced_code_gets_the_same_weights():
    def compute_weights(train, sampler):
        return importance_weights(train, sampler, "seq_tis", mask=MASK)

    sides = np.float32([TRAIN, sampler_with(np.nan)])
    np.testing.assert_allclose(jax.jit(compute_weights)(*sides)[0], SEQUENCE_WEIGHTS, rtol=1e-5)
    with warnings.catch_warnings(action="ignore"):
        batched = torch.vmap(compute_weights)(*torch.tensor(sides[:, None]))
    np.testing.assert_allclose(batched[0, 0], SEQUENCE_WEIGHTS, rtol=1e-5)


def plant_with_missing(cause, fraction, value=np.nan, side="logp_sampler"):
    """An audit's arrays with `value` at one token and at `fraction` of the rest, and a mask that is 0 there."""
    rng = np.random.default_rng(3)
    case = plant(cause, BANK, rng)
    mask = [rng.random(len(row)) >= fraction for row in case.logp_train]
    mask[2][1] = False
    arrays = {"logp_train": case.logp_train, "logp_sampler": case.logp_sampler}
    arrays[side] = [np.where(is_kept, row, value) for is_kept, row in zip(mask, arrays[side], strict=True)]
    return arrays, mask


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize(("fraction", "value"), [(0, np.nan), (0.05, np.nan), (0.01, -np.inf), (0.01, np.inf)])
def test_the_audit_counts_missing_tokens_and_diagnoses_the_rest(cause, fraction, value):
    arrays, mask = plant_with_missing(cause, fraction, value)
    result, masked = offbeat.audit(**arrays), offbeat.audit(**arrays, mask=mask)
    assert result.cause == cause
    assert result.missing_tokens - masked.missing_tokens == sum((~row).sum() for row in mask)
    assert f"At {result.missing_tokens} of " in result.evidence[-1]
    for name, estimate in result.estimates.items():
        assert estimate.value == pytest.approx(masked.estimates[name].value)
    assert [row.tokens for row in result.by_probability] == [row.tokens for row in masked.by_probability]


@pytest.mark.filterwarnings("error")
def test_a_wholly_missing_sequence_enters_no_estimate():
    case = plant("drift", BANK, np.random.default_rng(0))
    result = offbeat.audit(case.logp_train, [case.logp_sampler[0] * np.nan, *case.logp_sampler[1:]])
    others = offbeat.audit(case.logp_train[1:], case.logp_sampler[1:])
    assert (result.cause, result.estimates) == ("drift", others.estimates)


def test_missing_tokens_do_not_move_a_change_point():
    case = plant("match", BANK, np.random.default_rng(0))
    longest = int(np.argmax([len(row) for row in case.logp_train]))
    case.logp_train[longest][30:-1] = case.logp_train[longest][31:].copy()
    case.logp_sampler[longest][:20:2] = np.nan
    result = offbeat.audit(case.logp_train, case.logp_sampler)
    assert (result.cause, result.details["sequence"], result.details["position"]) == ("misaligned", longest, 30)


@pytest.mark.parametrize(
    ("fraction", "value", "side"),
    [(0.3, np.nan, "sampler"), (0, -9999, "sampler"), (0, np.nan, "train"), (0, -np.inf, "train")],
)
def test_systematic_missing_values_are_placeholders_but_hide_no_other_bug(fraction, value, side):
    result = offbeat.audit(**plant_with_missing("drift", fraction, value, f"logp_{side}")[0])
    assert (result.cause, result.details["side"][:4]) == ("placeholder", side[:4])
    result = offbeat.audit(**plant_with_missing("temperature", fraction, value, f"logp_{side}")[0])
    assert result.causes == ["temperature", "placeholder"]


def test_runs_of_missing_values_in_several_sequences_are_placeholders():
    case = plant("drift", BANK, np.random.default_rng(0))
    for row in case.logp_sampler[:4]:
        row[5:9] = np.nan
    result = offbeat.audit(case.logp_train, case.logp_sampler)
    assert (result.cause, result.details) == ("placeholder", {"side": "sampler", "value": "nan", "tokens": 16})
