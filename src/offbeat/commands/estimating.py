"""Estimating a policy's return from logs alone."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from offbeat import settings, storage
from offbeat.commands.acting import containing_run, load_actor
from offbeat.data.demos.config import DemoConfig, InspectConfig
from offbeat.data.demos.formats.locating import locate_data
from offbeat.data.demos.logs import Logs, as_logs
from offbeat.data.demos.reading import read_data, require_rewards
from offbeat.errors import InputError, RunError, explain_out_of_memory, notify
from offbeat.estimation.config import EstimateConfig
from offbeat.estimation.episodes import Episodes, gather_episodes
from offbeat.estimation.report import estimate_page
from offbeat.estimation.results import Estimate
from offbeat.estimation.states import States
from offbeat.estimation.targets import replay_policy
from offbeat.estimation.verdict import estimate_targets
from offbeat.offline_rl.holdout import episodes_learned_from
from offbeat.policies.interface import ControlPolicy
from offbeat.policies.policy import Policy
from offbeat.runs.folder import RunFolder
from offbeat.sampling.controllers import Controller
from offbeat.seeds import Stream, generator, seeded_globals


@explain_out_of_memory(RunError, "The estimate ran out of memory. Use part of the data, or fewer columns.")
def estimate(
    policy: Any, data: Any = None, *, out: str | os.PathLike | None = None, encoder: Any = None, **flags: Any
) -> Estimate:
    """Estimate a policy's mean return from the logs of another, and write an HTML page about it.

    Args:
        policy: a run's folder, a policy file, or a controller: `path/file.py:name`, a function or a class.
        data: a file, a folder, a dataset or a mapping of arrays, or a list of them.
        out: the page's file. By default, `estimate.html` here, or the first free name after that.
        encoder: the custom encoder that the policy was trained with, if any.
        flags: any flag of `offbeat estimate --help`, with underscores for dashes.
    """
    given = settings.parse_settings(EstimateConfig, flags)
    if data is None:
        raise InputError("There are no logs to estimate from. Give them with --data.")
    page = None if out is None else storage.page_path(out)
    actor, name = load_actor(policy, given.get("seed", EstimateConfig.seed), encoder, "cpu")
    actor = actor.actor_alone if isinstance(actor, Policy) else actor
    has_list = isinstance(data, str) and not Path(data).expanduser().exists()
    locations = locate_data(settings.convert("data", data, tuple[str, ...]) if has_list else data)

    folder = containing_run(policy)
    record = folder.read_config() if folder else {}
    is_own_data = [
        str(location.resolve()) if isinstance(location, Path) else None for location in locations
    ] == record.get("data")
    inherited = {
        field.name: record["settings"][field.name]
        for field in fields(InspectConfig)
        if is_own_data and field.name in record["settings"]
    }
    config = settings.resolve_config(EstimateConfig, settings.parse_settings(EstimateConfig, inherited), given)

    logs = read_logs(locations, config, actor)
    is_held_out = np.ones(len(logs.lengths), bool)
    if folder is not None and record["kind"] == "offline":
        is_held_out = _episodes_not_learned_from(logs, folder)
    if not (is_held_out & logs.is_whole).any():
        raise InputError(
            "The logs hold no whole episode that the policy did not learn from, with every step in order from its "
            "start to its end. `offbeat inspect` shows what is amiss, and --max-episode-steps sets a shorter episode."
        )

    episodes, (result,) = estimate_actors([actor], logs, is_held_out, config)
    returns = episodes.returns(config.gamma)[episodes.is_whole & episodes.is_held_out]
    content = estimate_page(result, name, returns, logs.dataset.summary[:-1])
    page = page or storage.new_file(Path("estimate.html"))
    storage.write_atomically(page, content)
    return replace(result, report=page)


def estimate_actors(
    actors: Sequence[ControlPolicy | Controller], logs: Logs, is_held_out: np.ndarray, config: EstimateConfig
) -> tuple[Episodes, Sequence[Estimate]]:
    """An estimate for each of several actors that take the same inputs. The models are fitted only once."""
    frames = actors[0].spec.preprocessing.frames if isinstance(actors[0], Policy) else 1
    rng = generator(config.seed, Stream.ESTIMATION)
    episodes = gather_episodes(States(logs, frames), is_held_out, rng)
    with seeded_globals(config.seed % 2**32):
        targets = [replay_policy(x, logs.dataset, episodes, rng, deterministic=config.deterministic) for x in actors]
    return episodes, estimate_targets(episodes, targets, config.gamma, config.seed)


def read_logs(locations: list[Any], config: EstimateConfig, actor: ControlPolicy | Controller) -> Logs:
    """The logs in the policy's spaces, or for a controller in their own."""
    spec = actor.spec if isinstance(actor, Policy) else None
    layouts = None if isinstance(actor, Controller | Policy) else actor.layouts
    demo_config = settings.resolve_config(DemoConfig, vars(config), {"validation": 0})
    reading = read_data(locations, demo_config, layouts, spec, reads_outcomes=True, reads_probabilities=True)
    require_rewards(reading.tables, "an estimate needs")
    return as_logs(reading, config, config.max_episode_steps, config.gamma)


def _episodes_not_learned_from(logs: Logs, folder: RunFolder) -> np.ndarray:
    """A policy has fitted the noise in the rewards that it learned from, so those would flatter it."""
    checkpoint = folder.read_checkpoint() if folder.has_checkpoint else None
    if checkpoint is None:
        return np.ones(len(logs.lengths), bool)
    is_new = ~episodes_learned_from(logs, checkpoint.tensors["training_hashes"], checkpoint.header["hash_window"])
    if not is_new.all():
        notify(
            f"The policy learned from part of these logs, so the estimate is from the other {is_new.sum():,} episodes."
        )
    return is_new
