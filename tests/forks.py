"""Real processes that start at once, as forks of a server that has imported everything."""

import contextlib
import multiprocessing
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
from helpers import wait_until

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(f"offbeat.{own}" for own in ("cli", "ppo.training", "ppo.fused", "cloning.control", "dreamer.training")),
        *(f"offbeat.{own}" for own in ("language.tasks", "language.imitation", "commands.resuming")),
        *("pytest", "torch._dynamo", "transformers.models.llama.modeling_llama"),
    ]
)


@contextlib.contextmanager
def forked(function, *arguments):
    """Its status is what `function` returns. At the end it is killed, and what it started must then go by itself."""
    process = _CONTEXT.Process(target=_main, args=(function, arguments))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()
    wait_until(lambda: not _alive_here(), seconds=30)


def finished(function, *arguments):
    with forked(function, *arguments) as process:
        process.join(120)
        assert process.exitcode is not None, "it hangs"
    return SimpleNamespace(status=process.exitcode, err=Path("stderr").read_text())


def command_line(*words):
    from offbeat.cli import main

    return main(list(map(str, words)))


def _main(function, arguments):
    with Path("stderr").open("w") as file:
        os.dup2(file.fileno(), 2)
    os.environ["STARTED_IN"] = str(Path.cwd())
    sys.exit(function(*arguments))


def _alive_here():
    everyone = psutil.process_iter(["environ"])
    return [own for own in everyone if (own.info["environ"] or {}).get("STARTED_IN") == str(Path.cwd())]
