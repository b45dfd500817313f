"""`importance_weights` and `pg_estimate`, in NumPy, PyTorch and JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import python
from hypothesis import given
from hypothesis import strategies as st

from offbeat.mismatch import MODES, importance_weights, pg_estimate

LIBRARIES = {
    "numpy": np.float32,
    "torch": lambda x: torch.tensor(np.float32(x)),
    "jax": lambda x: jnp.asarray(np.float32(x)),
}
in_every_library = pytest.mark.parametrize("array", LIBRARIES.values(), ids=LIBRARIES)

# Raw weights of 4, 1/2, 4 and of 1/4, 3 and a masked token: the products are 8 and 3/4.
TRAIN = np.log([[0.8, 0.2, 0.4], [0.1, 0.6, np.nan]])
SAMPLER = np.log([[0.2, 0.4, 0.1], [0.4, 0.2, np.inf]])
MASK = [[1, 1, 1], [1, 1, 0]]
ROOT = math.sqrt(0.75)
WORKED = [
    ("none", {}, [[1, 1, 1], [1, 1, 0]]),
    ("token", {}, [[4, 0.5, 4], [0.25, 3, 0]]),
    ("token_tis", {}, [[2, 0.5, 2], [0.25, 2, 0]]),
    ("token_tis", {"C": 3.5, "lower": 0.4}, [[3.5, 0.5, 3.5], [0.4, 3, 0]]),
    ("seq", {}, [[8, 8, 8], [0.75, 0.75, 0]]),
    ("seq_tis", {}, [[2, 2, 2], [0.75, 0.75, 0]]),
    ("token_mask", {"C": 3.5}, [[0, 0.5, 0], [0, 3, 0]]),
    ("token_mask", {"C": 5, "lower": 0.6}, [[4, 0, 4], [0, 3, 0]]),  # the band is on pi / mu, not its inverse
    ("seq_mask", {}, [[0, 0, 0], [0.75, 0.75, 0]]),
    ("seq_mask", {"C": 9, "lower": 1}, [[8, 8, 8], [0, 0, 0]]),
    ("geometric", {}, [[2, 2, 2], [ROOT, ROOT, 0]]),
    ("prefix", {}, [[4, 2, 8], [0.25, 0.75, 0]]),
    ("token", {"veto": 0.3}, [[4, 0.5, 4], [0, 0, 0]]),
    ("token_tis", {"normalise": True}, np.divide([[2, 0.5, 2], [0.25, 2, 0]], 6.75 / 5)),
    ("seq", {"normalise": True}, np.divide([[8, 8, 8], [0.75, 0.75, 0]], 8.75 / 2)),
]


@in_every_library
@pytest.mark.parametrize(("mode", "keywords", "expected"), WORKED)
def test_worked_values(array, mode, keywords, expected):
    train = array(TRAIN)
    weights = importance_weights(train, array(SAMPLER), mode, mask=array(MASK), **keywords)
    assert (type(weights), weights.dtype) == (type(train), train.dtype)
    np.testing.assert_allclose(np.asarray(weights), expected, rtol=1e-5)
    np.testing.assert_array_equal(np.asarray(train), np.float32(TRAIN))


def test_every_mode_has_a_worked_value():
    assert set(MODES) == {mode for mode, *_ in WORKED}


@given(seed=st.integers(0, 10**6), mode=st.sampled_from(MODES), normalise=st.booleans())
def test_padding_anywhere_changes_nothing(seed, mode, normalise):
    rng = np.random.default_rng(seed)
    train, sampler = -rng.exponential(0.5, (2, 3, 4))
    mask = rng.permuted(np.tile(np.arange(7) < 4, (3, 1)), axis=1)
    padded = rng.choice([np.nan, np.inf, -np.inf, 0, 1e30], (2, 3, 7))
    padded[:, mask] = train.ravel(), sampler.ravel()
    weights = importance_weights(*padded, mode, mask=mask, normalise=normalise, veto=0.2)
    np.testing.assert_allclose(
        weights[mask], importance_weights(train, sampler, mode, normalise=normalise, veto=0.2).ravel()
    )
    assert not weights[~mask].any()
    assert weights.flags.writeable


@in_every_library
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("log_ratio", [5.0, -5.0])
def test_bounded_modes_stay_finite_over_100000_tokens(array, log_ratio):
    train, sampler = array(np.full((2, 100_000), -10 + log_ratio)), array(np.full((2, 100_000), -10))
    for mode in ("token_tis", "seq_tis", "token_mask", "seq_mask"):
        weights = importance_weights(train, sampler, mode, 3)
        assert 0 <= float(weights.min()) <= float(weights.max()) <= 3
    assert float(importance_weights(train, sampler, "seq_tis", 3)[0, 0]) == (3 if log_ratio > 0 else 0)
    assert float(importance_weights(train, sampler, "seq", normalise=True)[0, 0]) == 1
    assert float(importance_weights(train, sampler, "geometric")[0, 0]) == pytest.approx(math.exp(log_ratio), rel=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", MODES)
def test_a_fully_masked_batch_is_all_zeros(mode):
    weights = importance_weights(TRAIN, SAMPLER, mode, mask=np.zeros((2, 3)), normalise=True)
    assert weights.tolist() == [[0] * 3] * 2


@pytest.mark.parametrize(
    ("given", "computed"),
    [(torch.bfloat16, torch.float32), (torch.float16, torch.float32), (torch.float64, torch.float64)],
)
def test_weights_are_computed_in_at_least_float32(given, computed):
    train, sampler = torch.full((1, 4096), -1 + 2**-8, dtype=given), torch.full((1, 4096), -1.0, dtype=given)
    weights = importance_weights(train, sampler, "prefix")
    assert weights.dtype == computed
    assert weights[0, -1].item() == pytest.approx(math.exp(16), rel=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_no_gradient_flows_and_the_device_is_kept(mode):
    train = torch.zeros(2, 3, device="meta", requires_grad=True)
    weights = importance_weights(train, train, mode, mask=MASK, veto=1e-4, normalise=True)
    assert (weights.device.type, weights.requires_grad) == ("meta", False)

    def loss(logp):
        return importance_weights(logp, jnp.full((2, 3), -1.2), mode, mask=np.array(MASK), normalise=True)[0, 0]

    assert not jax.jit(jax.grad(loss))(jnp.full((2, 3), -1.0)).any()


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((TRAIN, SAMPLER, "tokn_tis"), {}, "Did you mean 'token_tis'"),
        ((TRAIN, SAMPLER[:1], "token"), {}, r"logp_sampler is \(1, 3\)"),
        ((TRAIN[0], SAMPLER[0], "token"), {}, "sequences, tokens"),
        ((TRAIN, SAMPLER, "token"), {"mask": [1, 1, 0]}, r"mask is \(3,\)"),
        (([[0], [0, 0]], SAMPLER, "token"), {}, "pad it"),
        ((TRAIN, SAMPLER, "seq_tis", 0), {}, "C is 0"),
        ((TRAIN, SAMPLER, "seq_mask"), {"lower": 3}, "lower is 3"),
    ],
)
def test_bad_arguments(arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        importance_weights(*arguments, **keywords)


@in_every_library
def test_pg_estimate(array):
    score = array([[[1, -1], [2, -2]], [[3, -3], [np.nan, np.nan]]])
    estimate = pg_estimate(array([3, 0]), score, array([[1, 0.5], [2, 0]]), baseline=1.0)
    assert type(estimate) is type(score)
    assert np.asarray(estimate).tolist() == [[[2, -2], [2, -2]], [[-6, 6], [0, 0]]]
    assert not np.asarray(pg_estimate(array([3, 0]), score, array([[1, 1], [1, 0]]), array([3, 0]))).any()
    with pytest.raises(ValueError, match=r"\(N,\), \(N, T, V\) and \(N, T\)"):
        pg_estimate(array([[3], [0]]), score, array([[1, 1], [1, 1]]))


def test_neither_torch_nor_numba_is_imported():
    code = "import sys, offbeat; offbeat.mismatch.importance_weights([[0]], [[0]], 'seq'); offbeat.mismatch.bias()"
    code += "; offbeat.audit([[-1]], [[-1]]); print({'torch', 'numba', 'jax'} & sys.modules.keys())"
    assert python(code) == "set()\n"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", [np.asarray, torch.tensor, jnp.asarray])
@pytest.mark.parametrize(
    "second",
    [
        lambda x: x[::-1].copy()[::-1],
        lambda x: torch.tensor(x, dtype=torch.bfloat16, requires_grad=True),
        lambda x: jnp.asarray(x, dtype=jnp.bfloat16),
        jnp.asarray,
    ],
)
def test_the_sides_may_come_from_different_libraries(first, second):
    train, sampler = np.array([[-1.0, -2.0], [-0.5, -3.0]]), np.array([[-1.5, -2.0], [-0.25, -4.0]])
    mask = np.array([[1.0, 0.0], [1.0, 1.0]])
    weights = importance_weights(first(train), second(sampler), "token", mask=second(mask))
    assert type(weights) is type(first(train))
    np.testing.assert_allclose(np.asarray(weights), np.exp(train - sampler) * mask, rtol=1e-6)


@pytest.mark.parametrize(("C", "message"), [(None, "math.inf"), (0.5, "band from 1 / C to C is empty")])
def test_an_invalid_threshold_is_explained(C, message):
    with pytest.raises(ValueError, match=message):
        importance_weights([[-1.0]], [[-1.0]], "token_mask", C)
