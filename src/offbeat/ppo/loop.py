"""The PPO loop: collect, learn, log, and save whenever it stops."""

import contextlib
import sys

from offbeat.auditing.mismatch_log import MismatchLog
from offbeat.data.demos.reading import OfflineDataset
from offbeat.envs.sources import EnvSource
from offbeat.errors import notify
from offbeat.host import keep_freed_memory
from offbeat.pages.terminal import escape_controls
from offbeat.policies.policy import Policy
from offbeat.policies.spec import PolicySpec
from offbeat.ppo.config import PPOConfig
from offbeat.ppo.fallback import Fallback
from offbeat.ppo.learner import Learner
from offbeat.ppo.pipeline import Pipeline
from offbeat.runs.folder import RunFolder
from offbeat.runs.journal import Journal, Watch
from offbeat.runs.result import Result
from offbeat.sampling.episodes import EpisodeStats, OpenEpisodes, info_metrics
from offbeat.sampling.selection import keep_if_best, selection_score


def run_ppo(
    folder: RunFolder,
    config: PPOConfig,
    source: EnvSource,
    spec: PolicySpec,
    watch: Watch,
    start: Policy | None = None,
    demos: OfflineDataset | None = None,
) -> Result:
    """Train up to `config.steps`: from the folder's checkpoint, or from `start` or fresh weights if it has none."""
    assert config.envs is not None and config.rollout_steps is not None
    tensors, saved = folder.read_checkpoint() or (None, {})
    metadata = folder.read_config()["metadata"]
    fallback = Fallback.of_run(start, tensors, saved)
    if spec.preprocessor.image_fields:
        keep_freed_memory()

    with contextlib.ExitStack() as stack:
        sampling = stack.enter_context(contextlib.ExitStack())
        pipeline = sampling.enter_context(contextlib.closing(Pipeline(config, source, spec, saved.get("steps", 0))))
        learner = stack.enter_context(contextlib.closing(Learner(config, spec, tensors, start, demos)))
        journal = stack.enter_context(Journal(folder, config, config.steps, saved, watch))
        episodes, unfinished = EpisodeStats(saved.get("episodes")), OpenEpisodes(config.envs)
        mismatch = MismatchLog(folder.logprobs, journal.steps, is_control=True)
        evaluated_at = saved.get("evaluated_at")

        def save() -> None:
            mismatch.flush()
            header = {"episodes": episodes.state(), "evaluated_at": evaluated_at}
            if fallback is None:
                journal.checkpoint(learner.state(), header)
                learner.policy(metadata).save(folder.policy, {"steps": journal.steps})
            else:
                journal.checkpoint(learner.state() | fallback.tensors(), header | fallback.header())
                fallback.save_better(learner.policy(metadata), folder.policy, journal.steps)

        def is_over(steps: int) -> bool:
            return steps >= config.steps or episodes.has_reached(config.stop_at_return)

        def evaluate(steps: int) -> dict[str, float]:
            nonlocal evaluated_at
            with journal.waiting("eval_seconds"):
                policy = learner.policy(metadata)
                result = selection_score(policy, source, config.eval_episodes, config.seed)
                scores = keep_if_best(policy, folder, result, steps)
            evaluated_at = steps
            return scores

        def compare_with_start(fallback: Fallback) -> None:
            save()  # the play may be long, or hang
            sampling.close()  # a simulator may allow only so many copies at once
            if watch.progress:
                print(
                    f"{escape_controls(str(folder.path))}: comparing with the starting policy",
                    file=sys.stderr,
                    flush=True,
                )
            mean_length = episodes.metrics().get("mean_length", 0.0)
            with journal.interrupts.allowed():
                fallback.compare(learner.policy(metadata), source, config.seed, journal.steps, mean_length)

        if fallback is not None:
            stack.enter_context(fallback.explaining_a_stop(lambda: journal.steps))
        stack.enter_context(journal.saving(save))
        if config.eval_every and fallback is not None and not journal.steps:
            with journal.waiting("eval_seconds"):  # the starting policy is the first candidate for the best
                first = fallback.starting_policy(learner.policy(metadata))
                keep_if_best(first, folder, selection_score(first, source, config.eval_episodes, config.seed), 0)
        if config.eval_every and saved and is_over(journal.steps) and evaluated_at != journal.steps:
            evaluate(journal.steps)  # the run was stopped in its last one
        while not is_over(journal.steps):
            with journal.waiting("collect_seconds"):
                rollout = pipeline.next_rollout(learner, journal.steps)
            if not rollout.valid.any():
                continue

            row = journal.begin_row(steps=int(rollout.valid.sum()))
            annealing = 1 - journal.steps / config.steps if config.anneal else 1.0
            with journal.timing("update_seconds"):
                # The short rollout that ends a run takes a step to match.
                learned, sequences = learner.update(rollout, annealing * len(rollout.valid) / config.rollout_steps)
                learned |= mismatch.add(*sequences, row["steps"]) if sequences else {}
            episodes.add(unfinished.ended_in(rollout))
            row |= episodes.metrics() | info_metrics(rollout, config.info_keys) | learned

            with journal.ending(row):
                if config.eval_every and (is_over(row["steps"]) or journal.passes_multiple(config.eval_every, row)):
                    row |= evaluate(row["steps"])
            if not journal.goes_on(row):
                break
        if fallback is not None and fallback.settled_at != journal.steps:
            compare_with_start(fallback)

    for key in config.info_keys:
        if journal.columns and f"info/{key}" not in journal.columns:
            notify(f"{source.name} never put {key!r} in its info, so it was not logged.")
    if fallback is not None and fallback.keeps_start:
        notify(f"The trained policy scored below the starting policy, so {folder.policy} is the starting policy.")
    details = {} if fallback is None else fallback.record()
    return Result(folder.path, journal.steps, episodes.mean_return, details=details)
