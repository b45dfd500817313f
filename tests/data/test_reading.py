"""Every format of demonstrations gives back the rows that were put into it, and bad rows are located."""

import json
import pickle
import warnings
import zipfile
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from helpers import spec_of

from offbeat import InputError
from offbeat.data import limits
from offbeat.data.demos import splitting
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.dataset import TRAIN, UNUSED, VALIDATION
from offbeat.data.demos.reading import read_demonstrations

BOX_2D = spaces.Box(-np.inf, np.inf, (2,))
# Three episodes, of 3, 2 and 1 steps.
OBS = np.array([[0.5, -1], [1.5, 2], [0.25, 3], [-4, 4.5], [5, 1000.5], [6, -0.125]])
ACTIONS, REWARDS, EPISODES = np.array([1, 0, 1, 1, 0, 0]), np.array([1, 1, 1, 5, 5, 2.0]), np.array([0, 0, 0, 1, 1, 2])
ENDS = np.array([0, 0, 1, 0, 1, 1], bool)
COLUMNS = {"episode": EPISODES, "x": OBS[:, 0], "speed": OBS[:, 1], "action": ACTIONS, "reward": REWARDS}
ROWS = [{name: values[row].item() for name, values in COLUMNS.items()} for row in range(6)]
CSV = "\n".join([",".join(COLUMNS), *(",".join(map(str, row.values())) for row in ROWS), ""])


def read(data, obs_space=BOX_2D, action_space=None, **settings):
    spec = obs_space and spec_of(obs_space, action_space or spaces.Discrete(2))
    return read_demonstrations(data, DemoConfig(**({"validation": 0} | settings)), spec and (spec.obs, spec.action))


def write_text(text, name="demos.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def write_npz(**arrays):
    np.savez("demos.npz", **arrays)
    return "demos.npz"


class UnpickleDetector:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def write_imitation():
    obs = np.insert(OBS, [3, 5, 6], 99, axis=0)
    return write_npz(
        obs=obs,
        acts=ACTIONS,
        rews=REWARDS,
        indices=[3, 5],
        terminal=[True] * 3,
        infos=np.array([UnpickleDetector()] * 6),
    )


def write_robomimic():
    with h5py.File("demos.hdf5", "w") as file:
        for episode, number in enumerate((1, 2, 10)):
            rows = episode == EPISODES
            file[f"data/demo_{number}/obs/a"], file[f"data/demo_{number}/obs/b"] = OBS[rows, :1], OBS[rows, 1:]
            file[f"data/demo_{number}/actions"], file[f"data/demo_{number}/rewards"] = ACTIONS[rows], REWARDS[rows]
            file[f"data/demo_{number}/states"] = OBS[rows]
    return "demos.hdf5"


def write_flat_hdf5():
    with h5py.File("demos.h5", "w") as file:
        file.update(observations=OBS, actions=ACTIONS, rewards=REWARDS, terminals=ENDS)
        file["infos/qpos"], file["metadata/algorithm"] = OBS, "SAC"
    return "demos.h5"


def write_parquet():
    pq.write_table(pa.Table.from_pylist(ROWS), "demos.parquet")
    return "demos.parquet"


def write_json_lines(rows=ROWS):
    return write_text("".join(json.dumps(row) + "\n" for row in rows), "demos.jsonl")


WRITERS = {
    "imitation": write_imitation,
    "baselines": lambda: write_npz(
        obs=OBS, actions=ACTIONS[:, None], rewards=REWARDS, episode_starts=np.roll(ENDS, 1), episode_returns=[3, 10, 2]
    ),
    "flat": lambda: write_npz(
        observations=OBS,
        actions=ACTIONS.astype(float),
        rewards=REWARDS,
        next_observations=OBS,
        terminals=ENDS & (EPISODES == 0),
        timeouts=ENDS & (EPISODES > 0),
    ),
    "columns in an NPZ": lambda: write_npz(**COLUMNS),
    "mapping": lambda: COLUMNS,
    "robomimic": write_robomimic,
    "flat HDF5": write_flat_hdf5,
    "parquet": write_parquet,
    "JSON Lines": write_json_lines,
    "lists in cells": lambda: write_json_lines(
        {"obs": obs, "action": int(a), "reward": r, "next_obs": obs, "done": bool(end), "info": {"note": "hi"}}
        for obs, a, r, end in zip(OBS.tolist(), ACTIONS, REWARDS, ENDS, strict=True)
    ),
    "CSV": lambda: write_text(CSV),
    "a German spreadsheet": lambda: write_text(
        "Fahrt 3;;;;\r\n;;;;\r\n" + CSV.upper().replace(",", ";").replace(".", ",").replace("\n", "\r\n;;;;\r\n"),
        encoding="utf-16",
    ),
}


@pytest.mark.parametrize("file_format", WRITERS)
def test_every_format_gives_the_same_rows(file_format):
    dataset = read(WRITERS[file_format](), weights="return")
    np.testing.assert_array_equal(dataset.obs[0], OBS)
    np.testing.assert_array_equal(dataset.actions[0], ACTIONS)
    # The returns are 3, 10 and 2, whose standard deviation is 3.559.
    np.testing.assert_allclose(
        dataset.weights / dataset.weights[3], np.exp([-11.8] * 3 + [0] * 2 + [-13.487]), rtol=1e-2
    )
    assert "6 rows in 3 episodes, mean return 5" in dataset.summary[0]
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("env_id", ["Blackjack-v1", "Pendulum-v1"])
def test_a_dataset_that_minari_collected(env_id, data_format, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("store").resolve()))
    observations, actions = [], []
    with warnings.catch_warnings(action="ignore"):
        env = minari.DataCollector(gym.make(env_id, max_episode_steps=7), data_format=data_format)
        for seed in range(3):
            obs, done = env.reset(seed=seed)[0], False
            while not done:
                observations.append(obs)
                actions.append(env.action_space.sample())
                obs, _, *ends, _ = env.step(actions[-1])
                done = any(ends)
        env.create_dataset("toy/random-v0")
    for name in ("toy/random-v0", "store/toy/random-v0"):
        dataset = read(name, None)
        assert (dataset.obs_layout.space, dataset.action_layout.space) == (env.observation_space, env.action_space)
        np.testing.assert_array_equal(np.column_stack(dataset.obs), observations)
        np.testing.assert_array_equal(dataset.actions[0], actions)

    metadata = Path("store/toy/random-v0/data/metadata.json")
    metadata.write_text(metadata.read_text().replace('"action_space"', '"gone"', 1))
    with pytest.raises(InputError, match="does not declare its spaces"):
        read("toy/random-v0", None)


