"""`Logs`: a dataset as episodes with known ends, for learning and estimating values without an environment.

A file seldom says everything. Where it does not, the rules here decide, and each decision gets a notice.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from offbeat.data.demos import dependence
from offbeat.data.demos.config import LogConfig
from offbeat.data.demos.dataset import OfflineDataset, Outcomes
from offbeat.data.demos.episodes import has_episodes
from offbeat.data.demos.outcomes import read_end_flags
from offbeat.data.demos.reading import Reading
from offbeat.data.demos.splitting import join_valid_rows
from offbeat.errors import notify

Kind = Literal["episodic", "continuing", "bandit"]

MIN_EPISODES = 5
"""With fewer, a return cannot be estimated, and a long log that never terminates counts as continuing."""
CONTINUING_HORIZON = 100
_MIN_CONTINUING_EPISODES = 20
_NEGLIGIBLE_DISCOUNT = 1e-3
# An episode of a fixed length up to this is a procedure of so many stages, rather than a process that was stopped.
_MAX_STAGES = 20


@dataclass(frozen=True, kw_only=True)
class Logs:
    """Arrays have an entry for each transition, by episode and time, unless they say otherwise."""

    dataset: OfflineDataset
    kind: Kind
    rows: np.ndarray
    """Each transition's index in the dataset."""
    lengths: np.ndarray
    """(episodes,). A continuing log is cut into episodes of `horizon` steps."""
    terminated: np.ndarray
    is_whole: np.ndarray
    """(episodes,): whether every step from its start to its end was logged."""
    horizon: int | None
    """The most steps that an episode can have, if there is such a limit."""

    @property
    def outcomes(self) -> Outcomes:
        assert self.dataset.outcomes is not None
        return self.dataset.outcomes

    @cached_property
    def rewards(self) -> np.ndarray:
        return self.outcomes.rewards[self.rows]

    @cached_property
    def starts(self) -> np.ndarray:
        """(episodes,): each one's first transition."""
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def episode(self) -> np.ndarray:
        return np.arange(len(self.lengths)).repeat(self.lengths)

    @cached_property
    def time(self) -> np.ndarray:
        """The steps since the episode's start."""
        return np.arange(len(self.rows)) - self.starts[self.episode]

    @cached_property
    def has_gaps(self) -> np.ndarray:
        """(episodes,): whether any of its rows but the last is not followed by the very next step."""
        is_gap = ~self.outcomes.continues[self.rows]
        is_gap[self.starts + self.lengths - 1] = False
        return np.logical_or.reduceat(is_gap, self.starts)

    def returns(self, gamma: float = 1.0) -> np.ndarray:
        """(episodes,)"""
        return np.add.reduceat(self.rewards if gamma == 1 else self.rewards * gamma**self.time, self.starts)


class _Marks(NamedTuple):
    """For each episode, what its file has: any mark of episodes, any end flag, and flags that say which kind."""

    episodes: np.ndarray
    ends: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    steps: np.ndarray
    file: np.ndarray


