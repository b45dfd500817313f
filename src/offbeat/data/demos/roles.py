"""Assigns each column of a table of demonstrations its role: observation, action, action mask, metadata or none."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from offbeat.data.blocks import Block, canonical_name
from offbeat.data.demos import heuristics, words
from offbeat.data.demos.heuristics import (
    ACTION,
    MASK,
    NUMBERED,
    OBSERVATION_ARRAY,
    ROLE_BY_NAME,
    ColumnSample,
    ProbabilityForm,
    has_standard_role,
    space_key,
)
from offbeat.data.headers import UNNAMED_COLUMN
from offbeat.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Roles:
    """A table's columns by role, under their canonical names."""

    obs: list[str]
    action: list[str]
    metadata_roles: dict[str, str]
    """Each metadata column's role: episode, level, split, weight, reward, step, time, start or end."""
    ignored: list[str]
    mask: list[str] = field(default_factory=list)
    doubtful: list[str] = field(default_factory=list)
    """The columns that are ignored as clocks or outcomes, though they could also be measurements."""
    unselected: list[str] = field(default_factory=list)
    """The columns that would be observed by default, if the observation's columns were named instead."""
    next_obs: dict[str, str] = field(default_factory=dict)
    """For each observed column, the one with its value after the step, if outcomes are read and the table has them."""
    probabilities: dict[str, ProbabilityForm] = field(default_factory=dict)
    """The columns of the logger's probabilities, if they are read."""
    end_kinds: dict[str, str] = field(default_factory=dict)
    """For the end flags that the user has named: terminated or truncated."""
    categories: list[str] = field(default_factory=list)
    """The columns of the observation, the next observation and the action that hold words."""
    free_text: list[str] = field(default_factory=list)
    """The columns that are ignored as identifiers, dates or prose."""


@dataclass(frozen=True, kw_only=True)
class RoleHints:
    """What the settings, the file format and the spaces say about the roles."""

    columns_by_role: Mapping[str, str]
    """The single columns that the user has named."""
    reads_words: bool
    """Whether text may be a category, which it cannot be in an environment's spaces."""
    balances_levels: bool
    """If so, a `level` column is the level whatever its values."""
    has_observation_array: bool
    """Whether the format has arrays that are named as the observation, so that others are no part of it."""
    matches_obs_width: Callable[[list[str]], bool]
    matches_action_width: Callable[[list[str]], bool]
    """Whether these columns together are as wide as the declared space, if there is one."""
    is_format_1: bool
    """Format-1 runs assigned roles by standard names alone, without synonyms or a look at the values."""


def roles_by_name(names: Collection[str]) -> dict[str, str]:
    """The metadata role of each column that has a standard name."""
    return {name: ROLE_BY_NAME[name] for name in names if name in ROLE_BY_NAME}


def would_be_observed(name: str, other_names: Collection[str]) -> bool:
    """Whether a column is part of the default observation, going by its name alone."""
    return not (
        has_standard_role(name)
        or heuristics.synonym_role(name)
        or heuristics.is_outcome(name, other_names)
        or heuristics.may_be_outcome(name, other_names)
        or heuristics.is_bookkeeping(name)
        or heuristics.REMARK.fullmatch(name)
    )


def assign_roles(block: Block, obs_names: Sequence[str], action_names: Sequence[str], hints: RoleHints) -> Roles:
    """Assign roles from a table's first block. Empty `obs_names` or `action_names` select the default columns."""
    named_obs = _look_up(block, obs_names, "--obs")
    action = _look_up(block, action_names, "--action") or _default_action(block, hints)
    named = {role: _look_up(block, [name], f"--{role}-column")[0] for role, name in hints.columns_by_role.items()}
    uses = Counter([*named_obs, *action, *named.values()])
    if repeated := next((name for name, count in uses.items() if count > 1), None):
        flags = ", ".join(["--obs", "--action", *(f"--{role}-column" for role in named)])
        raise InputError(f"The column {block.original_name(repeated)!r} is used twice. Check {flags}.")

    remaining = [name for name in block.columns if name not in uses]
    sample = ColumnSample(block)
    metadata = roles_by_name(remaining) if hints.is_format_1 else _find_metadata(remaining, sample, hints)
    metadata = {name: role for name, role in metadata.items() if role not in named}
    end_kinds = {name: role for role, name in named.items() if role in ("terminated", "truncated")}
    metadata |= {name: "end" if name in end_kinds else role for role, name in named.items() if role != "probability"}
    named_probability = [named["probability"]] if "probability" in named else []

    default_obs, doubtful = _default_observation(block, remaining, metadata, sample, hints)
    free_text = []
    if not named_obs:
        if hints.reads_words:
            free_text = [name for name in default_obs if words.is_free_text(block, name)]
            default_obs = [name for name in default_obs if name not in free_text]
        _check_default_observation(block, default_obs)
        if default_obs == sorted(default_obs):  # a writer that sorts keys puts obs_10 before obs_2
            default_obs = _sort_if_numbered(default_obs)

    obs = named_obs or default_obs
    mask = sorted(filter(MASK.fullmatch, remaining), key=_column_index)
    used = {*obs, *mask}
    metadata = {name: role for name, role in metadata.items() if name not in used}
    return Roles(
        obs=obs,
        action=action,
        metadata_roles=metadata,
        ignored=[name for name in remaining + named_probability if name not in used and name not in metadata],
        mask=mask,
        doubtful=[] if named_obs else [name for name in doubtful if name != heuristics.RECORDED_LOG_PROBABILITY],
        unselected=default_obs if named_obs else [],
        end_kinds=end_kinds,
        free_text=free_text,
    )


