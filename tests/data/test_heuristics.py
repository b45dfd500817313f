"""What the reader infers: columns' roles, what a row holds, the action space, a folder's files."""

import gzip
import json
import warnings
import zipfile
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from helpers import spec_of

import offbeat
from offbeat import InputError
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.reading import read_demonstrations

pytestmark = pytest.mark.filterwarnings("ignore::offbeat.errors.Notice")
RNG, ROWS = np.random.default_rng(0), 60
X, NOISE, ACTION = RNG.normal(size=ROWS).round(3), RNG.normal(size=ROWS).round(2), RNG.integers(2, size=ROWS)
EPISODE, STEP = np.divmod(np.arange(ROWS), 10)
BASE = {"x": X, "action": ACTION}


def read(data, obs_space=None, action_space=None, **settings):
    spec = obs_space and spec_of(obs_space, action_space or spaces.Discrete(2))
    return read_demonstrations(data, DemoConfig(validation=0, **settings), spec and (spec.obs, spec.action))


def box(size):
    return spaces.Box(-np.inf, np.inf, (size,))


def write_csv(columns, name="demos.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(
        "".join(",".join(map(str, row)) + "\n" for row in [columns, *zip(*columns.values(), strict=True)])
    )
    return name


def write_json_lines(rows, name="demos.jsonl"):
    Path(name).write_text("".join(json.dumps(row, default=lambda array: array.tolist()) + "\n" for row in rows))
    return name


def write_workbook(sheets, name="demos.xlsx", corner="C9"):
    def cell(value):
        return f'<c t="inlineStr"><is><t>{value}</t></is></c>' if isinstance(value, str) else f"<c><v>{value}</v></c>"

    kind, numbers = "http://schemas.openxmlformats.org/officeDocument/2006/relationships", range(len(sheets))
    listed = "".join(f'<sheet name="{title}" sheetId="{n + 1}" r:id="s{n}"/>' for n, title in enumerate(sheets))
    links = "".join(f'<Relationship Id="s{n}" Type="{kind}/worksheet" Target="worksheets/{n}.xml"/>' for n in numbers)
    book = f'<Relationship Id="b" Type="{kind}/officeDocument" Target="xl/workbook.xml"/>'
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("_rels/.rels", f"<Relationships>{book}</Relationships>")
        archive.writestr("xl/workbook.xml", f'<workbook xmlns:r="{kind}"><sheets>{listed}</sheets></workbook>')
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        for n, rows in enumerate(sheets.values()):
            body = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            content = f'<worksheet><dimension ref="A1:{corner}"/><sheetData>{body}</sheetData></worksheet>'
            archive.writestr(f"xl/worksheets/{n}.xml", content)
    return name


# Roles


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("level", np.abs(NOISE) * 10),
        ("level", RNG.integers(100, size=ROWS)),
        ("level", 20 - np.abs(np.arange(ROWS) - 30)),
        ("timeout", RNG.integers(5, 60, ROWS)),
        ("timeout", RNG.random(ROWS)),
        ("terminal", RNG.integers(1, 4, ROWS)),
        ("done", RNG.integers(40, size=ROWS)),
        ("step", np.abs(NOISE)),
        ("step", RNG.integers(1, 9, ROWS)),
        ("split", RNG.random(ROWS)),
        ("weight", NOISE),
        ("ep", NOISE),
        *((name, NOISE + 20) for name in ("t", "time", "index", "return_temp", "daily_return", "prev_reward")),
        *((name, NOISE) for name in ("distance_to_reward", "success_rate", "prev_action", "obs.success", "new_orders")),
        ("time_left", 10 - STEP),
        ("cook_time", EPISODE + 0.5),
    ],
)
def test_a_measurement_is_observed_whatever_it_is_called(name, values):
    dataset = read(write_csv(BASE | {name: values}))
    np.testing.assert_array_equal(dataset.obs[0], np.column_stack([X, values]))
    assert dataset.counts["episodes"] == 1 and (dataset.weights == 1).all()


