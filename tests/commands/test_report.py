"""The report, in a real browser."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL
from scipy import stats
from toys import Lottery, Toy

import offbeat
from offbeat.intervals import difference_margin95

RISE = np.minimum(np.arange(100) * 10.0, 400)
ZIGZAG = np.where(np.arange(100) // 5 % 2, 30, -30)


def logged_run(name, seed=0, settings=None, **columns):
    """A run with the given metrics and no learner behind it."""
    Path(name).mkdir(parents=True)
    record = {
        "format": 1,
        "kind": "ppo",
        "env": None,
        "env_name": "Sim",
        "metadata": {},
        "largest_entropy": 0.69,
    }
    record["settings"] = {"seed": seed, "epochs": 8, "workers": 0, **(settings or {})}
    Path(name, "config.json").write_text(json.dumps(record))
    values = {key: np.broadcast_to(column, 100).tolist() for key, column in columns.items()}
    rows = ({"steps": 100 * (i + 1), **{key: column[i] for key, column in values.items()}} for i in range(100))
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def findings(page):
    return page.locator(".findings strong").all_inner_texts()


def test_a_real_run_draws_its_curves_and_fits_a_phone(run, visit):
    page = visit(run / "report.html")
    assert page.title() == "CartPole-v1"
    assert {"Return", "Entropy", "Explained variance"} <= set(page.locator("figcaption strong").all_inner_texts())
    assert page.locator("polyline").first.bounding_box()["width"] > 500
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_a_curve_sits_on_its_axis_labels(visit):
    page = visit(offbeat.report(logged_run("run", mean_return=RISE)))
    chart = page.locator("svg").first
    curve = chart.locator("polyline").bounding_box()
    for label, height in (("400", curve["y"]), ("0", curve["y"] + curve["height"])):
        text = chart.locator("text[text-anchor=end]", has_text=re.compile(f"^{label}$")).bounding_box()
        assert text["y"] < height < text["y"] + text["height"]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"mean_return": RISE, "entropy": 0.001}, ["The return rose and levelled off."]),
        ({"mean_return": RISE + ZIGZAG}, ["The return rose and levelled off."]),
        ({"mean_return": ZIGZAG}, ["The return did not improve."]),
        *(({"mean_return": flat}, ["The return did not improve."]) for flat in (0.11, 0.21, 0.7, -0.47, 1 / 3)),
        ({"mean_return": np.arange(100)}, ["The return was still rising at the end."]),
        ({"mean_return": np.where(np.arange(100) < 70, RISE, 9)}, ["The policy collapsed."]),
        (
            {"mean_return": 9, "entropy": 0.001},
            ["The return did not improve.", "The policy collapsed to one action and stopped exploring."],
        ),
        (
            {"mean_return": RISE, "epochs": 0.5},
            ["The steps are too large.", "The return rose and levelled off."],
        ),
        ({"mean_return": 9, "kl": 1e-9}, ["The return did not improve.", "The policy barely moves."]),
        ({"kl": 0.01}, ["No episode ended."]),
    ],
)
def test_findings(visit, columns, expected):
    assert findings(visit(offbeat.report(logged_run("run", **columns)))) == expected


def test_a_real_run_on_pure_noise_is_seen_for_what_it_is(visit):
    run = offbeat.train(Lottery, steps=15_000, env_kwargs={"terminates": True}, progress=False)
    assert findings(visit(run.run / "report.html")) == [
        "The return did not improve.",
        "The critic explains nothing.",
    ]


def test_runs_are_grouped_by_settings_with_intervals(visit):
    for seed in range(3):
        logged_run(f"fast/{seed}", seed, {"clip": 0.3, "workers": seed}, mean_return=RISE + seed)
        logged_run(f"slow/{seed}", seed, {"clip": 0.1}, mean_return=RISE / 2 + 10 * seed)
    page = visit(offbeat.report("fast", "slow", "slow/0", out="both.html"))
    rows = [row.split() for row in page.locator("table").first.locator("tbody tr").all_inner_texts()]
    # Student's t for 3 samples is 4.303, and their deviations are 1 and 10.
    assert rows == [
        ["clip=0.3", "3", "10,000", "401", "±", "2.484"],
        ["clip=0.1", "3", "10,000", "210", "±", "24.84"],
    ]
    assert page.locator("svg").first.locator("polygon").count() == 2
    assert findings(page)[0] == "One setting is clearly ahead."


def test_rows_in_another_order_make_the_same_report():
    run = logged_run("run", mean_return=RISE)
    before, metrics = offbeat.report(run).read_text(), Path(run, "metrics.jsonl")
    metrics.write_text("".join(reversed(metrics.read_text().splitlines(keepends=True))))
    assert offbeat.report(run).read_text() == before


def test_runs_with_one_seed_are_never_pooled(visit):
    page = visit(offbeat.report(logged_run("before", mean_return=1), logged_run("after", mean_return=2)))
    assert page.locator(".key").all_inner_texts() == ["Sim in before", "Sim in after"]


def test_the_interval_for_a_difference_is_welchs():
    first, second = [1, 2, 6], [0, 5, 9, 30]
    low, high = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert difference_margin95(first, second) == pytest.approx((high - low) / 2)


def test_users_text_stays_text(visit):
    nasty = "<img src=x onerror=document.title='ran'>\"&"

    class Sim(Toy):
        def __init__(self, **kwargs):
            super().__init__()

        def info(self):
            return {nasty: 1}

    Sim.__name__ = nasty
    page = visit(
        offbeat.train(Sim, out=nasty, steps=64, env_kwargs={nasty: nasty}, info_keys=[nasty], **SMALL).run
        / "report.html"
    )
    assert page.title() == page.locator("h1").inner_text() == nasty
    assert page.locator("img").count() == 0
    assert f"info/{nasty}" in page.locator("figcaption strong").all_inner_texts()


def test_a_run_with_no_rows_or_a_torn_one_still_has_a_report(run, visit):
    (run / "metrics.jsonl").write_text('{"steps": 3')
    assert findings(visit(offbeat.report(run))) == ["Too short to judge."]
