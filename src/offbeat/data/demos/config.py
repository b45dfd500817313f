"""How demonstrations are read."""

from dataclasses import dataclass
from typing import Literal

from offbeat.settings import setting

Weighting = Literal["given", "uniform", "balanced", "return"]
ActionType = Literal["auto", "discrete", "continuous"]
EachRow = Literal["auto", "step", "episode"]


@dataclass(frozen=True, kw_only=True)
class DatasetConfig:
    seed: int = setting(0, "drives every random stream", at_least=0, at_most=2**63 - 1)
    action: tuple[str, ...] = setting((), "the action's columns (default: action, or action_0, action_1, ...)")
    drop_bad_rows: bool = setting(False, "leave out rows that would be refused")
    weights: Weighting = setting("given", "a weight column, all alike, by level and episode, or by episode return")
    validation: float = setting(0.1, "share to hold out, unless the data has a split", at_least=0, at_most=0.5)


@dataclass(frozen=True, kw_only=True)
class DemoConfig(DatasetConfig):
    obs: tuple[str, ...] = setting((), "the observation's columns, in order (default: all that have no other role)")
    clip_actions: bool = setting(False, "move actions that are outside the space to its edge")
    reward_column: str | None = setting(None, "the reward's column, which is then not observed (default: reward)")
    action_type: ActionType = setting("auto", "whether whole-numbered actions are choices or amounts, without --env")
    each_row: EachRow = setting("auto", "whether a row is one step, or holds an episode's steps as lists")
    decimal: Literal["auto", "point", "comma"] = setting("auto", "the decimal mark, where 1.234 could be either")
