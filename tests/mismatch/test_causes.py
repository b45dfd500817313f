"""The causes that token ids, steps, workers and turns reveal, alone and together."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import shared
from planted_rollouts import BigramModel, Recipe, roll_out, to_bfloat16

import offbeat
from offbeat.mismatch.staleness import find_stale_weights

MODEL = BigramModel(np.random.default_rng(0))


def dump(seed=0, **recipe):
    return roll_out(MODEL, Recipe(**recipe), np.random.default_rng(seed))


def audit(seed=0, **recipe):
    return offbeat.audit(dump(seed, **recipe))


@pytest.mark.parametrize("number", range(1, 11))
def test_real_dumps_with_token_ids(number):
    name = f"case{number:02}.jsonl"
    expected = json.loads(shared("token_dumps/answers.json").read_text())[name]["causes"]
    assert sorted(offbeat.audit(shared(f"token_dumps/{name}")).causes) == sorted(expected)


@pytest.mark.parametrize(("name", "cause"), [("dead_weight_sync", "stale"), ("peaked_bf16_logsumexp", "rounding")])
def test_real_dumps_without_token_ids(name, cause):
    assert offbeat.audit(shared(f"faults/{name}.jsonl")).causes == [cause]


@pytest.mark.parametrize(
    "recipe",
    [
        {"noise": "fp8"},
        {"noise": "expert routing"},
        {"shared_temperature": 0.2},
        {"sequences": 4, "length": 2000, "noise": "bfloat16"},
        {"sync": "every 3"},
        {"sync": "1 behind"},
    ],
    ids=str,
)
def test_a_sound_sampler_is_neither_accused_nor_called_honest(recipe):
    for seed in range(3):
        result = audit(seed, **recipe)
        assert (result.causes, result.is_bug) == (["drift"], False)
        assert result.summary.startswith("No known fault fits")
        assert "top-p or greedy" in result.caveats[-1]


@pytest.mark.parametrize(
    ("rule", "kind", "size"),
    [
        ("presence 0.15", "presence", 0.15),
        ("presence 1", "presence", 1),
        ("presence -0.8", "presence", -0.8),
        ("frequency 0.2", "frequency", 0.2),
        ("repetition 1.05", "repetition", 0.45),  # of logits near 10
        ("bias 1.5", "logit bias", 1.5),
        ("bias -0.5", "logit bias", -0.5),
    ],
)
def test_a_penalty_is_named_and_sized(rule, kind, size):
    result = audit(penalty=rule)
    assert (result.causes, result.details["kind"]) == (["penalty"], kind)
    assert result.details["size"] == pytest.approx(size, rel=0.35)
    assert set(result.details.get("token_ids", [])) <= set(MODEL.common_tokens)


@pytest.mark.parametrize(("other", "size"), [({"temperature": 0.7}, 0.25), ({"sync": "never"}, 0.12)], ids=str)
def test_a_slight_penalty_is_found_under_a_larger_fault(other, size):
    _, penalty = audit(**other, penalty=f"presence {size}", sequences=64).findings
    assert penalty.details == {"kind": "presence", "size": pytest.approx(size, rel=0.35)}


def test_a_logit_that_is_one_step_of_bfloat16_off_is_no_bias():
    assert audit(penalty="bias 0.125", sequences=128).causes == ["drift"]


def test_a_suppressed_end_token_is_told_from_truncation():
    result = audit(penalty="end -100")
    assert (result.causes, result.details["kind"], result.details["token_ids"]) == (
        ["penalty"],
        "suppressed token",
        [2],
    )
    assert audit(truncation="top-k 50").causes == ["truncation"]


def test_without_ids_a_penalty_is_said_to_be_untested():
    assert "penalty, which needs `tokens`" in offbeat.audit(dump(penalty="presence 1") | {"tokens": None}).caveats[1]


@pytest.mark.parametrize(
    ("recipe", "causes"),
    [
        ({"temperature": 0.7, "penalty": "presence 0.6"}, ["temperature", "penalty"]),
        ({"temperature": 0.93, "penalty": "presence 1"}, ["penalty", "temperature"]),
        ({"temperature": 0.7, "truncation": "top-p 0.95"}, ["temperature", "truncation"]),
        ({"corruption": "shift", "truncation": "top-p 0.9"}, ["shift", "truncation"]),
        ({"corruption": "shift", "sync": "never"}, ["shift", "stale"]),
        ({"temperature": 0.8, "rounding": "trainer"}, ["temperature", "rounding"]),
    ],
    ids=str,
)
def test_every_cause_is_listed_with_the_largest_first(recipe, causes):
    result = audit(**recipe, sequences=96)
    assert result.causes == causes == [finding.cause for finding in result.findings]
    assert result.cause == causes[0]
    assert 1 >= result.findings[0].share > result.findings[1].share > 0


@pytest.mark.parametrize("fault", [{"temperature": 0.85}, {"truncation": "top-p 0.9"}, {"penalty": "presence 0.5"}])
def test_a_fault_is_located_in_a_worker_a_step_range_or_a_turn(fault):
    [cause], faulty, sound = fault, dump(**fault, sequences=64), dump(1, sequences=64)
    assert offbeat.audit(faulty).findings[0].where == {}
    assert audit(**fault, worker=2, sequences=64).findings[0].where == {"worker": ["2"]}

    mixed = {name: [*sound[name][:48], *faulty[name][48:]] for name in sound}
    assert [(x.cause, x.where) for x in offbeat.audit(mixed).findings] == [(cause, {"step": [[6, 7]]})]

    joined = {name: np.hstack([sound[name], faulty[name]]) for name in ("logp_train", "logp_sampler", "tokens")}
    result = offbeat.audit(joined | {"turn": np.tile(np.arange(96) // 48, (64, 1))})
    assert [(x.cause, x.where) for x in result.findings] == [(cause, {"turn": [1]})]


def test_one_worker_among_many_is_found_in_a_large_dump():
    sound, faulty = dump(sequences=3000, length=40), dump(1, sequences=30, length=40, temperature=0.9)
    mixed = {name: [*sound[name], *faulty[name]] for name in ("logp_train", "logp_sampler", "tokens")}
    result = offbeat.audit(mixed | {"worker": [f"node-{index // 30}" for index in range(3030)]})
    assert [(x.cause, x.where) for x in result.findings] == [("temperature", {"worker": ["node-100"]})]


def test_one_worker_that_is_shifted_or_never_synced_is_named():
    sound, stale = dump(sequences=96), dump(1, sequences=96, sync="never")
    is_faulty = sound["worker"][:, None] == 1
    sides = {name: np.where(is_faulty, stale[name], sound[name]) for name in ("logp_train", "logp_sampler", "tokens")}
    result = offbeat.audit(sound | sides | {"version": np.where(is_faulty[:, 0], 0, sound["step"])})
    assert [(x.cause, x.where) for x in result.findings] == [("stale", {"worker": ["1"]})]
    assert "version stays at 0" in result.evidence[1]

    shifted = np.where(is_faulty, np.roll(sound["logp_train"], -1, axis=1), sound["logp_train"])
    result = offbeat.audit(sound | {"logp_train": shifted})
    assert [(x.cause, x.where) for x in result.findings] == [("shift", {"worker": ["1"]})]


@pytest.mark.parametrize(
    ("level", "is_stale"),
    [
        (lambda step: 1 + 0.05 * step, True),
        (lambda step: np.sqrt(1 + step), True),
        (lambda step: 1 + np.maximum(step - 40, 0) / 4, True),
        (lambda step: 1 + np.where(step < 30, step % 5, step - 30), True),
        (lambda step: 1 + 0 * step, False),
        (lambda step: 1 + np.minimum(step, 8), False),
        (lambda step: 1 + step % 20, False),
        (lambda step: 1 + step % 4, False),
        (lambda step: 1 + 5 * (step > 35), False),
    ],
)
def test_only_a_gap_that_keeps_growing_is_stale(level, is_stale):
    steps = np.repeat(np.arange(60.0), 8)
    for seed in range(20):
        gaps = level(steps) * np.random.default_rng(seed).lognormal(0, 0.2, len(steps))
        assert (find_stale_weights(steps, gaps, None) is not None) == is_stale


@pytest.mark.parametrize("side", ["trainer", "sampler"])
@pytest.mark.parametrize("temperature", [1.0, 0.3])
def test_a_half_precision_logsumexp_is_neither_truncation_nor_a_placeholder(side, temperature):
    result = audit(rounding=side, shared_temperature=temperature)
    assert (result.causes, result.is_bug, result.details["side"]) == (["rounding"], True, side)


def test_a_result_that_is_only_stored_in_bfloat16_is_no_bug():
    logp = np.array(dump()["logp_train"])
    result = offbeat.audit(to_bfloat16(logp), logp)
    assert (result.causes, result.is_bug, result.details["dtype"]) == (["rounding"], False, "bfloat16")
    noisy = dump(noise="bfloat16")
    assert offbeat.audit(to_bfloat16(np.array(noisy["logp_train"])), noisy["logp_sampler"]).cause == "drift"


def test_rare_large_gaps_and_a_gap_at_the_start_are_remarked_on():
    assert "mixture of experts" in audit(noise="expert routing").evidence[-1]
    plain = dump(noise="bfloat16")
    assert len(offbeat.audit(plain).evidence) == 2

    class OtherPrompt(BigramModel):
        def start(self, *arguments):
            (prompts, next_logits), scales = super().start(*arguments), iter(0.5 / np.arange(1, 100))

            def fading(tokens):
                train, sampler = next_logits(tokens)
                return train + next(scales) ** 2 * 3 * arguments[-1].standard_normal(train.shape), sampler

            return prompts, fading

    rng = np.random.default_rng(0)
    result = offbeat.audit(roll_out(OtherPrompt(rng), replace(Recipe(), noise="bfloat16"), rng))
    assert "another prompt" in result.evidence[-1]


@pytest.mark.parametrize("seed", range(4))
def test_rows_in_the_wrong_order_or_mostly_shifted_get_no_second_cause(seed):
    sound = dump(seed)
    sampler = np.array(sound["logp_sampler"])
    assert offbeat.audit(sound | {"logp_sampler": sampler[::-1]}).causes == ["unknown"]
    sampler[:24] = np.roll(sampler[:24], 1, axis=1)
    assert offbeat.audit(sound["logp_train"], sampler).causes == ["shift"]


def test_a_worker_without_log_probabilities_is_named():
    sound = dump()
    result = offbeat.audit(
        sound | {"logp_sampler": np.where(sound["worker"][:, None] == 3, np.nan, sound["logp_sampler"])}
    )
    assert [(x.cause, x.where) for x in result.findings] == [("placeholder", {"worker": ["3"]})]


def test_severe_truncation_is_not_taken_for_unrelated_sides():
    assert audit(truncation="top-k 3", shared_temperature=3.0).causes == ["truncation"]
