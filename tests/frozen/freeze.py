"""Stores a tiny run of each kind in today's format. Run it once for a new format, and never edit what it made."""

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


if __name__ == "__main__":
    (home := HERE / f"format-{FORMAT_VERSION}").mkdir()
    with contextlib.chdir(home):
        write_inputs(home)
        commands = {kind: command(kind, 4) for kind in KINDS} | {name: text.split() for name, text in MORE.items()}
        for name, words in commands.items():
            assert main([*map(str, words), "--out", f"runs/{name}", "--metadata", '{"made": "once"}']) == 0
            # What is written anew at every save need not be kept.
            shutil.rmtree(f"runs/{name}/model", ignore_errors=True)
            for file_name in ("report.html", ".lock", "checkpoint.previous.safetensors"):
                Path("runs", name, file_name).unlink(missing_ok=True)
        Path("runs/images/policy.safetensors").rename("images.safetensors")  # its checkpoint is not tiny
        shutil.rmtree("runs/images")
        for name in ("played.npz", "played.csv", "played-v0"):
            assert main(["record", "runs/ppo", "--episodes", "3", "--out", name]) == 0
        for file in (*Path("runs").glob("*/*"), Path("images.safetensors")):
            make_portable(file)
        policies = [*Path("runs").glob("*/policy.safetensors"), *Path("runs").glob("*/best.*"), "images.safetensors"]
        lines = (
            f"{json.dumps(str(policy))}: {json.dumps(behaviour_of(policy))}" for policy in sorted(map(str, policies))
        )
        Path("behaviour.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
