"""Which of a run's prompts are trained on, and which are held out."""

import hashlib
import json
from collections.abc import Sequence

from offbeat.data.demos.episodes import SPLITS, TRAIN, VALIDATION
from offbeat.errors import InputError
from offbeat.grpo.config import GRPOConfig
from offbeat.language.prompts import Prompt
from offbeat.seeds import Stream, generator


def split(
    prompts: list[Prompt], held_out: list[Prompt] | None, config: GRPOConfig
) -> tuple[list[Prompt], list[Prompt]]:
    """Those to train on, and those to evaluate on. Copies of one prompt stay on one side."""
    parts = [_part(prompt) for prompt in prompts]
    train, given = ([own for own, part in zip(prompts, parts, strict=True) if part == n] for n in (TRAIN, VALIDATION))
    if not train:
        raise InputError(f"{prompts[0].where}: no prompt has the split 'train'.")
    if held_out or given or not config.eval_episodes:
        return train, (held_out or given)[: config.eval_episodes]
    distinct = list(dict.fromkeys(prompt.ids for prompt in train))
    count = min(config.eval_episodes, int(config.validation * len(distinct)))
    chosen = {distinct[index] for index in generator(config.seed, Stream.SPLIT).permutation(len(distinct))[:count]}
    return [own for own in train if own.ids not in chosen], list(
        {own.ids: own for own in train if own.ids in chosen}.values()
    )


def fingerprint(prompts: Sequence[Prompt]) -> str:
    return hashlib.sha256(json.dumps([prompt.ids for prompt in prompts]).encode()).hexdigest()


def _part(prompt: Prompt) -> int:
    label = next((cell for key, cell in prompt.columns.items() if key.strip().lower() == "split"), None)
    part = SPLITS.get(str(label or "train").strip().lower())
    if part is None:
        raise InputError(f"{prompt.where}: column 'split' holds {label!r}, not train, validation or test.")
    return part