def test_robomimic_masks_are_the_split_and_its_keys_the_space():
    with h5py.File(write_robomimic(), "a") as file:
        file["mask/train"], file["mask/valid"] = np.array([b"demo_1"]), np.array([b"demo_10"])
        for demo in file["data"].values():
            demo["obs/camera"] = np.zeros((len(demo["actions"]), 4, 4, 3), np.uint8)
    with pytest.warns(UserWarning, match="images in camera"):
        dataset = read("demos.hdf5", None)
    assert dataset.split.tolist() == [TRAIN] * 3 + [UNUSED] * 2 + [VALIDATION]
    assert list(dataset.obs_layout.space) == ["a", "b"] and dataset.action_layout.space == spaces.Box(-1, 1, ())


def test_columns_are_picked_ordered_and_named():
    text = "Level,note,Fuel Left,push,turn\n0.5,hello,7,1,0\n0.25,there,8,0,1\n"
    dataset = read(write_text(text), None, obs=("fuel left", "level"), action=("turn", "push"))
    assert dataset.obs[0].tolist() == [[7, 0.5], [8, 0.25]] and dataset.actions[0].tolist() == [[0, 1], [1, 0]]
    assert dataset.obs_columns == ("Fuel Left", "Level")
    with pytest.raises(InputError, match=r"'fuel_lft'.*Did you mean 'Fuel Left'"):
        read("demos.csv", obs=("fuel_lft",))
    with pytest.raises(InputError, match=r"line 2: note holds 'hello'.*--obs"):
        read("demos.csv", action=("push",))


def test_numbered_columns_go_by_number():
    names = sorted(f"{kind}_{index}" for kind in ("obs", "action") for index in range(12))
    dataset = read(write_json_lines([{name: int(name.split("_")[1]) + 0.5 for name in names}]), None)
    assert dataset.obs[0].tolist() == dataset.actions[0].tolist() == [[index + 0.5 for index in range(12)]]


def test_columns_find_their_key_in_a_dict_space():
    tree = spaces.Dict(velocity=BOX_2D, gear=spaces.Discrete(3, start=1))
    tree = spaces.Dict(sorted(tree.items()))
    for data in (
        write_text("velocity_0,velocity_1,gear,action\n0.5,9,3,1\n"),
        write_json_lines([{"obs": {"velocity": [0.5, 9], "gear": 3}, "action": 1}]),
    ):
        assert [leaf.tolist() for leaf in read(data, tree).obs] == [[3], [[0.5, 9]]]


