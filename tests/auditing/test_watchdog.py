import json
from pathlib import Path

import numpy as np
import pytest
from planted import plant, synthetic_bank

import offbeat
from offbeat.auditing.monitor import MismatchMonitor

RNG = np.random.default_rng(0)
BANK = synthetic_bank(RNG, rows=500)
WINDOWS = {letter: plant(cause, BANK, RNG, 32) for letter, cause in {".": "match", "s": "shift"}.items()}


def watch(letters, saved=None):
    """A step for each letter, each a whole window. Returns the state for a checkpoint."""
    monitor = MismatchMonitor(Path("logprobs"), saved, 0)
    for step, letter in enumerate(letters, start=1):
        monitor.add(WINDOWS[letter].logp_train, WINDOWS[letter].logp_sampler, step)
        monitor.report_bug(stops=True)
    return json.loads(json.dumps(monitor.flush()))


@pytest.mark.parametrize(("letters", "stops"), [("sss", True), ("s...s....s", True), ("s....s...." * 3, False)])
def test_only_recent_windows_count_also_across_a_resume(letters, stops):
    for cut in (0, 2, len(letters) - 1):
        saved = watch(letters[:cut])
        if stops:
            with pytest.raises(offbeat.RunError, match="shift"):
                watch(letters[cut:], saved)
        else:
            assert watch(letters[cut:], saved).count("shift") == 2


def test_the_counts_in_a_checkpoint_of_format_1_hold_and_then_expire():
    saved = {"shift": 2, "temperature": 0}
    with pytest.raises(offbeat.RunError, match="shift"):
        watch("s", saved)
    assert watch("." * 9 + "s", saved).count("shift") == 1


@pytest.mark.parametrize("letter", WINDOWS)
def test_a_nan_in_every_window_is_counted_and_neither_is_a_bug_nor_hides_one(letter):
    sampler = [row.copy() for row in WINDOWS[letter].logp_sampler]
    sampler[0][5] = sampler[3][0] = np.nan
    monitor = MismatchMonitor(Path("logprobs"), None, 0)
    for step in range(3):
        metrics = monitor.add(WINDOWS[letter].logp_train, sampler, step)
    assert metrics["mismatch_missing_tokens"] == 2
    assert np.isfinite(list(metrics.values())).all()
    if letter == "s":
        with pytest.raises(offbeat.RunError, match="shift"):
            monitor.report_bug(stops=True)
    else:
        assert monitor.flush() == [None] * 3
