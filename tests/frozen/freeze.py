"""Stores a tiny run of each kind in today's format, where there is none yet. Never edit what it made."""

import contextlib
import json
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent), str(HERE.parents[1] / "benchmarks")]

from behaviour import behaviour_of  # noqa: E402
from kinds import KINDS, command, write_inputs  # noqa: E402

from offbeat import storage  # noqa: E402
from offbeat.cli import main  # noqa: E402
from offbeat.storage import FORMAT_VERSION  # noqa: E402

SMALL = "--envs 2 --rollout-steps 8 --epochs 2 --steps 64"
MORE = {
    "memory": f"train Pendulum-v1 --hidden 8 --memory gru --memory-size 4 --frames 2 {SMALL}",
    "handover": f"train sim.py:Cue --init runs/clone --demos demos.csv --warmup-steps 16 {SMALL}",
    "images": f"train sim.py:Pictured --hidden 8 {SMALL}",
}


def make_portable(file):
    """A language policy and a clone's account also name files by absolute paths. These become relative."""
    here = f"{Path.cwd()}/"
    if file.suffix == ".json":
        file.write_text(file.read_text().replace(here, ""))
    elif file.suffix == ".safetensors":
        tensors, header = storage.load_tensors(file)
        storage.save_tensors(file, tensors, json.loads(json.dumps(header).replace(here, "")))


def freeze(name, words):
    run = Path("runs", name)
    assert main([*map(str, words), "--out", str(run), "--metadata", '{"made": "once"}']) == 0
    # What is written anew at every save need not be kept.
    shutil.rmtree(run / "model", ignore_errors=True)
    for file_name in ("report.html", ".lock", "checkpoint.previous.safetensors"):
        (run / file_name).unlink(missing_ok=True)
    for file in run.iterdir():
        make_portable(file)


def freeze_new_format():
    write_inputs(Path.cwd())
    for name in KINDS:
        freeze(name, command(name, 4))
    for name, text in MORE.items():
        freeze(name, text.split())
    Path("runs/images/policy.safetensors").rename("images.safetensors")  # its checkpoint is not tiny
    shutil.rmtree("runs/images")
    for name in ("played.npz", "played.csv", "played-v0"):
        assert main(["record", "runs/ppo", "--episodes", "3", "--out", name]) == 0


def record_behaviour():
    """Note how each policy acts, unless that is noted already."""
    path = Path("behaviour.json")
    noted = json.loads(path.read_text()) if path.exists() else {}
    policies = [*Path("runs").glob("*/policy.safetensors"), *Path("runs").glob("*/best.*"), "images.safetensors"]
    actions = {name: noted.get(name) or behaviour_of(name) for name in sorted(map(str, policies))}
    path.write_text(
        "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(actions[name])}" for name in actions) + "\n}\n"
    )


if __name__ == "__main__":
    (home := HERE / f"format-{FORMAT_VERSION}").mkdir(exist_ok=True)
    with contextlib.chdir(home):
        if not Path("runs").exists():
            freeze_new_format()
        for kind in KINDS:
            if not Path("runs", kind).exists():
                freeze(kind, command(kind, 4))
        record_behaviour()
