"""Columns of words become categories, which a policy keeps, takes and returns."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import offbeat
from offbeat import InputError

pytestmark = pytest.mark.filterwarnings("ignore::offbeat.errors.Notice")


def trades(rows=400, trends=("rising", "falling", "none")):
    rng = np.random.default_rng(0)
    price, trend = rng.normal(size=rows), rng.choice(trends, rows)
    return {
        "price": price,
        "Trend": trend,
        "action": np.where(trend == "none", "hold", np.where(trend == "rising", "buy", "sell")),
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return offbeat.clone(trades(), steps=200, out=tmp_path_factory.mktemp("words"), progress=False).run


def test_a_policy_takes_and_returns_words(run):
    policy = offbeat.load(run)
    assert policy.act({"price": 0.1, "Trend": "rising"}) == "buy" and policy.act([0.1, "none"]) == "hold"
    assert policy.act_batch([[0.1, "falling"], [0.2, "rising"]])[0].tolist() == ["sell", "buy"]
    assert policy.act_batch({"price": [0.1], "Trend": ["none"]})[0].tolist() == ["hold"]
    assert policy.log_prob([0.1, "rising"], "buy") > -0.1 and "buy" in policy.action_space
    with pytest.raises(InputError, match=r"'flat' is not among Categories\('falling', 'none', 'rising'\)"):
        policy.act([0.1, "flat"])
    with pytest.raises(InputError, match=r"columns \['price', 'Trend'\]"):
        policy.act([0.1])


def test_so_does_its_export(run):
    exported = offbeat.export(run, out="policy.onnx")
    inputs = {"obs.price": np.zeros(3), "obs.Trend": np.array(["rising", "falling", "flat"], object)}
    actions, valid = onnxruntime.InferenceSession(exported).run(["action", "valid"], inputs)
    assert actions[:2].tolist() == ["buy", "sell"] and valid.tolist() == [True, True, False]
    assert exported.outputs["action"] == "string (n)"


def test_later_data_is_numbered_as_the_policy_numbers_it(run):
    later = offbeat.clone(trades(trends=["rising"]), init=run, steps=20, progress=False)
    assert offbeat.load(later).act([0.1, "rising"]) == "buy"
    with pytest.raises(InputError, match="row 1: column 'Trend' holds 'flat', but the policy knows only"):
        offbeat.clone(trades(trends=["flat"]), init=run, steps=1, progress=False)


def test_files_share_their_categories():
    found = offbeat.inspect(trades(trends=["rising"]), trades(trends=["none", "falling"]))
    assert (found.categories, found.action_names) == ([3], ["buy", "hold", "sell"])


def test_spellings_of_one_word_are_merged():
    found = offbeat.inspect(
        {"x": ["café", "Cafe\u0301", "café.", "a", "A"], "action": ["Buy", "buy", "buy", "sell", "sell"]}
    )
    assert (found.categories, found.action_names) == ([3], ["buy", "sell"])


def test_several_actions_may_mix_words_and_numbers():
    columns = trades() | {"lots": np.linspace(0.5, 2, 400)}
    action = offbeat.load(offbeat.clone(columns, action="action,lots", steps=100, progress=False)).act([0, "falling"])
    assert action["action"] == "sell" and 0.5 <= action["lots"] <= 2


def test_a_policy_of_numbers_takes_them_by_name_too():
    policy = offbeat.load(
        offbeat.clone({"a": [0.5, 1.5], "b": [2.5, 0.5], "action": [0.1, 0.9]}, steps=30, validation=0, progress=False)
    )
    assert policy.act({"b": 2.5, "a": 0.5, "other": 3}) == policy.act([0.5, 2.5]) != policy.act([2.5, 0.5])


@pytest.mark.parametrize("cell", ["user-{n:05x}z", "2026-03-{day:02d}", "img/{n}.png"])
def test_identifiers_and_dates_are_not_observed(cell):
    found = offbeat.inspect(trades() | {"seen": [cell.format(n=n, day=1 + n // 100) for n in range(400)]})
    assert found.categories == [3] and any("'seen'" in warning for warning in found.warnings)


@pytest.mark.parametrize(
    "cells", [["$3.50", "$4.25"], ["12 kg", "14 kg"], ["1.5", "2.5", "oops"], ["yes"] * 20 + ["oops"]]
)
def test_miswritten_numbers_are_no_category(cells):
    Path("log.csv").write_text("x,action\n" + "".join(f"{cell},1\n" for cell in cells))
    with pytest.raises(InputError, match="which is not a number"):
        offbeat.inspect("log.csv")


def test_too_many_categories_are_refused():
    with pytest.raises(InputError, match="over 1,000 different words"):
        offbeat.inspect({"shop": [f"s{n // 3}x" for n in range(6000)], "action": np.arange(6000) % 2})
