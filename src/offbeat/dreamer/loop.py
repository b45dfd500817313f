"""The Dreamer loop: a real step, the updates that it has earned, and now and then a row and a checkpoint."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from offbeat import host, storage
from offbeat.dreamer import defaults
from offbeat.dreamer.actor_critic import ActorCritic
from offbeat.dreamer.collector import Collector
from offbeat.dreamer.config import DreamConfig
from offbeat.dreamer.learner import Learner, frontier_sequences
from offbeat.dreamer.open_loop import open_loop_prediction
from offbeat.dreamer.policy import Agent, DreamerPolicy
from offbeat.dreamer.replay import ReplayBuffer, Rewarder
from offbeat.dreamer.scaling import fitted_reward_unit
from offbeat.dreamer.spec import AgentSpec
from offbeat.envs.guarding import guard_calls
from offbeat.envs.sources import EnvSource, make_vec_env
from offbeat.errors import InputError, notify
from offbeat.runs.folder import RunFolder
from offbeat.runs.journal import Journal, Row, Watch
from offbeat.runs.progress import progress_display
from offbeat.runs.result import Result
from offbeat.sampling.episodes import EpisodeStats, ZeroRewardNotice
from offbeat.sampling.selection import keep_if_best, metrics_of, selection_score
from offbeat.seeds import Stream, env_seed, generator, seeded_globals
from offbeat.storage import Tensors


@dataclass(frozen=True)
class Task:
    """What a run learns from, beyond its settings."""

    source: EnvSource
    spec: AgentSpec
    start: Tensors | None = None
    """The checkpoint of the run that `init` names."""
    rewarder: Rewarder | None = None


def run_dreamer(folder: RunFolder, config: DreamConfig, task: Task, watch: Watch) -> Result:
    """Train from the folder's checkpoint, or from the task's start or fresh weights if it has none."""
    assert config.steps is not None
    host.keep_freed_memory()
    tensors, saved = folder.read_checkpoint() or (None, {})
    with contextlib.ExitStack() as stack:
        if task.rewarder is not None:
            watched = stack.enter_context(guard_calls(f"The function {config.relabel}", config.timeout))
            task = replace(task, rewarder=watched(task.rewarder))
        learner, replay = _restored(folder, config, task, tensors, saved.get("steps", 0))
        del tensors  # a second copy of the replay
        simulators = stack.enter_context(contextlib.ExitStack())  # closed after the last save, since that may hang
        journal = stack.enter_context(Journal(folder, config, config.steps, saved, watch))
        run = _Run(folder, task, learner, replay, journal, saved)
        stack.enter_context(journal.saving(run.save))
        if run.rehearse(watch.progress) and run.steps < config.steps:
            run.collect_and_learn(simulators)
        elif saved and run.steps >= config.steps:
            run.settle_debts()
    return Result(folder.path, run.steps, run.mean_return, details={"updates": learner.updates})


def _restored(
    folder: RunFolder, config: DreamConfig, task: Task, checkpoint: Tensors | None, steps: int
) -> tuple[Learner, ReplayBuffer]:
    assert config.envs is not None and config.batch_length is not None
    learner, saved = Learner(config, task.spec), task.start if checkpoint is None else checkpoint
    if saved is None:
        return learner, ReplayBuffer(
            task.spec, config.envs, defaults.replay_capacity(config, task.spec), config.batch_length
        )
    with _expected_to_fit(config.init if checkpoint is None else folder.path):
        rows = storage.without_prefix("replay.", saved)
        kept = max(int(rows["lengths"].sum()), config.envs * int(rows["lengths"].max()))
        capacity = defaults.replay_capacity(config, task.spec, kept, steps)
        replay = ReplayBuffer(task.spec, config.envs, capacity, config.batch_length)
        if "mask" in rows and config.masks is not False:
            replay.start_keeping_masks()
            learner.start_predicting_masks()
        replay.restore(rows)
        if checkpoint is None:
            learner.adopt(saved, is_new_task=task.rewarder is not None)
        else:
            learner.restore(saved)
    if checkpoint is None and task.rewarder is not None:
        replay.relabel(task.rewarder)
        if replay.largest_reward == 0:
            notify(
                f"{Path(str(config.relabel)).name} gives 0 for every transition of {config.init}, so there is nothing "
                "to learn from them. Check the function, or explore for longer."
            )
    if learner.updates < config.updates and not replay.can_sample:
        raise InputError(f"The replay of {config.init} has no sequence of {replay.window} rows. Lower --batch-length.")
    return learner, replay


@contextlib.contextmanager
def _expected_to_fit(run: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (KeyError, ValueError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"The checkpoint of {run} does not fit that run's settings: {reason}. Restore it, or config.json, from a "
            "copy."
        ) from error


class _Run:
    def __init__(
        self,
        folder: RunFolder,
        task: Task,
        learner: Learner,
        replay: ReplayBuffer,
        journal: Journal,
        saved: dict[str, Any],
    ) -> None:
        self._folder, self._task, self._learner, self._replay = folder, task, learner, replay
        self._journal, self.steps = journal, journal.steps
        self._config: Any = learner.config  # resolved, so the presets' settings are not None
        metadata = folder.read_config()["metadata"]
        self._policy = DreamerPolicy(self._agent(learner.networks.task), metadata, masks=self._config.masks)
        self._episodes = EpisodeStats(saved.get("episodes"))
        self._sums: dict[str, list[float]] = defaultdict(list)
        self._owed: float = saved.get("owed", 0.0)
        """Updates that the steps so far have earned, and that are still to be made."""
        self.mean_return: float | None = saved.get("mean_return")
        self._evaluated_at: int | None = saved.get("evaluated_at")

    def rehearse(self, shows_progress: bool) -> bool:
        """The updates before any new step. They make one row of metrics, at step 0. False if asked to stop."""
        done, total = self._learner.updates, self._config.updates
        if done >= total:
            return True
        name = f"{self._folder.path} (updates)"
        with progress_display(name, done, total) if shows_progress else contextlib.nullcontext() as show:
            while self._learner.updates < total:
                self._sums = defaultdict(list, {key: values[-100:] for key, values in self._sums.items()})
                self._update()
                if show is not None:
                    show({"steps": self._learner.updates})
                if self._learner.updates < total:
                    self._journal.save_if_due()
                    self._journal.interrupts.raise_pending()
        return self._log(evaluates=bool(self._config.eval_every) and not self._config.steps)

    def collect_and_learn(self, simulators: contextlib.ExitStack) -> None:
        config, journal, replay, nets = self._config, self._journal, self._replay, self._learner.networks
        seed = env_seed(config.seed, Stream.TRAINING_ENVS, self.steps)
        with seeded_globals(seed):
            envs = simulators.enter_context(contextlib.closing(make_vec_env(self._task.source, config.envs, seed)))
            rng = generator(config.seed, Stream.ACTIONS, self.steps)
            env_name, rewarder = self._task.source.name, self._task.rewarder
            agent, obeys_masks = self._agent(nets.collector()), self._policy.obeys_masks
            collector = Collector(envs, env_name, agent, replay, rng, obeys_masks=obeys_masks, rewarder=rewarder)
            zero_rewards = ZeroRewardNotice(env_name, config.steps)
            expects_rewards = config.explore != "pure" and rewarder is None and replay.largest_reward == 0
            while self.steps < config.steps:
                with journal.timing("collect_seconds"):
                    collected = collector.step(self._journal.interrupts.allowed())
                self.steps += collected.transitions
                self._episodes.add(collected.episodes)
                if replay.has_masks:
                    self._learner.start_predicting_masks()
                if expects_rewards:
                    zero_rewards.see(collected.rewards, self.steps)
                if len(replay) >= config.learning_starts and replay.can_sample:
                    self._owed += collected.decisions * config.train_ratio / (config.batch_size * config.batch_length)
                self._make_owed_updates()

                is_last, row = self.steps >= config.steps, {"steps": self.steps}
                evaluates = bool(config.eval_every) and (is_last or journal.passes_multiple(config.eval_every, row))
                logs = is_last or evaluates or journal.passes_multiple(config.log_every, row)
                if (logs or journal.is_row_overdue()) and not self._log(evaluates=evaluates):
                    return

    def settle_debts(self) -> None:
        """For a run that was stopped after its last step, but before that step's updates or its evaluation."""
        self._make_owed_updates()
        if self._config.eval_every and self._evaluated_at != self._learner.updates:
            self._evaluate()

    def save(self) -> None:
        """The weights, the optimiser, the replay and the counters are one file, and so one moment."""
        if self.steps > self._journal.steps:
            self._journal.end_row(self._row())
        tensors = self._learner.state() | storage.with_prefix("replay.", self._replay.tensors())
        header = {"episodes": self._episodes.state(), "owed": self._owed, "mean_return": self.mean_return}
        self._journal.checkpoint(
            tensors, header | {"updates": self._learner.updates, "evaluated_at": self._evaluated_at}
        )
        self._policy.save(self._folder.policy, {"steps": self.steps})
        if self._replay.added[0]:
            storage.save_tensors(self._folder.foresight, *open_loop_prediction(self._learner, self._replay))

    def _agent(self, behaviour: ActorCritic) -> Agent:
        world = self._learner.networks.world
        return Agent(self._task.spec, world.encoder, world.rssm, behaviour.actor)

    def _make_owed_updates(self) -> None:
        while self._owed >= 1:
            self._update()
            self._owed -= 1
            self._journal.interrupts.raise_pending()

    def _evaluate(self) -> Row:
        """By the environment's own reward, which is no way to choose the best policy for a relabelled task."""
        config = self._config
        with self._journal.waiting("eval_seconds"):
            result = selection_score(self._policy, self._task.source, config.eval_episodes, config.seed)
            row = metrics_of(result) if config.relabel else keep_if_best(self._policy, self._folder, result, self.steps)
        self._evaluated_at = self._learner.updates
        if config.explore == "pure" or self._episodes.mean_return is None:
            row["mean_return"] = self.mean_return = result.mean_return
        return row

    def _update(self) -> None:
        with self._journal.timing("update_seconds"):
            rng = generator(self._config.seed, Stream.MINIBATCHES, self._learner.updates)
            place, rows = self._replay.sample(self._config.batch_size, rng, frontier_sequences(self._config))
            self._learner.compile(rows, self._journal.interrupts.allowed)
            self._journal.is_whole = False
            self._fit_units_if_due()
            left = max(0.0, 1 - self.steps / max(1, self._config.steps))
            factor = min(1.0, 2 * left) if self._config.anneal else 1.0
            metrics, fresh = self._learner.update(rows, factor)
            self._replay.store(place, fresh)
        metrics["learning_rate"] = factor * self._config.learning_rate
        for name, value in metrics.items():
            self._sums[name].append(value)
        self._journal.is_whole = True

    def _fit_units_if_due(self) -> None:
        """Before the first update, and then each time their number doubles, while half of the run is left to adapt."""
        config, learner = self._config, self._learner
        if learner.updates == 0 or (learner.updates.bit_count() == 1 and 2 * self.steps < config.steps):
            if config.normalise_obs:
                learner.fit_scaling(*self._replay.extremes())
            if config.scale_rewards:
                learner.reward_unit = fitted_reward_unit(learner.reward_unit, self._replay.largest_reward)

    def _row(self) -> Row:
        """Means over the updates since the last row. An explorer's returns keep a name of their own."""
        played, is_explorer = self._episodes.metrics(), self._learner.networks.explorer is not None
        if is_explorer:
            played = {
                f"explorer_{name.removeprefix('mean_')}" if name != "episodes" else name: own
                for name, own in played.items()
            }
        else:
            self.mean_return = self._episodes.mean_return
        learned, self._sums = {name: float(np.mean(values)) for name, values in self._sums.items()}, defaultdict(list)
        return {"steps": self.steps, "updates": self._learner.updates, **played, **learned}

    def _log(self, *, evaluates: bool) -> bool:
        """False if the caller asks to stop."""
        row = self._row()
        with self._journal.ending(row):
            row |= self._evaluate() if evaluates else {}
        return self._journal.goes_on(row)
