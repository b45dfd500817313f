"""The audit of a run's sampler as it goes: its log-probabilities, and whether a server gets the weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat.auditing.monitor import MismatchMonitor, mismatch_metrics
from offbeat.errors import InputError, RunError, notify
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.episodes import Episode
from offbeat.grpo.learner import Learner
from offbeat.language.causal_lm import TokenIds
from offbeat.language.generation import Completion, Sampler
from offbeat.mismatch import weight_sync
from offbeat.mismatch.paired import PairedLogprobs
from offbeat.runs.metrics import Metrics
from offbeat.training.trainer import RunContext

Weights = Mapping[str, Tensor]

MAX_RESCORED_EPISODES = 16
_TEST_COMPLETIONS = 4
# In nats a token. A model's 4-bit copy gives about half of this.
_MAX_GAP_TO_THE_SAME_MODEL = 0.5


class LiveAudit:
    """Every rank must call it alike. The first one's episodes are judged."""

    def __init__(self, config: GRPOConfig, learner: Learner, context: RunContext, header: Mapping[str, Any]) -> None:
        self._config, self._learner = config, learner
        self._monitor = None
        if context.ranks.is_first:
            self._monitor = MismatchMonitor(context.folder.logprobs, header.get("watchdog"), header.get("steps", 0))

        self._confirmed_weights: Weights = {}
        """The last that the server was seen to use. At first they are an adapter of zeros, which is no adapter."""
        if config.server:
            self._confirmed_weights = {name: torch.zeros_like(x) for name, x in learner.copy_weights().items()}
        self._confirmed_version: int | None = None
        self._evidence = np.empty((0, 3))
        self._sync_failure: str | None = None

    def check_server(self, sampler: Sampler, url: str, prompt: TokenIds) -> None:
        """Before training, refuse a server with another model, or one that reports values from before temperature."""
        config, prompts = self._config, [prompt] * _TEST_COMPLETIONS
        completions = sampler(prompts, np.random.default_rng(config.seed).random((1, len(prompts))))

        def mean_gap(temperature: float) -> float:
            logp = self._learner.score(
                prompts, completions, sampling=replace(self._learner.sampling, temperature=temperature)
            )
            return float(np.nanmean(np.abs(np.concatenate(logp) - np.concatenate(_reported(completions)))))

        gap = mean_gap(config.temperature)
        if config.temperature != 1 and mean_gap(1.0) < gap / 2:
            raise InputError(
                f"{url} reports log-probabilities from before the temperature of {config.temperature:g}, which would "
                "make every importance weight wrong. Start it with --logprobs-mode processed_logprobs."
            )
        if gap > _MAX_GAP_TO_THE_SAME_MODEL and config.stop_on_bug:
            raise InputError(
                f"The log-probabilities of {url} are {gap:.2g} a token from those of {config.model}, so it serves "
                "another model or revision, or ignores the adapter. --no-stop-on-bug goes on anyway."
            )

    def add(
        self, episodes: Sequence[Episode], logp_train: Sequence[np.ndarray], step: int, version: int, weights: Weights
    ) -> Metrics:
        """Audit a batch that has been trained on, and return its mismatch metrics.

        `weights` are those that the sampler was sent, at the step `version`. They are needed under lag or a server.
        """
        completions = [episode.completion for episode in episodes]
        rows = slice(None, None, max(4, -(-len(episodes) // MAX_RESCORED_EPISODES)))
        sample = [episode.prompt.token_ids for episode in episodes[rows]], completions[rows]
        # A policy that has sharpened since it sampled would pass for a wrong temperature, so lag is not audited.
        logp_sent = self._learner.score(*sample, weights) if self._config.lag else logp_train[rows]
        if self._monitor is None:
            return {}

        if self._config.server:
            logp = _reported(completions[rows]), logp_sent, self._learner.score(*sample, self._confirmed_weights)
            self._check_sync(weight_sync.distinguishing_tokens(*map(np.concatenate, logp)), version, weights)
        if not self._config.lag:
            return self._monitor.add(logp_train, _reported(completions), step)
        self._monitor.add(logp_sent, _reported(completions[rows]), step)
        return mismatch_metrics(PairedLogprobs.from_sequences(logp_train, _reported(completions)))

    def report_bug(self) -> None:
        """Raise RunError for what the last batch showed or, without `stop_on_bug`, give a notice."""
        failure, self._sync_failure = self._sync_failure, None
        if failure and self._config.stop_on_bug:
            raise RunError(f"{failure} --no-stop-on-bug goes on anyway.")
        if failure:
            notify(failure)
        if self._monitor is not None:
            self._monitor.report_bug(stop=self._config.stop_on_bug)

    def flush(self) -> list[str | None]:
        """Write out the log, and return the state to keep in the checkpoint that follows."""
        assert self._monitor is not None  # only the first rank saves
        return self._monitor.flush()

    def _check_sync(self, tokens: np.ndarray, version: int, weights: Weights) -> None:
        self._evidence = np.concatenate([self._evidence, tokens])
        if len(self._evidence) < weight_sync.MIN_TOKENS:
            return
        in_use, self._evidence = weight_sync.weights_in_use(self._evidence), self._evidence[:0]
        if in_use == "sent":
            self._confirmed_weights, self._confirmed_version = weights, version
        elif in_use == "earlier":
            earlier = (
                "the base model"
                if self._confirmed_version is None
                else f"the adapter of step {self._confirmed_version}"
            )
            self._sync_failure = (
                f"The weight sync has failed: the server accepts each adapter, but its log-probabilities are stale, "
                f"and still those of {earlier}. Check that it applies adapters, and that no proxy caches its answers."
            )


def _reported(completions: Sequence[Completion]) -> list[np.ndarray]:
    return [completion.logp_sampler for completion in completions]