def as_logs(reading: Reading, config: LogConfig, time_limit: int | None, gamma: float = 1.0) -> Logs:
    """Settle the episodes and their ends. In a continuing log they last until `gamma` leaves nothing to add."""
    dataset, rows = reading.dataset, reading.dataset.order
    assert dataset.outcomes is not None
    starts = np.flatnonzero(np.diff(dataset.episode[rows], prepend=-1))
    logs = Logs(
        dataset=dataset,
        kind="episodic",
        rows=rows,
        lengths=np.diff(starts, append=len(rows)),
        terminated=dataset.outcomes.terminated[rows],
        is_whole=np.ones(len(starts), bool),
        horizon=time_limit,
    )
    marks = _marks(reading, rows[starts])
    if time_limit == 1 or _is_bandit_log(logs, marks, reading, config):
        ones = np.ones(len(rows), bool)
        return replace(logs, kind="bandit", lengths=ones.astype(np.int64), terminated=ones, is_whole=ones, horizon=1)
    is_long = not marks.episodes.any() or logs.lengths.mean() >= CONTINUING_HORIZON
    is_cut_by_split = not marks.episodes.any() and len(starts) > len(reading.tables)
    if (
        (len(starts) < MIN_EPISODES or is_cut_by_split)
        and is_long
        and not (logs.terminated | logs.outcomes.done[rows] & ~logs.outcomes.truncated[rows]).any()
    ):
        return _as_continuing(logs, time_limit, gamma, reading.tables[0].source.name)
    logs = _with_ends(logs, marks, _has_dropped_rows(reading, rows[starts]), reading.tables[0].source.name)
    if logs.lengths.max() == 1 and logs.terminated.all():
        return replace(logs, kind="bandit", horizon=1)
    if time_limit is not None and logs.lengths.max() > time_limit:
        pieces, is_first = _cut(logs, time_limit)
        is_whole = logs.is_whole[logs.episode[pieces.starts]] | (pieces.lengths == time_limit)
        return replace(pieces, is_whole=is_first & is_whole)
    return logs


def _marks(reading: Reading, first_rows: np.ndarray) -> _Marks:
    facts = []
    for table in reading.tables:
        flags = read_end_flags(table)
        has_ends, has_steps = (bool(table.names_with_role(role)) for role in ("end", "step"))
        facts.append(
            (has_episodes(table), has_ends, flags.terminated is not None, flags.truncated is not None, has_steps)
        )
    file = join_valid_rows(reading.tables, [np.full(len(table), index) for index, table in enumerate(reading.tables)])[
        first_rows
    ]
    return _Marks._make([*np.array(facts)[file].T, file])


def _has_dropped_rows(reading: Reading, first_rows: np.ndarray) -> np.ndarray:
    flags = [
        np.isin(rows.episode, rows.episode[table.is_bad]) if table.is_bad.any() else table.is_bad
        for table, rows in zip(reading.tables, reading.annotations, strict=True)
    ]
    return join_valid_rows(reading.tables, flags)[first_rows]


def _is_bandit_log(logs: Logs, marks: _Marks, reading: Reading, config: LogConfig) -> bool:
    """Whether each row is a decision by itself, in data that marks no episodes or only counts its rows."""
    table, count = reading.tables[0], len(logs.rows)
    has_only_steps = not (marks.ends.any() or table.names_with_role("episode")) and len(logs.lengths) == len(
        reading.tables
    )
    only_counts_rows = has_only_steps or not marks.episodes.any()
    if not only_counts_rows or table.roles.next_obs or config.each_row == "step":
        return False
    if config.each_row == "episode":
        return True
    if count < dependence.MIN_ROWS or not table.names_with_role("reward"):
        return False
    depends = dependence.next_row_dependence(logs.dataset)
    # Visitors come in runs, so beside logged probabilities only an effect of the action shows a process.
    if depends.on_action or (depends.on_observation and logs.dataset.logp_sampler is None):
        return False
    notify(
        f"{table.source.name} marks no episodes, and its actions have no visible effect on the next row, so each row "
        "is taken as a decision by itself. If the rows are steps of one process, give --each-row step."
    )
    return True