@pytest.mark.parametrize(
    "metadata",
    [
        *({name: EPISODE} for name in ("ep", "eps_id", "Episode Number", "traj_id")),
        *({name: STEP == 9} for name in ("timeout", "terminateds", "next.done", "is_done", "episode_terminals")),
        {"done": (STEP == 9) * (1 + EPISODE % 2)},
        {"step": STEP},
        {"step": STEP * 0.02},
        {"level": EPISODE},
        {"level": np.array([907, 12, 455, 31, 800, 2])[EPISODE], "done": STEP == 9},
        {"episode": EPISODE[(order := RNG.permutation(ROWS))], "step": STEP[order], "level": EPISODE[order] % 3},
    ],
    ids=lambda metadata: " ".join(metadata),
)
def test_episode_metadata_is_not_observed(metadata):
    dataset = read(write_csv(BASE | metadata))
    assert (dataset.obs_columns, dataset.counts["episodes"]) == (("x",), 6)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, NOISE) for name in ("rew", "Reward ($)", "return", "total_reward", "TotalReward", "reward_ctrl")),
        *((name, NOISE) for name in ("action_prob", "action.prob", "log_prob", "propensity_score", "advantages")),
        *((name, NOISE) for name in ("new_x", "x_new", "x'", "return_to_go", "q_values_0", "vf_preds")),
        *((name, STEP == 9) for name in ("success", "is_success")),
        *((name, STEP * 0.1) for name in ("t", "Time (s)", "timestamp", "sim_time", "")),
        *((name, np.arange(ROWS)) for name in ("index", "Unnamed: 0", "id", "frame_index")),
        ("index", RNG.permutation(ROWS)),
        ("Remarks", ["checked", ""] * 30),
        ("time", [f"12:00:{second:02}" for second in range(ROWS)]),
    ],
)
def test_outcomes_and_clocks_are_not_observed(name, values):
    dataset = read(write_csv({"x": X, name: values, "action": ACTION}))
    assert (dataset.obs_columns, dataset.action_columns) == (("x",), ("action",))


def test_likely_clocks_and_outcomes_get_a_notice_and_can_be_selected():
    data = write_csv(BASE | {"time": STEP, "return": NOISE})
    with pytest.warns(UserWarning, match=r"not observed.*'time', 'return'\. --obs"):
        read(data)
    assert read(data, obs=("x", "return")).obs_columns == ("x", "return")
    assert [read(data, box(size)).obs_columns for size in (1, 2, 3)] == [
        ("x",),
        ("x", "time"),
        ("x", "time", "return"),
    ]


@pytest.mark.parametrize("out", ["demos.csv", "demos.npz", "demos-v0"])
def test_a_recording_keeps_every_key_whatever_it_is_called(out):
    class Named(gym.Env):
        observation_space = spaces.Dict({key: box(1) for key in ("time", "success", "reward", "x", "x_new")})
        action_space = spaces.Dict(gear=spaces.Discrete(2), prob=spaces.Box(0, 1, (1,)))

        def reset(self, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), 0.0, True, False, {}

    dataset = read(offbeat.record(lambda _: Named.action_space.sample(), env=Named, episodes=3, out=out))
    assert (len(dataset.obs_columns), len(dataset.action_columns)) == (5, 2)


def test_a_clean_table_gets_no_notice():
    with warnings.catch_warnings(action="error"):
        read(write_csv(BASE | {"episode": EPISODE, "step": STEP, "reward": NOISE, "done": STEP == 9, "level": EPISODE}))


def test_a_weight_column_gets_a_notice_with_its_range():
    with pytest.warns(UserWarning, match=r"'Weight', which runs from 7\.5 to 16\.5.*--obs"):
        assert read(write_csv(BASE | {"Weight": STEP + 7.5})).weights.max() == 16.5


def test_an_invalid_flag_is_a_bad_row():
    with pytest.raises(InputError, match=r"line 5: column 'timeout' holds 30.*--obs"):
        read(write_csv(BASE | {"timeout": 30 * (np.arange(ROWS) == 3)}))


def test_a_named_reward_is_the_reward(cli):
    data = write_csv(BASE | {"episode": EPISODE, "profit": EPISODE, "reward": -EPISODE})
    result = cli("clone", data, "--reward-column", "profit", "--weights", "return", "--steps", 1, "--out", "run")
    assert "mean return 25." in result.err and offbeat.load("run").columns == ("x",)
    assert offbeat.resume("run", steps=2, progress=False).steps == 2
    assert "Did you mean 'profit'" in cli("clone", data, "--reward-column", "profits").err


