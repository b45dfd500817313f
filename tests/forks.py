"""Real processes that start at once, as forks of a server that has imported everything."""

import contextlib
import multiprocessing
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
from helpers import wait_until

from offbeat import registry

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = [
    *registry.METHODS.values(),
    "offbeat.cli",
    "offbeat.commands.training",
    "offbeat.ppo.fused_engine",
    "offbeat.cloning.control",
    "offbeat.dreamer.trainer",
    "offbeat.grpo.building",
    "offbeat.sft.building",
    "pytest",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
]
_CONTEXT.set_forkserver_preload(_PRELOADED)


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
    return [process for process in everyone if (process.info["environ"] or {}).get("STARTED_IN") == str(Path.cwd())]