def _as_continuing(logs: Logs, time_limit: int | None, gamma: float, name: str) -> Logs:
    wanted = CONTINUING_HORIZON if gamma == 1 else math.ceil(math.log(_NEGLIGIBLE_DISCOUNT) / math.log(gamma or 1e-9))
    horizon = time_limit or max(2, min(wanted, len(logs.rows) // _MIN_CONTINUING_EPISODES))
    if time_limit is None:
        notify(
            f"{name} is taken as a continuing log, so a return is that of {horizon:,} steps. --max-episode-steps sets "
            "another number, and --each-row episode takes each row as a decision by itself."
        )
    pieces, _ = _cut(logs, horizon)
    return replace(pieces, kind="continuing", is_whole=pieces.lengths == horizon, horizon=horizon)


def _cut(logs: Logs, length: int) -> tuple[Logs, np.ndarray]:
    """The logs with episodes of at most this length, and which of those begin where an original one did."""
    starts = np.flatnonzero(logs.time % length == 0)
    return replace(logs, lengths=np.diff(starts, append=len(logs.rows))), logs.time[starts] == 0


def _with_ends(logs: Logs, marks: _Marks, has_dropped_rows: np.ndarray, name: str) -> Logs:
    """Decide how each episode ended, where its flags do not say, and whether it was logged whole."""
    lengths, last = logs.lengths, logs.starts + logs.lengths - 1
    outcomes = logs.outcomes
    terminated, truncated, done = (
        flags[logs.rows[last]] for flags in (outcomes.terminated, outcomes.truncated, outcomes.done)
    )
    longest = int(lengths.max())
    is_unclear = ~marks.terminations & (done | ~marks.ends) & ~has_dropped_rows
    may_be_at_limit = (lengths == longest) & ~terminated
    has_limit = truncated.any() or may_be_at_limit.sum() >= 2
    limit = logs.horizon or (longest if has_limit else None)
    is_at_limit = lengths >= (limit or math.inf)
    if logs.horizon is not None:  # a lone flag is often set at the time limit too
        terminated = terminated & (marks.truncations | (lengths != limit))

    # With no flags, episodes that are short only at the edges of a file were cut off there.
    is_at_edge = (np.diff(marks.file, prepend=-1) != 0) | (np.diff(marks.file, append=-1) != 0)
    is_cut_off = ~marks.ends & ~is_at_limit & (is_at_limit | is_at_edge).all() & (is_at_limit.mean() > 0.5)
    terminated = terminated | (is_unclear & ~is_at_limit & ~is_cut_off)
    has_stages = longest <= _MAX_STAGES and (lengths == longest).mean() > 0.5
    terminated = terminated | (is_at_limit & ((is_unclear & has_stages) | _pays_at_the_limit(logs, last, is_at_limit)))
    if is_unclear.any():
        at_limit = int((is_unclear & is_at_limit & ~terminated).sum())
        limit_text = f", and {at_limit:,} as truncated at a time limit of {limit:,} steps" if at_limit else ""
        notify(
            f"{name} does not say how its episodes ended, so {(is_unclear & terminated).sum():,} are taken as "
            f"terminated{limit_text}. --max-episode-steps states a time limit, and columns `terminated` and "
            "`truncated` settle it."
        )

    first_steps = logs.dataset.time[logs.rows[logs.starts]]
    is_late = marks.steps & (first_steps > first_steps.min())
    is_whole = (
        (terminated | truncated | is_at_limit)
        & ~(is_late & (is_late.mean() < 0.5))
        & ~has_dropped_rows
        & ~logs.has_gaps
    )
    row_terminated = logs.terminated.copy()
    row_terminated[last] = terminated
    horizon = limit or (longest if (lengths == longest).all() else None)
    return replace(logs, terminated=row_terminated, is_whole=is_whole, horizon=horizon)


def _pays_at_the_limit(logs: Logs, last: np.ndarray, is_at_limit: np.ndarray) -> bool:
    """Whether the last step before the time limit has a reward of its own, so that the limit is part of the task."""
    is_final = np.zeros(len(logs.rows), bool)
    is_final[last[is_at_limit]] = True
    if is_final.sum() < MIN_EPISODES or is_final.all():
        return False
    others = logs.rewards[~is_final]
    is_unusual = np.abs(logs.rewards[is_final] - others.mean()) > 5 * others.std() + 1e-9 * np.abs(others).max()
    return bool(is_unusual.mean() > 0.5 or (is_unusual.any() and not others.std()))