def with_next_obs(roles: Roles) -> Roles:
    """The roles with any next observation's columns taken from among the ignored ones."""
    next_obs = heuristics.next_value_columns(roles.obs, roles.ignored)
    return replace(_without_ignoring(roles, next_obs.values()), next_obs=next_obs)


def with_probabilities(roles: Roles, block: Block, named_column: str | None) -> Roles:
    """The roles with the named column of the logger's probabilities, or else with the first of each form."""
    candidates = roles.ignored if named_column is None else _look_up(block, [named_column], "--probability-column")
    by_form: dict[ProbabilityForm, str] = {}
    for name in candidates:
        if form := heuristics.suggested_probability(name) or (named_column and _form_by_name(name)):
            by_form.setdefault(form, name)
    probabilities = {name: form for form, name in by_form.items()}
    return replace(_without_ignoring(roles, probabilities), probabilities=probabilities)


def _form_by_name(name: str) -> ProbabilityForm:
    return "logarithm" if re.search(r"(^|[._/])(log|ln)_?(p|lik)", name) else "probability"


def _without_ignoring(roles: Roles, taken: Collection[str]) -> Roles:
    taken = set(taken)
    ignored, doubtful = ([name for name in names if name not in taken] for names in (roles.ignored, roles.doubtful))
    return replace(roles, ignored=ignored, doubtful=doubtful)


def _default_action(block: Block, hints: RoleHints) -> list[str]:
    names = [name for name in block.columns if ACTION.fullmatch(name)]
    if not hints.is_format_1 and not hints.matches_action_width(names):
        # Beside `action` itself, `action.x` describes the action and is no part of it.
        components = list(filter(NUMBERED.fullmatch, names)) or names
        names = [name for name in components if not heuristics.PROBABILITY_FIELD.fullmatch(name)] or names
    if not names:
        raise InputError(
            f"{block.file} has no column `action` or `action_0`. Name the action's columns with --action; "
            f"it has {_list_columns(block)}."
        )
    return _sort_if_numbered(names)


def _find_metadata(names: list[str], sample: ColumnSample, hints: RoleHints) -> dict[str, str]:
    """The roles of the metadata columns. Standard names precede synonyms, since a role's first column counts."""
    metadata = {
        name: role
        for name, role in roles_by_name(names).items()
        if (role == "level" and hints.balances_levels) or sample.fits_role(name, role)
    }
    for name in names:
        role = None if name in ROLE_BY_NAME else heuristics.synonym_role(name)
        # There are several kinds of end flag. But beside `done`, `next_done` is the same flag a row earlier.
        is_redundant = role in metadata.values() and (role != "end" or name.startswith("next"))
        if role and not is_redundant and sample.fits_role(name, role):
            metadata[name] = role
    return metadata


