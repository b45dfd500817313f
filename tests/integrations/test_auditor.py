"""What the hooks share: metrics, windows and alarms."""

from pathlib import Path

import numpy as np
import pytest
from planted_rollouts import BigramModel, Recipe, roll_out

import offbeat
from offbeat.auditing.dumps import read_dump
from offbeat.integrations.auditor import RunAuditor
from offbeat.integrations.checks import check_version


class Lagging(BigramModel):
    lag = 0

    def start(self, noise, updates_behind, rng):
        return super().start(noise, 0 * updates_behind + self.lag, rng)


def run(lags):
    """Audit a run whose sampler lags by so many updates at each step."""
    rng = np.random.default_rng(0)
    model, auditor = Lagging(rng), RunAuditor("logprobs", "stop", None)
    for step, lag in enumerate(lags):
        model.lag = lag
        auditor.add(**roll_out(model, Recipe(), rng) | {"step": step, "version": "v1"})
        assert "offbeat/is_bug" in auditor.end_step()
    assert auditor.reason_to_stop is None


@pytest.mark.filterwarnings("error")
def test_a_dead_sync_gets_one_warning_and_a_periodic_one_gets_none():
    with pytest.warns(UserWarning, match=r"\(stale\)") as warnings:
        run(0.2 * np.arange(24))
    assert len(warnings) == 1
    run(0.2 * (np.arange(30) % 12))


def test_a_folder_that_cannot_be_written_does_not_end_the_run():
    auditor = RunAuditor("logprobs", "stop", None)
    Path("logprobs").rmdir()
    Path("logprobs").touch()
    with pytest.warns(UserWarning, match="The audit goes on"):
        auditor.add(logp_train=[[-1.0]], logp_sampler=[[-2.0]], tokens=[[5]], prompt_tokens=[[4]], step=0)
    assert (auditor.end_step()["offbeat/k1"], auditor.reason_to_stop) == (-1, None)


def test_masked_output_of_a_tool_starts_a_turn():
    auditor, logp = RunAuditor("logprobs", "warn", None), [[-1.0] * 6]
    auditor.add(
        logp_train=logp, logp_sampler=logp, mask=[[1, 1, 0, 1, 0, 1]], tokens=[[5] * 6], prompt_tokens=[[4]], step=0
    )
    assert read_dump("logprobs").rollouts.turns.values.tolist() == [0, 0, 0, 1, 1, 2]
    assert auditor.end_step()["offbeat/k3"] == 0
    assert auditor.end_step() == {}


def test_what_a_hook_cannot_work_with_is_named():
    with pytest.raises(offbeat.InputError, match=r"instance of trl\.GRPOTrainer"):
        offbeat.integrations.audit_trl("trainer")
    with pytest.raises(offbeat.InputError, match=r"needs numpy 100\.2 or newer"):
        check_version("numpy", "100.2")
    with pytest.raises(offbeat.InputError, match="on_bug"):
        RunAuditor("logprobs", "ignore", None)
