"""`--explore bonus` for SAC and DQN: a second learner on the same replay buffer, which is also paid for disagreement.

It takes turns with the task's learner at collecting. That one never sees the bonus, so the saved policy is unbiased.
"""

from dataclasses import replace

import numpy as np

from offbeat import storage
from offbeat.exploration.bonus import BONUS_COEF, EXPLORER_GAMMA, explorer_share, optimistic_bonus
from offbeat.exploration.ensemble import StateEnsemble, StateTransitions, action_vectors, state_vectors
from offbeat.offpolicy.config import OffPolicyConfig
from offbeat.offpolicy.engine import Algorithm
from offbeat.offpolicy.experience import Experience, Objective, Sample
from offbeat.offpolicy.learner import Learner
from offbeat.offpolicy.returns import SCALED_LARGEST_RETURN
from offbeat.policies.spec import PolicySpec
from offbeat.runs.metrics import Metrics
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors

# A rollout has one policy, so turns are stretches of the run and not episodes.
_TURNS = 20
# The bonus changes with every new state, so the explorer's targets must follow quickly.
_TAU = 0.05
# After one try, it is about a half.
_UNTRIED_DISAGREEMENT = 0.6
_PREFIX = "explorer."


def is_explorers_turn(steps: int, total_steps: int) -> bool:
    turn, share_done = divmod(_TURNS * steps / total_steps, 1)
    return share_done < explorer_share(turn / _TURNS)


class Explorer:
    """The explorer's learner, and the ensemble that it keeps fitted to the replay buffer."""

    def __init__(
        self,
        config: OffPolicyConfig,
        spec: PolicySpec,
        algorithm: Algorithm,
        experience: Experience,
        saved: Tensors | None,
    ) -> None:
        """`saved` is a checkpoint's tensors, among which are this object's."""
        self._config, self._spec, self._experience = config, spec, experience
        self._layout = spec.preprocessor.vectors
        self._ensemble = StateEnsemble(self._layout.width, spec.action, generator(config.seed, Stream.ENSEMBLE))
        self._metrics: Metrics = {}
        if saved is not None:
            saved = storage.without_prefix(_PREFIX, saved)
            experience.largest_reward = float(saved["largest_reward"])
        objective = Objective(1, EXPLORER_GAMMA, self._with_bonus)
        self.learner = Learner(
            replace(config, tau=_TAU, anneal=False), spec, algorithm, experience, saved, None, objective
        )

    def takes_turn(self, steps: int) -> bool:
        """Whether the explorer collects the rollout that begins after so many steps."""
        return is_explorers_turn(steps, self._config.steps)

    def metrics(self) -> Metrics:
        self.learner.metrics()  # which drops its statistics
        return self._metrics

    def tensors(self) -> Tensors:
        largest_reward = np.array(self._experience.largest_reward)
        return storage.with_prefix(_PREFIX, self.learner.tensors() | {"largest_reward": largest_reward})

    def _with_bonus(self, sample: Sample) -> Sample:
        """Returns are scaled so that the largest that the bonus could give is within the critics' range."""
        replay, ensemble = self._experience.replay, self._ensemble
        ensemble.update(replay.rows_added, replay.transition_rows, self._read)
        by_option = ensemble.disagreement(state_vectors(self._layout, sample.obs))
        if by_option.shape[1] > 1:
            sample = self._with_untried_actions(sample, by_option)
        disagreement = ensemble.of_actions(by_option, action_vectors(self._spec.action, sample.actions))
        self._metrics = {"intrinsic_reward": float(disagreement.mean())}

        scale = self._config.intrinsic_scale
        rewards = sample.returns / (self._experience.largest_reward or 1) + scale * optimistic_bonus(
            disagreement, EXPLORER_GAMMA
        )
        largest_return = (1 + scale * BONUS_COEF) / (1 - EXPLORER_GAMMA)
        return sample._replace(
            returns=rewards * (SCALED_LARGEST_RETURN / largest_return), discounts=sample.discounts * (1 - disagreement)
        )

    def _with_untried_actions(self, sample: Sample, by_option: np.ndarray) -> Sample:
        """Replace some actions with ones that were never tried there, whose Q-values nothing else would raise.

        Nearly all of such an action's value is its bonus, so its outcome is not needed.
        """
        layout, rng = self._spec.action, generator(self._config.seed, Stream.ENSEMBLE, 1 + self.learner.updates)
        proposed = rng.integers(layout.choice_sizes, size=sample.actions.shape).astype(np.float32)
        options = action_vectors(layout, proposed)
        is_untried = self._ensemble.of_actions(by_option, options) > _UNTRIED_DISAGREEMENT
        is_legal = (options <= sample.masks).all(axis=1) if sample.masks.size else True
        is_replaced = is_untried & is_legal & (rng.random(len(proposed)) < 0.5)
        return sample._replace(
            actions=np.where(is_replaced[:, None], proposed, sample.actions),
            returns=sample.returns * ~is_replaced,
            discounts=sample.discounts * ~is_replaced,
        )

    def _read(self, envs: np.ndarray, rows: np.ndarray) -> StateTransitions:
        replay = self._experience.replay
        states, next_states = (state_vectors(self._layout, replay.observations(rows, envs, ahead)) for ahead in (0, 1))
        return StateTransitions(
            states, action_vectors(self._spec.action, replay.read("actions", rows, envs)), next_states
        )
