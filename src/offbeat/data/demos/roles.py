"""What each column of a table of demonstrations is for."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from offbeat.data.blocks import Block, canonical
from offbeat.errors import InputError, did_you_mean

_NOTES = {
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
_NOTE_OF = {name: role for role, names in _NOTES.items() for name in names}
_ACTION = re.compile(r"(actions?|acts)(_?\d+|\[\d+\]|[./].+)?")
_MASK = re.compile(r"action_masks?(_?\d+|\[\d+\])?")
_UNNAMED = re.compile(r"(obs|observations?|actions?|acts)(_?\d+|\[\d+\])?")
OBSERVATION_ARRAY = re.compile(r"(obs|observations?)([./].+)?")


@dataclass(frozen=True)
class Roles:
    obs: list[str]
    action: list[str]
    notes: dict[str, str]
    """For each recognised column: episode, level, split, weight, reward, step, start or end."""
    ignored: list[str]
    mask: list[str] = field(default_factory=list)


def has_role(name: str) -> bool:
    return name in _NOTE_OF or bool(_ACTION.fullmatch(name) or _MASK.fullmatch(name))


def notes_of(names: Collection[str]) -> dict[str, str]:
    return {name: _NOTE_OF[name] for name in names if name in _NOTE_OF}


def is_never_observed(name: str, others: Collection[str]) -> bool:
    """What came after the action would give it away in training, and be missing when the policy acts."""
    earlier = re.sub(r"^next[._/]|[._]next$", "", name)
    is_later = earlier != name and (earlier in others or has_role(earlier) or earlier.startswith(("obs", "state")))
    return is_later or bool(re.fullmatch(r"episode_returns|infos?([./].*)?", name))


def stem(name: str) -> str:
    """`obs/arm.angle` as `arm_angle`: the key in a tree of spaces that a column would belong to."""
    return re.sub(r"[./]", "_", re.sub(r"^(obs|observations?|actions?)[./_]", "", name))


def assign(block: Block, obs: Sequence[str], action: Sequence[str]) -> Roles:
    """`obs` and `action` are the columns to use, or empty for the usual rule."""
    names = list(block.columns)
    observed = _picked(block, obs, "--obs")
    acted = _picked(block, action, "--action") or _by_number([name for name in names if _ACTION.fullmatch(name)])
    if not acted:
        raise InputError(
            f"{block.file} has no column `action` or `action_0`. Name the action's columns with --action; "
            f"it has {_listed(block)}."
        )
    if twice := next((name for name in observed + acted if (observed + acted).count(name) > 1), None):
        raise InputError(f"The column {block.spelled(twice)!r} is used twice. Check --obs and --action.")
    rest = [name for name in names if name not in observed and name not in acted]
    notes = notes_of(rest)
    if not observed:
        observed = [name for name in rest if not has_role(name) and not is_never_observed(name, names)]
        if observed == sorted(observed) and all(map(_UNNAMED.fullmatch, observed)):
            observed = _by_number(observed)  # a writer that sorts keys puts obs_10 before obs_2
    if not observed:
        raise InputError(f"{block.file} has no column left for the observation: it has {_listed(block)}. Use --obs.")
    mask = sorted(filter(_MASK.fullmatch, rest), key=_number_in)
    return Roles(observed, acted, notes, [name for name in rest if name not in {*notes, *observed, *mask}], mask)


def to_follow(block: Block, earlier: Sequence[str], whose: str, *, is_action: bool) -> Sequence[str]:
    """The columns that were read `earlier`, if this table has them, so that their order in it cannot matter.

    Nothing, for the usual rule, where one of the two has no real names, or both are the same tree.
    """
    missing = [name for name in earlier if canonical(name) not in block.columns]
    if not missing:
        return earlier
    own = [name for name in block.columns if bool(_ACTION.fullmatch(name)) == is_action]
    theirs = list(map(canonical, earlier))
    if all(map(_UNNAMED.fullmatch, theirs)) or any(map(_UNNAMED.fullmatch, own)):
        return ()
    if _keys([name for name in own if is_action or OBSERVATION_ARRAY.fullmatch(name)]) == _keys(theirs):
        return ()
    raise InputError(
        f"{block.file} has no column {missing[0]!r}, which {whose} has. It has {_listed(block)}. "
        "Give the columns the same names, or pick them with --obs and --action."
    )


def surplus(own: Roles, first: Roles) -> list[str]:
    """Numbered columns that go beyond the first file's."""
    return [name for name in own.ignored if _UNNAMED.fullmatch(name) and name not in first.ignored]


def _keys(names: list[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"_\d+$", "", stem(name)) for name in names))


def _picked(block: Block, names: Sequence[str], flag: str) -> list[str]:
    known = {stem(name): name for name in block.columns} | {name: name for name in block.columns}
    for name in names:
        if canonical(name) not in known:
            hint = did_you_mean(name, map(block.spelled, block.columns))
            raise InputError(f"{flag} names {name!r}, but {block.file} has {_listed(block)}.{hint}")
    return [known[canonical(name)] for name in names]


def _by_number(names: list[str]) -> list[str]:
    if not all(map(_UNNAMED.fullmatch, names)):
        return names
    return sorted(names, key=_number_in)


def _number_in(name: str) -> int:
    return int(re.sub(r"\D", "", name) or -1)


def _listed(block: Block) -> str:
    return f"{list(map(block.spelled, block.columns))!r:.400}"
