"""What reward functions are given, what they may log, and the notices when they give no gradient."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import transformers
from helpers import metrics

import offbeat
from offbeat.grpo import local_sampler
from offbeat.storage import load_tensors


@pytest.fixture
def tune(model_folder):
    def run(reward, **changes):
        defaults = {"prompts": list("abcdefgh"), "eval_prompts": ["z"], "batch_prompts": 2, "group_size": 2, "steps": 4}
        return offbeat.tune(
            model_folder("llama"), reward=reward, max_new_tokens=3, progress=False, **defaults | changes
        )

    return run


def test_a_reward_in_verls_form_scores_each_completions_text(tune):
    calls = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        calls.append((data_source, ground_truth, extra_info))
        assert isinstance(solution_str, str)
        return {"score": len(calls) % 2, "acc": True, "pred": "text"} if extra_info["n"] else 0.25

    async def awaited(solution_str, **others):
        return float(others["ground_truth"] in "AB")

    rows = [
        {"prompt": text, "data_source": "abc", "reward_model": {"ground_truth": text.upper()}, "extra_info": {"n": n}}
        for n, text in enumerate("ab")
    ]
    row = metrics(tune([compute_score, awaited], prompts=rows, eval_prompts=rows, steps=1))[-1]
    assert {(source, truth, info["n"]) for source, truth, info in calls} == {("abc", "A", 0), ("abc", "B", 1)}
    assert row["reward/compute_score"] == (0.25 + 0.25 + 0 + 1) / 4 and row["reward/awaited"] == 1
    assert next(value for name, value in row.items() if name.endswith("acc")) == 1


def alternating(completions):
    return [index % 2 for index in range(len(completions))]


def test_the_trainers_state_gives_the_progress_in_training_and_in_eval(tune):
    states = []

    def reward(completions, trainer_state):
        states.append(trainer_state)
        return alternating(completions)

    result = tune(reward, steps=10, eval_every=0, callback=lambda row: row["steps"] < 3)
    offbeat.evaluate(result, reward=reward)
    assert all(isinstance(state, transformers.TrainerState) for state in states)
    assert [(state.global_step, state.epoch) for state in states] == [(0, 0), (1, 0.25), (2, 0.5), (3, 0.75)]
    assert {(state.max_steps, state.num_train_epochs) for state in states} == {(10, 3)}


def test_what_a_reward_function_logs_is_kept(tune):
    def reward(prompts, completions, log_metric, log_extra):
        for value in (1, np.float32(2), float("nan")):
            log_metric("accuracy", value)
        log_metric(name="steps", value=-1)
        log_extra("shouted", np.array([prompt.upper() for prompt in prompts]))
        return alternating(completions)

    run = tune(reward, steps=2, eval_every=2).run
    first, *_, last = metrics(run)
    assert (first["eval_accuracy"], last["accuracy"], last["steps"], last["logged/steps"]) == (1.5, 1.5, 2, -1)
    names = sorted(file.stem for file in (run / "completions").iterdir())
    assert names == ["eval-step-000000", "eval-step-000002", "step-000001", "step-000002"]
    rows = [json.loads(line) for line in (run / "completions" / "step-000002.jsonl").read_text().splitlines()]
    assert [row["reward"] for row in rows] == [0, 1, 0, 1]
    assert all(row["shouted"] == row["prompt"].upper() for row in rows)


def test_no_logged_name_replaces_a_metric_of_the_run(tune):
    plain = metrics(tune(alternating, kl_coef=0.1).run)[-1]

    def reward(completions, log_metric):
        for name in (*plain, "return"):
            log_metric(name, -7)
        return alternating(completions)

    last = metrics(tune(reward, kl_coef=0.1).run)[-1]
    assert all(last[name] != -7 and last[f"logged/{name}"] == -7 for name in plain)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda log_metric: log_metric("share", [1, 2]), r"gave log_metric \[1, 2\] for 'share'"),
        (lambda log_extra: log_extra("answer", [1, 2]) or [1], "gave log_extra 2 values of 'answer' for 1 completions"),
        (lambda data_source, solution_str, ground_truth, extra_info=None: 1, "takes ground_truth, but the row has no"),
    ],
)
def test_a_misuse_is_named_and_leaves_no_run(tune, reward, message):
    with pytest.raises(offbeat.InputError, match=message):
        tune(reward, out="run")
    assert not list(Path().glob("run/*"))


@pytest.mark.parametrize(
    ("reward", "changes", "message"),
    [
        (lambda prompts: [0] * len(prompts), {}, "Every reward has been 0"),
        (lambda prompts: [0] * len(prompts), {"steps": 1}, "Every reward has been 0"),
        (lambda prompts: list(map(ord, prompts)), {}, "have all had the same reward"),
        (alternating, {"mask_cut_off": True, "top_k": 1}, "--mask-cut-off leaves nothing"),
    ],
)
def test_a_run_that_can_learn_nothing_says_so_within_three_batches(tune, reward, changes, message):
    with pytest.warns(UserWarning, match=message):
        tune(reward, callback=lambda row: row["steps"] < 3, **{"steps": 100} | changes)


def test_one_batch_with_unequal_rewards_means_no_notice(tune):
    def reward(completions, trainer_state):
        return np.array(alternating(completions)) * (trainer_state.global_step == 1)

    with warnings.catch_warnings():
        warnings.simplefilter("error", offbeat.errors.Notice)
        assert tune(reward).steps == 4


@pytest.mark.parametrize("correction", ["token_tis", "seq"])
def test_a_nan_among_the_samplers_log_probabilities_counts_as_no_mismatch(tune, monkeypatch, correction):
    clean = tune(alternating, correction=correction)
    sample = local_sampler.sample

    def with_a_nan(*arguments, **options):
        completions = sample(*arguments, **options)
        completions[0].logp_sampler[0] = np.nan
        return completions

    monkeypatch.setattr(local_sampler, "sample", with_a_nan)
    spoiled = tune(alternating, correction=correction)
    for name, expected in load_tensors(clean.run / "policy.safetensors")[0].items():
        np.testing.assert_allclose(load_tensors(spoiled.run / "policy.safetensors")[0][name], expected, atol=1e-5)


def test_a_reward_function_that_exits_fails_the_run(tune):
    def quits(completions):
        sys.exit(0)

    with pytest.raises(offbeat.RunError, match=r"quits called sys.exit\(0\)"):
        tune(quits)