def test_several_files_are_matched_by_name_and_keep_their_episodes_apart():
    first = write_text("episode,x,speed,action\n0,1,2,0\n", "a.csv")
    dataset = read(
        [first, write_text("Action,Speed,X,Episode\n1,4,3,0\n", "b.csv"), write_npz(obs=[[5, 6]], actions=[1])]
    )
    assert dataset.obs[0].tolist() == [[1, 2], [3, 4], [5, 6]] and dataset.counts["episodes"] == 3
    with pytest.raises(InputError, match=r"c.csv has no column 'speed', which a.csv has"):
        read([first, write_text("x,angle,action\n1,2,0\n", "c.csv")])


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        ([0, 3, 1], spaces.Discrete(4)),
        ([-1, 1, 0], spaces.Discrete(3, start=-1)),
        ([[0, 1], [2, 0], [1, 1]], spaces.MultiDiscrete([3, 2])),
        ([-0.5, 2, 1], spaces.Box(-0.5, 2, (1,))),
        ([0, 5000, 20], spaces.Box(0, 5000, (1,))),
    ],
)
def test_inferred_spaces(actions, space):
    dataset = read({"obs": np.eye(3), "action": actions}, None)
    assert dataset.action_layout.space == space and dataset.obs_layout.space.shape == (3,)


def test_a_declared_space_is_not_narrowed_to_the_actions_in_the_data():
    assert read(write_text(CSV), BOX_2D, spaces.Discrete(5)).action_layout.width == 5


def test_a_column_that_rises_evenly_gets_a_warning():
    with pytest.warns(UserWarning, match="'odometer', which rises evenly") as notices:
        read({"odometer": np.arange(50) * 0.02, "x": np.sin(np.arange(50)), "action": np.arange(50) % 2})
    assert len(notices) == 1


CSV_AROUND_A_ROW = "episode,split,weight,x,speed,action\n0,train,1,1,2,0\n{}\n1,train,1,5,6,1\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0,train,1,,4,1", "column 'x' is empty"),
        ("0,train,1,3,inf,1", "column 'speed' is empty, or is not a finite"),
        ("0,train,1,3,fast,1", "speed holds 'fast'"),
        (",train,1,3,4,1", "column 'episode' is empty"),
        ("0,train,1,3,4,2", r"column 'action' holds 2, outside the action space Discrete\(2\)"),
        ("0,train,1,3,4,0.5", "column 'action' holds 0.5"),
        ("0,train,1,3,4", "column 'action' is empty"),
        ("0,train,1,3,4,1,9", "7 cells, but the header names 6"),
        ("0,train,-1,3,4,1", "column 'weight' holds -1"),
        ("0,trian,1,3,4,1", "column 'split' holds 'trian'"),
        ("0,val,1,3,4,1", r"column 'split' holds 'val', but episode '0' began in 'train' \(demos.csv, line 2\)"),
    ],
)
def test_a_bad_row_is_named_or_dropped(line, message):
    with pytest.raises(InputError, match=f"demos.csv, line 3: {message}.*--drop-bad-rows"):
        read(write_text(CSV_AROUND_A_ROW.format(line)))
    with pytest.warns(UserWarning, match="Dropped 1 bad row. The first: demos.csv, line 3"):
        dataset = read("demos.csv", drop_bad_rows=True)
    assert dataset.obs[0].tolist() == [[1, 2], [5, 6]] and dataset.counts["dropped_rows"] == 1


@pytest.mark.parametrize("bad", [[1, 2, 3], [1], [1, None], "text", None, [[1], [2, 3]]])
def test_a_list_of_the_wrong_shape_is_a_bad_row(bad):
    data = write_json_lines({"obs": obs, "action": 0} for obs in (bad, [1, 2], [3, 4]))
    with pytest.raises(InputError, match=r"line 1: .*obs"):
        read(data)
    with pytest.warns(UserWarning, match="Dropped 1"):
        assert read(data, drop_bad_rows=True).obs[0].tolist() == [[1, 2], [3, 4]]


def test_a_wrong_width_shows_the_columns_and_the_space():
    with pytest.raises(InputError, match=r"line 2: .*2 numbers, in the columns \['x', 'speed'\], but Box.*takes 3"):
        read(write_text(CSV), spaces.Box(0, 1, (3,)))


