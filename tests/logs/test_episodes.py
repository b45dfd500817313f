"""Where a log's episodes end and why, what the logger's probabilities were, and what `inspect` says of it."""

from pathlib import Path

import numpy as np
import pytest

import offbeat
from offbeat import InputError
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.logs import as_logs
from offbeat.data.demos.reading import read_data

pytestmark = pytest.mark.filterwarnings("ignore::offbeat.errors.Notice")


def logs_of(columns, time_limit=None, gamma=1.0, **settings):
    config = DemoConfig(validation=0, **settings)
    return as_logs(read_data(columns, config, reads_outcomes=True, reads_probabilities=True), config, time_limit, gamma)


def episodes(lengths, **flags):
    """Each keyword lists the episodes at whose last step that flag is set."""
    episode, rng = np.arange(len(lengths)).repeat(lengths), np.random.default_rng(0)
    is_last = np.diff(episode, append=-1) != 0
    columns = {"episode": episode, "x": rng.normal(size=len(episode)), "action": np.arange(len(episode)) % 2}
    return (
        columns
        | {"reward": rng.normal(size=len(episode))}
        | {name: is_last & np.isin(episode, own) for name, own in flags.items()}
    )


VARIED, EVERY = [30, 12, 30, 9, 21, 17], range(6)


@pytest.mark.parametrize(
    ("columns", "time_limit", "terminated", "whole", "horizon"),
    [
        (episodes(VARIED, terminated=[1, 3], truncated=[0, 2, 4]), None, [1, 3], [0, 1, 2, 3, 4], 30),
        (episodes(VARIED, terminated=[0, 1], truncated=[0, 2]), None, [0, 1], [0, 1, 2], 30),
        (episodes(VARIED, done=EVERY, timeout=[0, 2]), None, [1, 3, 4, 5], EVERY, 30),
        (episodes(VARIED, done=EVERY), None, [1, 3, 4, 5], EVERY, 30),
        (episodes(VARIED, done=EVERY), 100, EVERY, EVERY, 100),
        (episodes(VARIED, done=range(5)), None, [1, 3, 4], range(5), 30),
        (episodes(VARIED, terminal=EVERY), 30, [1, 3, 4, 5], EVERY, 30),
        (episodes(VARIED, terminal=EVERY), None, EVERY, EVERY, None),
        (episodes(VARIED), None, [1, 3, 4, 5], EVERY, 30),
        (episodes([30, 12, 29, 9, 21, 17]), None, EVERY, EVERY, None),
        (episodes([11, 30, 30, 30, 30, 17]), None, [], [1, 2, 3, 4], 30),
        (episodes([3] * 6), None, EVERY, EVERY, 3),
        (episodes([30] * 6) | {"reward": np.arange(180) % 30 // 29 * np.arange(180)}, None, EVERY, EVERY, 30),
        (
            episodes([30] * 6, truncated=EVERY) | {"step": np.r_[5:35, np.arange(150) % 30]},
            None,
            [],
            [1, 2, 3, 4, 5],
            30,
        ),
    ],
)
def test_how_episodes_ended(columns, time_limit, terminated, whole, horizon):
    logs = logs_of(columns, time_limit)
    assert logs.episode[logs.terminated].tolist() == list(terminated)
    assert np.flatnonzero(logs.is_whole).tolist() == list(whole) and logs.horizon == horizon


def test_a_shorter_time_limit_keeps_only_the_beginnings_as_episodes():
    logs = logs_of(episodes([30] * 6, truncated=EVERY), time_limit=20)
    assert logs.lengths.tolist() == [20, 10] * 6 and logs.is_whole.tolist() == [True, False] * 6


def unmarked(seed, *, memory, effect, rows=2000):
    rng = np.random.default_rng(seed)
    action, x = rng.integers(3, size=rows), np.zeros(rows)
    for row in range(1, rows):
        x[row] = memory * x[row - 1] + effect * (action[row - 1] - 1) + rng.normal()
    return {"x": x, "rare": rng.random(rows) < 0.002, "action": action, "reward": rng.random(rows)}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("memory", "effect", "has_probabilities", "kind"),
    [(0, 0, False, "bandit"), (0.7, 0, True, "bandit"), (0.7, 0, False, "continuing"), (0, 0.5, True, "continuing")],
)
def test_a_log_without_episodes_is_a_process_or_single_decisions(seed, memory, effect, has_probabilities, kind):
    columns = unmarked(seed, memory=memory, effect=effect) | (
        {"propensity": np.full(2000, 1 / 3)} if has_probabilities else {}
    )
    logs = logs_of(columns)
    assert (logs.kind, logs.horizon) == (kind, {"bandit": 1, "continuing": 100}[kind])
    assert (
        logs_of(columns, each_row="episode").kind == "bandit" and logs_of(columns, each_row="step").kind == "continuing"
    )


def test_a_continuing_logs_return_lasts_as_long_as_its_discount():
    logs = logs_of(unmarked(0, memory=0.9, effect=1), gamma=0.8)
    assert 0.8**logs.horizon < 1e-3 < 0.8 ** (logs.horizon - 1) and not logs.terminated.any()


@pytest.mark.parametrize("name", ["t", "timestamp"])
@pytest.mark.parametrize(
    "order", [np.arange(119)[::-1], np.random.default_rng(0).permutation(119)], ids=["newest first", "shuffled"]
)
def test_a_clock_puts_rows_in_order(name, order):
    columns, time = episodes(VARIED), np.concatenate([np.arange(n) for n in VARIED])
    clock = time if name == "t" else [f"2026-03-01T10:{minute:02d}:00" for minute in time]
    logs = logs_of({key: np.array(column)[order] for key, column in (columns | {name: clock}).items()})
    assert sorted(logs.lengths) == sorted(VARIED) and (time[order][logs.rows] == logs.time).all()


def test_a_countdown_is_no_disorder_and_a_restart_is_an_episode():
    columns, time = episodes(VARIED, terminated=EVERY), np.concatenate([np.arange(n) for n in VARIED])
    assert logs_of(columns | {"t": 30 - time}).rows.tolist() == list(range(119))
    assert logs_of({key: columns[key] for key in ("x", "action", "reward")} | {"t": time}).lengths.tolist() == VARIED


def test_a_split_does_not_make_episodes_and_need_not_have_training_rows():
    splits = np.random.default_rng(0).choice(["test", "val"], 2000)
    assert logs_of(unmarked(0, memory=0, effect=0) | {"split": splits}).kind == "bandit"


def test_files_that_differ_only_in_their_rewards_both_count():
    for reward in (1, 2):
        Path(f"{reward}.csv").write_text(f"x,action,reward\n0.5,1,{reward}\n")
    assert offbeat.inspect("1.csv", "2.csv").total_reward == 3


TWO_STEPS = {"x": [0.5, 1.5], "action": [0, 2], "reward": [1, 1]}


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"action_prob": [0.5, 0.25]}, {}),
        ({"log_prob": np.log([0.5, 0.25])}, {}),
        ({"logp_sampler": np.log([0.5, 0.25])}, {}),
        ({"infos/action_log_probs": np.log([0.5, 0.25])}, {}),
        ({"action_probs": [[0.5, 0.5, 0], [0.5, 0.25, 0.25]]}, {}),
        ({"p": [0.5, 0.25], "prob": [1, 1]}, {"probability_column": "p"}),
        ({"old_logp": np.log([0.5, 0.25])}, {"probability_column": "old_logp"}),
    ],
)
def test_every_form_of_probability(columns, settings):
    dataset = logs_of(TWO_STEPS | columns, **settings).dataset
    np.testing.assert_allclose(np.exp(dataset.logp_sampler), [0.5, 0.25])
    assert dataset.obs_columns == ("x",)


