"""An audit's exit status, terminal output and HTML page."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from planted import plant, synthetic_bank

import offbeat
from offbeat.auditing.analysis import audit_dump
from offbeat.auditing.dumps import read_dump
from offbeat.auditing.report import format_audit
from offbeat.pages.terminal import terminal_table

BANK = synthetic_bank(np.random.default_rng(0), rows=500)
MARKUP_AND_ESCAPES = "<img src=x onerror=document.title='ran'>\x1b[2J[red]"


def write_dump(cause):
    case = plant(cause, BANK, np.random.default_rng(1))
    rows = enumerate(zip(case.logp_train, case.logp_sampler, strict=True))
    lines = (
        json.dumps(
            {
                "logp_train": train.tolist(),
                "logp_sampler": sampler.tolist(),
                "step": index % 3,
                "text": MARKUP_AND_ESCAPES,
            }
        )
        for index, (train, sampler) in rows
    )
    Path("<b>.jsonl").write_text("\n".join(lines))
    return "<b>.jsonl"


@pytest.mark.parametrize(("cause", "status"), [("match", 0), ("drift", 0), ("shift", 1)])
def test_strict_exits_1_for_a_bug_and_still_prints_the_result(cli, cause, status):
    assert cli("audit", write_dump(cause)).status == 0
    result = cli("audit", write_dump(cause), "--strict", "--json", "--out", "audit.html")
    assert (result.status, json.loads(result.out)["cause"]) == (status, cause)
    assert Path("audit.html").exists()


def test_strict_in_python_raises_with_the_result():
    with pytest.raises(offbeat.RunError, match="found a bug: shift") as raised:
        offbeat.audit(write_dump("shift"), strict=True)
    assert raised.value.result.is_bug


def test_strict_fails_on_an_unexplained_fault_but_not_on_too_little_data():
    train, sampler = -np.random.default_rng(0).exponential(1, (2, 30, 40))
    with pytest.raises(offbeat.RunError, match="unrelated") as raised:
        offbeat.audit(train, sampler, strict=True)
    assert raised.value.result.cause == "unknown"
    assert offbeat.audit(train[:1], sampler[:1], strict=True).cause == "unknown"


@pytest.mark.parametrize("source", ["dump.html", "./folder/../dump.html", "folder/link.jsonl", "folder"])
def test_the_page_never_replaces_the_dump(cli, source):
    content = Path(write_dump("match")).rename("dump.html").read_bytes()
    Path("folder").mkdir()
    Path("folder/link.jsonl").symlink_to("../dump.html")
    result = cli("audit", source, "--out", "dump.html")
    assert (result.status, Path("dump.html").read_bytes()) == (2, content)
    assert "part of the audit's input" in result.err
    for _ in range(2):
        assert cli("audit", source, "--out", "folder/audit.html").status == 0


def test_the_page_never_replaces_the_prompts_or_the_runs_report():
    Path("run/logprobs").mkdir(parents=True)
    for name in ("run/config.json", "run/report.html"):
        Path(name).write_text("{}")
    for arguments in ({"source": "run"}, {"server": "http://127.0.0.1:1", "prompts": "run/report.html"}):
        with pytest.raises(offbeat.InputError, match="part of the audit's input"):
            offbeat.audit(**arguments, out="run/report.html")


def test_a_password_in_the_source_is_shown_nowhere(cli):
    url = "http://me:hunter2@127.0.0.1:1/v1"
    result = audit_dump(replace(read_dump(write_dump("drift")), name=url), 2.0, Path("audit.html"), strict=False)
    assert result.source == "http://me:***@127.0.0.1:1/v1"
    assert "hunter2" not in format_audit(result) + Path("audit.html").read_text()
    refusal = cli("audit", url)
    assert refusal.status == 2
    assert "--server" in refusal.err and "hunter2" not in refusal.err


def test_the_terminal_gets_every_table_and_no_control_character(cli):
    printed = cli("audit", Path(write_dump("drift")).rename("\x1b[2J.jsonl"), "--out", "\x1b[2J.html").out
    for part in ("ESS, by sequence", "By position", "By step", "seq_mask drops", "Cause: drift", "In verl:", "In TRL:"):
        assert part in printed
    assert "\x1b" not in printed
    assert "\\x1b[2J[red]" in printed


def test_the_page_has_its_plots_and_text_stays_text(visit):
    page = visit(offbeat.audit(write_dump("truncation"), out="audit.html").report)
    assert page.locator(".problem").inner_text().startswith("truncation:")
    assert page.locator("figcaption strong").all_inner_texts() == ["By position", "By sampler's probability", "By step"]
    assert page.locator("polyline").first.bounding_box()["width"] > 200
    assert page.locator("img").count() == 0
    assert page.locator("h1 + p").inner_text().startswith("<b>.jsonl")
    assert page.locator("td").last.inner_text().startswith("<img src=x")


@pytest.mark.parametrize("term", ["dumb", "xterm-256color"])
def test_a_narrow_terminal_neither_cuts_nor_wraps_nor_styles_a_cell(monkeypatch, term):
    for name, value in {"COLUMNS": "10", "FORCE_COLOR": "1", "TERM": term}.items():
        monkeypatch.setenv(name, value)
    long_text = "word " * 100 + "[bold]:smile:[/bold]"
    table = terminal_table(["", "Text"], [["日本", long_text], ["a\nb", "\t"]])
    assert table.splitlines() == ["        Text", f"  日本  {long_text}", "  a\\nb  \\t"]
