"""The end of a run in a simulator: evaluate the saved policy on fresh episodes, within a small share of the budget."""

from dataclasses import replace
from statistics import fmean

from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError, notify
from offbeat.intervals import interval95
from offbeat.reporting.final_evaluation import FinalEvaluation
from offbeat.runs.result import Result
from offbeat.sampling.episodes import EpisodeStats
from offbeat.sampling.evaluation import ActingPolicy
from offbeat.sampling.seeded_episodes import StepBudget, play_seeded
from offbeat.seeds import Stream, env_seed
from offbeat.training.config import FinalEvaluationConfig
from offbeat.training.constraint import COST_KEY
from offbeat.training.trainer import RunContext

# Of the run's steps. The second is spent only to reach enough episodes.
USUAL_SHARE, LARGEST_SHARE = 0.05, 0.2
_ENOUGH_EPISODES = 10


def with_final_evaluation(
    result: Result,
    policy: ActingPolicy,
    source: EnvSource,
    context: RunContext,
    config: FinalEvaluationConfig,
    episodes: EpisodeStats,
    workers: int = 0,
) -> Result:
    """Replace the training return in `result` with the `policy`'s on fresh episodes, unless two of those cannot fit."""
    details = {**result.details, "training_return": result.mean_return}
    evaluation = FinalEvaluation.read(context.folder, result.steps)
    if evaluation is None:
        budget = StepBudget(
            soft_limit=USUAL_SHARE * result.steps / max(1, workers / 2),  # it has one process, where training had many
            hard_limit=LARGEST_SHARE * result.steps,
            enough_episodes=_ENOUGH_EPISODES,
            usual_length=episodes.metrics().get("mean_length", 0.0),
        )
        if not config.final_episodes or 2 * (budget.usual_length or budget.episode_limit(1)) > budget.hard_limit:
            return replace(result, details=details)

        seed = env_seed(config.seed, Stream.FINAL_EVALUATION_ENVS, result.steps)
        info_keys = (COST_KEY,) if "cost_limit" in details else ()
        try:
            with context.interrupts.allowed():
                played = play_seeded(policy, source, config.final_episodes, seed, budget=budget, info_keys=info_keys)
        except InputError as error:  # the simulator's file may have moved during a long run
            notify(f"The policy is saved, but could not be evaluated. {error}")
            played = []
        if len(played) < 2:
            return replace(result, details=details)
        evaluation = FinalEvaluation(
            steps=result.steps,
            seed=seed,
            returns=[episode.total_reward for episode in played],
            costs=[float(episode.info[0, 0]) for episode in played] if info_keys else None,
            cut_off_at=next((int(episode.length) for episode in played if episode.is_cut_off), None),
        )
        evaluation.write(context.folder)

    details |= {"episodes": len(evaluation.returns), "cut_off_at": evaluation.cut_off_at}
    if "cost_limit" in details:
        details |= evaluation.cost_details(details["cost_limit"])
    return replace(result, mean_return=fmean(evaluation.returns), ci95=interval95(evaluation.returns), details=details)