@pytest.mark.parametrize("command", [["offline"], ["inspect"], ["estimate", "always.py:act", "--data"]])
@pytest.mark.parametrize(
    ("name", "cell"), [*(("propensity", cell) for cell in ("0", "1.5", "-0.2", "")), ("logp", "0.5")]
)
def test_an_impossible_probability_is_refused_with_its_row(cli, command, name, cell):
    Path("always.py").write_text("act = lambda obs: 0\n")
    Path("log.csv").write_text(f"x,action,reward,{name}\n0.5,0,1,{-1 if name == 'logp' else 1}\n1.5,1,1,{cell}\n")
    result = cli(*command, "log.csv")
    assert result.status == 2 and f"log.csv, line 3: column {name!r}" in result.err


def test_a_density_may_exceed_1_and_cloning_needs_no_valid_probability():
    assert logs_of(TWO_STEPS | {"action": [0.1, 0.7], "action_prob": [3.0, 1.0]}).dataset.logp_sampler[0] == np.log(3)
    assert offbeat.clone(TWO_STEPS | {"action_prob": [0, 7]}, steps=1, progress=False).details["rows"] == 2


def test_logs_without_rewards_are_refused():
    columns = {"x": [0.5, 1.5], "action": [0, 1], "profit": [1, 2]}
    for command in (offbeat.offline, lambda data: offbeat.estimate(lambda obs: 0, data)):
        with pytest.raises(InputError, match="--reward-column"):
            command(columns)


def test_inspect_shows_roles_ranges_and_what_looks_wrong(cli):
    rows = (f"{n // 10},{n % 10 + (n % 10 > 4)},{np.sin(n):.2f},7,\x1b[2J{n % 2},{n % 2},0,1\n" for n in range(60))
    Path("log.csv").write_text("episode,step,x,stuck,mode,action,reward,prob\n" + "".join(rows))
    text = cli("inspect", "log.csv").out
    assert "60 rows in 6 episodes" in text and "\x1b" not in text
    assert (
        " ".join(next(line for line in text.splitlines() if line.startswith("  x ")).split()) == "x observation -1 to 1"
    )
    for warning in ("'stuck' never changes", "Every reward is 0", "Steps are missing", "logger was deterministic"):
        assert warning in text
