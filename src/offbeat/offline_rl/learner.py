"""The offline learner. It trains in stages, each less tied to the logger than the last, and keeps candidates."""

import math
from dataclasses import dataclass

import numpy as np

from offbeat import storage
from offbeat.dqn import method as dqn
from offbeat.errors import RunError
from offbeat.offline_rl.batches import LoggedBatches
from offbeat.offline_rl.config import OfflineConfig
from offbeat.offpolicy.building import Recipe
from offbeat.offpolicy.engine import UpdatePlan, initial_state
from offbeat.offpolicy.learner import learning_metrics
from offbeat.policies.spec import PolicySpec
from offbeat.policies.squashed_gaussian import log_std_output
from offbeat.sac import method as sac
from offbeat.seeds import Stream, generator
from offbeat.settings import resolve_config
from offbeat.storage import Tensors

CANDIDATES_PER_STAGE = 2
_BATCHES_AT_ONCE, _IMAGE_BATCHES_AT_ONCE = 50, 4
_TARGET_NOISE = 0.2
_MARGIN_COEF = 0.3
_MIN_LOG_COEF, _MAX_LOG_COEF, _COEF_LEARNING_RATE = math.log(1e-3), math.log(30), 0.005
# The engines take SAC's or DQN's config, whose settings for collecting they never read.
_WITHOUT_COLLECTING = dict.fromkeys(
    (
        "envs",
        "rollout_steps",
        "noise_hold",
        "replay_size",
        "n_step",
        "hold_steps",
        "learning_starts",
        "update_ratio",
        "exploration_steps",
        "on_device",
        "workers",
    ),
    0,
)


@dataclass(frozen=True)
class Candidate:
    steps: int
    constraint: float
    """Its stage's entry of `deviations` or `thresholds`."""
    weights: Tensors


def recipe_for(spec: PolicySpec) -> Recipe:
    return sac.RECIPE if spec.action.n_continuous else dqn.RECIPE


class Learner:
    """It continues from `saved`, an earlier learner's `tensors()`."""

    def __init__(self, config: OfflineConfig, spec: PolicySpec, batches: LoggedBatches, saved: Tensors | None) -> None:
        self._config, self._spec, self._batches = config, spec, batches
        recipe = recipe_for(spec)
        self._stat_names, self._stats = recipe.algorithm.stats, list[np.ndarray]()
        self._constraints = config.deviations if spec.action.n_continuous else config.thresholds
        engine_config = resolve_config(recipe.config, _WITHOUT_COLLECTING, vars(config), {"pessimism": 1.0})
        self.steps, self._log_coef, self._learning_rate = 0, 0.0, config.learning_rate
        self.candidates: list[Candidate] = []
        if saved is None:
            weights = recipe.algorithm.initial_weights(engine_config, spec, generator(config.seed, Stream.WEIGHTS))
            if spec.action.n_continuous:  # with no entropy bonus, the standard deviation stays as it begins
                weights[f"actor.layers.{len(spec.hidden)}.bias"][spec.action.width :] = log_std_output(_TARGET_NOISE)
            state = initial_state(weights)
        else:
            state, self.steps, self._log_coef = (
                storage.without_prefix("engine.", saved),
                int(saved["updates"]),
                float(saved["log_coef"]),
            )
            for index, (steps, constraint) in enumerate(saved["candidates"].tolist()):
                self.candidates.append(
                    Candidate(int(steps), constraint, storage.without_prefix(f"candidate.{index}.", saved))
                )
        self._engine = recipe.algorithm.make_engine(engine_config, spec, state, self.steps)

    def update(self, max_steps: int) -> None:
        """Take some gradient steps, at most so many and never past the next candidate."""
        config, n_parts = self._config, CANDIDATES_PER_STAGE * len(self._constraints)
        part = self.steps * n_parts // config.steps
        part_end = math.ceil((part + 1) * config.steps / n_parts)
        constraint = self._constraints[part // CANDIDATES_PER_STAGE]
        count = min(
            max_steps, part_end - self.steps, _IMAGE_BATCHES_AT_ONCE if self._spec.has_trunk else _BATCHES_AT_ONCE
        )

        stage_progress = self.steps * len(self._constraints) % config.steps / config.steps
        self._learning_rate = config.learning_rate * (1 - stage_progress)
        is_continuous = self._spec.action.n_continuous > 0
        plan = UpdatePlan(
            self.steps,
            self._learning_rate,
            math.exp(self._log_coef) if is_continuous else _MARGIN_COEF,
            entropy_coef=0.0,
        )
        rng = generator(config.seed, Stream.MINIBATCHES, self.steps)
        stats = self._engine.update(self._batches.sample(count, constraint, rng), plan)
        if not np.isfinite(stats[:, 0]).all():
            raise RunError(f"By step {self.steps + count:,}, the loss was not finite. Lower the learning rate.")
        if is_continuous:
            self._hold_deviation(stats[:, self._stat_names.index("imitation_loss")], constraint)
        self._stats.append(stats)
        self.steps += count
        if self.steps == part_end:
            self.candidates.append(Candidate(self.steps, constraint, self._engine.weights()))

    def weights(self) -> Tensors:
        return self._engine.weights()

    def metrics(self) -> dict[str, float]:
        stats, self._stats = self._stats, []
        metrics = learning_metrics(self._stat_names, stats, self.steps, self._learning_rate, self._batches.reward_scale)
        if stats:
            metrics["q_value"] += self._batches.value_offset
        if self._spec.action.n_continuous and "imitation_loss" in metrics:
            metrics["deviation"] = math.sqrt(metrics["imitation_loss"] / max(self._batches.logger_variance, 1e-12))
            metrics["imitation_coef"] = math.exp(self._log_coef)
        return {
            name: value
            for name, value in metrics.items()
            if name not in ("updates", "largest_return", "entropy", "temperature")
        }

    def tensors(self) -> Tensors:
        tensors = storage.with_prefix("engine.", self._engine.state())
        for index, candidate in enumerate(self.candidates):
            tensors |= storage.with_prefix(f"candidate.{index}.", candidate.weights)
        listed = np.array([(candidate.steps, candidate.constraint) for candidate in self.candidates]).reshape(-1, 2)
        return tensors | {"updates": np.array(self.steps), "log_coef": np.array(self._log_coef), "candidates": listed}

    def close(self) -> None:
        self._engine.close()

    def _hold_deviation(self, squared_distances: np.ndarray, deviation: float) -> None:
        """Adjust the imitation loss's coefficient as a Lagrange multiplier, so that no unit of reward matters."""
        if not np.isnan(squared_distances).all():
            excess = (np.nanmean(squared_distances) + 1e-12) / (deviation**2 * self._batches.logger_variance + 1e-12)
            change = _COEF_LEARNING_RATE * len(squared_distances) * np.clip(math.log(excess), -1, 1)
            self._log_coef = float(np.clip(self._log_coef + change, _MIN_LOG_COEF, _MAX_LOG_COEF))
