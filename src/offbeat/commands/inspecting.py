"""Showing how data is read, without training."""

import contextlib
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offbeat import settings
from offbeat.data.demos.config import DemoConfig, InspectConfig
from offbeat.data.demos.formats.locating import locate_data
from offbeat.data.demos.inspection import Inspection, inspect_logs
from offbeat.data.demos.logs import as_logs
from offbeat.data.demos.reading import read_data
from offbeat.data.tables import peek_columns
from offbeat.errors import InputError, Notice
from offbeat.language.messages import content_text
from offbeat.language.prompts import Prompt, read_prompts
from offbeat.language.tables import prefix_errors


@dataclass(frozen=True)
class PromptInspection:
    """What `inspect` found in a table of prompts."""

    rows: int
    columns: list[str]
    """Those that reward functions can take."""
    user_texts: list[str]
    """Each prompt's text, or that of its last message from the user."""
    ground_truths: list[Any] | None


def inspect(*data: Any, **flags: Any) -> Inspection | PromptInspection:
    """Read logs as `clone`, `offline` and `estimate` would, or prompts as `tune` would, and say what was found.

    Args:
        data: files, folders of them, datasets, or mappings of arrays.
        flags: any flag of `offbeat inspect --help`, with underscores for dashes.
    """
    config = settings.parse_config(InspectConfig, flags)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Notice)
        locations = locate_data(data)
        if not config.action and len(locations) == 1 and _holds_prompts(locations[0]):
            return _inspect_prompts(read_prompts(locations[0]))
        demo_config = settings.resolve_config(DemoConfig, vars(config), {"validation": 0})
        reading = read_data(locations, demo_config, reads_outcomes=True, reads_probabilities=True)
        inspection = inspect_logs(reading, as_logs(reading, config, config.max_episode_steps), config)
    notices = dict.fromkeys(str(warning.message) for warning in caught if warning.category is Notice)
    return replace(inspection, warnings=[*notices, *inspection.warnings])


def _holds_prompts(location: Any) -> bool:
    if isinstance(location, Path) and location.is_file():
        with contextlib.suppress(InputError):  # reading it as logs will say what is wrong
            columns = set(peek_columns(location))
            return bool(columns & {"prompt", "messages"}) and not columns & {"action", "actions"}
    return False


def _inspect_prompts(prompts: list[Prompt]) -> PromptInspection:
    def user_text(prompt: Prompt) -> str:
        if isinstance(prompt.text, str):
            return prompt.text
        with prefix_errors(prompt.location):
            return next((content_text(message) for message in prompt.text[::-1] if message["role"] == "user"), "")

    truths = [prompt.ground_truth for prompt in prompts]
    has_truths = any(truth is not None for truth in truths)
    return PromptInspection(
        len(prompts), list(prompts[0].columns), list(map(user_text, prompts)), truths if has_truths else None
    )
