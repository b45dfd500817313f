"""The loop of offline RL: take gradient steps on the logs, and at the end choose among the candidates."""

import json
from collections.abc import Generator
from dataclasses import asdict, replace

import numpy as np
from threadpoolctl import threadpool_limits

from offbeat import storage
from offbeat.data.demos.dataset import TRAIN
from offbeat.data.demos.logs import Logs
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError
from offbeat.estimation.behaviour import fit_behaviour
from offbeat.estimation.episodes import gather_episodes
from offbeat.estimation.states import States
from offbeat.offline_rl.batches import LoggedBatches
from offbeat.offline_rl.config import OfflineConfig
from offbeat.offline_rl.holdout import held_out_episodes, training_hashes
from offbeat.offline_rl.learner import Learner
from offbeat.offline_rl.selection import Selection, most_cautious, select
from offbeat.policies.policy import Policy
from offbeat.policies.spec import PolicySpec
from offbeat.runs.folder import Checkpoint
from offbeat.runs.metrics import Metrics
from offbeat.runs.result import Result
from offbeat.sampling.evaluation import evaluate_during_training
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors
from offbeat.training.progress import show_lines
from offbeat.training.trainer import EvalResult, RunContext, Schedule


class OfflineTrainer:
    """A `Trainer` whose one evaluation, at the end, is the choice of the policy."""

    def __init__(
        self,
        config: OfflineConfig,
        logs: Logs,
        spec: PolicySpec,
        source: EnvSource | None,
        context: RunContext,
        checkpoint: Checkpoint | None,
    ) -> None:
        saved, header = checkpoint or (None, {})
        self._config, self._logs, self._spec, self._source, self._context = config, logs, spec, source, context
        self.schedule = Schedule(total_steps=config.steps, log_every=config.log_every, eval_at_end=True)

        states, is_held_out = (
            States(logs, spec.preprocessing.frames),
            held_out_episodes(logs, config.validation, config.seed),
        )
        train = np.flatnonzero(~is_held_out[logs.episode] & (logs.dataset.split[logs.rows] == TRAIN))
        if not len(train):
            raise InputError("No row is left to train on. Mark some as `train` in the split column.")
        if not (states.has_next | logs.terminated)[train].any():
            raise InputError(
                f"None of the {len(train):,} rows to train on has a next observation. Log whole episodes, in order, or "
                "add next_obs columns."
            )
        self._training_hashes, window = training_hashes(logs, train)
        self._data_header = {"data": logs.dataset.fingerprint(), "hash_window": window}
        self._counts = {
            "rows": len(logs.rows),
            "episodes": len(logs.lengths),
            "held_out_episodes": int(is_held_out.sum()),
        }
        rng = generator(config.seed, Stream.DEMONSTRATIONS)
        self._episodes = episodes = gather_episodes(states, is_held_out, rng)
        with threadpool_limits(1, user_api="blas"):
            logger = fit_behaviour(episodes, np.flatnonzero(~episodes.is_held_out[episodes.episode]), rng)
            self._batches = LoggedBatches(config, spec, states, train, logger)
        self._learner = Learner(config, spec, self._batches, saved)
        context.resources.callback(self._learner.close)
        self._selection = Selection.from_json(header["selection"]) if header.get("selection") else None
        self._mean_return: float | None = header.get("mean_return")

    @property
    def steps(self) -> int:
        return self._learner.steps

    @property
    def is_finished(self) -> bool:
        return self.steps >= self._config.steps

    def train(self) -> Generator[None]:
        while not self.is_finished:
            with self._context.updating():
                self._learner.update(self._config.log_every - self.steps % self._config.log_every)
            yield

    def metrics(self) -> Metrics:
        return self._learner.metrics()

    def evaluate(self) -> EvalResult:
        config, candidates = self._config, self._learner.candidates
        if self._context.show_progress:
            show_lines([f"{self._context.folder.path}: estimating the values of {len(candidates)} candidates"])
        policies = [self._policy(candidate.weights) for candidate in candidates]
        selection, mean_return = select(policies, self._logs.dataset, self._episodes, config.seed), None
        if self._source is not None and config.eval_episodes:
            mean_return = evaluate_during_training(
                policies[selection.index], self._source, config.eval_episodes, config.seed
            ).mean_return
        self._selection, self._mean_return = selection, mean_return
        metrics = {"estimated_return": selection.estimate and selection.estimate.value, "mean_return": mean_return}
        return EvalResult({name: value for name, value in metrics.items() if value is not None})

    def checkpoint(self) -> Checkpoint:
        header = {
            **self._data_header,
            "selection": self._selection and self._selection.to_json(),
            "mean_return": self._mean_return,
        }
        return Checkpoint(self._learner.tensors() | {"training_hashes": self._training_hashes}, header)

    def save_policy(self) -> None:
        """Until the choice is made, the policy is the most cautious candidate."""
        candidates, selection = self._learner.candidates, self._selection
        weights, steps = self._learner.weights(), self.steps
        if candidates:
            chosen = candidates[selection.index if selection else most_cautious(len(candidates))]
            weights, steps = chosen.weights, chosen.steps
        self._policy(weights).save(self._context.folder.policy, {"steps": steps})
        listed = [asdict(replace(candidate, weights={})) for candidate in candidates]
        fit = {
            "account": self._logs.dataset.summary[:-1],
            "candidates": listed,
            "selection": selection and selection.to_json(),
        }
        storage.write_atomically(self._context.folder.fit, json.dumps(fit).encode())

    def finish(self) -> Result:
        estimate = self._selection and self._selection.estimate
        details = {
            "estimated_return": estimate and estimate.value,
            "estimated_ci95": estimate and estimate.ci95,
            "logged_value": estimate.logged_value if estimate else self._logged_value(),
            "difference": estimate and estimate.difference,
            "difference_ci95": estimate and estimate.difference_ci95,
            "estimate": estimate and asdict(estimate),
        }
        return Result(self._context.folder.path, self.steps, self._mean_return, details=details | self._counts)

    def policy(self) -> Policy:
        return self._policy(self._learner.weights())

    def _logged_value(self) -> float | None:
        returns = self._logs.returns()[self._logs.is_whole]
        return float(returns.mean()) if len(returns) else None

    def _policy(self, weights: Tensors) -> Policy:
        batches = self._batches
        return Policy(
            self._spec,
            weights,
            batches.normaliser,
            value_scale=batches.reward_scale.scale,
            value_offset=batches.value_offset,
            metadata=self._context.metadata,
            device=self._config.device,
        )
