"""Cloning into a language model: the weighted epoch, on decisions or on completions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat import settings
from offbeat.cloning.config import Usual, with_defaults
from offbeat.cloning.learner import Learner, SupervisedTask
from offbeat.cloning.loop import Course, run_rounds
from offbeat.cloning.rows import confusion
from offbeat.cloning.training import data_record, env_of, show_account
from offbeat.data.demos.episodes import TRAIN, VALIDATION
from offbeat.envs.sources import EnvLike, EnvSource
from offbeat.errors import InputError
from offbeat.language.causal_lm import CausalLM
from offbeat.language.checks import checked_causal_lm
from offbeat.language.config import ImitationConfig
from offbeat.language.decisions import Decisions
from offbeat.language.evaluation import check_env, play_episodes
from offbeat.language.examples import Examples, found_in, read_examples
from offbeat.language.policy import DecisionPolicy, TextPolicy
from offbeat.language.sampling_params import SamplingParams
from offbeat.language.scoring import score_completions
from offbeat.language.starting import WHOLE_TURNS, as_chosen, pinned, starting_model
from offbeat.policies.tensors import swapped_parameters
from offbeat.runs.folder import RunFolder
from offbeat.runs.journal import Watch
from offbeat.runs.result import Result
from offbeat.runs.starting import Launch, check_runnable, new_record
from offbeat.runs.supervision import start_runs

KIND = "clone_language"
USUAL = Usual(effective_batch=16, learning_rate=5e-4, epochs=3, least_steps=1, least_round=10, most_round=100)
FULL_RATE = 2e-5
# Nothing is saved within a round, so rounds are short, and validation must be too.
MOST_ROWS_TO_JUDGE = 256


@dataclass(frozen=True)
class _Pupil:
    policy: TextPolicy | DecisionPolicy
    examples: Examples
    causal_lm: CausalLM


class _Networks(nn.Module):
    """Its parameters have the names of the policy's own, and it never turns dropout on."""

    def __init__(self, policy: TextPolicy | DecisionPolicy) -> None:
        super().__init__()
        self.network, self.head = policy.model.network, getattr(policy, "head", None)

    def train(self, mode: bool = True) -> "_Networks":
        return self


def start_run(data: Any, env: EnvLike | None, values: dict[str, Any], launch: Launch) -> Result:
    asked = settings.build(ImitationConfig, values)
    check_runnable(asked)
    found, source = found_in(data), env_of(env, asked)
    pupils = [_pupil(found, asked, source)]
    policy, examples = pupils[0].policy, pupils[0].examples
    if launch.watch.progress:
        show_account(examples.summary)
    config = pinned(asked, policy.model, values)
    usual = replace(USUAL, learning_rate=FULL_RATE) if config.full_weights else USUAL
    config = with_defaults(config, usual, examples.parts.counts["train_rows"])
    record = new_record(KIND, source, as_chosen(asked, config), config, launch.metadata) | data_record(found, source)
    record["policy"] = examples.decisions and examples.decisions.to_json()
    record[WHOLE_TURNS] = True
    del policy, examples

    def run(folder: RunFolder, seed: int) -> Result:
        own = replace(config, seed=seed)
        if seed != config.seed:
            pupils.clear()
        return _run(folder, own, pupils.pop() if pupils else _pupil(found, own, source), source, launch.watch)

    return start_runs(launch, record, run)


def continue_run(folder: RunFolder, env: EnvLike | None, changes: Mapping[str, Any], watch: Watch) -> Result:
    """Read the same data again, and go on from the checkpoint with `changes` to the settings."""
    record = folder.read_config()
    config = settings.build(ImitationConfig, {**record["settings"], **changes})
    folder.check_new_total(config.steps)
    check_runnable(config)
    source = None if env is None and record["env"] is None else folder.env_source(env, config.timeout)
    start = replace(config, init=None) if folder.read_checkpoint() else config
    decisions = record["policy"] and Decisions.from_json(record["policy"])
    pupil = _pupil(found_in(folder.data_paths()), start, source, decisions, bool(record.get(WHOLE_TURNS)))
    return _run(folder, config, pupil, source, watch)


