"""Fake runs with given metrics, and parsers for their reports."""

import html
import json
import re
from pathlib import Path

import numpy as np

import offbeat

RISE = np.minimum(np.arange(100) * 10.0, 400)


def logged_run(name, seed=0, settings=None, record=None, rows=100, **columns):
    """Write a run's folder, with a row of the metrics in `columns` every 100 steps. `record` overrides config.json."""
    Path(name).mkdir(parents=True)
    config = {"format": 1, "kind": "ppo", "env": "Sim", "env_name": "Sim", "metadata": {}, "largest_entropy": 0.69}
    config["settings"] = {"seed": seed, "steps": 10_000, "epochs": 8, "workers": 0, **(settings or {})}
    Path(name, "config.json").write_text(json.dumps(config | (record or {})))

    values = {key: np.resize(column, rows).tolist() for key, column in columns.items()}
    lines = ({"steps": 100 * (i + 1), **{key: column[i] for key, column in values.items()}} for i in range(rows))
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in lines))
    return name


def report_findings(*runs):
    """The findings in these runs' report, as a mapping from title to detail."""
    page = offbeat.report(*runs, out="parsed.html").read_text()
    items = re.findall(r'<li class="\w+"><strong>(.*?)</strong> (.*?)</li>', page)
    return {html.unescape(title): html.unescape(detail) for title, detail in items}


def summary(*runs):
    """The cells of the summary table in these runs' report."""
    body = re.search("<tbody>(.*?)</tbody>", offbeat.report(*runs, out="parsed.html").read_text())[1]
    rows = (re.findall("<td>(.*?)</td>", row) for row in re.findall("<tr>(.*?)</tr>", body))
    return [[html.unescape(re.sub("<.*?>", "", cell)).strip() for cell in row] for row in rows]