def test_actions_are_clipped_on_request_and_rounding_is_forgiven():
    data, circle = write_text("x,y,action\n0,0,3.1416\n0,0,-4\n0,0,1\n"), spaces.Box(-np.pi, np.pi, (1,))
    with pytest.raises(InputError, match=r"line 3: column 'action' holds -4.*--clip-actions"):
        read(data, BOX_2D, circle)
    with pytest.warns(UserWarning, match="Clipped the actions of 1 row "):
        dataset = read(data, BOX_2D, circle, clip_actions=True)
    np.testing.assert_allclose(dataset.actions[0].ravel(), [np.pi, -np.pi, 1])


def test_a_dropped_row_still_ends_its_episode():
    with pytest.warns(UserWarning, match="Dropped"):
        dataset = read(write_text("x,y,action,done\n1,1,0,0\n,1,0,1\n1,1,0,0\n"), drop_bad_rows=True)
    assert dataset.counts["episodes"] == 2


def test_nothing_is_unpickled():
    Path("demos.pkl").write_bytes(pickle.dumps(UnpickleDetector()))
    for data in ("demos.pkl", write_npz(obs=np.array([UnpickleDetector()]), actions=[0])):
        with pytest.raises(InputError, match=r"(?i)pickle"):
            read(data)
    assert not Path("unpickled").exists()


