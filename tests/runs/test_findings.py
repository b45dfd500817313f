"""A report's findings: only significant changes, in words that fit the run's numbers and settings."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL
from logged import RISE, logged_run, report_findings
from toys import Toy

import offbeat
from offbeat.reporting.trend import estimate_trend

ROWS = np.arange(100)
COLLAPSE = np.where(ROWS < 70, RISE, 9)
NOISES = {
    "normal": lambda rng, count: rng.normal(size=count),
    "two lucky episodes": lambda rng, count: np.where(rng.random(count) < 2 / count, 0.0, -50.0),
    "successes": lambda rng, count: np.where(rng.random(count) < 0.1, 1.0, 0.0),
    "heavy tail": lambda rng, count: rng.lognormal(0, 1.5, count),
}
DREAM, TUNE = {"kind": "dream"}, {"kind": "tune"}


def simulate_rolling_mean(rng, rows, episodes_per_row, noise="normal", level=np.zeros_like):
    """The mean of the last 20 returns, and the episode count. `level` maps progress in [0, 1] to the true mean."""
    episode_counts = 1 + np.cumsum(rng.poisson(episodes_per_row, rows))
    returns = NOISES[noise](rng, episode_counts[-1]) + level(np.linspace(0, 1, episode_counts[-1]))
    window_starts = np.minimum(np.maximum(0, episode_counts - 20), [0, *episode_counts[:-1]])
    return np.array(
        [returns[first:last].mean() for first, last in zip(window_starts, episode_counts, strict=True)]
    ), episode_counts


def simulate_trends(count, rows, episodes_per_row, logs_episodes=True, **keywords):
    rng = np.random.default_rng(0)
    for _ in range(count):
        means, episode_counts = simulate_rolling_mean(rng, rows, episodes_per_row, **keywords)
        yield estimate_trend((np.arange(rows), means), episode_counts if logs_episodes else None)


@pytest.mark.parametrize(
    ("noise", "rows", "episodes_per_row", "logs_episodes"),
    [
        *((noise, *shape, True) for noise in NOISES for shape in [(12, 30), (100, 0.3), (100, 5)]),
        *((noise, 100, rate, False) for noise in ("normal", "successes", "heavy tail") for rate in (1, 5, 30)),
    ],
)
def test_noise_is_seldom_taken_for_a_change(noise, rows, episodes_per_row, logs_episodes):
    changes = [
        trend.overall.is_rise or trend.overall.is_fall or trend.recent.is_rise or trend.from_peak.is_fall
        for trend in simulate_trends(40, rows, episodes_per_row, logs_episodes, noise=noise)
    ]
    assert sum(changes) <= 4


@pytest.mark.parametrize(("rows", "episodes_per_row", "size"), [(100, 5, 1.5), (12, 30, 3), (100, 0.3, 10)])
def test_a_rise_of_a_few_standard_deviations_is_detected(rows, episodes_per_row, size):
    assert (
        sum(trend.overall.is_rise for trend in simulate_trends(20, rows, episodes_per_row, level=lambda x: size * x))
        >= 18
    )


@pytest.mark.parametrize("episodes_per_row", [5, 100])
def test_a_sudden_fall_is_detected(episodes_per_row):
    trends = simulate_trends(20, 100, episodes_per_row, level=lambda x: np.where((x > 0.2) & (x < 0.7), 3.0, 0.0))
    assert sum(trend.to_peak.is_rise and trend.from_peak.is_fall for trend in trends) >= 18


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"mean_return": RISE, "entropy": 0.001, "explained_variance": 0, "kl": 1e-9}, ["The return rose."]),
        ({"mean_return": RISE + np.where(ROWS // 5 % 2, 30, -30)}, ["The return rose."]),
        ({"mean_return": np.where(ROWS < 2, 20, 500)}, ["The return rose."]),
        *(({"mean_return": flat}, ["The return did not improve."]) for flat in (0, 0.11, -0.47, 1 / 3, 1e300)),
        ({"mean_return": ROWS}, ["The return was still rising at the end."]),
        ({"mean_return": 1e-200 * ROWS}, ["The return was still rising at the end."]),
        ({"mean_return": -ROWS}, ["The return fell."]),
        ({"mean_return": np.abs(ROWS - 49.5)}, ["The return rose lately, but not clearly above its start."]),
        ({"mean_return": COLLAPSE}, ["The policy collapsed."]),
        ({"mean_return": np.where((ROWS >= 10) & (ROWS < 30), 9, 0), "episodes": 30 * ROWS}, ["The policy collapsed."]),
        ({"mean_return": np.where(ROWS // 10 == 4, -49.99, -50)}, ["The return did not improve."]),
        ({"mean_return": np.where(ROWS // 4 == 9, -45, -50), "episodes": 5 * ROWS}, ["The return did not improve."]),
        ({"mean_return": np.where(ROWS // 8 == 5, -45, -50)}, ["The return did not improve."]),
        ({"mean_return": 9, "entropy": 0.001}, ["The return did not improve.", "The policy stopped exploring."]),
        ({"mean_return": RISE, "epochs": 0.5}, ["The steps are too large.", "The return rose."]),
        ({"mean_return": 9, "kl": 1e-9}, ["The return did not improve.", "The policy barely moves."]),
        ({"mean_return": RISE, "episodes": 1 + ROWS // 30}, ["Too short to judge."]),
        ({"kl": 0.01}, ["No episode ended."]),
    ],
)
def test_findings(columns, expected):
    assert list(report_findings(logged_run("run", **columns))) == expected


def test_words_agree_with_their_numbers():
    rng, titles = np.random.default_rng(0), set()
    for index in range(60):
        knots = rng.normal(0, rng.choice([0, 0.3, 3]), 4)
        means, episode_counts = simulate_rolling_mean(
            rng, 100, 5, level=lambda x, knots=knots: np.interp(x, [0, 0.3, 0.6, 1], knots)
        )
        ((title, detail),) = report_findings(logged_run(str(index), mean_return=means, episodes=episode_counts)).items()
        before, after, *rest = map(float, re.findall(r"-?\d[\d.]*(?:e-\d+)?(?<!\.)", detail.replace(",", "")))
        if "early on" in detail:
            assert rest[0] > after and (rest[0] > before or "not clearly" in title), detail
        else:
            assert (after > before) == any(words in title for words in ("rose", "not clearly")), detail
        if "improve" in title:
            assert abs(after - before) <= rest[0], detail
        titles.add(title)
    assert len(titles) >= 6


def test_the_first_episodes_to_end_do_not_set_the_starting_return():
    """With many environments and a policy that never changes, those are the short ones."""
    rng, envs = np.random.default_rng(0), 256
    lengths = rng.integers(5, 40, (envs, 100))
    ends, times = lengths.cumsum(axis=1), 5 + 3 * ROWS
    means = [lengths[(time - 3 < ends) & (ends <= time)].mean() for time in times]
    episode_counts = [(ends <= time).sum() for time in times]
    run = logged_run("run", steps=envs * times, mean_return=means, mean_length=means, episodes=episode_counts)
    assert means[0] == 5 and means[-1] > 20 and "improve" in next(iter(report_findings(run)))


@pytest.mark.parametrize(
    ("settings", "present", "absent"),
    [
        ({"anneal": True}, "annealed", "level"),
        ({"anneal": False}, "No further rise stands out", "annealed"),
        ({"anneal": True, "steps": 50_000}, "unfinished", "--steps"),
        ({"anneal": True, "steps": 50_000, "stop_at_return": 400}, "--stop-at-return", "unfinished"),
    ],
)
def test_a_flat_end_is_not_called_convergence(settings, present, absent):
    detail = report_findings(logged_run("run", settings=settings, mean_return=RISE))["The return rose."]
    assert present in detail and absent not in detail


@pytest.mark.parametrize(
    ("advice", "record", "columns", "other_settings"),
    [
        ("--eval-every", {}, {"mean_return": COLLAPSE}, {"eval_every": 1000}),
        ("set a --target-kl", {}, {"mean_return": COLLAPSE}, {"target_kl": 0.02}),
        ("--max-episode-steps", {}, {"kl": 0.01}, {"max_episode_steps": 50_000}),
        ("--max-episode-steps", {}, {"kl": 0.01}, {"envs": 64}),
        ("--max-episode-steps", DREAM, {"reconstruction_loss": 1}, {"explore": "pure"}),
        ("--workers", {}, {"mean_return": RISE, "collect_seconds": 1}, {"envs": 1}),
        ("--explore bonus", DREAM, {"mean_return": 0, "reconstruction_loss": 1}, {"explore": "bonus"}),
        ("--anneal", DREAM, {"mean_return": COLLAPSE, "reconstruction_loss": 1}, {"anneal": True}),
        ("It went from", DREAM, {"mean_return": RISE, "reconstruction_loss": 1}, {"relabel": "task.py:left"}),
        ("--init", TUNE, {"mean_return": 0, "equal_reward_share": 1}, {"init": "clone"}),
        ("--sampler of higher precision", TUNE, {"mean_return": RISE, "mismatch_k3": 1}, {"sampler": "fp32"}),
    ],
)
def test_advice_fits_the_run(advice, record, columns, other_settings):
    assert advice in str(report_findings(logged_run("fits", record=record, **columns)))
    assert advice not in str(report_findings(logged_run("other", settings=other_settings, record=record, **columns)))


def test_episodes_that_are_only_longer_than_the_run():
    detail = report_findings(offbeat.train("Pendulum-v1", steps=320, **SMALL))["No episode ended."]
    assert "taken 160 steps, and an episode can last 200" in detail and "--max-episode-steps" not in detail


def test_weighting_by_return_is_advised_only_where_it_is_new_and_possible():
    rng = np.random.default_rng(0)
    noise = {"obs": rng.normal(size=(200, 1)), "action": rng.integers(2, size=200)}
    episodes = noise | {"episode": np.arange(200) // 5, "reward": rng.normal(size=200)}

    def advice(data, **settings):
        run = offbeat.clone(data, env=Toy, steps=4, validate_every=1, learning_rate=0, progress=False, **settings)
        return report_findings(run)["The clone explains little of the actions."]

    assert "--weights return" in advice(episodes)
    assert "--weights" not in advice(episodes, weights="return") + advice(noise)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        (1 / (1 + ROWS), "The validation loss was still falling."),
        (1 / (1 + ROWS) ** 3, "The validation loss fell."),  # by too little to outlast its patience
        (np.abs(ROWS - 30), "The validation loss fell."),
        (1 + ROWS, "The validation loss did not fall after the first validation."),
    ],
)
def test_the_validation_loss_of_behaviour_cloning(losses, expected):
    patience = {"patience": 10 if losses[-1] < 1e-3 else None}
    run = logged_run("run", settings=patience, record={"kind": "clone"}, validation_loss=losses)
    fit = {"account": [], "best_step": 1, "split": "validation", "errors": [], "confusions": []}
    Path(run, "fit.json").write_text(json.dumps(fit))
    assert list(report_findings(run)) == [expected]


def test_grpo_compares_the_held_out_reward_with_the_training_reward():
    findings = report_findings(logged_run("run", record=TUNE, mean_return=RISE, eval_return=1 - ROWS / 200))
    assert list(findings) == ["The training reward rose.", "The held-out reward did not rise with it."]


def test_a_warm_start_that_was_never_compared_claims_no_rise():
    findings = report_findings(logged_run("run", settings={"init": "clone"}, mean_return=RISE))
    assert list(findings) == ["Not compared with the starting policy."]
