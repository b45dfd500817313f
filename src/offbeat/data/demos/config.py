"""The settings for reading demonstrations."""

from dataclasses import dataclass
from typing import Literal

from offbeat.settings import Column, setting

Weighting = Literal["given", "uniform", "balanced", "return"]
ActionType = Literal["auto", "discrete", "continuous"]
EachRow = Literal["auto", "step", "episode"]


@dataclass(frozen=True, kw_only=True)
class TableConfig:
    """The settings for reading any table of examples."""

    action: tuple[Column, ...] = setting((), "the action's columns (default: action, or action_0, action_1, ...)")
    drop_bad_rows: bool = setting(False, "skip invalid rows instead of refusing the data")


@dataclass(frozen=True, kw_only=True)
class LogConfig(TableConfig):
    """The settings for reading the logs of a control task."""

    obs: tuple[Column, ...] = setting((), "the observation's columns, in order (default: all that have no other role)")
    clip_actions: bool = setting(False, "clip actions to the action space instead of refusing them")
    reward_column: Column | None = setting(None, "the reward's column, which is then not observed (default: reward)")
    probability_column: Column | None = setting(
        None, "the column of the logger's probability of its action (default: action_prob, log_prob or the like)"
    )
    episode_column: Column | None = setting(None, "the column that labels episodes (default: episode or the like)")
    terminated_column: Column | None = setting(None, "the flag of an episode's true end (default: terminated)")
    truncated_column: Column | None = setting(None, "the flag of an end at a time limit (default: truncated)")
    each_row: EachRow = setting("auto", "whether a row is one step of an episode, or a whole episode")
    decimal: Literal["auto", "point", "comma"] = setting("auto", "the decimal mark, where 1.234 is ambiguous")

    @property
    def columns_by_role(self) -> dict[str, Column]:
        """The single columns that the user has named."""
        named = {
            role: getattr(self, f"{role}_column")
            for role in ("reward", "probability", "episode", "terminated", "truncated")
        }
        return {role: name for role, name in named.items() if name is not None}


@dataclass(frozen=True, kw_only=True)
class DatasetConfig(TableConfig):
    """The data settings that behaviour cloning and supervised fine-tuning share."""

    seed: int = setting(0, "the seed of every random number generator", at_least=0, at_most=2**63 - 1)
    weights: Weighting = setting(
        "given", "loss weights: the weight column, uniform, balanced over levels and episodes, or by episode return"
    )
    validation: float = setting(
        0.1, "the fraction held out for validation, unless the data has a split", at_least=0, at_most=0.5
    )


@dataclass(frozen=True, kw_only=True)
class InferenceConfig(LogConfig):
    """The settings for reading logs whose spaces are inferred."""

    action_type: ActionType = setting("auto", "whether integer actions are discrete or continuous, without --env")


@dataclass(frozen=True, kw_only=True)
class InspectConfig(InferenceConfig):
    max_episode_steps: int | None = setting(
        None, "the time limit, or in a continuing log the steps in a return (default: by the data)", at_least=1
    )


@dataclass(frozen=True, kw_only=True)
class DemoConfig(DatasetConfig, InferenceConfig):
    """The data settings for cloning a control policy."""
