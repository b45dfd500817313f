import json
from pathlib import Path

import numpy as np
import pytest
from planted import plant, synthetic_bank

import offbeat

BANK = synthetic_bank(np.random.default_rng(0), rows=500)
NASTY = "<img src=x onerror=document.title='ran'>\x1b[2J[red]"


def dump(cause):
    case = plant(cause, BANK, np.random.default_rng(1))
    rows = enumerate(zip(case.logp_train, case.logp_sampler, strict=True))
    lines = (
        json.dumps({"logp_train": train.tolist(), "logp_sampler": sampler.tolist(), "step": index % 3, "text": NASTY})
        for index, (train, sampler) in rows
    )
    Path("<b>.jsonl").write_text("\n".join(lines))
    return "<b>.jsonl"


@pytest.mark.parametrize(("cause", "status"), [("match", 0), ("drift", 0), ("shift", 1)])
def test_strict_exits_1_for_a_bug_and_still_prints_the_result(cli, cause, status):
    assert cli("audit", dump(cause)).status == 0
    result = cli("audit", dump(cause), "--strict", "--json", "--out", "audit.html")
    assert (result.status, json.loads(result.out)["cause"]) == (status, cause)
    assert Path("audit.html").exists()


def test_strict_in_python_raises_with_the_result():
    with pytest.raises(offbeat.RunError, match="found a bug: shift") as raised:
        offbeat.audit(dump("shift"), strict=True)
    assert raised.value.result.is_bug


def test_the_terminal_gets_every_table_and_no_control_character(cli):
    shown = cli("audit", dump("drift")).out
    for part in ("ESS, by sequence", "By position", "By step", "seq_mask drops", "Cause: drift", "In verl:", "In TRL:"):
        assert part in shown
    assert "\x1b" not in shown
    assert "\\x1b[2J[red]" in shown


def test_the_page_has_its_plots_and_text_stays_text(visit):
    page = visit(offbeat.audit(dump("truncation"), out="audit.html").report)
    assert page.locator(".problem").inner_text().startswith("truncation:")
    assert page.locator("figcaption strong").all_inner_texts() == ["By position", "By sampler's probability", "By step"]
    assert page.locator("polyline").first.bounding_box()["width"] > 200
    assert page.locator("img").count() == 0
    assert page.locator("h1 + p").inner_text().startswith("<b>.jsonl")
    assert page.locator("td").last.inner_text().startswith("<img src=x")
