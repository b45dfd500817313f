"""Heuristics for a column's role: what its canonical name suggests, and whether its values agree.

A name is not enough, since a tank has a `level` and a server a `timeout`, and both are measurements.
"""

import contextlib
import re
from collections.abc import Collection
from functools import cached_property
from typing import Literal

import numpy as np

from offbeat.data.blocks import Block, parse_plain_floats
from offbeat.data.numbers import parse_number

ProbabilityForm = Literal["logarithm", "probability", "all options"]
"""What a column says of the logger: the log-probability or probability of its action, or every option's."""

FLAG_CODES = (0, 1, 2, 3)
"""The values that a start or end flag may have. Some logs give each kind of end a small code."""
_MAX_SAMPLE_ROWS = 4096
_MIN_ROWS_TO_DETECT_DRIFT = 20
_MAX_CATEGORIES = 20

_NAMES_BY_ROLE = {
    "episode": ("episode", "episode_id", "episode_index"),
    "level": ("level",),
    "split": ("split",),
    "weight": ("weight", "weights"),
    "reward": ("reward", "rewards", "rews"),
    "step": ("step",),
    "start": ("episode_start", "episode_starts", "is_first"),
    "end": (
        *("done", "dones", "terminated", "terminations", "terminal", "terminals", "is_terminal", "is_last"),
        *("truncated", "truncations", "timeout", "timeouts"),
    ),
}
ROLE_BY_NAME = {name: role for role, names in _NAMES_BY_ROLE.items() for name in names}
"""The standard names of the columns that hold metadata: anything but observations, actions and masks."""
_SYNONYMS = {
    "episode": r"(eps?|episodes?|traj|trajectory|rollout)_?(ids?|idx|index|num|number|no|nr)"
    r"|ep|episodes|traj|trajectory",
    "reward": r"(rew|reward|rewards|rwd)(_t|_?[(\[]\D*[)\]])?|next[._]rewards?",
    "start": r"is_?first|is_start",
    "end": r"(is_?|episode_|next[._])?(done|terminal|terminated|termination|truncated|truncation)s?|episode_ends?"
    r"|timelimit\.truncated",
}

ACTION = re.compile(r"(actions?|acts)(_?\d+|\[\d+\]|[./].+)?")
MASK = re.compile(r"action_masks?(_?\d+|\[\d+\])?")
NUMBERED = re.compile(r"(obs|observations?|actions?|acts)(_?\d+|\[\d+\])?")
OBSERVATION_ARRAY = re.compile(r"(obs|observations?)([./].+)?")
NEXT_OBSERVATION_ARRAY = re.compile(r"(next_(obs|observations?|states?)|obs2)([./].+)?")
EPISODE_LENGTH = re.compile(r"((ep|episode|traj|seq)_?)?(lens?|lengths?)(_b)?")
RECORDED_LOG_PROBABILITY = "log_prob"
REMARK = re.compile(r"remarks?|comments?|notes|description")