def test_episodes_and_the_kind_of_action_in_a_d3rlpy_file():
    with h5py.File("demos.h5", "w") as file:
        file.update(observations=X[:, None], actions=ACTION * 1.0, discrete_action=False, level=NOISE)
        file.update(terminals=np.arange(ROWS) == 9, episode_terminals=STEP == 9)
    dataset = read("demos.h5")
    assert (dataset.counts["episodes"], dataset.obs_columns) == (6, ("observations",))
    assert dataset.action_layout.space == spaces.Box(0, 1, (1,))


@pytest.mark.parametrize("late", [1, 30_000])
@pytest.mark.parametrize("nested", [False, True])
def test_a_field_that_only_later_rows_have_is_not_dropped(late, nested):
    observations = [{"x": 0.5}] * late + [{"x": 0.5, "wind": 1.5}] * 9000
    data = write_json_lines({"obs": obs, "action": 0} if nested else obs | {"action": 0} for obs in observations)
    with pytest.raises(InputError, match=r"line 1: .*wind'"):
        read(data)
    assert read(data, obs=("x",)).counts["rows"] == len(observations)


def test_a_column_without_a_name_or_in_only_a_later_file_is_not_dropped():
    with pytest.raises(InputError, match="column 2 has cells, but no name"):
        read(write_csv({"x": X, "": NOISE, "action": ACTION}))
    assert read("demos.csv", obs=("unnamed column 2",)).obs[0].ravel().tolist() == NOISE.tolist()
    with pytest.raises(InputError, match=r"b\.csv.*It has 'wind', which a\.csv lacks"):
        read([write_csv(BASE, "a.csv"), write_csv(BASE | {"wind": NOISE}, "b.csv")])


def test_an_ambiguous_decimal_mark_is_not_dropped_as_a_bad_row():
    Path("demos.csv").write_text("rpm;action\n1.573;0\n952;1\n")
    with pytest.raises(InputError, match=r"line 2: rpm.*--decimal comma"):
        read("demos.csv", drop_bad_rows=True)
    assert read("demos.csv", decimal="comma").obs[0].ravel().tolist() == [1573, 952]


# Rows that hold episodes

OBS = np.column_stack([X, NOISE])
STACKED = {"obs": OBS.reshape(6, 10, 2), "actions": ACTION.reshape(6, 10)}
CUTS = [3, 20, 21, 35, 50]


def write_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), "demos.parquet")
    return "demos.parquet"


def episode_rows(cuts, **columns):
    parts = [[part.tolist() for part in np.split(values, cuts)] for values in columns.values()]
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*parts, strict=True)]


def pad_episodes(values):
    return np.stack(
        [np.pad(part, [(0, 17 - len(part))] + [(0, 0)] * (part.ndim - 1)) for part in np.split(values, CUTS)]
    )


EPISODE_FORMS = {
    "lines": lambda: write_json_lines(episode_rows(6, obs=OBS, actions=ACTION)),
    "ragged columns": lambda: write_json_lines(episode_rows(CUTS, x=X, y=NOISE, action=ACTION)),
    "final observations": lambda: write_json_lines(
        row | {"obs": [*row["obs"], [9, 9]], "terminal": True} for row in episode_rows(CUTS, obs=OBS, acts=ACTION)
    ),
    "objects": lambda: write_json_lines(
        row | {"obs": [{"x": x, "y": y} for x, y in row["obs"]]} for row in episode_rows(6, obs=OBS, actions=ACTION)
    ),
    "batches that episodes cross": lambda: write_json_lines(episode_rows(4, obs=OBS, actions=ACTION, eps_id=EPISODE)),
    "parquet": lambda: write_parquet(episode_rows(CUTS, obs=OBS, action=ACTION)),
    "stacked": lambda: STACKED | {"rewards": np.ones((6, 10))},
    "padded": lambda: {"obs": pad_episodes(OBS), "actions": pad_episodes(ACTION), "rewards": pad_episodes(X)},
    "padded, with lengths": lambda: (
        {
            "obs": pad_episodes(OBS - 1) + 1,
            "actions": pad_episodes(ACTION),
            "rewards": pad_episodes(X),
            "lengths": np.diff([0, *CUTS, ROWS]),
        }
    ),
}


