"""A language policy as the model that the cloning trainer fits: its loss, its evaluation and its files."""

import contextlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.cloning.examples import confusion_matrix
from offbeat.cloning.learner import Learner, SupervisedTask
from offbeat.data.demos.dataset import TRAIN, VALIDATION
from offbeat.envs.sources import EnvSource
from offbeat.language.causal_lm import CausalLM
from offbeat.language.evaluation import play_episodes
from offbeat.language.generation import SamplingParams
from offbeat.language.logprobs import compute_logprobs
from offbeat.language.policy import DecisionPolicy, LanguagePolicy, TextPolicy
from offbeat.policies.torch_utils import swapped_parameters
from offbeat.sft.config import SFTConfig
from offbeat.sft.examples import SFTDataset
from offbeat.storage import Tensors
from offbeat.training.trainer import RunContext

# Validation is frequent, so it must be short.
MAX_VALIDATION_EXAMPLES = 256


class SFTModel:
    """A `ClonedModel` for a language policy."""

    def __init__(
        self, config: SFTConfig, policy: LanguagePolicy, causal_lm: CausalLM, dataset: SFTDataset, context: RunContext
    ) -> None:
        self._policy, self._causal_lm, self._dataset = policy, causal_lm, dataset
        self._folder = context.folder
        self._confusions_by_step: dict[int, list[dict[str, Any]]] = {}
        policy.metadata = context.metadata

        partition = dataset.partition
        self.data_fingerprint = dataset.fingerprint()
        self.data_counts = partition.counts
        self.constants: Tensors = {}

        train = np.flatnonzero(partition.split == TRAIN)
        validation = self._subsample(np.flatnonzero(partition.split == VALIDATION))
        microbatch = config.microbatch or config.effective_batch
        lengths = np.array([len(example.input_ids) for example in dataset.examples])
        if dataset.decisions is None:
            lengths += [len(example.target) for example in dataset.examples]
        module = _PolicyModule(policy)
        self.task = SupervisedTask(module, self._losses, partition.weights, train, validation, microbatch, lengths)

    def save_policy(self, learner: Learner, steps: int) -> dict[str, Any]:
        """Save and export the best weights so far, and return what the report shows of them."""
        has_validation_data = len(self.task.validation) > 0
        with _best_weights(learner):
            self._policy.save(self._folder.policy, {"steps": steps})
            self._policy.model.export(self._folder.model)
            if steps not in self._confusions_by_step:
                indices = self.task.validation if has_validation_data else self._subsample(self.task.train)
                self._confusions_by_step[steps] = self._confusions(indices)
        return {
            "account": self._dataset.summary,
            "split": "validation" if has_validation_data else "training",
            "errors": [],
            "confusions": self._confusions_by_step[steps],
        }

    def mean_return(self, learner: Learner, source: EnvSource, episodes: int, seed: int) -> float:
        """The mean return of the best weights so far, with greedy actions."""
        assert isinstance(self._policy, DecisionPolicy)  # a run on completions is refused an environment
        with _best_weights(learner):
            return play_episodes(self._policy, source, episodes, seed, deterministic=True).mean_return

    def _losses(self, indices: np.ndarray) -> Tensor:
        """(B,): the negative log-likelihood of each example's target. A completion's is summed over its tokens."""
        policy = self._policy
        examples = [self._dataset.examples[index] for index in indices]
        input_ids = [example.input_ids for example in examples]
        targets = [example.target for example in examples]
        if isinstance(policy, TextPolicy):
            return -compute_logprobs(self._causal_lm, input_ids, targets, SamplingParams()).logp.sum(dim=1)

        side_features = np.stack([policy.decisions.encode_side_inputs(example.side_inputs) for example in examples])
        action_indices = [policy.decisions.actions.index(target) for target in targets]
        return -policy.head(input_ids, side_features)[range(len(examples)), action_indices]

    def _confusions(self, indices: np.ndarray) -> list[dict[str, Any]]:
        """The confusion matrix on those examples, if the policy picks actions."""
        if isinstance(self._policy, TextPolicy):
            return []
        examples = [self._dataset.examples[index] for index in indices]
        actions = self._policy.decisions.actions
        chosen, _ = self._policy.act_batch([{"ids": example.input_ids, **example.side_inputs} for example in examples])

        actual = np.array([actions.index(example.target) for example in examples])
        predicted = np.array([actions.index(action) for action in chosen])
        matrix = confusion_matrix(actual, predicted, self._dataset.partition.weights[indices].astype(np.float64))
        return [{"name": "target", **matrix, "options": [actions[option] for option in matrix["options"]]}]

    def _subsample(self, indices: np.ndarray) -> np.ndarray:
        """Up to `MAX_VALIDATION_EXAMPLES` of these examples, evenly spaced among those with a positive weight."""
        weighted = indices[self._dataset.partition.weights[indices] > 0]
        stride = max(1, math.ceil(len(weighted) / MAX_VALIDATION_EXAMPLES))
        return weighted[::stride]


class _PolicyModule(nn.Module):
    """The policy as one module, with the parameter names of its file. It never turns dropout on."""

    def __init__(self, policy: LanguagePolicy) -> None:
        super().__init__()
        self.network = policy.model.network
        self.head = policy.head if isinstance(policy, DecisionPolicy) else None

    def train(self, mode: bool = True) -> "_PolicyModule":
        return self


def _best_weights(learner: Learner) -> contextlib.AbstractContextManager[None]:
    """Put the learner's best weights so far into the model, for the length of a block."""
    return swapped_parameters(
        learner.parameters, {name: torch.from_numpy(array) for name, array in learner.best_weights.items()}
    )
