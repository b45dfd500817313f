"""A run's tables of prompts: reading them, holding some out, and keeping the copies that it resumes from."""

import itertools
import json
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from offbeat import storage
from offbeat.data.demos.dataset import TRAIN, VALIDATION
from offbeat.data.demos.episodes import SPLITS
from offbeat.errors import InputError
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.turns import as_messages
from offbeat.language.datasets import is_dataset_name
from offbeat.language.models import LanguageModel
from offbeat.language.prompts import Prompt, read_prompts, tokenise_prompts
from offbeat.seeds import Stream, generator
from offbeat.training.method import BuildRequest

HELD_OUT_FILE = "held_out.jsonl"
"""A run's copy of its held-out prompts, among its inputs."""

PromptTables = Mapping[str, list[Prompt]]
"""`prompts` and `eval_prompts`, if there are any."""


def read_tables(request: BuildRequest) -> PromptTables:
    """A resumed run reads the copy that it kept of any table that was not a file."""
    tables = {}
    for name in ("prompts", "eval_prompts"):
        source = request.inputs.get(name)
        copy = request.resumed and request.resumed.inputs / f"{name}.jsonl"
        if copy and copy.exists():
            tables[name] = read_prompts(copy)
        elif source is not None:
            tables[name] = read_prompts(
                source, name, request.settings.get("prompt_column"), is_held_out=name == "eval_prompts"
            )
    return tables


def is_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and not is_dataset_name(source)


def prompts_of_env(count: int) -> list[Prompt]:
    """Empty prompts, for an environment whose first observation is all there is."""
    return [Prompt([], {}, "The environment's first observation")] * count


def tokenise(model: LanguageModel, prompts: Sequence[Prompt], config: GRPOConfig, *, has_turns: bool) -> list[Prompt]:
    """The prompts with their `token_ids`. Where there are turns, plain text too goes through the chat template."""
    conversations = prompts
    if has_turns:
        conversations = [replace(x, text=as_messages(x) or [{"role": "user", "content": ""}]) for x in prompts]
    tokenised = tokenise_prompts(model, conversations, config.max_new_tokens, config.max_prompt_tokens)
    return [replace(prompt, token_ids=other.token_ids) for prompt, other in zip(prompts, tokenised, strict=True)]


def split_prompts(
    prompts: list[Prompt], eval_prompts: list[Prompt] | None, config: GRPOConfig, *, has_env: bool
) -> tuple[list[Prompt], list[Prompt]]:
    """The prompts to train on, and those to evaluate on.

    The latter are `eval_prompts`, or else the table's validation split, or else a random share of the distinct prompts.
    """
    train = [prompt for prompt in prompts if _parse_split(prompt) == TRAIN]
    if not train:
        raise InputError(f"{prompts[0].location}: no prompt has the split 'train'.")
    held_out = eval_prompts or [prompt for prompt in prompts if _parse_split(prompt) == VALIDATION]
    if held_out or not config.eval_episodes:
        return train, held_out[: config.eval_episodes]

    def identity(prompt: Prompt) -> Hashable:
        """Duplicates of a prompt stay on one side. An environment's task may be in the other columns."""
        return (prompt.token_ids, repr(prompt.columns)) if has_env else prompt.token_ids

    distinct = list(dict.fromkeys(map(identity, train)))
    count = min(config.eval_episodes, int(config.validation * len(distinct)))
    if has_env and config.validation and not count:  # its held-out seeds serve instead
        return train, list(itertools.islice(itertools.cycle(train), config.eval_episodes))
    permutation = generator(config.seed, Stream.SPLIT).permutation(len(distinct))
    chosen = {distinct[index] for index in permutation[:count]}
    held_out_by_identity = {identity(prompt): prompt for prompt in train if identity(prompt) in chosen}
    return [prompt for prompt in train if identity(prompt) not in chosen], list(held_out_by_identity.values())


def _parse_split(prompt: Prompt) -> int:
    """The split that the prompt's `split` column names. Without one, it is for training."""
    label = next((cell for name, cell in prompt.columns.items() if name.strip().lower() == "split"), None)
    split = SPLITS.get(str(label or "train").strip().lower())
    if split is None:
        raise InputError(f"{prompt.location}: column 'split' holds {label!r}, not train, validation or test.")
    return split


def write_once(prompts: Sequence[Prompt], path: Path) -> None:
    """Write the prompts as JSON Lines, unless the file is there from before a resume."""
    if path.exists():
        return
    with storage.writing(path):
        path.parent.mkdir(exist_ok=True)
    lines = (json.dumps({**prompt.columns, "prompt": prompt.text}, default=str) + "\n" for prompt in prompts)
    storage.write_atomically(path, "".join(lines).encode())
