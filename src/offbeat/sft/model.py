"""A language model as the cloning trainer's model: its loss on decisions or completions, and its files."""

import contextlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.cloning.learner import Learner, SupervisedTask
from offbeat.cloning.rows import confusion
from offbeat.data.demos.episodes import TRAIN, VALIDATION
from offbeat.envs.sources import EnvSource
from offbeat.language.causal_lm import CausalLM
from offbeat.language.evaluation import play_episodes
from offbeat.language.policy import DecisionPolicy, TextPolicy
from offbeat.language.sampling_params import SamplingParams
from offbeat.language.scoring import score_completions
from offbeat.policies.tensors import swapped_parameters
from offbeat.sft.config import SFTConfig
from offbeat.sft.examples import Examples
from offbeat.storage import Tensors
from offbeat.training.trainer import RunContext

# Validation is frequent, so it must be short.
MAX_VALIDATION_EXAMPLES = 256


class SFTModel:
    """A `ClonedModel` for a language policy."""

    def __init__(
        self,
        config: SFTConfig,
        policy: TextPolicy | DecisionPolicy,
        causal_lm: CausalLM,
        examples: Examples,
        context: RunContext,
    ) -> None:
        self._policy, self._causal_lm, self._examples, self._folder = policy, causal_lm, examples, context.folder
        policy.metadata = context.metadata
        self.data_fingerprint, self.data_counts = examples.fingerprint(), examples.parts.counts
        self.constants: Tensors = {}

        train = np.flatnonzero(examples.parts.split == TRAIN)
        validation = self._subsample(np.flatnonzero(examples.parts.split == VALIDATION))
        lengths = np.array([len(row.ids) + (0 if examples.decisions else len(row.target)) for row in examples.rows])
        microbatch = config.microbatch or config.effective_batch
        weights = examples.parts.weights
        self.task = SupervisedTask(_Networks(policy), self._losses, weights, train, validation, microbatch, lengths)
        self._confusions_by_step: dict[int, list[dict[str, Any]]] = {}

    def save_policy(self, learner: Learner, steps: int) -> dict[str, Any]:
        has_validation_data = len(self.task.validation) > 0
        with _best_weights(learner):
            self._policy.save(self._folder.policy, {"steps": steps})
            self._policy.model.export(self._folder.model)
            if steps not in self._confusions_by_step:
                indices = self.task.validation if has_validation_data else self._subsample(self.task.train)
                self._confusions_by_step[steps] = self._confusions(indices)
        return {
            "account": self._examples.summary,
            "split": "validation" if has_validation_data else "training",
            "errors": [],
            "confusions": self._confusions_by_step[steps],
        }

    def mean_return(self, learner: Learner, source: EnvSource, episodes: int, seed: int) -> float:
        assert isinstance(self._policy, DecisionPolicy)  # a run on completions is refused an environment
        with _best_weights(learner):
            return play_episodes(self._policy, source, episodes, seed, deterministic=True).mean_return

    def _losses(self, indices: np.ndarray) -> Tensor:
        """The negative log-likelihood of each of those examples' targets."""
        policy, rows = self._policy, [self._examples.rows[index] for index in indices]
        ids, targets = [row.ids for row in rows], [row.target for row in rows]
        if isinstance(policy, TextPolicy):
            return -score_completions(self._causal_lm, ids, targets, SamplingParams()).logp.sum(dim=1)
        logp = policy.head(ids, np.stack([policy.decisions.features(row.sides) for row in rows]))
        return -logp[range(len(rows)), [policy.decisions.actions.index(target) for target in targets]]

    def _confusions(self, indices: np.ndarray) -> list[dict[str, Any]]:
        """The confusion matrix of a policy that picks actions, on those examples."""
        if isinstance(self._policy, TextPolicy):
            return []
        rows, actions = [self._examples.rows[index] for index in indices], self._policy.decisions.actions
        chosen, _ = self._policy.act_batch([{"ids": row.ids, **row.sides} for row in rows])
        truth = np.array([actions.index(row.target) for row in rows])
        predicted = np.array([actions.index(action) for action in chosen])
        matrix = confusion(truth, predicted, self._examples.parts.weights[indices].astype(np.float64))
        return [{"name": "target", **matrix, "options": [actions[option] for option in matrix["options"]]}]

    def _subsample(self, indices: np.ndarray) -> np.ndarray:
        """Evenly spaced among those that have any weight."""
        weighted = indices[self._examples.parts.weights[indices] > 0]
        return weighted[:: max(1, math.ceil(len(weighted) / MAX_VALIDATION_EXAMPLES))]


class _Networks(nn.Module):
    """Its parameters have the same names as the policy's, and it never turns dropout on."""

    def __init__(self, policy: TextPolicy | DecisionPolicy) -> None:
        super().__init__()
        self.network, self.head = policy.model.network, getattr(policy, "head", None)

    def train(self, mode: bool = True) -> "_Networks":
        return self


def _best_weights(learner: Learner) -> contextlib.AbstractContextManager[None]:
    return swapped_parameters(learner.trained, {name: torch.from_numpy(array) for name, array in learner.best.items()})
