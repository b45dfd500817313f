"""The hook for verl's `PPOTrainer`. It reads a sample of each batch back from verl's transfer queue."""

import functools
import importlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from offbeat import settings
from offbeat.errors import InputError, RunError
from offbeat.integrations.auditor import OnBug, RunAuditor
from offbeat.integrations.checks import check_internals, check_version

_KNOWN_VERSION = "0.9.1"
_FIELDS = {
    "logp_train": "old_log_probs",
    "logp_sampler": "rollout_log_probs",
    "mask": "response_mask",
    "tokens": "responses",
    "prompt_tokens": "prompts",
}


def audit_verl(
    folder: str | os.PathLike | None = None, *, on_bug: OnBug = "warn", max_sequences: int | None = 64
) -> None:
    """Make every verl trainer in this process record and audit its log-probabilities as it trains.

    Args:
        folder: where to record. By default, `logprobs` in `trainer.default_local_dir`.
        on_bug: "warn" once for each cause; or "stop", which raises RunError before the update.
        max_sequences: the most to keep from each batch. None keeps all.
    """
    settings.convert("on_bug", on_bug, OnBug, {})
    try:
        check_version("verl", _KNOWN_VERSION)
        trainer_class = importlib.import_module("verl.trainer.ppo.v1").PPOTrainer
    except ModuleNotFoundError as error:
        raise InputError(f"audit_verl cannot import verl's trainer: {error}.") from error
    has_method = hasattr(trainer_class, "_compute_old_log_prob")
    check_internals("verl", _KNOWN_VERSION, ["PPOTrainer._compute_old_log_prob"] * (not has_method))
    original = getattr(trainer_class._compute_old_log_prob, "unaudited", trainer_class._compute_old_log_prob)

    @functools.wraps(original)
    def compute_and_audit(trainer: Any, batch: Any, metrics: dict[str, Any]) -> Any:
        if not hasattr(trainer, "offbeat_auditor"):
            _check_config(trainer.config)
            path = folder or Path(trainer.config.trainer.default_local_dir, "logprobs")
            trainer.offbeat_auditor = RunAuditor(path, on_bug, None)
        result = original(trainer, batch, metrics)
        _record(trainer.offbeat_auditor, batch, trainer.global_steps, max_sequences)
        metrics.update(trainer.offbeat_auditor.end_step())
        if reason := trainer.offbeat_auditor.reason_to_stop:
            raise RunError(reason)
        return result

    compute_and_audit.unaudited = original  # type: ignore[attr-defined]
    trainer_class._compute_old_log_prob = compute_and_audit


def _check_config(config: Any) -> None:
    if not config.actor_rollout_ref.rollout.calculate_log_probs:
        raise InputError("The audit needs the sampler's side. Set actor_rollout_ref.rollout.calculate_log_probs=true.")
    if (config.algorithm.get("rollout_correction") or {}).get("bypass_mode"):
        raise InputError("The audit needs the trainer's side. Set algorithm.rollout_correction.bypass_mode=false.")


def _record(auditor: RunAuditor, batch: Any, step: int, max_sequences: int | None) -> None:
    real = [index for index, tag in enumerate(batch.tags) if not tag.get("is_padding")]
    indices = np.sort(np.random.default_rng(step).permutation(real)[:max_sequences])
    data = importlib.import_module("transfer_queue").kv_batch_get(
        keys=[batch.keys[index] for index in indices],
        partition_id=batch.partition_id,
        select_fields=[*_FIELDS.values()],
    )
    check_internals("verl", _KNOWN_VERSION, (f"{x} in a batch" for x in _FIELDS.values() if x not in data))
    rows = {name: list(data[field].unbind()) for name, field in _FIELDS.items()}
    auditor.add(**rows, step=step, version=[batch.tags[index].get("min_global_steps") for index in indices])
