"""A rollout as sequences, each one environment's part of one episode.

Rows are numbered as the learner lays them out: the (T + 1, N) observations, then the final ones.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offbeat.mismatch.weights import importance_weights
from offbeat.policies.inputs import Embed, NetworkInputs, SequenceChunks
from offbeat.policies.spec import PolicySpec
from offbeat.ppo.engine import LOG_RATIO_LIMIT
from offbeat.sampling.rollout import Rollout


class Sequences(NamedTuple):
    """Each one's log-probabilities."""

    logp_train: list[np.ndarray]
    logp_sampler: list[np.ndarray]


def corrections(rollout: Rollout, logp_train: np.ndarray, mode: str, C: float) -> tuple[np.ndarray, Sequences]:
    """Each step's importance weight, (T, N) like `logp_train`, and what they were made from."""
    valid = rollout.valid.T
    lengths = np.unique(_parts(rollout)[:-1].T[valid], return_counts=True)[1]
    sides = [side.T[valid] for side in (logp_train, rollout.logp_sampler)]
    counts = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros((2, *counts.shape))
    padded[:, counts] = sides
    weights = np.zeros(valid.shape, np.float32)
    with np.errstate(over="ignore"):  # in the modes with no bound, which get the ratio's
        weights[valid] = importance_weights(padded[0], padded[1], mode, C, mask=counts)[counts].clip(
            0, np.exp(LOG_RATIO_LIMIT)
        )
    return weights.T, Sequences(*(np.split(side, lengths.cumsum()[:-1]) for side in sides))


def recalled(
    rollout: Rollout, rows: NetworkInputs, embed: Embed, spec: PolicySpec, longest: int
) -> tuple[np.ndarray, NetworkInputs, np.ndarray]:
    """For a policy with memory: every row's embedding, the transitions as pieces, and the rows that those hold."""
    assert rollout.memory is not None
    parts, (ended_at, ended_in), envs = _parts(rollout), rollout.done.nonzero(), rollout.valid.shape[1]
    part = np.append(parts, parts[ended_at, ended_in])
    order = np.lexsort((np.append(np.arange(parts.size) // envs, ended_at + 1), part))
    chunks = SequenceChunks.cut(order, np.diff(part[order], prepend=-1) != 0, longest)

    memory, is_resumed = np.zeros((len(chunks.lengths), spec.memory), np.float32), chunks.first_rows < envs
    memory[is_resumed] = rollout.memory[chunks.first_rows[is_resumed]]
    embedding = np.empty((len(rows), spec.sizes("actor")[0]), np.float32)
    chunks.unroll(embed, rows.rows, memory, embedding)

    # The rows that are only there for their value all come last in their pieces.
    is_transition = np.append(rollout.valid, np.zeros(len(rows) - rollout.valid.size, bool))[order]
    lengths, kept = np.add.reduceat(is_transition, chunks.starts, dtype=np.int64), order[is_transition]
    return embedding, replace(rows.rows(kept), lengths=lengths[lengths > 0], memory=memory[lengths > 0]), kept


def _parts(rollout: Rollout) -> np.ndarray:
    """(T + 1, N): the number of each observation's sequence, counted environment by environment."""
    begins = np.vstack([np.ones_like(rollout.valid[0]), rollout.done | ~rollout.valid])
    return begins.T.cumsum().reshape(begins.T.shape).T
