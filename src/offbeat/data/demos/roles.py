"""What each column of a table of demonstrations is for."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from offbeat.data.blocks import Block, canonical_name
from offbeat.data.demos import vocabulary
from offbeat.data.demos.evidence import Evidence
from offbeat.data.demos.vocabulary import ACTION, MASK, NOTE_OF, NUMBERED, OBSERVATION_ARRAY, has_role
from offbeat.data.headers import UNNAMED
from offbeat.errors import InputError, did_you_mean


@dataclass(frozen=True)
class Roles:
    obs: list[str]
    action: list[str]
    notes: dict[str, str]
    """For each recognised column: episode, level, split, weight, reward, step, start or end."""
    ignored: list[str]
    mask: list[str] = field(default_factory=list)
    doubtful: list[str] = field(default_factory=list)
    """Ignored as a clock or an outcome, though their names could also be a measurement's."""
    passed_over: list[str] = field(default_factory=list)
    """Ignored only because other columns were picked."""


@dataclass(frozen=True)
class Hints:
    """What is known besides the table."""

    reward: str | None = None
    """The column that the user named."""
    has_levels: bool = False
    """The user balances levels, so `level` is one."""
    names_its_observation: bool = False
    """The format has an array for it, and others are no part of it."""
    fits_obs: Callable[[list[str]], bool] = lambda _: False
    fits_action: Callable[[list[str]], bool] = lambda _: False
    """Whether these columns are as wide as a declared space."""
    is_format_1: bool = False
    """Then a name alone gives a role, and has no synonyms."""


def notes_of(names: Collection[str]) -> dict[str, str]:
    return {name: NOTE_OF[name] for name in names if name in NOTE_OF}


def would_be_observed(name: str, others: Collection[str]) -> bool:
    """As far as its name tells."""
    return not (
        has_role(name)
        or vocabulary.synonym_of(name)
        or vocabulary.follows_the_action(name, others)
        or vocabulary.may_follow_the_action(name, others)
        or vocabulary.is_bookkeeping(name)
        or vocabulary.REMARK.fullmatch(name)
    )


def stem(name: str) -> str:
    """`obs/arm.angle` as `arm_angle`: the key in a tree of spaces that a column would belong to."""
    return re.sub(r"[./]", "_", re.sub(r"^(obs|observations?|actions?)[./_]", "", name))


def assign(block: Block, obs: Sequence[str], action: Sequence[str], hints: Hints) -> Roles:
    """`obs` and `action` are the columns to use, or empty for the usual rule."""
    observed = _picked(block, obs, "--obs")
    acted = _picked(block, action, "--action") or _usual_action(block, hints)
    rewarded = _picked(block, [hints.reward] if hints.reward else [], "--reward-column")
    uses = Counter(observed + acted + rewarded)
    if twice := next((name for name, count in uses.items() if count > 1), None):
        raise InputError(
            f"The column {block.spelled(twice)!r} is used twice. Check --obs, --action and --reward-column."
        )
    rest, evidence = [name for name in block.columns if name not in uses], Evidence(block)
    notes = notes_of(rest) if hints.is_format_1 else _fitting_notes(rest, evidence, hints)
    if rewarded:
        notes = {name: role for name, role in notes.items() if role != "reward"} | {rewarded[0]: "reward"}
    usual, doubtful = _usual_observation(block, rest, notes, evidence, hints)
    if not observed:
        _check_named(block, usual)
        if usual == sorted(usual) and all(map(NUMBERED.fullmatch, usual)):
            usual = _by_number(usual)  # a writer that sorts keys puts obs_10 before obs_2
    if not (observed or usual):
        raise InputError(f"{block.file} has no column left for the observation: it has {_listed(block)}. Use --obs.")
    mask = sorted(filter(MASK.fullmatch, rest), key=_number_in)
    taken = {*(observed or usual), *mask}
    notes = {name: role for name, role in notes.items() if name not in taken}
    ignored = [name for name in rest if name not in taken and name not in notes]
    if observed:
        return Roles(observed, acted, notes, ignored, mask, passed_over=usual)
    return Roles(usual, acted, notes, ignored, mask, doubtful)


def _usual_action(block: Block, hints: Hints) -> list[str]:
    named = [name for name in block.columns if ACTION.fullmatch(name)]
    if not hints.is_format_1 and not hints.fits_action(named):
        # Beside `action` itself, `action.x` says something about it.
        has_whole = any(map(NUMBERED.fullmatch, named))
        parts = filter(NUMBERED.fullmatch, named) if has_whole else named
        named = [name for name in parts if not vocabulary.PROBABILITY_FIELD.fullmatch(name)] or named
    if not named:
        raise InputError(
            f"{block.file} has no column `action` or `action_0`. Name the action's columns with --action; "
            f"it has {_listed(block)}."
        )
    return _by_number(named)


