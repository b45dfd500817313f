"""A run keeps the rules by which its data was read, so that better rules do not stop it from resuming."""

import gzip
import json
from functools import partial
from pathlib import Path

import h5py
import pytest

import offbeat
from offbeat import InputError, storage
from offbeat.cloning import method
from offbeat.data.demos.reading import read_demonstrations

pytestmark = pytest.mark.filterwarnings("ignore::offbeat.errors.Notice")


def make_table(header, row, count=40):
    return "".join(f"{line}\n" for line in [header, *map(row, range(count))] if line)


def x(n):
    return (n * 37 % 41 - 20) / 8


FILES = {
    "outcomes": make_table(
        "ep,t,x,action,action.prob,rew", lambda n: f"{n // 5},{n % 5},{x(n)},{n % 2},0.{n + 10},{n % 3}"
    ),
    "measurements": make_table("x,level,timeout,action", lambda n: f"{x(n)},{n * 7 % 11}.5,{n * 3 % 7 * 10},{n % 2}"),
    "later flags": make_table("x,next.done,action", lambda n: f"{x(n)},{int(n % 5 == 4)},{n % 2}"),
    "a stray quote": make_table("x,action,info", lambda n: f"{x(n)},{n % 2},{chr(34) * (n == 30)}ok"),
    "thousands": make_table("rpm;action", lambda n: f"{900 + 13 * n:,};{n % 2}".replace(",", ".")),
    "mixed marks": make_table("x;y;action", lambda n: f"6.{100 + n};3,{10 + n};{n % 2}"),
    "spaced cells": make_table("x,action", lambda n: f"{x(n)},{n % 2} {n % 3}"),
    "a total": make_table("x,action", lambda n: f"{x(n)},{150 if n == 39 else n % 2}"),
    "an unnamed column": make_table("x,,action", lambda n: f"{x(n)},{x(n + 9)},{n % 2}"),
    "episodes": make_table("", lambda n: json.dumps({"obs": [[x(n), k] for k in range(5)], "actions": [n % 2] * 5})),
    "a late key": make_table(
        "", lambda n: json.dumps({"obs": {"x": x(n)} | ({"wind": n} if n else {}), "action": n % 2})
    ),
    "a trailing comma": make_table("", lambda n: f'{{"x": {x(n)}, "action": {n % 2}{"," * (n == 39)}}}'),
}
# The fingerprints in the checkpoints of the release that wrote format 1.
FINGERPRINTS = {
    "outcomes": "6a0d48b4ceb6",
    "measurements": "6f3b65c78ce2",
    "later flags": "8311abde3180",
    "a stray quote": "2e41c403a181",
    "thousands": "e746923deebc",
    "mixed marks": "78c0cb4a2599",
    "spaced cells": "5144126c7d5f",
    "a total": "1ec409c979a3",
    "an unnamed column": "8311abde3180",
    "episodes": "8616fd80da6d",
    "a late key": "8311abde3180",
    "a trailing comma": "ed3d0544082d",
}


def start_as_format_1(monkeypatch, *data, columns=()):
    """Start a run that has the rows and the config.json of a format-1 run."""
    with monkeypatch.context() as patch:
        patch.setattr(method, "locate_data", lambda data: list(map(Path, data)))
        patch.setattr(method, "read_demonstrations", partial(read_demonstrations, is_format_1=True))
        offbeat.clone(*data, obs=columns, steps=1, out="run", progress=False)
    run_config = json.loads(Path("run/config.json").read_text())
    del run_config["reading_rules"]
    run_config["settings"]["obs"] = []
    for name in ("reward_column", "action_type", "each_row", "decimal"):
        del run_config["settings"][name]
    Path("run/config.json").write_text(json.dumps(run_config))


@pytest.mark.parametrize("case", FILES)
def test_a_run_of_format_1_resumes_on_the_rows_that_it_began_with(case, monkeypatch):
    Path("demos").write_text(FILES[case])
    start_as_format_1(monkeypatch, "demos", columns=["x"] * (case in ("an unnamed column", "a late key")))
    assert storage.load_tensors(Path("run/checkpoint.safetensors"))[1]["data"][:12] == FINGERPRINTS[case]
    assert [offbeat.resume("run", steps=steps, progress=False).steps for steps in (2, 3)] == [2, 3]


def test_a_run_of_format_1_keeps_duplicate_files_and_still_notices_a_change(monkeypatch):
    Path("a.csv").write_text(FILES["outcomes"])
    Path("a.csv.gz").write_bytes(gzip.compress(FILES["outcomes"].encode()))
    start_as_format_1(monkeypatch, "a.csv", "a.csv.gz")
    assert offbeat.resume("run", steps=2, progress=False).details["rows"] == 80
    second = offbeat.clone("a.csv", init="run", steps=1, progress=False)
    assert offbeat.load(second).columns == ("ep", "t", "x", "rew")
    Path("a.csv").write_text(FILES["outcomes"].replace("-2.5", "-2.4"))
    with pytest.raises(InputError, match="data has changed"):
        offbeat.resume("run", steps=3)


@pytest.mark.parametrize("case", [case for case in FILES if case != "spaced cells"])
def test_a_new_run_resumes_on_the_same_rows(case):
    Path("demos").write_text(FILES[case])
    settings = {"drop_bad_rows": True, "clip_actions": True, "decimal": "comma" if ";" in FILES[case] else "auto"}
    run = offbeat.clone("demos", steps=1, obs=["x"] * (case == "an unnamed column"), progress=False, **settings)
    assert offbeat.resume(run, steps=2, progress=False).details["rows"] == run.details["rows"]


def test_a_run_resumes_with_the_actions_that_it_clipped_to_a_formats_bounds():
    with h5py.File("demos.hdf5", "w") as file:
        file["data/demo_0/obs/x"], file["data/demo_0/actions"] = [[0.5], [1.5], [2.5]], [[0.5], [3.0], [-1.0]]
    run = offbeat.clone("demos.hdf5", clip_actions=True, steps=1, progress=False)
    assert offbeat.resume(run, steps=2, progress=False).details["clipped_rows"] == 1
