"""Supervised fine-tuning, through `offbeat clone --model`."""

import csv
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import metrics

import offbeat

GAME = Path(__file__).parents[2] / "examples" / "gridgame.py"
QUICK = {"learning_rate": 0.01, "lora_rank": 8, "progress": False}
TURNS = {("a", "north"): "left", ("a", "south"): "right", ("b", "north"): "right", ("b", "south"): "left"}
DECISIONS = [
    {"text": "c" * (n % 5) + letter, "facing": facing, "target": turn, "episode": n}
    for n in range(20)
    for (letter, facing), turn in TURNS.items()
]


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_decisions_that_need_both_the_text_and_the_side_input_are_learned(model_folder, architecture):
    result = offbeat.clone(DECISIONS, model=model_folder(architecture), steps=100, **QUICK)
    assert (result.details["validation_rows"], result.details["validation_loss"] < 0.05) == (8, True)
    policy = offbeat.load(result)
    assert {key: policy.act({"text": "cc" + key[0], "facing": key[1]}) for key in TURNS} == TURNS
    assert policy.act({"text": "a", "facing": "north"}, mask=[False, True]) == "right"
    ids = policy.model.tokenizer("cb")["input_ids"]
    assert policy.act_batch({"ids": [ids, ids], "facing": ["north", "south"]}) == (["right", "left"], None)
    with pytest.raises(offbeat.InputError, match="'east', but the policy knows only"):
        policy.act({"text": "a", "facing": "east"})
    with pytest.raises(offbeat.InputError, match="'facing' is missing"):
        policy.act("a")


def test_weights_decide_between_examples_that_disagree(model_folder):
    rows = [{"ids": [5, 6], "target": n % 2, "weight": 1 + 2 * (n % 2)} for n in range(32)]
    result = offbeat.clone(rows, model=model_folder("llama"), steps=60, effective_batch=32, validation=0, **QUICK)
    actions, _ = offbeat.load(result, seed=0).act_batch([[5, 6]] * 1000, deterministic=False)
    assert np.mean(actions) == pytest.approx(0.75, abs=0.05)


def test_a_csv_clones_like_json_lines_with_any_microbatch_and_resumes(model_folder):
    rows = [
        row | {"facing": int(row["facing"] == "north"), "target": int(row["target"] == "left")} for row in DECISIONS
    ]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([[name.title() for name in rows[0]], *(row.values() for row in rows)])
    common = QUICK | {"model": model_folder("gpt2"), "validate_every": 2, "steps": 4, "learning_rate": 1e-3}
    whole = offbeat.clone("rows.jsonl", **common)
    part = offbeat.clone("rows.csv", microbatch=3, callback=lambda _: False, **common)
    offbeat.resume(part, progress=False)
    whole_losses = [row["validation_loss"] for row in metrics(whole.run)]
    resumed_losses = [row["validation_loss"] for row in metrics(part.run)]
    assert whole_losses == pytest.approx(resumed_losses, rel=1e-3)


def test_completions_are_a_warm_start_for_tuning(model_folder):
    def turn(role, content):
        return {"role": role, "content": content}

    rows = [{"messages": [turn("user", letter), turn("assistant", letter * 2)]} for letter in "abc" * 20]
    clone = offbeat.clone(rows, model=model_folder("llama"), steps=80, **QUICK)
    assert offbeat.load(clone).act([turn("user", "b")]) == "bb"

    def doubles(prompts, completions):
        pairs = zip(prompts, completions, strict=True)
        return [prompt[0]["content"] * 2 == completion[0]["content"] for prompt, completion in pairs]

    common = {"prompts": [[turn("user", "c")]], "reward": doubles, "init": clone, "steps": 1, "validation": 0}
    assert offbeat.tune(model_folder("llama"), max_new_tokens=4, temperature=0.3, **common).mean_return > 0.9
    with pytest.raises(offbeat.InputError, match="was trained from"):
        offbeat.tune(model_folder("gpt2"), **common)
    with pytest.raises(offbeat.InputError, match="leave lora_rank out"):
        offbeat.tune(model_folder("llama"), lora_rank=2, max_new_tokens=4, **common)


def test_the_grid_game_is_cloned_and_played(model_folder, cli, visit):
    rows = runpy.run_path(str(GAME))["demonstrations"](40)
    Path("moves.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = [
        "--model",
        model_folder("llama"),
        "--env",
        f"{GAME}:GridGame",
        "--weights",
        "balanced",
        "--eval-episodes",
        1,
    ]
    result = cli("clone", "moves.jsonl", *flags, "--steps", 3, "--out", "run")
    assert "Observation: text, facing. Action: target. Recognised: episode, level." in result.err
    assert json.loads(cli("eval", "run", "--episodes", 2, "--json").out)["episodes"] == 2
    assert "Confusion matrix of target" in visit(Path("run/report.html")).inner_text("body")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a" * 200}, "row 81: the prompt is too long"),
        ({"text": None}, "row 81: the text is missing"),
        ({"target": 0.5}, "row 81: the target is 0.5"),
        ({"facing": None}, "row 81: column 'facing' is empty"),
        ({"episode": None}, "row 81: column 'episode' is empty"),
    ],
)
def test_a_bad_row_is_named_or_dropped(model_folder, row, message):
    rows, common = [*DECISIONS, DECISIONS[0] | row], {"model": model_folder("llama"), "steps": 1, **QUICK}
    with pytest.raises(offbeat.InputError, match=message):
        offbeat.clone(rows, **common)
    with pytest.warns(UserWarning, match=message):
        assert offbeat.clone(rows, drop_bad_rows=True, **common).details["rows"] == 80


def test_settings_of_the_other_kind_of_clone_are_refused():
    with pytest.raises(offbeat.InputError, match="hidden is a setting for cloning without --model"):
        offbeat.clone(DECISIONS, model="any", hidden=8)
    with pytest.raises(offbeat.InputError, match="lora_rank is a setting for cloning with --model"):
        offbeat.clone(DECISIONS, lora_rank=8)
