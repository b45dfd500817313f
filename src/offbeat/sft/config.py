"""The settings of supervised fine-tuning: behaviour cloning's, and a language model's."""

from dataclasses import dataclass

from offbeat.cloning.config import SupervisedConfig
from offbeat.data.demos.config import DatasetConfig
from offbeat.language.config import ModelConfig
from offbeat.settings import setting


@dataclass(frozen=True, kw_only=True)
class SFTConfig(ModelConfig, SupervisedConfig):
    """The settings of `offbeat clone --model`."""

    side: tuple[str, ...] | None = setting(
        None, "with --model, extra columns that the action head gets with the text (default: `facing`, if it is there)"
    )


@dataclass(frozen=True, kw_only=True)
class ExampleConfig(DatasetConfig):
    """The settings for reading the examples. `SFTConfig` comes later, as its defaults depend on their number."""

    side: tuple[str, ...] | None = None
    max_prompt_tokens: int | None = None
