"""The docs' commands, at a small size. Those with a placeholder for the reader's own file are only parsed."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT
from jupyter_client.manager import start_new_kernel
from tiny_models import save_model

from offbeat.cli.parser import parse

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALLER = {
    "train": "--steps 512",
    "clone": "--steps 4 --eval-episodes 1",
    "offline": "--steps 4 --deviations 1",
    "dream": "--size nano --batch-size 2 --learning-starts 400 --eval-episodes 1",
    "tune": "--steps 2 --eval-episodes 2",
    "record": "--episodes 3",
    "eval": "--episodes 2",
}
SMALLER_NUMBERS = {r"--steps \d+k": "--steps 440", r"--updates \d+": "--updates 3", r"steps=\d+_000": "steps=512"}


def blocks(page, language):
    text = (ROOT / page).read_text()
    for pattern, smaller in SMALLER_NUMBERS.items():
        text = re.sub(pattern, smaller, text)
    return re.findall(rf"^```{language}\n(.*?)^```", text.replace(HUB_MODEL, "tiny"), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture
def follow(cli):
    """Run a page's commands, and return what they print."""
    shutil.copytree(ROOT / "examples", "examples")

    def run(page):
        printed = ""
        for program, *words in commands(page):
            if program == "python":
                printed += subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True).stdout
            else:
                result = cli(*words, *SMALLER.get(words[0], "").split())
                assert result.status == 0, result.err
                printed += result.out
        return printed

    return run


def in_a_notebook(page):
    """Returns what the cells show."""
    manager, client = start_new_kernel(cwd=str(Path.cwd()))
    shown = []
    try:
        for cell in blocks(page, "python"):
            reply = client.execute_interactive(
                cell, timeout=300, output_hook=lambda message: shown.append(message["content"])
            )
            assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    return str(shown)


def test_smoke_the_simulator_job_runs_to_its_end(follow):
    """At this size it learns nothing."""
    assert re.search(r"Docked in \d+ of 20", follow("docs/jobs/simulator.md"))
    assert all(text in Path("comparison.html").read_text() for text in ("6 runs", "[runs/improved]"))
    shown = in_a_notebook("docs/jobs/simulator.md")
    assert "policy.onnx" in shown and "3 runs" in shown


def test_smoke_the_sparse_job_runs_to_its_end(follow):
    """At this size it learns nothing."""
    assert follow("docs/jobs/sparse.md").count("succeeded") == 2


def test_smoke_the_logs_job_runs_to_its_end(follow, monkeypatch):
    """At this size it learns nothing."""
    monkeypatch.setattr("offbeat.estimation.representation._MAX_UPDATES", 5)
    monkeypatch.setattr("offbeat.estimation.supervised._MAX_VALIDATIONS", 2)
    monkeypatch.setattr("offbeat.estimation.rollouts._MAX_ROLLOUTS", 8)
    assert follow("docs/jobs/logs.md").count("The logger's is") == 2
    exec(blocks("docs/jobs/logs.md", "python")[0], names := {})
    assert 0 <= names["power_kw"].item() <= 60


def test_the_dump_job(follow):
    printed = follow("docs/jobs/dump.md")
    assert "drift" in printed and "token_tis" in printed
    assert "drift" in in_a_notebook("docs/jobs/dump.md")


def test_the_language_job(follow):
    save_model(Path("tiny"), "qwen3", max_position_embeddings=256)
    assert "drift" in follow("docs/jobs/language.md")
    exec(blocks("docs/jobs/language.md", "python")[0], names := {})
    assert any("lora_B" in name and parameter.any() for name, parameter in names["model"].named_parameters())


@pytest.mark.parametrize("page", ["docs/cloning.md", "docs/language.md"])
def test_the_manuals_examples(follow, page):
    save_model(Path("tiny"), "qwen3", max_position_embeddings=256)
    assert follow(page).count("Report: ") == 2


def test_smoke_the_tool_example_runs_to_its_end(follow):
    """At this size it learns nothing."""
    save_model(Path("tiny"), "qwen3", max_position_embeddings=1024)
    assert "on held-out prompts" in follow("docs/tools.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_command_parses_every_script_runs_and_every_link_leads_somewhere(page):
    for program, *words in commands(page):
        assert program != "offbeat" or parse(words)
    for code in blocks(page, "python") if page.parent.name != "jobs" else ():
        compiled = compile(code, page, "exec")
        if code.startswith("import"):  # the others are fragments of the reader's own program
            exec(compiled, {"__name__": "docs"})
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert target.exists()
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
