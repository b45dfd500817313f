"""Installs the last commit as a user would, outside the checkout, and uses the core alone and then each extra alone.

It fetches the newest versions or, with `floors`, the oldest that pyproject.toml allows. Those are gigabytes, so CI
leaves it out: run `make installs` before a release.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from pyarrow import csv, parquet

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "benchmarks"))

from kinds import KINDS, write_inputs  # noqa: E402
from sealed import OFFLINE, sealed  # noqa: E402

GIT_URL = f"git+{ROOT.as_uri()}"
SHORT = "--steps 64 --envs 2"
CORE = [
    "--help",
    f"train CartPole-v1 {SHORT} --workers 2 --out cart",
    "record cart --out cart.csv",
    "clone cart.csv --env CartPole-v1 --steps 20",
    f"{KINDS['dream'][0]} --steps 32",
    f"train CartPole-v1 {SHORT} --memory gru --lag 1 --out lagged",
    "train Pendulum-v1 --algo sac --steps 64",
    "train CartPole-v1 --algo dqn --steps 64 --demos cart.csv --engine torch",
    "audit lagged --out audit.html",
    "bias",
    "report cart lagged --out both.html",
]
EXTRAS = {
    "data": [
        "record cart --episodes 2 --out cart-v0",
        "clone cart-v0 --steps 20",
        "clone demos.parquet --steps 20",
        "clone demos.ods --steps 20",
        f"train sim.py:Pictured {SHORT} --out pictured",
        "record pictured --env sim.py:Pictured --episodes 4 --out pictured-v0",
        "clone pictured-v0 --env sim.py:Pictured --steps 2",
    ],
    "envs": [
        f"train {env} {SHORT}"
        for env in (
            "Hopper-v5",
            "LunarLander-v3",
            "envpool:CartPole-v1",
            "minigrid:MiniGrid-Empty-5x5-v0",
            "ale_py:ALE/Pong-v5",
        )
    ],
    "language": [f"{KINDS['tune'][0]} --steps 2 --sampler int8", f"{KINDS['clone_language'][0]} --steps 2"],
    "ray": [f"train CartPole-v1 {SHORT} --ray local"],
    "sweep": [f"sweep CartPole-v1 {SHORT} --trials 6 --final-seeds 2"],
    "mlflow": [f"train CartPole-v1 {SHORT} --logger mlflow"],
    "wandb": [f"train CartPole-v1 {SHORT} --logger wandb"],
    "tensorboard": [f"train CartPole-v1 {SHORT} --tensorboard"],
    "video": ["eval cart --episodes 1 --video cart.mp4"],
    "onnx": ["export cart", "export lagged"],  # last, as its floor of torch is another
}


def offbeat(venv, words, home, status=0):
    # Any command may be the one that starts Ray.
    with sealed([venv / "bin" / "python", "-m", "offbeat", *words.split()]) as (command, env):
        done = subprocess.run(command, cwd=home, env=env | OFFLINE, capture_output=True, text=True)
    is_right = done.returncode == status and (not status or "extra" in done.stderr)
    print("ok    " if is_right else "FAILED", venv.name, words, "" if is_right else done.stderr[-2000:], flush=True)
    return is_right


def install(venv, *words):
    subprocess.run([venv / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-compile", *words], check=True)


def prepare(home):
    """Builds the wheel, whose path it returns, and writes the files that the commands name."""
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", home, GIT_URL], check=True)
    write_inputs(home)
    demos = csv.read_csv(home / "demos.csv")
    parquet.write_table(demos, home / "demos.parquet")
    write_workbook(demos, home / "demos.ods")
    return next(home.glob("*.whl"))


def write_workbook(table, path):
    """The least that LibreOffice's format needs, for a table of numbers."""
    names = (f'office:value-type="string" office:string-value="{name}"' for name in table.column_names)
    values = ([f'office:value-type="float" office:value="{x}"' for x in row.values()] for row in table.to_pylist())
    rows = ("".join(f"<table:table-cell {cell}/>" for cell in cells) for cells in (names, *values))
    sheet = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="demos">{sheet}</table:table>')


def walk_floors(python, home):
    """The core, each extra, and all together, since one package may raise another, such as NumPy, past its floor."""
    alone, together, tools, venv = (home / name for name in ("alone", "together", "tools", "floors"))
    alone.mkdir()
    wheel = prepare(alone)
    for folder in (tools, venv):
        subprocess.run([python, "-m", "venv", folder], check=True)
    install(tools, "uv")  # pip cannot choose the lowest versions

    def install_floors(*extras):
        print("At the floors of:", *extras or ["the core"], flush=True)
        uv_install = [tools / "bin" / "uv", "pip", "install", "--quiet", "--python", venv]
        # These two flags make the environment as if it were new.
        lowest = ["--exact", "--upgrade", "--resolution", "lowest-direct", "-r", ROOT / "pyproject.toml"]
        subprocess.run([*uv_install, *lowest, *(f"--extra={extra}" for extra in extras)], check=True)
        subprocess.run([*uv_install, "--no-deps", wheel], check=True)

    install_floors()
    yield from (offbeat(venv, words, alone) for words in CORE)
    shutil.copytree(alone, together)
    for extra, commands in EXTRAS.items():
        install_floors(extra)
        yield from (offbeat(venv, words, alone) for words in commands)
    install_floors(*EXTRAS)
    yield from (offbeat(venv, words, together) for commands in EXTRAS.values() for words in commands)


def walk(python, source, pins, home):
    core, sources = home / "core", {"wheel": prepare(home).as_uri(), "git": GIT_URL}
    subprocess.run([python, "-m", "venv", core], check=True)
    install(core, f"offbeat @ {sources[source]}", *pins)
    yield from (offbeat(core, words, home) for words in CORE)
    yield from (offbeat(core, commands[0], home, status=2) for commands in EXTRAS.values())
    for extra, commands in EXTRAS.items():
        subprocess.run(["cp", "-al", core, home / extra], check=True)
        install(home / extra, f"offbeat[{extra}] @ {sources[source]}", *pins)
        yield from (offbeat(home / extra, words, home) for words in commands)
    install(core, "--force-reinstall", "--no-deps", sources["git" if source == "wheel" else "wheel"])
    yield not subprocess.run([core / "bin" / "offbeat", "resume", "cart", "--steps", "128"], cwd=home).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("source", choices=["wheel", "git", "floors"], help="wheel or git also tries the other, last")
    parser.add_argument("pins", nargs="*", help="such as torch==2.13.0")
    arguments = parser.parse_args()
    if arguments.source == "floors" and arguments.pins:
        parser.error("floors takes no pins")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.source == "floors":
            results = walk_floors(arguments.python, Path(scratch))
        else:
            results = walk(arguments.python, arguments.source, arguments.pins, Path(scratch))
        sys.exit(not all(list(results)))
