"""The settings of supervised fine-tuning: behaviour cloning's, and a language model's."""

from dataclasses import dataclass

from offbeat.cloning.config import SupervisedConfig
from offbeat.data.demos.config import DatasetConfig
from offbeat.language.config import ModelConfig
from offbeat.settings import setting


@dataclass(frozen=True, kw_only=True)
class SFTConfig(ModelConfig, SupervisedConfig):
    side: tuple[str, ...] | None = setting(
        None, "with --model, columns that the action head reads beside the text (default: `facing`, if it is there)"
    )


@dataclass(frozen=True, kw_only=True)
class ExampleConfig(DatasetConfig):
    """The settings that reading the examples needs. The automatic ones depend on how many are read."""

    side: tuple[str, ...] | None = None
    max_prompt_tokens: int | None = None
