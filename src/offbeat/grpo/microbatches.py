"""Dividing a batch into forward passes."""

from collections.abc import Iterable, Sequence

from offbeat.grpo.config import MemoryConfig
from offbeat.language.causal_lm import TokenIds
from offbeat.language.generation import Completion


def split_by_tokens(
    rows: Iterable[int], prompts: Sequence[TokenIds], completions: Sequence[Completion], config: MemoryConfig
) -> list[list[int]]:
    """Runs of the rows, each within the limits once padded to its longest prompt and completion.

    The order is kept, so that a group shares its prompt's pass. A row that is over the limit alone goes alone.
    """
    microbatches: list[list[int]] = []
    longest_prompt = longest_completion = 0
    for row in rows:
        lengths = len(prompts[row]), len(completions[row].token_ids)
        longest_prompt, longest_completion = max(longest_prompt, lengths[0]), max(longest_completion, lengths[1])
        size = len(microbatches[-1]) + 1 if microbatches else 0
        fits = size * (longest_prompt + longest_completion) <= config.microbatch_tokens
        if fits and 0 < size <= (config.microbatch or size):
            microbatches[-1].append(row)
        else:
            microbatches.append([row])
            longest_prompt, longest_completion = lengths
    return microbatches