def _pupil(
    found: list[Any],
    config: ImitationConfig,
    source: EnvSource | None,
    known: Decisions | None = None,
    renders_whole_turns: bool = True,
) -> _Pupil:
    model, earlier = starting_model(config, renders_whole_turns)
    causal_lm = checked_causal_lm(model)
    examples = read_examples(found, config, model, getattr(earlier, "decisions", known))
    if examples.decisions is None:
        if source is not None:
            raise InputError("These rows are prompts and completions, which play no environment. Leave --env out.")
        longest = max(len(row.target) for row in examples.rows)
        return _Pupil(TextPolicy(model, longest + longest // 2, {}), examples, causal_lm)
    policy = (
        earlier if isinstance(earlier, DecisionPolicy) else DecisionPolicy(model, examples.decisions, {}, config.seed)
    )
    if source is not None:
        check_env(policy, source)
    return _Pupil(policy, examples, causal_lm)


def _run(folder: RunFolder, config: ImitationConfig, pupil: _Pupil, source: EnvSource | None, watch: Watch) -> Result:
    policy, examples = pupil.policy, pupil.examples
    policy.metadata = folder.read_config()["metadata"]
    train, validation = (np.flatnonzero(examples.parts.split == own) for own in (TRAIN, VALIDATION))
    validation = _some(validation, examples)
    lengths = np.array([len(row.ids) + (0 if examples.decisions else len(row.target)) for row in examples.rows])
    size = config.microbatch or config.effective_batch or 1
    lesson = SupervisedTask(_Networks(policy), _losses(pupil), examples.parts.weights, train, validation, size, lengths)
    fits: dict[int, dict[str, Any]] = {}

    def at_its_best(learner: Learner) -> Any:
        return swapped_parameters(learner.trained, {name: torch.from_numpy(own) for name, own in learner.best.items()})

    def write(learner: Learner, provenance: dict[str, Any]) -> dict[str, Any]:
        with at_its_best(learner):
            policy.save(folder.policy, provenance)
            policy.model.export(folder.model)
            if provenance["steps"] not in fits:
                fits[provenance["steps"]] = _fit(pupil, validation if len(validation) else _some(train, examples))
        split = "validation" if len(validation) else "training"
        return {"account": examples.summary, "split": split, **fits[provenance["steps"]]}

    def play(learner: Learner, seed: int) -> float:
        assert source is not None and isinstance(policy, DecisionPolicy)
        with at_its_best(learner):
            return play_episodes(policy, source, config.eval_episodes, seed, deterministic=True).mean_return

    course = Course(lesson, write, source, play, examples.fingerprint(), examples.parts.counts, {})
    return run_rounds(folder, config, course, folder.read_checkpoint(), watch)


def _some(rows: np.ndarray, examples: Examples) -> np.ndarray:
    counted = rows[examples.parts.weights[rows] > 0]
    return counted[:: max(1, -(-len(counted) // MOST_ROWS_TO_JUDGE))]


def _losses(pupil: _Pupil) -> Callable[[np.ndarray], Tensor]:
    policy, rows, causal_lm = pupil.policy, pupil.examples.rows, pupil.causal_lm

    def losses_of(part: np.ndarray) -> Tensor:
        ids, targets = [rows[row].ids for row in part], [rows[row].target for row in part]
        if isinstance(policy, TextPolicy):
            return -score_completions(causal_lm, ids, targets, SamplingParams()).logp.sum(dim=1)
        logp = policy.head(ids, np.stack([policy.decisions.features(rows[row].sides) for row in part]))
        return -logp[range(len(part)), list(map(policy.decisions.actions.index, targets))]

    return losses_of


def _fit(pupil: _Pupil, judged: np.ndarray) -> dict[str, Any]:
    policy, examples = pupil.policy, pupil.examples
    if isinstance(policy, TextPolicy):
        return {"errors": [], "confusions": []}
    rows, actions = [examples.rows[row] for row in judged], policy.decisions.actions
    chosen, _ = policy.act_batch([{"ids": row.ids, **row.sides} for row in rows])
    truth, guess = (np.array(list(map(actions.index, own))) for own in ([row.target for row in rows], chosen))
    table = confusion(truth, guess, examples.parts.weights[judged].astype(np.float64))
    return {
        "errors": [],
        "confusions": [{"name": "target", **table, "options": [actions[n] for n in table["options"]]}],
    }
