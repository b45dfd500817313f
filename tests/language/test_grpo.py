"""Whole GRPO runs, through `offbeat tune`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import metrics
from language_runs import QUICK, ROWS, weights

import offbeat
from offbeat.grpo import local_sampler

REWARDS = """
def echoes(completions, letter, **kwargs):
    return [text.count(wanted) / 3 for text, wanted in zip(completions, letter)]
"""


@pytest.fixture
def tune(model_folder):
    Path("rewards.py").write_text(REWARDS)
    Path("prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))

    def run(architecture="llama", **changes):
        defaults = {"prompts": "prompts.jsonl", "reward": "rewards.py:echoes", "steps": 3, **QUICK}
        return offbeat.tune(model_folder(architecture, "abcdu:"), **defaults | changes)

    return run


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"architecture": "gpt2", "sampler": "int8", "top_k": 6},
        {"full_weights": True, "learning_rate": 2e-3, "sampler": "bf16"},
        {"precision": "bf16", "gradient_checkpointing": True, "loss": "cispo", "lag": 2},
    ],
    ids=["llama", "gpt2-int8", "full-bf16", "bf16-cispo-lag"],
)
def test_it_learns_and_other_libraries_load_the_result(tune, changes):
    result = tune(**{"steps": 60, "batch_prompts": 8, "temperature": 2, "learning_rate": 3e-3} | changes)
    assert metrics(result.run)[1]["mean_return"] < 0.4
    assert result.details["eval_return"] > 0.9
    assert offbeat.evaluate(result).mean_return == result.details["eval_return"]
    assert offbeat.audit(result).cause == ("drift" if changes else "match")
    assert offbeat.load(result).act_batch(["ccda", "dcdcb"]) == ["aaa", "bbb"]

    loader = transformers.AutoModelForCausalLM if "full_weights" in changes else peft.AutoPeftModelForCausalLM
    network = loader.from_pretrained(result.run / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.run / "model")
    ids = network.generate(**tokenizer("dcdcb", return_tensors="pt"), max_new_tokens=3, do_sample=False)
    assert tokenizer.decode(ids[0]) == "dcdcbbbb"


@pytest.mark.parametrize("changes", [{}, {"checkpoint_seconds": 5}])
def test_a_runs_config_repeats_it_from_the_same_start(tune, model_folder, changes):
    first = tune(init=tune(out="start").run, out="first")
    again = offbeat.tune(model_folder("llama", "abcdu:"), config=first.run, progress=False, **changes)
    np.testing.assert_array_equal(weights(again.run), weights(first.run))


def test_a_reward_function_that_returns_nothing_is_noticed(tune):
    with pytest.warns(UserWarning, match="Every reward of a batch was None"):
        tune(reward=lambda completions: None, eval_every=0)


def test_the_command_line_and_its_report(tune, model_folder, cli, visit):
    flags = ["--prompts", "prompts.jsonl", "--reward", "rewards.py:echoes,rewards.py:echoes", "--reward-weights", "1,2"]
    result = cli("tune", model_folder("llama"), *flags, "--steps", 12, "--max-new-tokens", 4, "--out", "run", "--json")
    assert json.loads(result.out)["steps"] == 12
    last = metrics("run")[-1]
    assert last["mean_return"] == pytest.approx(3 * last["reward/echoes"])
    assert {"entropy", "mean_length", "equal_reward_share", "mismatch_k3"} <= last.keys()
    text = visit(Path("run/report.html")).inner_text("body")
    assert all(title in text for title in ("Held-out reward", "Mismatch", "Groups with equal rewards"))
    assert "Logs hold only numbers and words" in cli("record", "run").err


def test_a_resumed_run_equals_an_unbroken_one(tune):
    changes = {"steps": 8, "sampler": "int8", "kl_coef": 0.1, "updates_per_batch": 2, "prompts": ROWS}
    whole = tune(**changes)
    part = tune(**changes, callback=lambda row: row["steps"] < 4)
    assert part.steps == 4
    offbeat.resume(part, progress=False)
    np.testing.assert_array_equal(weights(part), weights(whole))
    assert [row["steps"] for row in metrics(part.run)] == [0, 2, 4, 6, 8]
    assert offbeat.audit(part).estimates == offbeat.audit(whole).estimates


@pytest.mark.parametrize(("every", "expected"), [(0, []), (2, [0, 2, 3])])
def test_evaluations_come_at_both_ends_and_each_interval_or_never(tune, every, expected):
    assert [row["steps"] for row in metrics(tune(eval_every=every).run) if "eval_return" in row] == expected


def test_resuming_needs_the_same_prompts_and_a_function_again(tune):
    def constant(completions):
        return [1] * len(completions)

    result = tune(reward=constant)
    with pytest.raises(offbeat.InputError, match="give it again"):
        offbeat.resume(result, steps=4)
    assert offbeat.resume(result, steps=4, reward=constant, progress=False).steps == 4
    Path("prompts.jsonl").write_text('{"prompt": "a"}')
    assert offbeat.evaluate(result, reward=constant).returns == (1, 1, 1, 1)
    with pytest.raises(offbeat.InputError, match="prompts have changed"):
        offbeat.resume(result, steps=5, reward=constant)


def test_rewards_get_trls_keywords_and_held_out_prompts_are_never_trained_on(tune):
    calls = []

    async def spy(**given):
        calls.append(given)
        return [None if index % 2 else len(ids) for index, ids in enumerate(given["completion_ids"])]

    with Path("chat.csv").open("w", newline="") as file:
        rows = [[json.dumps([{"role": "user", "content": row["prompt"]}]), n, f"00{n}"] for n, row in enumerate(ROWS)]
        csv.writer(file).writerows([["Prompt", "Row number", "code"], *rows, *rows])
    tune(prompts="chat.csv", reward=spy, steps=18, eval_every=100)
    first, *training, _ = calls
    from_trl = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}
    assert first.keys() == from_trl | {"Row number", "code"}
    number = first["Row number"][0]
    assert (first["prompts"][0], first["code"][0]) == (
        [{"role": "user", "content": ROWS[number]["prompt"]}],
        f"00{number}",
    )
    assert first["completions"][0][0]["role"] == "assistant"
    trained_rows = {number for call in training for number in call["Row number"]}
    assert sorted([*trained_rows, *first["Row number"]]) == list(range(40))


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (
            lambda prompts: [float("nan") if prompt == "cdda" else 1 for prompt in prompts],
            offbeat.InputError,
            "line 7: .* nan",
        ),
        (
            lambda prompts: ["high" if prompt == "cdda" else 1 for prompt in prompts],
            offbeat.InputError,
            "line 7: .* 'high'",
        ),
        (lambda prompts: [1.0], offbeat.InputError, r"length 1 for the 32 .* line \d"),
        (
            lambda prompts: [1 / (prompt != "cdda") for prompt in prompts],
            ZeroDivisionError,
            "raised this for .* line 7,",
        ),
    ],
)
def test_a_bad_reward_names_its_row_and_leaves_the_checkpoint(tune, answer, error, message):
    def reward(prompts, trainer_state, **_):
        return answer(prompts) if trainer_state.global_step >= 2 else [0] * len(prompts)

    with pytest.raises(error, match=message):
        tune(reward=reward, steps=30, validation=0, out="run")
    assert 2 <= metrics("run")[-1]["steps"] < 30
    assert offbeat.resume("run", reward="rewards.py:echoes", progress=False).steps == 30


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompts": [{"prompt": "a", "letter": "a"}, {"prompt": "a" * 95}]}, "row 2: the prompt is too long"),
        ({"max_prompt_tokens": 4}, "line 17: the prompt is too long"),
        ({"prompts": [{"question": "a"}]}, "no column 'prompt'"),
        ({"prompts": [{"prompt": "a", "leter": "a"}]}, "'letter' is missing.*Did you mean 'leter'"),
        ({"prompts": [{"prompt": [{"text": "a"}]}]}, "row 1: .* role and content"),
        ({"prompts": [{"prompt": ""}]}, "missing or empty"),
        ({"reward": "rewards.py:echos"}, "Did you mean 'echoes'"),
        ({"reward": None}, "no reward"),
        ({"reward_weights": "1,2"}, "but 2 in --reward-weights"),
        ({"correction": "tis"}, "token_tis"),
    ],
)
def test_bad_input_is_named_and_makes_no_run(tune, changes, message):
    with pytest.raises(offbeat.InputError, match=message):
        tune(out="run", **changes)
    assert not Path("run").exists()


def test_unknown_models_pickles_and_remote_code_are_refused(tune, model_folder):
    def refusal(model):
        with pytest.raises(offbeat.InputError) as caught:
            offbeat.tune(model, prompts=ROWS, reward="rewards.py:echoes")
        return str(caught.value)

    assert "Cannot open the model './no/such/model'" in refusal("./no/such/model")
    config = json.loads(Path(model_folder("llama"), "config.json").read_text())
    Path("custom").mkdir()
    Path("custom/config.json").write_text(json.dumps(config))
    torch.save({}, "custom/pytorch_model.bin")
    assert "safetensors" in refusal("custom")
    Path("custom/code.py").write_text("open('ran', 'w')")
    remote_code = {
        "model_type": "custom",
        "auto_map": {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"},
    }
    Path("custom/config.json").write_text(json.dumps(config | remote_code))
    assert "--trust-remote-code" in refusal("custom")
    assert not Path("ran").exists()


def test_a_cell_that_turns_a_column_of_numbers_into_text_is_named(tune):
    Path("sums.csv").write_text("prompt,answer\na,1\nb,#DIV/0!\nc,3\n")
    with pytest.warns(UserWarning, match="line 3: answer holds '#DIV/0!'"):
        tune(prompts="sums.csv", reward=lambda answer: list(map(len, answer)), steps=1, validation=0)


def test_the_answer_in_a_whole_conversation_is_not_shown(tune):
    received = []
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    tune(prompts=[{"messages": turns}], reward=lambda prompts: received.extend(prompts), steps=1, validation=0)
    assert received[0] == turns[:1]


def test_a_hub_models_commit_is_kept(model_folder, tmp_path, monkeypatch):
    commit, repository = "ab" * 20, tmp_path / "cache" / "models--some--tiny"
    shutil.copytree(model_folder("llama"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    result = offbeat.tune("some/tiny", prompts=["a"], reward=lambda prompts: None, steps=1, validation=0, **QUICK)
    (repository / "refs" / "main").write_text("cd" * 20)
    assert offbeat.load(result).model.spec.revision == commit


def test_the_third_window_with_a_bug_stops_the_run(tune, monkeypatch):
    sample = local_sampler.sample

    def forgets_the_temperature(*arguments, **options):
        return sample(*arguments, **options | {"sampling": local_sampler.SamplingParams()})

    monkeypatch.setattr(local_sampler, "sample", forgets_the_temperature)
    changes = {"temperature": 0.6, "batch_prompts": 32, "max_new_tokens": 20, "learning_rate": 0, "steps": 5}
    with pytest.raises(offbeat.RunError, match=r"3 separate windows .*temperature.* --no-stop-on-bug"):
        tune(out="run", **changes)
    assert metrics("run")[-1]["steps"] == 3
    assert offbeat.audit("run").cause == "temperature"
    with pytest.warns(UserWarning, match="temperature"):
        assert offbeat.resume("run", steps=7, stop_on_bug=False, progress=False).steps == 7
