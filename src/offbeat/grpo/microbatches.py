"""Dividing a batch into forward passes."""

import itertools
from collections.abc import Iterable, Sequence

from offbeat.grpo.config import MemoryConfig
from offbeat.language.causal_lm import TokenIds
from offbeat.language.generation import Completion


def split_by_tokens(
    rows: Iterable[int], prompts: Sequence[TokenIds], completions: Sequence[Completion], config: MemoryConfig
) -> list[list[int]]:
    """Runs of the rows, each within the limits once padded to its longest prompt and completion.

    Rows with one prompt share its pass, so they stay together if they can. A row that is over the limit goes alone.
    """

    def fits(part: list[int]) -> bool:
        length = max(len(prompts[row]) for row in part) + max(len(completions[row].token_ids) for row in part)
        return len(part) * length <= config.microbatch_tokens and len(part) <= (config.microbatch or len(part))

    microbatches: list[list[int]] = []
    for _, same_prompt in itertools.groupby(rows, prompts.__getitem__):
        group = list(same_prompt)
        for part in [group] if fits(group) else ([row] for row in group):
            if microbatches and fits(microbatches[-1] + part):
                microbatches[-1] += part
            else:
                microbatches.append(part)
    return microbatches