def _default_observation(
    block: Block, names: list[str], metadata: dict[str, str], sample: ColumnSample, hints: RoleHints
) -> tuple[list[str], list[str]]:
    """The columns to observe by default, and those that are left out as likely clocks or outcomes."""
    names = [name for name in names if not heuristics.is_outcome(name, block.columns)]
    unrecognised = [name for name in names if not has_standard_role(name)]
    if hints.is_format_1:
        return unrecognised, []
    if hints.has_observation_array:
        return list(filter(OBSERVATION_ARRAY.fullmatch, names)), []

    def is_measurement(name: str) -> bool:
        if heuristics.REMARK.fullmatch(name):
            return sample.holds_numbers(name)
        role = heuristics.suggested_role(name)
        if role is None:
            return not (has_standard_role(name) or heuristics.is_bookkeeping(name))
        return name not in metadata and role != "reward" and not sample.fits_role(name, role)

    def is_clock(name: str) -> bool:
        return bool(heuristics.may_be_clock(name) or UNNAMED_COLUMN.fullmatch(name)) and sample.is_counter(name)

    measurements = list(filter(is_measurement, names))
    clocks = set(filter(is_clock, measurements))
    outcomes = {name for name in measurements if heuristics.may_be_outcome(name, block.columns)}
    default = [name for name in measurements if name not in clocks and name not in outcomes]

    # An environment may really observe the time or a return, and then the width of its space shows it.
    with_clocks = [name for name in measurements if name not in outcomes]
    without_metadata_names = [name for name in default if name not in ROLE_BY_NAME]
    candidates = (default, with_clocks, without_metadata_names, unrecognised)
    observed = next(filter(hints.matches_obs_width, candidates), default)
    left_out = (clocks | outcomes).difference(observed)
    return observed, [name for name in measurements if name in left_out]


def _check_default_observation(block: Block, names: list[str]) -> None:
    if not names:
        raise InputError(
            f"{block.file} has no column left for the observation: it has {_list_columns(block)}. Use --obs."
        )
    if unnamed := next(filter(UNNAMED_COLUMN.fullmatch, names), None):
        raise InputError(
            f"{block.file}: column {unnamed.rpartition('_')[2]} has cells, but no name in the header. Name it, or pick "
            f"the observation's columns with --obs, where it is {block.original_name(unnamed)!r}."
        )


def match_columns(block: Block, expected: Sequence[str], expected_by: str, *, is_action: bool) -> Sequence[str]:
    """The columns that an earlier file or a policy had, so that their order in this table cannot matter.

    If the table lacks some, it is refused, unless one side's names are only numbered (`obs_0`) or both sides have the
    same Dict keys. Then the result is empty, which selects the default columns.
    """
    missing = [name for name in expected if canonical_name(name) not in block.columns]
    if not missing:
        return expected

    expected_names = list(map(canonical_name, expected))
    table_names = [name for name in block.columns if bool(ACTION.fullmatch(name)) == is_action]
    if all(map(NUMBERED.fullmatch, expected_names)) or any(map(NUMBERED.fullmatch, table_names)):
        return ()
    keyed_names = [name for name in table_names if is_action or OBSERVATION_ARRAY.fullmatch(name)]
    if _distinct_space_keys(keyed_names) == _distinct_space_keys(expected_names):
        return ()
    raise InputError(
        f"{block.file} has no column {missing[0]!r}, which {expected_by} has, among {list(expected)!r:.400}. It has "
        f"{_list_columns(block)}. Give the columns the same names, or pick them with --obs and --action."
    )


def extra_columns(block: Block, roles: Roles, first_file_roles: Roles, *, has_named_action: bool) -> list[str]:
    """A later file's numeric columns that go unused, but would have been used if that file had come first."""
    known = {*first_file_roles.ignored, *first_file_roles.obs}
    numbered = [] if has_named_action else list(filter(NUMBERED.fullmatch, roles.ignored))
    sample = ColumnSample(block)
    candidates = dict.fromkeys(numbered + roles.unselected)
    return [name for name in candidates if name not in known and sample.holds_numbers(name)]


def _distinct_space_keys(names: list[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"_\d+$", "", space_key(name)) for name in names))


def _look_up(block: Block, names: Sequence[str], flag: str) -> list[str]:
    """The columns that a flag names, in full or without a prefix such as `obs.`."""
    known = {space_key(name): name for name in block.columns} | {name: name for name in block.columns}
    for name in names:
        if canonical_name(name) not in known:
            hint = did_you_mean(name, map(block.original_name, block.columns))
            raise InputError(f"{flag} names {name!r}, but {block.file} has {_list_columns(block)}.{hint}")
    return [known[canonical_name(name)] for name in names]


def _sort_if_numbered(names: list[str]) -> list[str]:
    return sorted(names, key=_column_index) if all(map(NUMBERED.fullmatch, names)) else names


def _column_index(name: str) -> int:
    return int(re.sub(r"\D", "", name) or -1)


def _list_columns(block: Block) -> str:
    return f"{list(map(block.original_name, block.columns))!r:.400}"
