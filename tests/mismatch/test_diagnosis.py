"""The diagnosis of each cause of mismatch."""

import json

import numpy as np
import pytest
from helpers import shared
from planted import CAUSES, plant, synthetic_bank
from scipy.special import log_softmax

import offbeat

BANK = synthetic_bank(np.random.default_rng(0))


def sample_logprobs(train, sampler, drawn_from=None, length=40):
    """Both sides' log-probabilities of tokens drawn from the given logits."""
    drawn_from = sampler if drawn_from is None else drawn_from
    tokens = (drawn_from + np.random.default_rng(1).gumbel(size=drawn_from.shape)).argmax(axis=1)
    return [log_softmax(side, axis=1)[np.arange(len(side)), tokens].reshape(-1, length) for side in (train, sampler)]


def bug_free_logprobs(noise="bfloat16", **keywords):
    return sample_logprobs(BANK.logits, BANK.sampler_logits[noise], **keywords)


@pytest.mark.parametrize("number", range(1, 13))
def test_real_dumps(number):
    name = f"case{number:02}.jsonl"
    expected = json.loads(shared("logprobs/answers.json").read_text())[name]["cause"]
    assert offbeat.audit(shared(f"logprobs/{name}")).cause == expected


def test_recall_and_false_positives_on_planted_cases():
    rng, results = np.random.default_rng(0), {}
    for cause in CAUSES:
        cases = (plant(cause, BANK, rng) for _ in range(50))
        results[cause] = [offbeat.audit(case.logp_train, case.logp_sampler) for case in cases]
        assert sum(result.cause == cause for result in results[cause]) >= 45, cause
    assert sum(result.is_bug for result in results["match"] + results["drift"]) <= 2


@pytest.mark.parametrize("noise", sorted(BANK.sampler_logits.keys() - {"float32"}))
def test_a_large_sample_of_drift_is_not_taken_for_a_bug(noise):
    train, sampler = sample_logprobs(
        np.tile(BANK.logits, (30, 1)), np.tile(BANK.sampler_logits[noise], (30, 1)), length=1000
    )
    assert offbeat.audit(train, sampler).cause == "drift"


@pytest.mark.parametrize("temperature", [0.3, 0.7, 0.95])
def test_the_sharper_side_and_its_temperature_are_named(temperature):
    sharp = BANK.sampler_logits["bfloat16"] / temperature
    for side, pair in {
        "sampler": sample_logprobs(BANK.logits, sharp),
        "trainer": sample_logprobs(sharp, BANK.logits, sharp),
    }.items():
        result = offbeat.audit(*pair)
        assert (result.cause, result.details["sharper"]) == ("temperature", side)
        assert result.details["temperature_ratio"] == pytest.approx(temperature, abs=0.06)
        assert "no importance weight repairs it" in result.remedy


def test_a_log_probability_divided_by_the_temperature():
    train, sampler = bug_free_logprobs()
    assert "the sampler's divided by 0.80" in offbeat.audit(train / 0.8, sampler).summary


def test_either_side_can_truncate():
    truncated = np.where(np.sort(BANK.logits)[:, -5:-4] <= BANK.logits, BANK.sampler_logits["bfloat16"], -np.inf)
    assert offbeat.audit(*sample_logprobs(BANK.logits, truncated)).details["side"] == "sampler"
    result = offbeat.audit(*sample_logprobs(truncated, BANK.logits, drawn_from=truncated))
    assert (result.cause, result.details["side"]) == ("truncation", "trainer")


def test_truncation_that_leaves_most_positions_one_token():
    logits = BANK.logits / 0.5
    truncated = np.where(logits >= logits.max(axis=1, keepdims=True) + np.log(0.1), logits, -np.inf)
    train, sampler = sample_logprobs(logits, truncated)
    assert np.median(sampler) == 0
    assert offbeat.audit(train, sampler).cause == "truncation"


@pytest.mark.parametrize("noise", ["float32", "noise", "large noise"])
def test_the_direction_of_a_shift(noise):
    train, sampler = bug_free_logprobs(noise)
    assert offbeat.audit(train[:, 1:], sampler[:, :-1]).details == {"ahead": "trainer", "positions": 1}
    assert offbeat.audit(train[:, :-1], sampler[:, 1:]).details == {"ahead": "sampler", "positions": 1}


def test_one_misaligned_sequence_among_thousands_is_located():
    train, sampler = (np.tile(side, (60, 1)) for side in bug_free_logprobs())
    train[1234, 17:-1] = train[1234, 18:]
    result = offbeat.audit(train, sampler)
    assert (result.cause, result.details["sequence"], result.worst[0].sequence) == ("misaligned", 1234, 1234)
    assert abs(result.details["position"] - 17) <= 2


@pytest.mark.parametrize("value", [0.0, 1.0, -9999.0, np.nan, -np.inf])
@pytest.mark.parametrize("rows", [slice(None, None, 9), slice(None)])
def test_a_placeholder_is_named_and_the_result_stays_strict_json(cli, value, rows):
    train, sampler = bug_free_logprobs()
    sampler[rows] = value
    np.savez("dump.npz", logp_train=train, logp_sampler=sampler)
    result = json.loads(cli("audit", "dump.npz", "--json").out, parse_constant=pytest.fail)
    assert (result["cause"], result["details"]["side"], result["details"]["value"]) == (
        "placeholder",
        "sampler",
        f"{value:g}",
    )


def test_too_little_data_and_unrelated_sides_are_unknown():
    train, sampler = bug_free_logprobs()
    assert "too little data" in offbeat.audit(train[:1], sampler[:1]).summary
    assert "unrelated" in offbeat.audit(train[::-1], sampler).summary
    assert offbeat.audit(train[::-1], sampler).cause == "unknown"


@pytest.mark.parametrize(
    ("noise", "length", "grade", "correction", "verl", "trl"),
    [
        ("bfloat16", 40, "negligible", "none", None, None),
        ("small noise", 40, "mild", "seq_tis", "sequence", "sequence_truncate"),
        ("small noise", 1000, "mild", "token_tis", "token", "token_truncate"),
        ("large noise", 40, "severe", "token_tis", "token", "token_truncate"),
    ],
)
def test_drift_is_graded_and_gets_a_correction(noise, length, grade, correction, verl, trl):
    details = offbeat.audit(*bug_free_logprobs(noise, length=length)).details
    assert (details["grade"], details["correction"]) == (grade, correction)
    assert details["verl"]["algorithm.rollout_correction.rollout_is"] == verl
    assert details["trl"].get("vllm_importance_sampling_mode") == trl