def test_too_much_data_is_refused_before_it_is_read(monkeypatch):
    with Path("huge.csv").open("wb") as file:
        file.truncate(5 << 30)
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("observations", (1 << 30, 2), "f4")
        file["actions"] = [0]
    for name in ("huge.csv", "huge.h5"):
        with pytest.raises(InputError, match="the limit for demonstrations is 4 GiB"):
            read(name)
    monkeypatch.setattr(limits, "MAX_DATASET_BYTES", 10_000)
    with zipfile.ZipFile("bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("obs.npy", bytes(20_000))
    with pytest.raises(InputError, match="the limit"):
        read("bomb.npz")


def test_balanced_weights_on_the_worked_example():
    level, episode = ["A"] * 8 + ["B"] * 4, [0] * 8 + [0, 1, 2, 3]
    dataset = read(
        {"level": level, "episode": episode, "obs": np.zeros((12, 2)), "action": [0] * 12}, weights="balanced"
    )
    assert dataset.weights.tolist() == [0.5] * 8 + [2] * 4


@pytest.mark.filterwarnings("ignore:.*the column 'weight'")
def test_given_weights_are_used_as_they_are():
    data = write_text(CSV_AROUND_A_ROW.format("0,train,7.5,3,4,1"))
    assert read(data).weights.tolist() == [1, 7.5, 1] and read(data, weights="uniform").weights.tolist() == [1] * 3
    with pytest.raises(InputError, match="lacks a `reward` column"):
        read(data, weights="return")


def test_an_unfinished_episode_is_kept_but_does_not_look_best():
    rewards, timeouts = [-1] * 4 + [-3] * 4 + [-3], [0, 0, 0, 1] * 2 + [0]
    dataset = read(
        {"obs": np.zeros((9, 2)), "actions": [0] * 9, "rewards": rewards, "timeouts": timeouts}, weights="return"
    )
    assert dataset.weights[0] > dataset.weights[4] == dataset.weights[8]


@pytest.mark.parametrize("seed", range(5))
def test_a_split_is_of_whole_episodes_or_else_of_blocks(seed):
    episode = np.random.default_rng(seed).integers(30, size=600)  # interleaved, as a vector environment logs them
    data = {"obs": np.zeros((600, 2)), "action": [0] * 600}
    is_held_out = read(data | {"episode": episode}, validation=0.1, seed=seed).split == VALIDATION
    assert len(set(episode[is_held_out])) == 3 and not set(episode[is_held_out]) & set(episode[~is_held_out])
    is_held_out = read(data, validation=0.1, seed=seed).split == VALIDATION
    assert is_held_out.sum() == 60 and np.count_nonzero(np.diff(is_held_out)) <= 4


@pytest.mark.parametrize("seed", range(10))
def test_both_splits_get_heavily_weighted_episodes(seed):
    weights = np.array([1e-4] * 18 + [1.0] * 2)
    is_held_out = splitting.hold_out_episodes(
        np.arange(20), np.zeros(20, int), weights, 0.1, np.random.default_rng(seed)
    )
    assert is_held_out[18:].sum() == 1


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("lengths", [[458, 3], [5] * 9 + [1000], [200, 300]])
def test_the_validation_split_is_neither_too_large_nor_too_small(lengths, seed):
    episode = np.repeat(range(len(lengths)), lengths)
    dataset = read(
        {"obs": np.zeros((len(episode), 2)), "action": episode * 0, "episode": episode}, validation=0.1, seed=seed
    )
    assert 0.025 <= (dataset.split == VALIDATION).mean() <= 0.4


@pytest.mark.parametrize(
    ("metadata", "episodes"),
    [
        ({"episode": [0, 0, 0, 1, 1, 1], "level": [1, 1, 2, 1, 2, 2]}, 2),  # a run through levels
        ({"episode": [0, 0, 1, 0, 0, 1], "level": [1, 1, 1, 2, 2, 2]}, 4),  # each level counts anew
        ({"episode": [0, 0, 1, 1, 0, 0], "done": [0, 1, 0, 1, 0, 1]}, 3),  # two logs, joined
        ({"episode": [0, 0, 1, 1, 0, 0], "step": [0, 1, 0, 1, 0, 1]}, 3),
        ({"episode": [0, 1, 0, 1, 0, 1], "step": [2, 1, 0, 2, 1, 0]}, 2),  # shuffled
        ({"episode": [0, 1, 0, 1, 0, 1], "done": [1, 0, 0, 1, 0, 0]}, 2),
    ],
)
def test_what_counts_as_an_episode(metadata, episodes):
    assert read({"obs": OBS, "action": ACTIONS, **metadata}).counts["episodes"] == episodes


def test_a_file_without_episodes_does_not_break_up_anothers():
    marked = {"obs": np.zeros((500, 2)), "action": [0] * 500, "episode": np.arange(500) // 50}
    split = read([marked, {"obs": np.zeros((30, 2)), "action": [0] * 30}], validation=0.1).split
    assert not np.ptp(split[:500].reshape(10, 50), axis=1).any()


def test_names_are_never_swapped_silently():
    tree = spaces.Dict(pos=BOX_2D, vel=BOX_2D)
    dataset = read(write_text("vel_x,vel_y,pos_x,pos_y,action\n1,2,3,4,0\n"), tree)
    assert [leaf.tolist() for leaf in dataset.obs] == [[[3, 4]], [[1, 2]]]
    assert "observation['pos']: pos_x, pos_y. observation['vel']: vel_x, vel_y." in dataset.summary
    for first, second in [
        ("angle,speed (m/s),action", "speed,angle,action"),
        ("x,action.steer,action.gas", "x,action.throttle,action.steer"),
    ]:
        with pytest.raises(InputError, match=r"b\.csv has no column"):
            read([write_text(f"{first}\n1,1,1\n", "a.csv"), write_text(f"{second}\n1,1,1\n", "b.csv")], None)
    with pytest.raises(InputError, match=r"wrong width\. It has 'action_1'"):
        read([write_text("x,action_0\n1,1\n", "a.csv"), write_text("x,action_0,action_1\n1,1,1\n", "b.csv")], None)


def test_next_observations_are_not_observed():
    assert read(write_text("x,y,x_next,next.reward,obs_next,action\n1,2,3,4,5,0\n")).obs_columns == ("x", "y")


@pytest.mark.filterwarnings("ignore:Skipped in logs")
def test_folders_lists_of_rows_and_other_inputs():
    Path("logs").mkdir()
    write_text(CSV, "logs/a.csv"), write_text('{"robot": "arm"}', "logs/metadata.json")
    rows = [{"obs": obs, "action": action} for obs, action in zip(OBS, ACTIONS, strict=True)]
    for data in ("logs", ["logs", "logs/a.csv"], rows, COLUMNS | {"split": np.array([b"train"] * 6)}):
        np.testing.assert_array_equal(read(data).obs[0], OBS)
    states = {"obs": [3, 1, 2], "action": [0, 1, 1]}
    assert read([states], spaces.Discrete(4)).obs[0].tolist() == [3, 1, 2]
    assert read([states, dict(states)], spaces.Discrete(4)).counts["rows"] == 6
    inferred = read(write_text("obs.a_0,obs.a_1,obs.b,action\n1,2,3,0\n"), None).obs_layout.space
    assert {key: box.shape for key, box in inferred.items()} == {"a": (2,), "b": ()}
    for obs in (np.float16([[1, 2], [np.inf, 0], [1, 2]]), [[1, 2], [3], [1, 2]]):
        with pytest.raises(InputError, match="row 2: column 'obs'"):
            read({"obs": obs, "action": [0, 0, 0]})