_INDEX = r"(_?\d+|\[\d+\]|[./].+)?"
_UNIT = r"(_?[(\[]\D*[)\]]|_(s|ms|us|ns|sec|secs|seconds|min|utc|id|idx|index|no|num|number))?"
_PROBABILITY = r"(log_?)?(probs?|probability|probabilities|likelihood)|logps?|log_?pi|logits|dist_inputs|propensity"
PROBABILITY_FIELD = re.compile(rf"(actions?|acts)\.({_PROBABILITY})")
_OUTCOME = re.compile(
    rf"(((all_)?actions?|act|a|behaviou?r|policy|old|chosen|logging|sampler)_?)?({_PROBABILITY}){_INDEX}"
    r"|propensity_?scores?|pscore"
    r"|((total|cumulative|cumul|cum|sum|episode|episodic|ep|final|discounted|disc|mc|shaped|raw|next)[._]?)*"
    rf"(rewards?|rews?|returns?)(_?(sum|total|to_?go|so_far))?{_UNIT}|rewards?{_INDEX}"
    r"|(?!prev|last|.*_to_)\w+_rewards?|rewards?_(?![xyz]$|pos|loc|dist|prev|last)\w+|rtg|ret"
    r"|(is_?|was_?|episode_|task_|next[._])?(success|successes|successful|succeeded|failure|failed|win|won|outcome)"
    rf"|(advantages?|value_targets?|td_error|vf_preds?|q_?values?){_INDEX}|(ep|episode)_(len|length)s?"
    r"|actions?_(?!space|dim|points|cost|count|repeat|prev|last)\w+"
)
_OF_THE_LOGGER = r"((actions?|act|behaviou?r|logging|logger|sampler|chosen)[._]?)?"
_PROBABILITY_FORMS: dict[ProbabilityForm, re.Pattern[str]] = {
    "logarithm": re.compile(rf"(infos?[./])?{_OF_THE_LOGGER}(log_?(probs?|probability|pi)|logps?)(_sampler)?"),
    "probability": re.compile(rf"(infos?[./])?({_OF_THE_LOGGER}(probs?|probability)|propensity(_?scores?)?|pscore)"),
    "all options": re.compile(r"(all_)?actions?[._]probabilities"),
}
_NEXT_AFFIX = re.compile(r"^(next|new)[._/]?|[._]?(next|new|prime|tp1|after|t\+1)(?=(_\d+)?$)|'$")
_BOOKKEEPING = re.compile(
    rf"(prev_actions|prev_rewards){_INDEX}|unroll_id|agent_index|module_id|weights_seq_no|task_index|seed"
    r"|episode_name|transition_number|frame_index|unnamed:_0(\.\d+)?|__index_level_\d+__|timestamps?|time_stamp|datetime|date"
)
_CLOCK = re.compile(
    r"((sim|simulation|wall|unix|epoch|elapsed|run|log|utc|local|ros|real|global|env|game|episode|system|date)_)?"
    rf"(time|timestamp|time_?steps?|clock|elapsed|frame|ticks?|date|datetime|t|ts|steps?){_UNIT}"
    r"|index|idx|id|row|row_(id|num|number)|sample|iter|iteration"
)


def synonym_role(name: str) -> str | None:
    """The role for which this is another library's name, such as "episode" for `eps_id`."""
    return next((role for role, pattern in _SYNONYMS.items() if re.fullmatch(pattern, name)), None)


def suggested_role(name: str) -> str | None:
    """The metadata role that a standard name or a synonym suggests."""
    return ROLE_BY_NAME.get(name) or synonym_role(name)


def suggested_probability(name: str) -> ProbabilityForm | None:
    """The form in which a column of this name would give the logger's probabilities."""
    return next((form for form, pattern in _PROBABILITY_FORMS.items() if pattern.fullmatch(name)), None)


def space_key(name: str) -> str:
    """The key of a Dict space that a column would belong to: `arm_angle` for `obs/arm.angle`."""
    without_prefix = re.sub(r"^(obs|observations?|actions?)[./_]", "", name)
    return re.sub(r"[./]", "_", without_prefix)


def has_standard_role(name: str) -> bool:
    """Whether this is the standard name of an action, an action mask or a metadata column."""
    return name in ROLE_BY_NAME or bool(ACTION.fullmatch(name) or MASK.fullmatch(name))


def is_outcome(name: str, other_names: Collection[str] = ()) -> bool:
    """Whether the column is surely known only after the action, as `next_obs` and `info` are.

    Observing it would leak the action in training, and it would be missing when the policy acts.
    """
    base = re.sub(r"^next[._/]|[._]next$", "", name)
    is_next_value = base != name and (
        base in other_names or has_standard_role(base) or base.startswith(("obs", "state"))
    )
    return is_next_value or bool(re.fullmatch(r"episode_returns|infos?([./].*)?", name))


