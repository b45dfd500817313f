"""The alarm that stops a run whose mismatch keeps showing a bug."""

import json
from pathlib import Path

import numpy as np
import pytest
from planted import plant, synthetic_bank

import offbeat
from offbeat.auditing.monitor import MismatchMonitor

RNG = np.random.default_rng(0)
BANK = synthetic_bank(RNG, rows=500)
WINDOWS = {window: plant(cause, BANK, RNG, 32) for window, cause in {".": "match", "s": "shift"}.items()}


def run_monitor(pattern, state=None):
    """Feed a window for each character, "." for a match and "s" for a shift. Returns the state for a checkpoint."""
    monitor = MismatchMonitor(Path("logprobs"), state, 0)
    for step, window in enumerate(pattern, start=1):
        monitor.add(WINDOWS[window].logp_train, WINDOWS[window].logp_sampler, step)
        monitor.report_bug(stop=True)
    return json.loads(json.dumps(monitor.flush()))


@pytest.mark.parametrize(("pattern", "stops"), [("sss", True), ("s...s....s", True), ("s....s...." * 3, False)])
def test_only_recent_windows_count_also_across_a_resume(pattern, stops):
    for cut in (0, 2, len(pattern) - 1):
        state = run_monitor(pattern[:cut])
        if stops:
            with pytest.raises(offbeat.RunError, match="shift"):
                run_monitor(pattern[cut:], state)
        else:
            assert run_monitor(pattern[cut:], state).count("shift") == 2


def test_the_counts_in_a_checkpoint_of_format_1_hold_and_then_expire():
    state = {"shift": 2, "temperature": 0}
    with pytest.raises(offbeat.RunError, match="shift"):
        run_monitor("s", state)
    assert run_monitor("." * 9 + "s", state).count("shift") == 1


@pytest.mark.parametrize("window", WINDOWS)
def test_a_nan_in_every_window_is_counted_and_neither_is_a_bug_nor_hides_one(window):
    sampler = [row.copy() for row in WINDOWS[window].logp_sampler]
    sampler[0][5] = sampler[3][0] = np.nan
    monitor = MismatchMonitor(Path("logprobs"), None, 0)
    for step in range(3):
        metrics = monitor.add(WINDOWS[window].logp_train, sampler, step)
    assert metrics["mismatch_missing_tokens"] == 2
    assert np.isfinite(list(metrics.values())).all()
    if window == "s":
        with pytest.raises(offbeat.RunError, match="shift"):
            monitor.report_bug(stop=True)
    else:
        assert monitor.flush() == [None] * 3