def _fitting_notes(names: list[str], evidence: Evidence, hints: Hints) -> dict[str, str]:
    """The usual names come first, since the first column of a role is the one that counts."""
    notes = {
        name: role
        for name, role in notes_of(names).items()
        if (role == "level" and hints.has_levels) or evidence.fits(name, role)
    }
    for name in names:
        role = None if name in NOTE_OF else vocabulary.synonym_of(name)
        # There are several kinds of end. But beside `done`, `next_done` is the same flag a row earlier.
        is_spare = role in notes.values() and (role != "end" or name.startswith("next"))
        if role and not is_spare and evidence.fits(name, role):
            notes[name] = role
    return notes


def _usual_observation(
    block: Block, names: list[str], notes: dict[str, str], evidence: Evidence, hints: Hints
) -> tuple[list[str], list[str]]:
    """The columns that have no other use, and those that are left out on suspicion."""
    names = [name for name in names if not vocabulary.follows_the_action(name, block.columns)]
    unrecognised = [name for name in names if not has_role(name)]
    if hints.is_format_1:
        return unrecognised, []
    if hints.names_its_observation:
        return list(filter(OBSERVATION_ARRAY.fullmatch, names)), []

    def is_measurement(name: str) -> bool:
        role = NOTE_OF.get(name) or vocabulary.synonym_of(name)
        if vocabulary.REMARK.fullmatch(name):
            return evidence.holds_numbers(name)
        if role is None:
            return not (has_role(name) or vocabulary.is_bookkeeping(name))
        return name not in notes and role != "reward" and not evidence.fits(name, role)

    free = list(filter(is_measurement, names))
    clocks = {
        name for name in free if (vocabulary.may_be_a_clock(name) or UNNAMED.fullmatch(name)) and evidence.counts(name)
    }
    outcomes = {name for name in free if vocabulary.may_follow_the_action(name, block.columns)}
    usual = [name for name in free if name not in clocks and name not in outcomes]
    # An environment may really observe the time or a return, and then the widths show it.
    choices = [
        usual,
        [name for name in free if name not in outcomes],
        [name for name in usual if name not in NOTE_OF],
        unrecognised,
    ]
    chosen = next(filter(hints.fits_obs, choices), usual)
    left_out = (clocks | outcomes).difference(chosen)
    return chosen, [name for name in free if name in left_out]


def _check_named(block: Block, observed: list[str]) -> None:
    if unnamed := next(filter(UNNAMED.fullmatch, observed), None):
        raise InputError(
            f"{block.file}: column {unnamed.rpartition('_')[2]} has cells, but no name in the header. Name it, or pick "
            f"the observation's columns with --obs, where it is {block.spelled(unnamed)!r}."
        )


def to_follow(block: Block, earlier: Sequence[str], whose: str, *, is_action: bool) -> Sequence[str]:
    """The columns that were read `earlier`, if this table has them, so that their order in it cannot matter.

    Nothing, for the usual rule, where one of the two has no real names, or both are the same tree.
    """
    missing = [name for name in earlier if canonical_name(name) not in block.columns]
    if not missing:
        return earlier
    own = [name for name in block.columns if bool(ACTION.fullmatch(name)) == is_action]
    theirs = list(map(canonical_name, earlier))
    if all(map(NUMBERED.fullmatch, theirs)) or any(map(NUMBERED.fullmatch, own)):
        return ()
    if _keys([name for name in own if is_action or OBSERVATION_ARRAY.fullmatch(name)]) == _keys(theirs):
        return ()
    raise InputError(
        f"{block.file} has no column {missing[0]!r}, which {whose} has. It has {_listed(block)}. "
        "Give the columns the same names, or pick them with --obs and --action."
    )


def surplus(block: Block, later: Roles, first: Roles, *, has_named_action: bool) -> list[str]:
    """A later file's columns of numbers, which would have been used if it had come first."""
    known = {*first.ignored, *first.obs}
    numbered = [name for name in later.ignored if NUMBERED.fullmatch(name) and not has_named_action]
    evidence = Evidence(block)
    extra = (name for name in dict.fromkeys(numbered + later.passed_over) if name not in known)
    return [name for name in extra if evidence.holds_numbers(name)]


def _keys(names: list[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"_\d+$", "", stem(name)) for name in names))


def _picked(block: Block, names: Sequence[str], flag: str) -> list[str]:
    known = {stem(name): name for name in block.columns} | {name: name for name in block.columns}
    for name in names:
        if canonical_name(name) not in known:
            hint = did_you_mean(name, map(block.spelled, block.columns))
            raise InputError(f"{flag} names {name!r}, but {block.file} has {_listed(block)}.{hint}")
    return [known[canonical_name(name)] for name in names]


def _by_number(names: list[str]) -> list[str]:
    if not all(map(NUMBERED.fullmatch, names)):
        return names
    return sorted(names, key=_number_in)


def _number_in(name: str) -> int:
    return int(re.sub(r"\D", "", name) or -1)


def _listed(block: Block) -> str:
    return f"{list(map(block.spelled, block.columns))!r:.400}"
