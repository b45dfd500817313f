"""What a GRPO run shows of its samples, where its prompts come from, dynamic sampling and distillation."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import metrics, settings_of
from language_runs import LETTERS, QUICK, ROWS, echoes, logged_completions, weights
from recorded_graphs import Methods, recorded_graphs

import offbeat
from offbeat.grpo import completion_log
from offbeat.grpo.evaluation import pass_at_k
from offbeat.grpo.rollouts import distinct_bigram_share
from offbeat.intervals import wilson95
from offbeat.language.causal_lm import CausalLM
from offbeat.language.generation import SamplingParams, sample
from offbeat.language.prompts import read_prompts
from offbeat.language.static_decoder import StaticDecoder


@pytest.fixture
def tune(model_folder):
    def run(architecture="llama", **changes):
        defaults = {"prompts": ROWS, "reward": echoes, "steps": 3, "eval_every": 0, **QUICK}
        return offbeat.tune(model_folder(architecture, LETTERS), **defaults | changes)

    return run


def test_the_sample_of_completions_is_bounded_covers_the_run_and_stays_text(tune, monkeypatch, visit):
    monkeypatch.setattr(completion_log, "MAX_BATCHES", 4)
    hostile = "<img src=x onerror=alert(1)></pre> key=len\u2028"
    rows = [{"prompt": hostile + letter, "letter": letter} for letter in "ab"]
    run = tune(prompts=rows, steps=6, validation=0).run
    offbeat.resume(run, steps=14, reward=echoes, progress=False)

    logged = logged_completions(run)
    assert [step for step, _ in itertools.groupby(row["step"] for row in logged)] == [1, 5, 9, 13, 14]
    assert len(logged) == 5 * 2 * 8
    rewards = np.array([row["reward"] for row in logged]).reshape(-1, 8)
    assert rewards.ravel().tolist() == [row["completion"].count(row["prompt"][-1]) / 3 for row in logged]
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    assert [row["advantage"] for row in logged] == pytest.approx(advantages.ravel(), abs=1e-9)

    page = visit(run / "report.html")
    assert page.locator(".group h3").all_inner_texts() == ["Step 1", "Step 9", "Step 14"]
    assert page.locator(".group > pre").first.text_content().startswith(hostile)


@pytest.mark.parametrize(
    ("late", "sign"),
    [
        ({"distinct_bigram_share": 0.12}, "variety collapsed"),
        ({"mean_length": 60, "cut_off_share": 0.9}, "length ran away"),
        ({"distinct_bigram_share": 0.12, "mean_return": 0.1}, None),
        ({"distinct_bigram_share": 0.45, "mean_length": 45}, None),
    ],
)
def test_reward_hacking_is_a_rising_reward_with_one_reply_or_runaway_length(tune, late, sign):
    run = tune(steps=1).run
    early = {"mean_return": 0.1, "distinct_bigram_share": 0.95, "mean_length": 30, "cut_off_share": 0.1}
    late, rng = early | {"mean_return": 0.9} | late, np.random.default_rng(0)
    rows = (
        {"steps": step}
        | {name: np.interp(step, [5, 25], [early[name], late[name]]) + rng.normal(0, 0.003) for name in early}
        for step in range(1, 41)
    )
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    page = offbeat.report(run).read_text()
    assert ("reward hacking" in page) == bool(sign) and (sign or "") in page


def test_variety_pass_at_k_and_its_interval_match_worked_values():
    assert distinct_bigram_share([[1, 2, 3], [1, 2, 4]]) == 4 / 6
    for passes, k in itertools.product(range(6), range(1, 6)):
        subsets = list(itertools.combinations(range(5), k))
        assert pass_at_k(5, passes, k) == pytest.approx(np.mean([min(subset) < passes for subset in subsets]))
    # From Newcombe (1998), "Two-sided confidence intervals for the single proportion".
    assert wilson95(np.arange(263) < 81) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson95(np.zeros(20)) == pytest.approx((0, 0.1611), abs=1e-4)


def test_evaluation_samples_and_gives_pass_at_k(tune, cli):
    Path("rewards.py").write_text(
        "def every_third(completions):\n    return [i % 3 == 0 for i in range(len(completions))]"
    )
    result = tune(reward="rewards.py:every_third", eval_samples=3, eval_every=3)
    first = metrics(result.run)[0]
    assert [first[f"eval_{name}"] for name in ("return", "pass@1", "pass@2", "pass@3")] == pytest.approx(
        [1 / 3, 1 / 3, 2 / 3, 1]
    )
    assert first["eval_pass@3_low"] == pytest.approx(0.51, abs=0.01)  # of four prompts

    evaluation = json.loads(cli("eval", result.run, "--samples", 6, "--json").out)
    assert list(evaluation["pass_at_k"]) == ["1", "2", "4", "6"] and evaluation["episodes"] == 24
    assert "pass@2: 0 (95% interval 0 to 0.4899)" in cli("eval", result.run, "--pass-reward", 2).out
    assert len(set(offbeat.evaluate(result, reward=echoes, samples=30).returns[:30])) > 1
    assert offbeat.evaluate(result, reward=lambda prompts: [0.7 + 0.2 + 0.1] * len(prompts)).pass_at_k[1].mean == 1
    assert not offbeat.evaluate(result, samples=0).pass_at_k


def test_dynamic_sampling_trains_on_groups_that_differ_and_reports_the_fair_reward(tune):
    def only_a_varies(letter):
        return [index % 2 if wanted == "a" else 5 for index, wanted in enumerate(letter)]

    plain, dynamic = (metrics(tune(reward=only_a_varies, dynamic_sampling=flag).run) for flag in (False, True))
    assert [row["mean_return"] for row in dynamic] == [row["mean_return"] for row in plain]
    assert max(row["equal_reward_share"] for row in dynamic) == 0 < max(row["equal_reward_share"] for row in plain)
    with pytest.warns(UserWarning, match="same reward"):
        (row,) = metrics(tune(reward=lambda letter: [1] * len(letter), dynamic_sampling=True, steps=1).run)
    assert row["resampled_groups"] == 9 * 4


def test_a_student_learns_a_runs_policy_with_no_reward(tune, model_folder):
    teacher = tune(steps=30, temperature=2, batch_prompts=8, learning_rate=3e-3)
    result = tune(
        teacher=teacher.run / "model",
        reward=None,
        group_size=1,
        batch_prompts=16,
        steps=40,
        eval_every=40,
        learning_rate=3e-3,
    )
    assert result.details["eval_teacher_kl"] < metrics(result.run)[0]["eval_teacher_kl"] / 4
    assert result.mean_return is None and "moved towards the teacher" in (result.run / "report.html").read_text()
    assert offbeat.resume(result, steps=41, progress=False).steps == 41
    with pytest.raises(offbeat.InputError, match="Give --reward"):
        offbeat.evaluate(result)
    with pytest.raises(offbeat.InputError, match="lacks or renumbers"):
        tune(teacher=model_folder("llama"))


def test_prompts_come_from_datasets_objects_and_from_the_hub(tune, monkeypatch):
    import datasets

    rows = [{"question": row["prompt"], "letter": row["letter"]} for row in ROWS]
    splits = {"train": rows[:30], "validation": rows[30:33], "test": rows[33:]}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_list(part) for name, part in splits.items()})
    for source in (splits["train"], splits["train"].to_iterable_dataset(), {"train": splits["train"]}):
        assert [prompt.text for prompt in read_prompts(source, column="question")] == [
            row["prompt"] for row in ROWS[:30]
        ]
    with pytest.raises(offbeat.InputError, match="no split 'train'"):
        read_prompts({"test": splits["test"]})

    assert [prompt.text for prompt in read_prompts(splits, column="question", is_held_out=True)] == [
        row["prompt"] for row in ROWS[30:33]
    ]

    names = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: names.append(name) or splits)
    result = tune(prompts="some/letters:main", prompt_column="question", eval_every=3)
    offbeat.resume(result, steps=4, reward=echoes, progress=False)
    assert names == [("some/letters", "main")]
    assert offbeat.evaluate(result, reward=echoes).episodes == 3


def test_a_name_that_is_neither_a_file_nor_a_dataset_is_called_both(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    with pytest.raises(offbeat.InputError, match="no/such is no file, and cannot be loaded as a dataset"):
        read_prompts("no/such")
    with pytest.raises(offbeat.InputError, match="No such file"):
        read_prompts("no/such.jsonl")


@pytest.mark.parametrize(
    ("architecture", "sampling"), [("llama", SamplingParams(0.8, 20, 0.9)), ("gpt2", SamplingParams())]
)
def test_a_graph_on_a_static_cache_samples_what_the_growing_cache_does(make_model, monkeypatch, architecture, sampling):
    causal_lm, stops, rng = (
        CausalLM(make_model(architecture, **{"max_position_embeddings": 300}).network),
        range(30, 36),
        np.random.default_rng(0),
    )
    monkeypatch.setattr("offbeat.language.static_decoder.PREFILL_TOKENS", 100)
    with recorded_graphs(monkeypatch) as counts:
        decoder = StaticDecoder(causal_lm, 40, stops, sampling)
        # The second batch reuses the buffers, and the third outgrows them.
        for prompts in ([[5, 6, 7, 8]] * 3 + [[9]], [[4, 4], [7]], [[3] * 100, [6]]):
            uniforms, reads = rng.random((40, len(prompts))), []
            actual = decoder(prompts, uniforms)
            expected = sample(
                causal_lm, prompts, max_new_tokens=40, stop_token_ids=stops, sampling=sampling, rng=uniforms
            )
            for ours, theirs in zip(actual, expected, strict=True):
                assert (ours.token_ids, ours.is_truncated) == (theirs.token_ids, theirs.is_truncated)
                np.testing.assert_allclose(ours.logp_sampler, theirs.logp_sampler, atol=1e-4)
                np.testing.assert_array_equal(ours.sampling_mask, theirs.sampling_mask)
        with Methods(reads.append):
            decoder([[3]], np.full((40, 1), 0.999))
    assert counts["captures"] == 2 and len(reads) < 15


@pytest.mark.parametrize("changes", [{}, {"full_weights": True, "precision": "bf16"}], ids=["lora", "full-bf16"])
def test_a_graph_samples_from_each_new_set_of_weights(tune, monkeypatch, changes):
    # As on a GPU, the sampler must stay in torch.
    monkeypatch.setattr("offbeat.language.local_engine.MAX_PARAMETERS_TO_PACK", 0)
    with recorded_graphs(monkeypatch, replays=False):
        eager = tune(**changes)
    with recorded_graphs(monkeypatch) as counts:
        graphed = tune(**changes)
    assert counts["captures"] == 1
    np.testing.assert_array_equal(weights(graphed), weights(eager))


def test_a_model_that_a_static_cache_would_mislead_decodes_eagerly(model_folder, monkeypatch):
    monkeypatch.setattr("offbeat.language.local_engine.MAX_PARAMETERS_TO_PACK", 0)
    sizes = {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 256}
    folder = model_folder("gpt_neo", LETTERS, max_position_embeddings=1024, **sizes)
    with recorded_graphs(monkeypatch), pytest.warns(UserWarning, match="cannot decode from a static cache"):
        offbeat.tune(folder, prompts=ROWS, reward=echoes, steps=1, eval_every=0, **QUICK)


def test_a_config_from_before_the_losses_does_not_pin_what_they_now_choose(tune, model_folder):
    run = tune(steps=1).run
    record = json.loads((run / "config.json").read_text())
    for name in ("precision", "gradient_checkpointing", "microbatch_tokens", "tool_timeout", "loss"):
        del record["settings"][name]
    (run / "config.json").write_text(json.dumps(record | {"automatic": []}))
    again = offbeat.tune(
        model_folder("llama", LETTERS), config=run, prompts=ROWS, reward=echoes, loss="gspo", progress=False
    )
    assert settings_of(again)["clip_high"] == 4e-4


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.filterwarnings("error:A CUDA graph")
@pytest.mark.parametrize("changes", [{}, {"full_weights": True, "top_k": 6}, {"precision": "fp32"}])
def test_it_learns_on_a_gpu(tune, changes):
    result = tune(device="cuda", steps=60, batch_prompts=8, temperature=2, learning_rate=2e-3, eval_every=60, **changes)
    assert result.details["eval_return"] > 0.9
    assert max(row.get("mismatch_k3", 0) for row in metrics(result.run)) < 0.01
