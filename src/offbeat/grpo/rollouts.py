"""Collecting a batch: choosing its prompts, playing a group of episodes for each, and computing their rewards.

Every random choice follows from the seed, the batch's index and a group's place in the batch. So a resumed run, or one
on more ranks, makes the same ones.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from offbeat.errors import notify
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.episodes import Episode, Task
from offbeat.grpo.rewards import BatchRewards, compute_rewards, make_trainer_state
from offbeat.grpo.turns import Player
from offbeat.language.generation import Sampler
from offbeat.language.prompts import Prompt
from offbeat.ranks import Ranks
from offbeat.runs.metrics import Metrics
from offbeat.seeds import Stream, env_seed, generator

MAX_RESAMPLES = 9
"""Under dynamic sampling, how often a group is replaced before it is kept with its equal rewards."""


@dataclass(frozen=True)
class Rollout:
    """One rank's part of a batch. A group's episodes are consecutive."""

    episodes: list[Episode]
    rewards: np.ndarray
    table: list[Metrics]
    """What the reward functions gave `log_extra`."""
    first_episodes: list[Episode]
    first_rewards: BatchRewards
    """Those from before dynamic sampling, which are a fair sample of the policy's."""
    resampled_groups: int


def collect(
    config: GRPOConfig, task: Task, player: Player, sampler: Sampler, ranks: Ranks, batch_index: int, steps: int
) -> Rollout:
    """Collect this rank's groups of a batch. The ranks exchange nothing, so an update may run meanwhile."""
    trainer_state = make_trainer_state(config, steps, len(task.train_prompts))

    def play_groups(groups: np.ndarray, attempt: int) -> tuple[np.ndarray, list[Episode], BatchRewards]:
        rows = (groups[:, None] * config.group_size + np.arange(config.group_size)).ravel()
        batch_prompts = _select_prompts(config, task.train_prompts, batch_index, attempt)
        first_seed = env_seed(config.seed, Stream.TRAINING_ENVS, batch_index) + attempt * config.batch_prompts

        def draw(turn: int) -> np.ndarray:
            stream = generator(config.seed, Stream.ACTIONS, batch_index).bit_generator
            rng = np.random.Generator(stream.jumped(attempt * config.max_turns + turn))  # type: ignore[attr-defined]
            return rng.random((config.max_new_tokens, config.batch_completions))[:, rows]

        places = (rows // config.group_size).tolist()
        episodes = player.play(sampler, [batch_prompts[i] for i in places], [first_seed + i for i in places], draw)
        return rows, episodes, compute_rewards(task.reward_functions, episodes, trainer_state)

    own_groups = np.array(ranks.share(config.batch_prompts))
    own_rows, first_episodes, first_rewards = play_groups(own_groups, attempt=0)
    episodes, totals, table = list(first_episodes), first_rewards.totals.copy(), list(first_rewards.table)

    resampled_groups = 0
    for attempt in range(1, 1 + MAX_RESAMPLES * config.dynamic_sampling):
        spread = np.ma.masked_invalid(totals.reshape(-1, config.group_size)).ptp(axis=1).filled(0)
        if spread.all():
            break
        rows, replacements, rewards = play_groups(own_groups[spread == 0], attempt)
        for row, episode, total in zip(rows - own_rows[0], replacements, rewards.totals, strict=True):
            episodes[row], totals[row] = episode, total
        table += rewards.table
        resampled_groups += int((spread == 0).sum())
    return Rollout(episodes, totals, table, first_episodes, first_rewards, resampled_groups)


def rollout_metrics(config: GRPOConfig, task: Task, rollout: Rollout, ranks: Ranks) -> Metrics:
    """Over every rank's episodes. What the reward functions report is a mean of the ranks' values."""
    episodes, rewards = rollout.first_episodes, rollout.first_rewards
    rows = [
        (
            total,
            episode.length,
            bool(episode.completion.is_truncated),
            episode.turns,
            episode.tool_calls,
            episode.tool_errors,
        )
        for total, episode in zip(rewards.totals.tolist(), episodes, strict=True)
    ]
    last_replies = [_last_reply_ids(episode) for episode in episodes[:: config.group_size]]
    parts = ranks.gather(
        (rewards.function_means | rewards.logged_metrics, rows, last_replies, rollout.resampled_groups)
    )
    reports, all_rows, all_replies, resampled_groups = zip(*parts, strict=True)

    names = dict.fromkeys(itertools.chain(*reports))
    metrics: Metrics = {name: fmean(report[name] for report in reports if name in report) for name in names}
    totals, lengths, is_truncated, turns, tool_calls, tool_errors = np.concatenate(all_rows).T
    if not np.isnan(totals).all():
        metrics["mean_return"] = np.nanmean(totals)
    elif task.has_rewards:
        notify("Every reward of a batch was None, so it taught nothing. Check that the reward function returns a list.")

    metrics |= {"mean_length": lengths.mean(), "cut_off_share": is_truncated.mean()}
    metrics["distinct_bigram_share"] = distinct_bigram_share(list(itertools.chain(*all_replies)))
    if task.has_turns:
        metrics["mean_turns"] = turns.mean()
    if task.tools:
        metrics |= {"tool_calls": tool_calls.mean(), "tool_error_share": tool_errors.sum() / max(1, tool_calls.sum())}
    if config.dynamic_sampling:
        metrics["resampled_groups"] = sum(resampled_groups)
    return {name: float(value) for name, value in metrics.items()}


def distinct_bigram_share(replies: Sequence[Sequence[int]]) -> float:
    """The share of the replies' pairs of neighbouring tokens that are distinct. The start counts as a token."""
    bigrams = [pair for reply in replies for pair in itertools.pairwise([-1, *reply])]
    return len(set(bigrams)) / len(bigrams)


def _last_reply_ids(episode: Episode) -> list[int]:
    token_ids, is_sampled = episode.completion.token_ids, episode.completion.is_sampled
    return token_ids if is_sampled is None or is_sampled.all() else token_ids[np.flatnonzero(~is_sampled)[-1] + 1 :]


def _select_prompts(config: GRPOConfig, prompts: Sequence[Prompt], batch_index: int, attempt: int) -> list[Prompt]:
    """A batch's prompts. Each epoch is shuffled afresh, and a batch may span several. Replacements are random."""
    if attempt:
        rng = generator(config.seed, Stream.RESAMPLING, batch_index * MAX_RESAMPLES + attempt)
        return [prompts[index] for index in rng.integers(len(prompts), size=config.batch_prompts)]
    first_epoch, offset = divmod(batch_index * config.batch_prompts, len(prompts))
    permutations = (
        generator(config.seed, Stream.MINIBATCHES, epoch).permutation(len(prompts))
        for epoch in itertools.count(first_epoch)
    )
    indices = itertools.islice(itertools.chain.from_iterable(permutations), offset, offset + config.batch_prompts)
    return [prompts[index] for index in indices]
