"""The Dreamer loop: a real step, the updates that it has earned, and now and then a row and a checkpoint."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offbeat import host, storage
from offbeat.dreamer import defaults
from offbeat.dreamer.behaviour import Behaviour
from offbeat.dreamer.collector import Collector
from offbeat.dreamer.config import DreamConfig
from offbeat.dreamer.foresight import foresight
from offbeat.dreamer.learner import Learner, frontier_sequences
from offbeat.dreamer.policy import Agent, DreamerPolicy
from offbeat.dreamer.replay import Replay, Rewarder
from offbeat.dreamer.spec import AgentSpec
from offbeat.envs.sources import EnvSource, open_envs
from offbeat.errors import InputError
from offbeat.runs.folder import RunFolder
from offbeat.runs.journal import Journal, Row, Watch
from offbeat.runs.progress import progress_display
from offbeat.runs.result import Result
from offbeat.sampling.episodes import RecentEpisodes
from offbeat.sampling.selection import keep_if_best, metrics_of, selection_score
from offbeat.seeds import Stream, env_seed, generator, seeded_globals
from offbeat.sentry import sentry
from offbeat.storage import Tensors

_TASK_ONLY = ("task.", "world.reward.")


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
            watched = stack.enter_context(sentry(f"The function {config.relabel}", config.timeout))
            task = replace(task, rewarder=watched(task.rewarder))
        learner, replay = _restored(config, task, tensors, saved.get("steps", 0))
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


def _restored(config: DreamConfig, task: Task, checkpoint: Tensors | None, steps: int) -> tuple[Learner, Replay]:
    assert config.envs is not None and config.batch_length is not None
    learner, rows = Learner(config, task.spec), storage.under("replay.", checkpoint or task.start or {})
    kept = max(int(rows["lengths"].sum()), config.envs * int(rows["lengths"].max())) if rows else 0
    replay = Replay(
        task.spec, config.envs, defaults.replay_capacity(config, task.spec, kept, steps), config.batch_length
    )
    if rows:
        replay.restore(rows)
    if checkpoint is not None:
        learner.restore(checkpoint)
    elif task.start is not None:
        weights = storage.under("weights.", task.start)
        learner.adopt(
            {name: own for name, own in weights.items() if not (task.rewarder and name.startswith(_TASK_ONLY))}
        )
        if task.rewarder is not None:
            replay.relabel(task.rewarder)
    if learner.updates < config.updates and not replay.can_sample:
        raise InputError(f"The replay of {config.init} has no sequence of {replay.window} rows. Lower --batch-length.")
    return learner, replay


class _Run:
    def __init__(
        self, folder: RunFolder, task: Task, learner: Learner, replay: Replay, journal: Journal, saved: dict[str, Any]
    ) -> None:
        self._folder, self._task, self._learner, self._replay = folder, task, learner, replay
        self._journal, self.steps = journal, journal.steps
        self._config: Any = learner.config  # resolved, so the presets' settings are not None
        self._policy = DreamerPolicy(self._agent(learner.networks.task), folder.read_config()["metadata"])
        self._episodes = RecentEpisodes(saved.get("episodes"))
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
            envs = simulators.enter_context(contextlib.closing(open_envs(self._task.source, config.envs, seed)))
            rng = generator(config.seed, Stream.ACTIONS, self.steps)
            collector = Collector(envs, self._task.source.name, self._agent(nets.collector()), replay, rng)
            while self.steps < config.steps:
                before = replay.added.copy()
                with journal.timing("collect_seconds"):
                    collected = collector.step(self._journal.interrupts.allowed())
                self.steps += collected.transitions
                self._episodes.add(collected.episodes)
                if self._task.rewarder is not None:
                    self._journal.is_whole = False
                    replay.relabel(self._task.rewarder, before)
                    self._journal.is_whole = True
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
        tensors = self._learner.state() | storage.prefixed("replay.", self._replay.tensors())
        header = {"episodes": self._episodes.state(), "owed": self._owed, "mean_return": self.mean_return}
        self._journal.checkpoint(
            tensors, header | {"updates": self._learner.updates, "evaluated_at": self._evaluated_at}
        )
        self._policy.save(self._folder.policy, {"steps": self.steps})
        if self._replay.added[0]:
            storage.save_tensors(self._folder.foresight, *foresight(self._learner, self._replay))

    def _agent(self, behaviour: Behaviour) -> Agent:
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
        self._journal.is_whole = False
        with self._journal.timing("update_seconds"):
            rng = generator(self._config.seed, Stream.MINIBATCHES, self._learner.updates)
            place, rows = self._replay.sample(self._config.batch_size, rng, frontier_sequences(self._config))
            left = max(0.0, 1 - self.steps / max(1, self._config.steps))
            factor = min(1.0, 2 * left) if self._config.anneal else 1.0
            metrics, fresh = self._learner.learn(rows, factor)
            self._replay.store(place, fresh)
        metrics["learning_rate"] = factor * self._config.learning_rate
        for name, value in metrics.items():
            self._sums[name].append(value)
        self._journal.is_whole = True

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