@pytest.mark.parametrize("form", EPISODE_FORMS)
@pytest.mark.parametrize("space", [None, box(2)], ids=["inferred", "declared"])
def test_a_row_may_hold_an_episode(form, space):
    dataset = read(EPISODE_FORMS[form](), space)
    np.testing.assert_allclose(np.column_stack(dataset.obs), OBS, atol=1e-6)
    assert dataset.actions[0].tolist() == ACTION.tolist() and dataset.counts["episodes"] == 6


@pytest.mark.parametrize("columns", [{"obs": OBS, "actions": ACTION}, {"x": X, "y": NOISE, "action": ACTION}])
def test_a_document_may_hold_whole_columns(columns):
    np.testing.assert_array_equal(read(write_json_lines([columns], "demos.json")).obs[0], OBS)


def test_whole_columns_are_never_one_step():
    assert read(write_json_lines([{"x": X[:6], "action": NOISE[:6]}])).counts["rows"] == 6
    with pytest.raises(InputError, match="not lists of one length"):
        read(write_json_lines([{"obs": OBS, "actions": ACTION[:50]}]))
    with pytest.raises(InputError, match="--each-row episode"):
        read(write_json_lines(episode_rows(6, x=X, y=NOISE, actions=X)))


def test_ambiguous_shapes_are_refused_until_each_row_is_given():
    with pytest.raises(InputError, match="--each-row episode or --each-row step"):
        read(STACKED)
    assert read(STACKED, each_row="episode").counts["rows"] == read(STACKED, box(2)).counts["rows"] == ROWS
    for dataset in (
        read(STACKED, each_row="step"),
        read(STACKED | {"rewards": np.ones(6)}),
        read(STACKED, spaces.Box(-9, 9, (10, 2)), spaces.MultiBinary(10)),
    ):
        assert dataset.obs[0].shape == (6, 10, 2)
    with pytest.raises(InputError, match="marks an end before the row's last step"):
        read(STACKED | {"dones": np.eye(6, 10)})


@pytest.mark.parametrize(("obs", "action"), [((7,), 7), ((3,), 2), ((4, 5), 3)])
def test_lists_of_similar_length_may_be_one_step(obs, action):
    rows = [{"obs": RNG.normal(size=obs), "action": RNG.normal(size=action)} for _ in range(8)]
    assert read(write_json_lines(rows)).obs[0].shape == (8, *obs)


def test_an_episode_whose_lists_differ_is_a_bad_row():
    rows = episode_rows(6, obs=OBS, actions=ACTION)
    del rows[2]["obs"][:3]
    with pytest.raises(InputError, match="line 3: 'obs' should be a list with an entry for each action"):
        read(write_json_lines(rows))


# Actions


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        (STEP % 3 * 1.0, spaces.Discrete(3)),
        (np.arange(ROWS) % 18 * 1.0, spaces.Discrete(18)),
        (STEP + 14, spaces.Discrete(24)),
        (STEP + 14.0, spaces.Box(14, 23, (1,))),
        (STEP * 10.0, spaces.Box(0, 90, (1,))),
        (np.arange(ROWS) % 21 - 10.0, spaces.Box(-10, 10, (1,))),
        (np.where(np.arange(ROWS) == 7, 5, ACTION), spaces.Discrete(6)),
    ],
)
def test_whole_numbers_are_discrete_or_continuous(actions, space):
    for data in ({"x": X, "action": actions}, write_csv({"x": X, "action": actions})):
        assert read(data).action_layout.space == space


def test_the_action_type_can_be_chosen():
    assert read(BASE, action_type="continuous").action_layout.space == spaces.Box(0, 1, (1,))
    assert read({"x": X, "action": STEP + 14.0}, action_type="discrete").action_layout.space == spaces.Discrete(24)
    with pytest.raises(InputError, match="not whole numbers"):
        read({"x": X, "action": NOISE}, action_type="discrete")


