"""The hook for TRL's `GRPOTrainer`. It reads both sides from passes that TRL makes anyway, and changes no gradient."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import TrainerCallback

from offbeat.errors import InputError, RunError, notify
from offbeat.integrations.auditor import OnBug, RunAuditor
from offbeat.integrations.checks import check_internals, check_version

Trainer = TypeVar("Trainer")

_KNOWN_VERSION = "1.20"
_WRAPPED = (
    "_compute_loss",
    "_get_per_token_logps_and_entropies",
    "_generate_single_turn",
    "_generate_and_score_completions",
)
_READ = ("_metrics", "_step", "num_iterations", "use_vllm", "rollout_func")
_INPUTS = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")
_SAMPLER_KEY, _OWN_SAMPLER_KEY = "sampling_per_token_logps", "offbeat_logp_sampler"


def audit_trl(
    trainer: Trainer, folder: str | os.PathLike | None = None, *, on_bug: OnBug = "warn", max_sequences: int | None = 16
) -> Trainer:
    """Make a `GRPOTrainer` record and audit its log-probabilities as it trains, and return it.

    Args:
        trainer: a `trl.GRPOTrainer`, before `train`.
        folder: where to record. By default, `logprobs` in the trainer's `output_dir`.
        on_bug: "warn" once for each cause; or "stop", which saves a checkpoint and then raises RunError.
        max_sequences: the most to keep from each micro-batch, in each process. None keeps all.
    """
    if not any(cls.__name__ == "GRPOTrainer" and cls.__module__.startswith("trl.") for cls in type(trainer).__mro__):
        raise InputError(f"audit_trl takes an instance of trl.GRPOTrainer, but was given {trainer!r:.80}.")
    check_version("trl", _KNOWN_VERSION)
    missing = (f"GRPOTrainer.{name}" for name in (*_WRAPPED, *_READ) if not hasattr(trainer, name))
    check_internals("trl", _KNOWN_VERSION, missing)
    _Hook.install(trainer, folder, on_bug, max_sequences)
    return trainer


class _Hook(TrainerCallback):  # type: ignore[misc]
    """Its private methods wrap the trainer's of the same names, which they get as `original`."""

    def __init__(self, trainer: Any, auditor: RunAuditor) -> None:
        self._trainer, self._auditor = trainer, auditor
        self._uses_generate = not trainer.use_vllm and trainer.rollout_func is None
        self._latest_logps: Tensor | None = None
        self._has_stopped = False

    @classmethod
    def install(cls, trainer: Any, folder: str | os.PathLike | None, on_bug: OnBug, max_sequences: int | None) -> None:
        if any(isinstance(callback, cls) for callback in trainer.callback_handler.callbacks):
            raise InputError("This trainer is already being audited. Call audit_trl once.")
        hook = cls(trainer, RunAuditor(folder or Path(trainer.args.output_dir, "logprobs"), on_bug, max_sequences))
        for name in _WRAPPED:
            setattr(trainer, name, partial(getattr(hook, name), getattr(trainer, name)))
        trainer.add_callback(hook)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, metrics = self._trainer, self._auditor.end_step()
        # Every process must stop together, and only the first one logs.
        flags = [self._auditor.reason_to_stop is not None, metrics.get("offbeat/is_bug", -1)]
        gathered = trainer.accelerator.gather(torch.tensor([flags], dtype=torch.float32, device=args.device))
        must_stop, is_bug = gathered.amax(dim=0).tolist()
        for name, value in (metrics | ({"offbeat/is_bug": is_bug} if is_bug >= 0 else {})).items():
            trainer._metrics["train"][name].append(value)
        if must_stop:
            self._has_stopped = control.should_log = control.should_save = control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._has_stopped:
            reason, self._auditor.reason_to_stop, self._has_stopped = self._auditor.reason_to_stop, None, False
            raise RunError(f"Stopped, and saved, at step {state.global_step}. {reason or 'Another process has a bug.'}")

    def _get_per_token_logps_and_entropies(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        self._latest_logps = outputs[0].detach()
        return outputs

    def _compute_loss(self, original: Callable[..., Any], model: Any, inputs: dict[str, Any]) -> Any:
        trainer, self._latest_logps = self._trainer, None
        loss = original(model, inputs)
        is_first_pass = trainer._step // trainer.args.steps_per_generation % trainer.num_iterations == 0
        if trainer.model.training and is_first_pass:
            self._record(inputs)
        return loss

    def _record(self, inputs: dict[str, Any]) -> None:
        # On-policy, TRL keeps no old values, since they equal those in the loss.
        logp_train: Any = inputs.get("old_per_token_logps", self._latest_logps)
        trainer = self._trainer
        missing = [f"{name} in a batch" for name in _INPUTS if name not in inputs]
        check_internals("trl", _KNOWN_VERSION, missing + ["log-probabilities in its loss"] * (logp_train is None))
        logp_sampler = inputs.get(_SAMPLER_KEY, inputs.get(_OWN_SAMPLER_KEY))
        if logp_sampler is None:
            notify("The sampler gives no log-probabilities, so there is nothing to audit.")
            return
        self._auditor.add(
            logp_train=logp_train,
            logp_sampler=logp_sampler[:, : logp_train.shape[1]],  # TRL trims the padding of only its own fields
            mask=inputs["completion_mask"] * inputs.get("tool_mask", 1),
            step=trainer.state.global_step,
            tokens=inputs["completion_ids"],
            prompt_tokens=inputs["prompt_ids"],
            prompt_mask=inputs["prompt_mask"],
            worker=trainer.accelerator.process_index,
            version=getattr(trainer, "_last_loaded_step", None),
        )

    def _generate_single_turn(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """With transformers' `generate`, TRL has no sampler's values. Take them after the last logits processor."""
        if not (self._uses_generate and self._trainer.model.training):
            return original(*args, **kwargs)
        model = self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        check_internals(
            "transformers", "5.27", ["_get_logits_processor"] * (not hasattr(model, "_get_logits_processor"))
        )
        scorer, make_processors = _TokenScorer(), model._get_logits_processor

        def with_scorer(*args: Any, **kwargs: Any) -> Any:
            processors = make_processors(*args, **kwargs)
            processors.append(scorer)
            return processors

        model._get_logits_processor = with_scorer
        try:
            completions, logprobs, *others = original(*args, **kwargs)
        finally:
            del model._get_logits_processor
        return completions, logprobs or scorer.logprobs(completions), *others

    def _generate_and_score_completions(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = original(*args, **kwargs)
        if self._uses_generate and _SAMPLER_KEY in batch:  # under that key, TRL's loss would use them
            batch[_OWN_SAMPLER_KEY] = batch.pop(_SAMPLER_KEY)
        return batch


class _TokenScorer:
    """A logits processor that changes nothing. It learns which token was drawn at its next call."""

    def __init__(self) -> None:
        self._latest: Tensor | None = None
        self._columns: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._latest is not None:
            self._columns.append(self._latest.gather(1, input_ids[:, -1:]))
        self._latest = scores.float().log_softmax(dim=1)
        return scores

    def logprobs(self, completions: list[list[int]]) -> list[list[float]] | None:
        """None if it was never called, as under continuous batching."""
        if self._latest is None:
            return None
        last_tokens = torch.tensor([ids[-1:] for ids in completions], device=self._latest.device)
        rows = torch.cat([*self._columns, self._latest.gather(1, last_tokens)], dim=1).tolist()
        return [row[: len(ids)] for row, ids in zip(rows, completions, strict=True)]
