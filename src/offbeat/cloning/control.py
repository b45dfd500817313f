"""Cloning into an MLP."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat import storage
from offbeat.cloning.config import CloneConfig
from offbeat.cloning.learner import Learner, Lesson
from offbeat.cloning.loop import Course, run_rounds
from offbeat.cloning.rows import Rows, fit_normaliser, fit_of, prepare
from offbeat.data.demos.reading import Demos
from offbeat.envs.sources import EnvSource
from offbeat.policies.modules import ActorCritic, threads_for, usable_device
from offbeat.policies.normaliser import Normaliser
from offbeat.policies.policy import Policy
from offbeat.policies.spec import LOG_STD, PolicySpec, initial_weights, with_actions_mapped
from offbeat.runs.folder import RunFolder
from offbeat.runs.journal import Watch
from offbeat.runs.result import Result
from offbeat.sampling.scoring import score
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors

# A teacher with no noise would drive the deviation, and the loss with it, down for ever.
LOWEST_LOG_STD = -5.0
# Adam moves a parameter by about its rate, and the log deviation has several units to go.
LOG_STD_RATE_FACTOR = 3.0
_ROWS_A_PASS = 8192


def run_cloning(
    folder: RunFolder,
    config: CloneConfig,
    demos: Demos,
    spec: PolicySpec,
    start: Policy | None,
    source: EnvSource | None,
    watch: Watch,
) -> Result:
    """Train from the folder's checkpoint, or from `start` or fresh weights if it has none."""
    assert config.effective_batch is not None
    checkpoint, metadata = folder.read_checkpoint(), folder.read_config()["metadata"]
    normaliser = _normaliser(config, demos, start, checkpoint[0] if checkpoint else None)
    rows = prepare(demos, normaliser, has_true_bounds=not spec.is_inferred)
    first = _first_weights(config, spec, rows, start)

    def policy_of(learner: Learner) -> Policy:
        weights = first | storage.prefixed("actor.", learner.best)
        weights = with_actions_mapped(spec, weights, rows.action_scale, rows.action_centre)
        return Policy(spec, weights, normaliser, value_scale=None, metadata=metadata)

    def write(learner: Learner, provenance: dict[str, Any]) -> dict[str, Any]:
        policy = policy_of(learner)
        policy.save(folder.policy, provenance)
        return {"account": demos.account, **fit_of(policy, rows, demos.action_names)}

    def play(learner: Learner, seed: int) -> float:
        assert source is not None
        return score(policy_of(learner), source, config.eval_episodes, seed).mean_return

    constants = storage.prefixed("normaliser.", normaliser.tensors() if normaliser else {})
    parameters = sum(map(math.prod, spec.shapes("actor").values()))
    with threads_for(parameters * (config.microbatch or config.effective_batch)):
        lesson = _lesson(config, spec, rows, first)
        course = Course(lesson, write, play if source else None, demos.fingerprint(), demos.counts, constants)
        return run_rounds(folder, config, course, checkpoint, watch)


def _lesson(config: CloneConfig, spec: PolicySpec, rows: Rows, weights: Tensors) -> Lesson:
    device = usable_device(config.device)
    actor = ActorCritic(spec, weights).to(device).actor
    features, actions = (torch.from_numpy(own).to(device) for own in (rows.features, rows.actions))

    def losses_of(part: np.ndarray) -> Tensor:
        index = torch.from_numpy(part).to(device)
        clipped = None if rows.clipped is None else torch.from_numpy(rows.clipped[part]).to(device)
        return -actor.distribution(features.index_select(0, index)).log_prob(actions.index_select(0, index), clipped)

    special: dict[str, Any] = {"rate_factors": {"log_std": LOG_STD_RATE_FACTOR}, "floors": {"log_std": LOWEST_LOG_STD}}
    return Lesson(actor, losses_of, rows.weights, rows.train, rows.validation, _ROWS_A_PASS, **special)


def _first_weights(config: CloneConfig, spec: PolicySpec, rows: Rows, start: Policy | None) -> Tensors:
    fresh = initial_weights(spec, generator(config.seed, Stream.WEIGHTS), actor_gain=0.01, critic_gain=1.0, log_std=0.0)
    if start is None:
        return fresh
    weights = with_actions_mapped(spec, start.weights, 1 / rows.action_scale, -rows.action_centre / rows.action_scale)
    weights[LOG_STD] = weights[LOG_STD].clip(LOWEST_LOG_STD, None)
    return fresh | {name: values for name, values in weights.items() if name.startswith("actor.")}


def _normaliser(config: CloneConfig, demos: Demos, start: Policy | None, saved: Tensors | None) -> Normaliser | None:
    if saved is not None:
        moments = storage.under("normaliser.", saved)
        return Normaliser.from_tensors(moments) if moments else None
    if start is not None:
        return start.normaliser
    return fit_normaliser(demos) if config.normalise_obs else None