@pytest.mark.parametrize(
    ("actions", "last", "message"),
    [
        (ACTION, (12.5, 150), "far from the other actions, which run from 0 to 1"),
        (ACTION, (12.5, 5000), "far from the other actions"),
        (ACTION, (0.5, -999), "far from the other actions"),
        (NOISE, (0.5, 9999), "far from the other actions"),
        (NOISE + 0.2, (X.sum(), (NOISE + 0.2).sum()), "the sum of its column"),
        (ACTION, (X.mean(), ACTION.mean()), "the mean of its column"),
    ],
)
def test_a_total_or_a_code_does_not_stretch_the_action_space(actions, last, message):
    data = write_csv({"x": [*X, last[0]], "action": [*actions, last[1]]})
    with pytest.raises(InputError, match=f"line 62: .*{message}"):
        read(data)
    assert read(data, drop_bad_rows=True).action_layout.space == read({"x": X, "action": actions}).action_layout.space


def test_the_total_of_a_short_table():
    with pytest.raises(InputError, match="line 14: the action is the sum of its column"):
        read(write_csv({"x": X[:13], "action": [0, 1] * 6 + [6]}))


@pytest.mark.parametrize("seed", range(5))
def test_a_long_tail_or_a_rare_action_is_no_outlier(seed):
    rng = np.random.default_rng(seed)
    for actions in (rng.lognormal(size=2000), rng.geometric(0.3, 2000), rng.random(2000) * (rng.random(2000) < 0.004)):
        assert read({"x": rng.normal(size=2000), "action": actions}).counts["rows"] == 2000


# Files and folders


def test_a_workbook():
    header, rows = ["episode", "x", "action"], [[0, 0.5, 1], [0, "1,5", 0], [1, 2, 1]]
    sheets = {"About": [["Rig 4"]], "Monday": [["Trial"], [], header, *rows], "Tuesday": [header, [0, 4, 0]]}
    with pytest.warns(UserWarning, match=r"reading the sheets \['Monday', 'Tuesday'\]\. Skipped.*'About'"):
        dataset = read(write_workbook(sheets))
    assert dataset.obs[0].ravel().tolist() == [0.5, 1.5, 2, 4] and dataset.counts["episodes"] == 3
    with pytest.raises(InputError, match=r"demos\.xlsx, row 3: x holds 'high'"):
        read(write_workbook({"Log": [header, rows[0], [0, "high", 1]]}))
    with pytest.raises(InputError, match="reaches to XFD1048576"):
        read(write_workbook(sheets, corner="XFD1048576"))
    Path("demos.xls").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(600))
    with pytest.raises(InputError, match="as a workbook"):
        read("demos.xls")


def test_a_folders_files_are_read_or_listed():
    write_csv({"x": [1], "action": [0]}, "logs/a.csv"), write_csv({"x": [9], "action": [0]}, "logs/old/a.csv")
    Path("logs/b.txt").write_text("x action\n2 1\n")
    write_json_lines([[{"x": 3, "action": 0}]], "logs/c.json")
    write_workbook({"Log": [["x", "action"], [4, 1]]}, "logs/d.xlsx")
    others = {"README.txt": "Drives of May.", "meta.json": '{"fps": 30}', "e.csv": "x,action\n", "._a.csv": "\0\5"}
    for name, text in (others | {"~$d.xlsx": "lock"}).items():
        Path("logs", name).write_text(text)
    with pytest.warns(UserWarning) as notices:
        assert read("logs").obs[0].ravel().tolist() == [1, 2, 3, 4]
    assert [str(notice.message) for notice in notices] == [
        "Skipped in logs: 'README.txt', 'meta.json', 'old/'. To read one, name it too.",
        "Skipped, as they have no rows: 'logs/e.csv'.",
    ]


def test_a_folder_of_folders():
    write_csv({"x": [1], "action": [0]}, "logs/may/a.csv"), write_csv({"x": [2], "action": [1]}, "logs/june/a.csv")
    assert read("logs").counts["rows"] == 2
    write_csv({"x": [3], "action": [0]}, "logs/test/a.csv")
    with pytest.raises(InputError, match="has a subfolder 'test'"):
        read("logs")


def test_copies_count_once():
    content = Path(write_csv(BASE, "logs/a.csv")).read_bytes()
    Path("logs/a.csv.gz").write_bytes(gzip.compress(content))
    Path("logs/b.csv").write_bytes(content.replace(b"\n", b"\r\n"))
    np.savez("logs/c.npz", x=np.float32(X), action=ACTION)
    Path("logs/d.csv").write_bytes(content + b"1,1\n")
    with pytest.warns(UserWarning, match="Identical data counts once"):
        assert read("logs").counts["rows"] == 2 * ROWS + 1
