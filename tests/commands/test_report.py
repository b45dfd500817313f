"""The report, in a real browser."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL
from logged import RISE, logged_run, report_findings, summary
from PIL import Image
from scipy import stats
from toys import Lottery, Toy

import offbeat
from offbeat import InputError
from offbeat.cli import results
from offbeat.intervals import difference_margin95
from offbeat.pages.markup import image_tag
from offbeat.runs.result import Result
from offbeat.sampling.evaluation import summarise_episodes
from offbeat.sampling.play_tracker import PlayedEpisode


def finding_titles(page):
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


def test_a_real_run_on_pure_noise_shows_no_improvement(visit):
    run = offbeat.train(Lottery, steps=15_000, env_kwargs={"terminates": True}, progress=False)
    return_finding, critic_finding = finding_titles(visit(run.run / "report.html"))
    assert re.fullmatch("The return did not (clearly )?improve.", return_finding)
    assert critic_finding == "The critic explains nothing."


def test_runs_are_grouped_by_settings_with_intervals(visit):
    for seed in range(3):
        logged_run(f"fast/{seed}", seed, {"clip": 0.3, "workers": seed}, mean_return=RISE + seed)
        logged_run(f"slow/{seed}", seed, {"clip": 0.1}, mean_return=RISE / 2 + 10 * seed)
    page = visit(offbeat.report("fast", "slow", "slow/0", out="both.html"))
    rows = [row.split() for row in page.locator("table").first.locator("tbody tr").all_inner_texts()]
    # Student's t for 3 samples is 4.303, and their standard deviations are 1 and 10.
    assert rows == [
        ["clip=0.3", "3", "10,000", "401", "±", "2.484"],
        ["clip=0.1", "3", "10,000", "210", "±", "24.84"],
    ]
    chart = page.locator("svg").first
    assert [chart.locator(shape).count() for shape in (".faint polyline", ".plain polyline", "polygon")] == [6, 2, 0]
    assert finding_titles(page)[0] == "One setting is clearly ahead."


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
    markup = "<img src=x onerror=document.title='ran'>\"&"

    class Sim(Toy):
        def __init__(self, **kwargs):
            super().__init__()

        def info(self):
            return {markup: 1}

    Sim.__name__ = markup
    page = visit(
        offbeat.train(Sim, out=markup, steps=64, env_kwargs={markup: markup}, info_keys=[markup], **SMALL).run
        / "report.html"
    )
    assert page.title() == page.locator("h1").inner_text() == markup
    assert page.locator("img").count() == 0
    assert f"info/{markup}" in page.locator("figcaption strong").all_inner_texts()


def test_a_run_with_only_a_partial_row_of_metrics_still_has_a_report(run, visit):
    (run / "metrics.jsonl").write_text('{"steps": 3')
    assert finding_titles(visit(offbeat.report(run))) == ["Too short to judge."]


def test_the_interval_of_a_success_rate_stays_between_0_and_1(visit):
    for seed, rate in enumerate([1, 1, 1, 1, 1, 0.1]):
        logged_run(f"many/{seed}", seed, mean_return=RISE, success_rate=rate)
    # Student's t for 6 samples is 2.571, and their standard error is 0.15.
    assert summary("many")[0][-1] == "0.85 (0.4644 to 1)"
    assert summary("many/4", "many/5")[0][-1] == "0.55 (0 to 1)"
    assert summary("many/0", "many/1")[0][-1] == "1 in each"
    chart = visit(offbeat.report("many")).locator("figure", has_text="Success rate")
    assert chart.locator("text[text-anchor=end]").all_text_contents() == ["0", "0.5", "1"]
    top, band = (shape.bounding_box()["y"] for shape in (chart.locator("line").last, chart.locator("polygon")))
    assert band == pytest.approx(top, abs=1)


def test_seeds_that_are_behind_are_not_pooled_with_the_rest():
    for seed, rows in enumerate([100, 100, 1, 0]):
        logged_run(f"run/seed-{seed}", seed, rows=rows, mean_return=RISE)
    assert summary("run") == [
        ["Sim", "2", "10,000", "400 ± 0"],
        ["Sim, unfinished at 100 steps", "1", "100", "0"],
        ["Sim, not begun", "1", "0", "n/a"],
    ]
    assert not any("leads" in detail for detail in report_findings("run").values())


def test_unfinished_seeds_are_pooled_at_the_steps_that_all_have_reached():
    for seed, rows in enumerate([30, 32]):
        logged_run(f"run/seed-{seed}", seed, rows=rows, mean_return=RISE)
    assert summary("run") == [["Sim", "2", "3,000", "290 ± 0"]]


def test_seeds_that_reached_their_target_are_pooled_and_their_mean_ends_with_the_first(visit):
    for seed, rows in enumerate([50, 100]):
        logged_run(f"run/seed-{seed}", seed, {"stop_at_return": 400}, rows=rows, mean_return=RISE)
    assert summary("run") == [["Sim", "2", "5,000 to 10,000", "400 ± 0"]]
    shorter, longer, mean = visit(offbeat.report("run")).locator("svg").first.locator("polyline").all()
    assert mean.get_attribute("points") == shorter.get_attribute("points") != longer.get_attribute("points")


def test_two_lambdas_are_pooled_only_as_the_seeds_of_one_call():
    offbeat.train(lambda: Toy(3), seed=0, out="short", steps=32, final_episodes=0, **SMALL)
    offbeat.train(lambda: Toy(7), seed=1, out="long", steps=32, **SMALL)
    assert [row[1:] for row in summary("short", "long")] == [["1", "32", "3"], ["1", "32", "7"]]
    assert [row[1] for row in summary(offbeat.train(lambda: Toy(3), seeds=[0, 1], steps=32, **SMALL))] == ["2"]


@pytest.mark.parametrize(
    ("first", "second", "settings", "groups"),
    [
        ({"env": None, "env_identity": "a"}, {"env": None, "env_identity": "a"}, {}, 1),
        ({"env": None, "env_identity": "a"}, {"env": None, "env_identity": "b"}, {}, 2),
        ({"env": None, "env_identity": "a"}, {"env": None}, {}, 2),
        ({"env_identity": "a file"}, {"env_identity": "the file, edited"}, {}, 2),
        (*[{"kind": "tune", "env": None, "has_env": False}] * 2, {"prompts": "p.csv", "reward": ["r.py:f"]}, 1),
        (*[{"kind": "tune", "env": None, "has_env": False}] * 2, {"prompts": "p.csv", "reward": ["<lambda>"]}, 2),
        (*[{"kind": "tune", "env": None, "has_env": False}] * 2, {"prompts": None, "reward": ["r.py:f"]}, 2),
        (*[{"kind": "clone", "data": None}] * 2, {}, 2),
        (*[{"kind": "dream"}] * 2, {"relabel": "<lambda>"}, 2),
    ],
)
def test_runs_are_pooled_only_if_known_to_be_alike(first, second, settings, groups):
    runs = logged_run("a", 0, settings, first, mean_return=1), logged_run("b", 1, settings, second, mean_return=2)
    assert len(summary(*runs)) == groups


def test_only_runs_of_one_task_compete():
    easy, hard = (logged_run(str(wind), 0, {"env_kwargs": {"wind": wind}}, mean_return=-wind) for wind in (1, 9))
    other = logged_run("other", 0, {"env_kwargs": {"wind": 1}, "clip": 0.1}, mean_return=0)
    assert "Too few seeds to compare." in report_findings(easy, other).keys() - report_findings(easy, hard).keys()
    edited = [logged_run(digest, record={"env_identity": digest}, mean_return=len(digest)) for digest in ("a", "bb")]
    assert "may not be the same" in report_findings(*edited)["Too few seeds to compare."]


def test_no_file_is_replaced_that_was_not_named():
    first, second = logged_run("runs/a", mean_return=1), logged_run("runs/b", mean_return=2)
    existing = [Path("report.html"), Path("runs/report.html"), Path(first, "notes.html")]
    for path in existing:
        path.write_text("mine")
    assert [str(offbeat.report(first, second)) for _ in range(2)] == ["report-2.html", "report-3.html"]
    assert offbeat.report("runs") == Path("runs/report-2.html")
    with pytest.raises(InputError, match="also an input"):
        offbeat.report(existing[2], second, out=existing[2])
    assert [path.read_text() for path in existing] == ["mine"] * 3
    assert "2 runs" in offbeat.report(first, second, out="report.html").read_text()


def test_the_report_that_training_wrote_is_refreshed(run):
    shutil.copytree(run, "many/seed-0")
    for folder in (run, Path("many")):
        (folder / "report.html").write_text("stale")
        assert offbeat.report(folder) == folder / "report.html"
        assert "CartPole" in (folder / "report.html").read_text()


def test_secrets_are_masked_everywhere():
    def run_with_secret(name, secret):
        kwargs = {"api_key": secret, "db": {"url": f"pg://me:{secret}@host"}, "tries": 3}
        record = {"env_name": "http://me:hunter0@host/sim", "metadata": {"token": secret}}
        return logged_run(name, 0, {"env_kwargs": kwargs}, record, mean_return=1, **{"info/u?token=hunter0": 1})

    short = [logged_run(f"short{n}", 0, {"env_kwargs": {"password": f"hunter{n}"}}, mean_return=1) for n in (1, 2)]
    page = offbeat.report(run_with_secret("a", "hunter1"), run_with_secret("b", "hunter2")).read_text()
    assert "hunter" not in page + offbeat.report(*short).read_text() and "tries" in page
    assert [row[0] for row in summary(*short)] == [f'env_kwargs={{"password": ***}} in short{n}' for n in (1, 2)]


def test_a_runs_name_cannot_drive_the_terminal(cli):
    for words in (["train", "CartPole-v1", "--steps", 64, "--out", "\x1b[2Jrun"], ["report", "\x1b[2Jrun"]):
        printed = cli(*words).out
        assert "\x1b" not in printed and "[2Jrun" in printed
    assert json.loads(cli("report", "\x1b[2Jrun", "--json").out) == {"report": "\x1b[2Jrun/report.html"}


@pytest.mark.parametrize(
    ("kind", "mean_return", "details", "words"),
    [
        ("clone", None, {"validation_loss": None}, "nothing held out"),
        ("tune", 0.5, {"model": "m", "eval_return": 0.25}, "mean reward 0.5, 0.25 on held-out prompts"),
        ("tune", None, {"model": "m", "eval_return": None}, "no reward was given"),
        ("ppo", None, {}, "no episode ended"),
    ],
)
def test_the_terminal_names_what_each_kind_of_run_measures(kind, mean_return, details, words):
    run = Path(logged_run("run", record={"kind": kind}))
    _, text = results.training(Result(run, 1, mean_return, details=details))
    assert text.startswith(f"run: 1 step, {words}\n")


def test_one_failure_in_many_is_not_rounded_away():
    evaluation = summarise_episodes([PlayedEpisode(1.0, 1.0, success=float(index > 0)) for index in range(300)])
    assert results.evaluation(evaluation)[1].endswith("over 99% succeeded")


def test_an_embedded_image_keeps_its_pixels():
    pixels = np.random.default_rng(0).integers(256, size=(5, 14, 3), dtype=np.uint8)[:, ::2]
    png = base64.b64decode(re.search('base64,(.*)"', image_tag(pixels, "noise"))[1])
    np.testing.assert_array_equal(Image.open(io.BytesIO(png)), pixels)