def may_be_outcome(name: str, other_names: Collection[str]) -> bool:
    """Whether the name suggests a value that is known only after the action, but could also be a measurement's."""
    if OBSERVATION_ARRAY.fullmatch(name):
        return False
    base = _NEXT_AFFIX.sub("", name)
    is_next_value = base != name and (base in other_names or base in ("obs", "observation", "state"))
    is_second_state = name in ("obs2", "state2") and name[:-1] in other_names and f"{name[:-1]}1" not in other_names
    return is_next_value or is_second_state or bool(_OUTCOME.fullmatch(name) or suggested_probability(name))


def next_value_columns(observed: Collection[str], candidates: Collection[str]) -> dict[str, str]:
    """For each observed column, the candidate that holds its value after the step. Empty unless every one has such."""

    def generic(name: str) -> str:
        return re.sub(r"^(observations?|obs|states?)", "obs", name)

    bases = {name: re.sub(r"^(obs|state)2$", r"\1", _NEXT_AFFIX.sub("", name)) for name in candidates}
    by_base = {generic(base): name for name, base in bases.items() if base != name}
    found = {name: by_base[generic(name)] for name in observed if generic(name) in by_base}
    return found if len(found) == len(observed) else {}


def is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(name))


def may_be_clock(name: str) -> bool:
    return bool(_CLOCK.fullmatch(name))


