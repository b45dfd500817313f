"""A rollout as sequences, for importance weights and for backpropagation through time (BPTT).

A sequence is the part of one episode that lies within the rollout.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offbeat.mismatch.weights import importance_weights
from offbeat.policies.inputs import Embed, NetworkInputs, SequenceChunks
from offbeat.policies.spec import PolicySpec
from offbeat.ppo.engine import MAX_LOG_RATIO
from offbeat.sampling.rollout import Rollout


class SequenceLogProbs(NamedTuple):
    """The learner's and the sampler's log-probabilities of a rollout's actions, with an array for each sequence."""

    logp_train: list[np.ndarray]
    logp_sampler: list[np.ndarray]


def rollout_importance_weights(
    rollout: Rollout, logp_train: np.ndarray, mode: str, C: float
) -> tuple[np.ndarray, SequenceLogProbs]:
    """Each step's importance weight under the correction `mode`, (T, N) like `logp_train`, and the inputs to it."""
    valid = rollout.valid.T  # environment by environment, so that a sequence's steps are adjacent
    _, lengths = np.unique(_sequence_ids(rollout)[:-1].T[valid], return_counts=True)
    flat_train, flat_sampler = logp_train.T[valid], rollout.logp_sampler.T[valid]

    mask = np.arange(lengths.max()) < lengths[:, None]
    padded_train, padded_sampler = np.zeros(mask.shape), np.zeros(mask.shape)
    padded_train[mask], padded_sampler[mask] = flat_train, flat_sampler

    weights = np.zeros(valid.shape, np.float32)
    with np.errstate(over="ignore"):  # a mode with no bound may overflow, and gets the probability ratio's bound
        padded_weights = importance_weights(padded_train, padded_sampler, mode, C, mask=mask)
        weights[valid] = padded_weights[mask].clip(0, np.exp(MAX_LOG_RATIO))

    boundaries = lengths.cumsum()[:-1]
    return weights.T, SequenceLogProbs(np.split(flat_train, boundaries), np.split(flat_sampler, boundaries))


def unroll_recurrent(
    rollout: Rollout, all_inputs: NetworkInputs, embed: Embed, spec: PolicySpec, chunk_length: int
) -> tuple[np.ndarray, NetworkInputs, np.ndarray]:
    """Run a recurrent trunk over a rollout, from the hidden state that the rollout began in.

    `all_inputs` holds the (T + 1) * N observations, then each episode's final one. Returns the embedding of each, the
    valid transitions as BPTT chunks, and those transitions' indices in `all_inputs`.
    """
    assert rollout.memory is not None
    n_envs = rollout.valid.shape[1]

    # Sort by sequence and then by time. A final observation follows the step that ended its episode.
    grid_ids = _sequence_ids(rollout)
    end_steps, end_envs = rollout.done.nonzero()
    sequence_ids = np.append(grid_ids, grid_ids[end_steps, end_envs])
    times = np.append(np.arange(grid_ids.size) // n_envs, end_steps + 1)
    order = np.lexsort((times, sequence_ids))
    chunks = SequenceChunks.cut(order, np.diff(sequence_ids[order], prepend=-1) != 0, chunk_length)

    memory = np.zeros((len(chunks.lengths), spec.memory), np.float32)
    begins_rollout = chunks.first_indices < n_envs
    memory[begins_rollout] = rollout.memory[chunks.first_indices[begins_rollout]]
    embeddings = np.empty((len(all_inputs), spec.sizes("actor")[0]), np.float32)
    chunks.unroll(embed, all_inputs.select, memory, embeddings)

    # Drop the observations that are only there for their value. They all come last in their chunks.
    is_transition = np.append(rollout.valid, np.zeros(len(all_inputs) - rollout.valid.size, bool))[order]
    indices = order[is_transition]
    lengths = np.add.reduceat(is_transition, chunks.starts, dtype=np.int64)
    inputs = replace(all_inputs.select(indices), lengths=lengths[lengths > 0], memory=memory[lengths > 0])
    return embeddings, inputs, indices


def _sequence_ids(rollout: Rollout) -> np.ndarray:
    """(T + 1, N): the number of each observation's sequence, counted environment by environment."""
    is_first = np.vstack([np.ones_like(rollout.valid[0]), rollout.done | ~rollout.valid])
    return is_first.T.cumsum().reshape(is_first.T.shape).T
