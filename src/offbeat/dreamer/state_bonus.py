"""Fitting the ensemble over states to Dreamer's replay buffer, and labelling replayed steps with its disagreement."""

import itertools

import numpy as np

from offbeat.dreamer.replay import ReplayBuffer, obs_leaves
from offbeat.dreamer.spec import AgentSpec
from offbeat.envs.layout import Leaves
from offbeat.exploration.ensemble import StateEnsemble, StateTransitions, action_vectors, state_vectors
from offbeat.storage import Tensors


class StateBonus:
    """The ensemble reads real observations. In imagination, a head of the world model predicts what it would say."""

    def __init__(self, spec: AgentSpec, replay: ReplayBuffer, rng: np.random.Generator) -> None:
        self._spec, self._replay = spec, replay
        self._ensemble = StateEnsemble(spec.obs.width, spec.action, rng)

    def label(self, sequences: Tensors) -> tuple[np.ndarray, np.ndarray]:
        """For (T + 1, B) steps: each one's disagreement about its options, and the last T's about arriving there."""
        ensemble = self._fitted_ensemble()
        disagreement = ensemble.disagreement(self._states(sequences))
        actions = action_vectors(self._spec.action, np.concatenate(sequences["action"]))
        shape = sequences["first"].shape
        novelty = ensemble.of_actions(disagreement, actions).reshape(shape)[:-1] * ~sequences["first"][1:]
        disagreement = disagreement.reshape(*shape, -1)
        # No action is ever tried after a termination, and no illegal one at all.
        disagreement *= ~sequences["terminal"][..., None]
        if "mask" in sequences and sequences["mask"].shape == disagreement.shape:
            disagreement *= sequences["mask"] | ~sequences["mask"].any(axis=-1, keepdims=True)  # or it is unknown
        return disagreement, novelty

    def random_actions(
        self, obs: Leaves, masks: np.ndarray | None, noise: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which of N states are too new for the explorer's actor to be trusted, and a random raw action for each state.

        The actor needs hundreds of updates to learn about a new state. Till then it would repeat one action, whatever
        came of it. `noise` is uniform, and the options that have been tried least are the likeliest.
        """
        layout, disagreement = (
            self._spec.action,
            self._fitted_ensemble().disagreement(state_vectors(self._spec.obs, obs)),
        )
        legal = np.ones((len(noise), layout.options), bool) if masks is None else masks
        weights = np.square(disagreement) * legal + 1e-12 * legal
        novelty = (
            np.average(disagreement, axis=1, weights=legal) if disagreement.shape == legal.shape else disagreement[:, 0]
        )

        actions = 2 * noise - 1
        for i, (first, last) in enumerate(itertools.pairwise(layout.choice_offsets - layout.n_continuous)):
            cdf, column = weights[:, first:last].cumsum(axis=1), layout.n_continuous + i
            actions[:, column] = (cdf <= noise[:, column, None] * cdf[:, -1:]).sum(axis=1)
        return rng.random(len(noise)) < np.square(novelty), actions

    def _fitted_ensemble(self) -> StateEnsemble:
        self._ensemble.update(self._replay.steps_added, self._replay.transition_ends, self._read)
        return self._ensemble

    def _read(self, envs: np.ndarray, positions: np.ndarray) -> StateTransitions:
        pairs = self._replay.read_transitions(envs, positions)
        states, next_states = np.split(self._states(pairs), 2)
        return StateTransitions(states, action_vectors(self._spec.action, pairs["action"][0]), next_states)

    def _states(self, steps: Tensors) -> np.ndarray:
        return state_vectors(self._spec.obs, [leaf.reshape(-1, *leaf.shape[2:]) for leaf in obs_leaves(steps)])
