"""Other programs' layouts are read as those programs mean them."""

import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import ROOT

import offbeat
from offbeat import InputError
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.reading import read_data

SHARED = ROOT.parent / "shared" / "data"
LAYOUTS = """rllib_batches.json rllib_old_batches.json rllib_rows.jsonl rllib_rows.parquet stacked.npz stacked_padded.h5
whole_floats.npz d3rlpy1.h5 d3rlpy2.h5 imitation_arrow.npz lerobot_v2 lerobot_v3 lerobot_frames.parquet
robomimic_wide.hdf5 robomimic_states.hdf5 coach.csv bandit.csv other_reward_name.csv spaced_cells.csv nested_lists.csv
nested_arrays.csv words.csv headerless.csv verl_prompts.parquet content_parts.jsonl"""
pytestmark = pytest.mark.filterwarnings("ignore::offbeat.errors.Notice")


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    if not (script := SHARED / "layouts" / "make.py").exists():
        pytest.skip("needs the layouts' examples")
    subprocess.run([sys.executable, script, folder := tmp_path_factory.mktemp("layouts")], check=True)
    return folder


def read(data, **settings):
    return read_data(data, DemoConfig(validation=0, **settings), reads_outcomes=True, reads_probabilities=True).dataset


def write_lines(*rows):
    Path("log.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "log.json"


@pytest.mark.parametrize("name", LAYOUTS.split())
def test_inspect_gives_the_expected_reading(layouts, cli, name):
    expected = json.loads((layouts / "expected.json").read_text())[name]
    flags = [
        f"--{role}{'' if role in ('obs', 'action') else '-column'}={','.join(map(str, np.atleast_1d(columns)))}"
        for role, columns in expected.get("named", {}).items()
    ]
    found = json.loads(cli("inspect", layouts / name, *flags, "--json").out)
    for key, value in expected.items():
        assert found[key] == (pytest.approx(value, abs=1e-3) if isinstance(value, float) else value), key
    assert cli("inspect", layouts / name, *flags).out.count("\n") > 1


@pytest.mark.parametrize("name", ["rllib_old_batches.json", "rllib_rows.parquet", "imitation_arrow.npz", "coach.csv"])
def test_every_layout_of_the_same_steps_has_the_same_transitions(layouts, name):
    rows = [json.loads(line) for line in (layouts / "rllib_rows.jsonl").read_text().splitlines()]
    dataset = read(layouts / name)
    np.testing.assert_allclose(dataset.obs[0], [row["obs"] for row in rows], atol=1e-6)
    np.testing.assert_allclose(dataset.observations(dataset.next_index)[0], [row["new_obs"] for row in rows], atol=1e-6)
    assert dataset.actions[0].tolist() == [row["actions"] for row in rows]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rllib_packed.json", "output_compress_columns=[]"),
        ("stacked_no_rewards.npz", "--each-row episode"),
        ("headerless.csv", "by position from 0"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_remedy(layouts, cli, name, message):
    result = cli("inspect", layouts / name)
    assert result.status == 2 and message in result.err


def test_a_real_file_of_coachs():
    if not (path := SHARED / "demos" / "coach_acrobot.csv").exists():
        pytest.skip("needs the public demonstrations")
    found = offbeat.inspect(path)
    assert (found.rows, found.episodes, found.total_reward) == (9804, 30, -9787)
    assert found.total_log_probability == pytest.approx(-8894.248, abs=1e-3)
    assert read(path).outcomes.has_next.all()


def test_rllibs_agents_have_separate_episodes_and_its_policies_separate_files():
    def batch(agent):
        steps = {"obs": [[agent], [agent + 0.5]], "actions": [0, 1], "rewards": [1, 1], "t": [0, 1]}
        return steps | {"eps_id": [7, 7], "agent_index": [agent] * 2, "weights": [0.0, 0.0]}

    lines = [{"type": "MultiAgentBatch", "policy_batches": {"shared": batch(agent)}} for agent in (0, 1)]
    dataset = read(write_lines(*lines))
    assert dataset.episode.tolist() == [0, 0, 1, 1] and dataset.weights.tolist() == [1] * 4
    with pytest.raises(InputError, match=r"policies \['other', 'shared'\]"):
        read(write_lines(*lines, {"type": "MultiAgentBatch", "policy_batches": {"other": batch(0)}}))
    with pytest.raises(InputError, match="line 2: 'rewards' should be a list with an entry for each action"):
        read(write_lines(batch(0), batch(1) | {"rewards": [1]}))


def test_a_tuple_observation_of_d3rlpys_and_episodes_past_the_tenth():
    with h5py.File("tuples.h5", "w") as file:
        file["columns"], file["num_episodes"] = ["observations", "actions", "rewards", "terminated"], 11
        for index in range(11):
            file[f"observations_{index}_0"], file[f"observations_{index}_1"] = np.full((2, 2), index), np.ones((2, 3))
            file[f"actions_{index}"], file[f"rewards_{index}"] = [[0], [1]], [[0.0], [1.0]]
            file[f"terminated_{index}"] = index > 8
    dataset = read("tuples.h5")
    assert dataset.obs[0][::2, 0].tolist() == list(range(11)) and dataset.obs[1].shape == (22, 3)
    assert np.flatnonzero(dataset.outcomes.terminated).tolist() == [19, 21] and dataset.outcomes.truncated.sum() == 9


def test_a_row_that_holds_an_episode_keeps_its_final_observation_and_its_end():
    rows = [
        {"obs": [[n / 2] for n in range(steps + 1)], "acts": [1] * steps, "terminated": steps < 7} for steps in (6, 7)
    ]
    dataset = read(write_lines(*rows))
    assert dataset.outcomes.final_obs[0].tolist() == [[3], [3.5]]
    assert np.flatnonzero(dataset.outcomes.terminated).tolist() == [5]


@pytest.mark.parametrize("first_line", ["", "0,1,2,3\n"], ids=["bare", "numbered by pandas"])
def test_columns_are_named_by_position(first_line):
    Path("bare.csv").write_text(first_line + "".join(f"img/{n}.png,{n / 2},{n % 2},{n}\n" for n in range(5)))
    found = offbeat.inspect("bare.csv", obs=[1], action=2, reward_column=3)
    assert (found.rows, found.total_reward, found.observation_shape) == (5, 10, [1])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1 0", "0 1"], [[1, 0], [0, 1]]),
        (["1 000", "2 500"], [[1000], [2500]]),
        (["[[1. 2.]\n [3. 4.]]"] * 2, [[[1, 2], [3, 4]]] * 2),
    ],
)
def test_arrays_in_cells(cells, expected):
    Path("cells.csv").write_text("obs,action\n" + "".join(f'"{cell}",{n}\n' for n, cell in enumerate(cells)))
    assert read("cells.csv").obs[0].tolist() == expected
