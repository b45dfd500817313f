"""Installs the last commit as a user would, outside the checkout, and uses the core alone and then each extra alone.

It fetches the newest versions, which are gigabytes, so CI leaves it out: run `make installs` before a release.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "benchmarks"))

from kinds import KINDS, write_inputs  # noqa: E402
from sealed import sealed  # noqa: E402

SHORT = "--steps 64 --envs 2"
CORE = [
    "--help",
    f"train CartPole-v1 {SHORT} --workers 2 --out cart",
    "record cart --out cart.csv",
    "clone cart.csv --env CartPole-v1 --steps 20",
    f"{KINDS['dream'][0]} --steps 32",
    f"train CartPole-v1 {SHORT} --memory gru --lag 1 --out lagged",
    "audit lagged --out audit.html",
    "bias",
]
EXTRAS = {
    "data": ["record cart --episodes 2 --out cart-v0", "clone cart-v0 --steps 20"],
    "envs": [
        f"train {own} {SHORT}"
        for own in (
            "Hopper-v5",
            "LunarLander-v3",
            "envpool:CartPole-v1",
            "minigrid:MiniGrid-Empty-5x5-v0",
            "ale_py:ALE/Pong-v5",
        )
    ],
    "language": [f"{KINDS['tune'][0]} --steps 2 --sampler int8", f"{KINDS['clone_language'][0]} --steps 2"],
    "onnx": ["export cart", "export lagged"],
    "ray": [f"train CartPole-v1 {SHORT} --ray local"],
    "tensorboard": [f"train CartPole-v1 {SHORT} --tensorboard"],
    "video": ["eval cart --episodes 1 --video cart.mp4"],
}


def offbeat(venv, words, home, status=0):
    # Any command may be the one that starts Ray.
    with sealed([venv / "bin" / "python", "-m", "offbeat", *words.split()]) as (command, env):
        done = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True)
    is_right = done.returncode == status and (not status or "extra" in done.stderr)
    print("ok    " if is_right else "FAILED", venv.name, words, "" if is_right else done.stderr[-2000:], flush=True)
    return is_right


def install(venv, *words):
    subprocess.run([venv / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-compile", *words], check=True)


def walk(python, source, pins, home):
    core, url = home / "core", f"git+{ROOT.as_uri()}"
    subprocess.run([python, "-m", "venv", core], check=True)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", home, url], check=True)
    sources = {"wheel": next(home.glob("*.whl")).as_uri(), "git": url}
    write_inputs(home)
    install(core, f"offbeat @ {sources[source]}", *pins)
    yield from (offbeat(core, words, home) for words in CORE)
    yield from (offbeat(core, own[0], home, status=2) for own in EXTRAS.values())
    for extra, commands in EXTRAS.items():
        subprocess.run(["cp", "-al", core, home / extra], check=True)
        install(home / extra, f"offbeat[{extra}] @ {sources[source]}", *pins)
        yield from (offbeat(home / extra, words, home) for words in commands)
    install(core, "--force-reinstall", "--no-deps", sources["git" if source == "wheel" else "wheel"])
    yield not subprocess.run([core / "bin" / "offbeat", "resume", "cart", "--steps", "128"], cwd=home).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("source", choices=["wheel", "git"], help="the other is tried last, with the core alone")
    parser.add_argument("pins", nargs="*", help="such as torch==2.13.0")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not all(list(walk(arguments.python, arguments.source, arguments.pins, Path(scratch)))))