class ColumnSample:
    """Tests the values in a table's first rows. A few odd cells do not change a verdict: they become bad rows."""

    def __init__(self, block: Block) -> None:
        self._block = block

    def fits_role(self, name: str, role: str) -> bool:
        """Whether the column's values are plausible for a metadata role."""
        values = self._scalars(name)
        if values is None:
            return role == "reward" and name in ROLE_BY_NAME
        finite = values[np.isfinite(values)]
        is_text = len(finite) <= len(values) / 2
        if is_text:
            return name in ROLE_BY_NAME or (role == "episode" and self._has_no_blanks(name))

        is_fractional = np.mean(finite != np.rint(finite)) > 0.1
        if role in ("start", "end"):
            return _are_flags(finite)
        if role == "step":
            return self.is_counter(name)
        if role == "level":
            return not (is_fractional or self._wanders(values))
        if role == "episode":
            return not (is_fractional and len(np.unique(finite)) > len(finite) / 2)
        if role == "split":
            return not is_fractional and len(np.unique(finite)) <= _MAX_CATEGORIES
        if role == "weight":
            return np.sum(finite < 0) <= max(1, 0.05 * len(finite))
        return True

    def is_counter(self, name: str) -> bool:
        """Whether the column runs one way until it restarts, as a clock or a counter does, even in shuffled rows."""
        values = self._scalars(name)
        if values is None:
            return False
        is_finite = np.isfinite(values)
        if is_finite.sum() <= len(values) / 2:  # a date, or a time of day
            return True

        before, after = self._consecutive_pairs(values)
        if np.array_equal(before, after):  # episodes of one step, or a setting that each episode has
            return not len(before) or not values[is_finite].any()

        # It is monotonic, apart from returns to its lowest value.
        lowest = values[is_finite].min()
        falls = (after < before) & (after != lowest)
        rises = (after > before) & (before != lowest)
        if min(falls.sum(), rises.sum()) <= 0.05 * np.sum(after != before):
            return True

        # It mostly rises, by even increments.
        increments = (after - before)[after > before]
        mostly_rises = len(increments) >= 0.75 * len(before)
        if mostly_rises and np.quantile(increments, 0.75) < 1.5 * np.quantile(increments, 0.25):
            return True

        # Shuffled, it still takes every integer from its lowest up, and each only once in an episode.
        distinct = np.unique(values[is_finite])
        if lowest not in (0, 1) or not np.array_equal(distinct, lowest + np.arange(len(distinct))):
            return False
        distinct_pairs = np.unique(np.column_stack([self._episode_ids, values])[is_finite], axis=0)
        return len(distinct_pairs) >= 0.98 * is_finite.sum()

    def holds_numbers(self, name: str) -> bool:
        """Whether the column has any number or list, and so is more than text."""
        values = self._scalars(name)
        return values is None or bool(np.isfinite(values).any())

    def _scalars(self, name: str) -> np.ndarray | None:
        """The column as float64, with NaN for a cell that is no number. None for a column of lists."""
        cells = self._block.columns[name][:_MAX_SAMPLE_ROWS]
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
            return cells.ravel().astype(np.float64) if cells.size == len(cells) else None

        mark = self._block.decimal_mark(name)
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return parse_plain_floats(cells, mark)

        values = np.full(len(cells), np.nan)
        holds_lists = self._block.holds_lists(name)
        for row, cell in enumerate(cells):
            if holds_lists and isinstance(cell, str):
                cell = cell.strip(" []").replace(",", " ").split()
            if holds_lists and isinstance(cell, list | np.ndarray):
                if len(cell) != 1:
                    return None
                cell = cell[0]
            with contextlib.suppress(ValueError):
                values[row] = parse_number(cell, mark)
        return values

    def _has_no_blanks(self, name: str) -> bool:
        return all(cell is not None and str(cell).strip() for cell in self._block.columns[name][:_MAX_SAMPLE_ROWS])

    def _wanders(self, values: np.ndarray) -> bool:
        """Whether the values change often or drift both ways, as a gauge's do. A game's level stays, and then jumps."""
        before, after = self._consecutive_pairs(values)
        changes = (after - before)[after != before]
        goes_both_ways = min(np.sum(changes > 0), np.sum(changes < 0)) >= 0.1 * len(changes) + 1
        if len(before) < _MIN_ROWS_TO_DETECT_DRIFT or not goes_both_ways:
            return False
        distinct = np.unique(before)
        drifts = len(distinct) > _MAX_CATEGORIES / 2 and np.median(np.abs(changes)) <= np.ptp(distinct) / 10
        return bool(drifts or len(changes) > 0.2 * len(before))

    def _consecutive_pairs(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each finite value and the next one in its episode, as far as episodes are marked."""
        order, episode_continues = self._episode_order
        before, after = values[order][:-1], values[order][1:]
        is_valid = episode_continues & np.isfinite(before) & np.isfinite(after)
        return before[is_valid], after[is_valid]

    @cached_property
    def _episode_ids(self) -> np.ndarray:
        for name in self._columns_named_for("episode"):
            if self.fits_role(name, "episode"):
                labels = list(map(str, self._block.columns[name][:_MAX_SAMPLE_ROWS]))
                return np.unique(labels, return_inverse=True)[1]
        return np.zeros(min(len(self._block), _MAX_SAMPLE_ROWS), np.int64)

    @cached_property
    def _episode_order(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows sorted by episode, and whether each but the last is followed by a row of the same episode."""
        order = self._episode_ids.argsort(kind="stable")
        episode_continues = np.diff(self._episode_ids[order]) == 0
        for role, rows in (("end", order[:-1]), ("start", order[1:])):
            for name in self._columns_named_for(role):
                flags = self._scalars(name)
                if flags is not None and _are_flags(flags):
                    episode_continues &= flags[rows] == 0
        return order, episode_continues

    def _columns_named_for(self, role: str) -> list[str]:
        return [name for name, suggested in self._suggested_roles.items() if suggested == role]

    @cached_property
    def _suggested_roles(self) -> dict[str, str | None]:
        return {name: suggested_role(name) for name in self._block.columns}


def _are_flags(values: np.ndarray) -> bool:
    is_mostly_binary = np.sum(~np.isin(values, (0, 1))) <= 0.1 * len(values)
    return bool(is_mostly_binary or (np.isin(values, FLAG_CODES).all() and np.mean(values == 0) > 0.7))
