"""The cloning loop: rounds of training and validation, until the loss stops falling."""

import contextlib
import json
import math
import time
from dataclasses import replace

from offbeat import storage
from offbeat.cloning.config import CloneConfig
from offbeat.cloning.learner import Learner
from offbeat.cloning.rows import fit_normaliser, fit_of, prepare
from offbeat.data.demos.reading import Demos
from offbeat.envs.sources import EnvSource
from offbeat.policies.modules import threads_for
from offbeat.policies.normaliser import Normaliser
from offbeat.policies.policy import Policy
from offbeat.policies.spec import PolicySpec
from offbeat.runs.folder import RunFolder
from offbeat.runs.interrupts import held_interrupts
from offbeat.runs.journal import Journal, Watch
from offbeat.runs.result import Result
from offbeat.sampling.scoring import score
from offbeat.seeds import Stream, env_seed
from offbeat.storage import Tensors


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
    total, interval = config.steps, config.validate_every
    assert total is not None and interval is not None
    tensors, saved = folder.read_checkpoint() or (None, {})
    metadata, mean_return = folder.read_config()["metadata"], saved.get("mean_return")
    rows = prepare(demos, _normaliser(config, demos, start, tensors), has_true_bounds=not spec.is_inferred)
    parameters = sum(map(math.prod, spec.shapes("actor").values()))

    with contextlib.ExitStack() as stack:
        stack.enter_context(threads_for(parameters * (config.microbatch or config.effective_batch)))
        learner = Learner(config, spec, rows, start, tensors)
        if total > saved.get("total", total):  # whoever asks for more steps wants another try at the plateau
            learner.plateau = replace(learner.plateau, stale_rounds=0)
        journal = stack.enter_context(Journal(folder, total, saved, watch, config.tensorboard))
        interrupts = stack.enter_context(held_interrupts())

        def is_over() -> bool:
            return learner.steps >= total or learner.plateau.stale_rounds >= (config.patience or math.inf)

        def save() -> None:
            header = {"data": fingerprint, "total": total, "mean_return": mean_return}
            journal.checkpoint(learner.state(), header)
            policy, best_step = learner.policy(metadata), learner.plateau.best_step if len(rows.validation) else None
            policy.save(folder.policy, {"steps": best_step or learner.steps})
            fit = {"account": demos.account, "best_step": best_step, **fit_of(policy, rows, demos.action_names)}
            storage.write_atomically(folder.fit, json.dumps(fit).encode())

        fingerprint = demos.fingerprint()
        try:
            while not is_over():
                row = journal.begin_row(steps=min(interval, total - learner.steps))
                with journal.timing("update_seconds"):
                    row |= learner.learn(row["steps"] - learner.steps)
                mean_return = None
                try:
                    if is_over() and source is not None and config.eval_episodes:
                        with interrupts.allowed(), journal.timing("eval_seconds"):
                            seed = env_seed(config.seed, Stream.SELECTION_ENVS)
                            mean_return = score(learner.policy(), source, config.eval_episodes, seed).mean_return
                        row["mean_return"] = mean_return
                finally:
                    journal.end_row(row)

                if time.monotonic() - journal.checkpointed_at >= config.checkpoint_seconds:
                    save()
                with interrupts.allowed():
                    if watch.asks_to_stop(row):
                        break
        finally:
            if journal.is_whole:
                save()
    validation_loss = learner.plateau.best if len(rows.validation) else None
    return Result(folder.path, journal.steps, mean_return, details={"validation_loss": validation_loss, **demos.counts})


def _normaliser(config: CloneConfig, demos: Demos, start: Policy | None, saved: Tensors | None) -> Normaliser | None:
    if saved is not None:
        moments = storage.under("normaliser.", saved)
        return Normaliser.from_tensors(moments) if moments else None
    if start is not None:
        return start.normaliser
    return fit_normaliser(demos) if config.normalise_obs else None
