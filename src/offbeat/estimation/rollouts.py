"""The model-based estimator: rolls policies out in several models of the dynamics, from the logged first states."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np

from offbeat.envs.layout import Leaves
from offbeat.estimation.behaviour import BehaviourModel, fit_behaviour, is_near_logged_return
from offbeat.estimation.dynamics import Dynamics, StateSpace
from offbeat.estimation.episodes import Episodes
from offbeat.estimation.support import NoveltyDetector
from offbeat.estimation.targets import Actor, Target
from offbeat.seeds import Stream, generator

MODELS = 4
"""Each learns from half of the episodes, so that their spread shows the error of a fit to all of them."""
_STEPS_PER_MODEL, _MIN_ROLLOUTS, _MAX_ROLLOUTS = 60_000, 64, 1000
_NEGLIGIBLE_SURVIVAL = 1e-3
_KEPT_INPUTS = 500


class Rollouts(NamedTuple):
    """A policy's results in the models."""

    returns: np.ndarray
    """(models, rollouts)"""
    first_episodes: np.ndarray
    """The logged episode that each began as."""
    survival: float
    """The discounted share of episodes that were still under way at the end."""
    share_novel: float
    """The share of their steps that are far from every logged one."""


def fit_models(
    episodes: Episodes, space: StateSpace, seed: int, pool: Executor
) -> tuple[list[Dynamics], list[np.ndarray]]:
    """The models, and the transitions that each learned from. The first two share none."""
    quarter = (generator(seed, Stream.ESTIMATION, 9).permutation(len(episodes.lengths)) % 4)[episodes.episode]
    halves = [np.flatnonzero(split == side) for split in (quarter // 2, quarter % 2) for side in range(2)]
    rngs = [generator(seed, Stream.ESTIMATION, 11 + index) for index in range(MODELS)]
    models = list(pool.map(partial(Dynamics, episodes, space), halves, rngs))
    for index, other in enumerate((2, 3, 0, 1)):
        unseen = np.setdiff1d(np.flatnonzero(episodes.has_next), np.r_[halves[index], halves[other]])
        models[index].remove_error_from_noise(models[other], unseen)
    return models, halves


def roll_out_targets(
    episodes: Episodes, targets: Sequence[Target], logger: BehaviourModel, gamma: float, seed: int, pool: Executor
) -> list[Rollouts]:
    """The results of each target, and then of the model of the logger. All meet the same starts and the same noise."""
    dataset, rng = episodes.source.logs.dataset, generator(seed, Stream.ESTIMATION, 10)
    space = StateSpace.of(dataset.obs_layout, dataset.observations(episodes.dataset_indices))
    models, halves = fit_models(episodes, space, seed, pool)
    detector = NoveltyDetector(episodes, halves[0], halves[1], rng)

    count = int(np.clip(_STEPS_PER_MODEL / episodes.lengths.mean(), _MIN_ROLLOUTS, _MAX_ROLLOUTS))
    first_episodes = np.resize(rng.permutation(np.flatnonzero(episodes.is_whole)), (MODELS, count))
    first_states = space.logged[episodes.state[episodes.starts[first_episodes]]]

    def results(actors: Iterable[Actor], has_memory: bool) -> Rollouts:
        """Of an actor for each model."""
        returns, survivals, inputs = zip(
            *(
                _roll_out(
                    model,
                    space,
                    episodes,
                    actor,
                    has_memory,
                    first_states[index],
                    gamma,
                    generator(seed, Stream.IMAGINATION, index),
                )
                for index, (model, actor) in enumerate(zip(models, actors, strict=True))
            ),
            strict=True,
        )
        return Rollouts(
            np.array(returns), first_episodes, float(np.mean(survivals)), detector.share_novel(np.concatenate(inputs))
        )

    def act_as_logger(obs: Leaves, _first: np.ndarray) -> np.ndarray:
        return logger.sample(episodes.source.encode(obs), episodes.source.masks_in(obs), rng)

    of_targets = [
        results((target.make_actor() for _ in models), target.has_memory)
        for target in targets
        if target.make_actor is not None
    ]
    of_logger = results([act_as_logger] * MODELS, has_memory=False)
    if not is_near_logged_return(of_logger.returns.mean(), episodes.returns(gamma)[episodes.is_whole]):
        # Its ranks go by place in the batch, as a memory does.
        of_logger = results(_return_conditioned_loggers(episodes, first_episodes, rng), has_memory=True)
    return [*of_targets, of_logger]


def _return_conditioned_loggers(
    episodes: Episodes, first_episodes: np.ndarray, rng: np.random.Generator
) -> list[Actor]:
    """For each model, a clone that acts in each rollout as the logger did in episodes as good as the one it began as.

    Logs may come from several policies. A plain clone blends them at every step, and so earns what none of them did.
    """
    returns, source = episodes.returns(1.0), episodes.source
    whole_returns = np.sort(returns[episodes.is_whole])
    # From -2 to 2, like the standardised features beside them.
    ranks = (4 * np.searchsorted(whole_returns, returns) / len(whole_returns) - 2).astype(np.float32)[:, None]
    logger = fit_behaviour(episodes, np.flatnonzero(episodes.is_whole[episodes.episode]), rng, ranks)

    def act(own_ranks: np.ndarray, obs: Leaves, _first: np.ndarray) -> np.ndarray:
        return logger.sample(np.hstack([source.encode(obs), own_ranks]), source.masks_in(obs), rng)

    return [partial(act, ranks[own]) for own in first_episodes]


def _roll_out(
    model: Dynamics,
    space: StateSpace,
    episodes: Episodes,
    actor: Actor,
    has_memory: bool,
    rows: np.ndarray,
    gamma: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, float, np.ndarray]:
    """The returns, the mean survival at the end, and a sample of the model's inputs.

    Each reward is weighted by the chance that its episode lasts until then, which spares sampling terminations.
    """
    count, rows = len(rows), rows.copy()
    returns, survival, kept_inputs = np.zeros(count), np.ones(count), []
    previous = np.empty(0)
    keep_rate = min(1.0, _KEPT_INPUTS / (count * episodes.lengths.mean()))
    for time in range(episodes.max_steps):
        live = np.arange(count) if has_memory else np.flatnonzero(survival)  # a memory needs its place in the batch
        obs = space.to_leaves(rows[live])
        inputs = np.hstack([episodes.source.encode(obs), episodes.encode(actor(obs, np.full(len(live), time == 0)))])
        noise, draws = model.draw_noise(count, rng)[live], rng.random(count)[live]
        kept_inputs.append(inputs[draws < keep_rate * survival[live]])
        previous = previous if time else inputs.copy()
        rows[live], rewards, stops = model.step(rows[live], inputs, previous[live], time, noise)
        previous[live] = inputs
        returns[live] += survival[live] * rewards
        survival[live] *= gamma * (1 - stops)
        survival[survival < _NEGLIGIBLE_SURVIVAL] = 0
        if not survival.any():
            break
    return returns, float(survival.mean()), np.concatenate(kept_inputs)
