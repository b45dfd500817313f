"""What each trainer calls the fields. Where a dump has several, the earlier name wins."""

from collections.abc import Iterable

from offbeat.data.blocks import Block
from offbeat.errors import InputError, did_you_mean

DENSITIES = ("logdensity_train", "logdensity_sampler")
"""Of a control policy's actions. These may be positive, and the faults of tokens do not apply."""
SAMPLER = (
    "logp_sampler",
    DENSITIES[1],
    "rollout_log_probs",  # verl, slime
    "sampling_per_token_logps",  # TRL
    "vllm_logprobs",  # open-instruct
    "inference_logprobs",  # prime-rl
)
TRAINER = (
    "logp_train",
    DENSITIES[0],
    "old_log_probs",  # verl
    "old_per_token_logps",  # TRL
    "local_logprobs",  # open-instruct, whose old_logprob may be a copy of the sampler's
    "old_logprob",
    "trainer_logprobs",  # prime-rl
    "log_probs",  # slime
)
MASKS = ("mask", "response_mask", "response_masks", "completion_mask", "tool_mask", "loss_mask", "loss_masks")
"""All of these that are present apply together."""
STEP = ("step", "global_step", "training_step")
SEQUENCE = (
    *("sequence", "sequence_id", "sequence_index", "seq", "seq_id", "seq_idx", "sample", "sample_id"),
    *("sample_index", "completion_id", "request_id", "episode", "uid", "id"),
)
POSITION = ("position", "pos", "token_position", "token_index", "token_idx", "t")
TEXT = ("text", "completion", "response", "output", "token")

KNOWN = frozenset((*SAMPLER, *TRAINER, *MASKS, *STEP, *SEQUENCE, *POSITION, *TEXT))


class NoLogProbs(InputError):
    """The file has neither side's field, so it is some other kind of table."""


def first_of(names: Iterable[str], block: Block) -> str | None:
    return next((name for name in names if name in block.columns), None)


def sides_of(block: Block) -> tuple[str, str]:
    trainer, sampler = first_of(TRAINER, block), first_of(SAMPLER, block)
    if trainer and sampler:
        return trainer, sampler
    side, names = ("trainer", TRAINER) if sampler else ("sampler", SAMPLER)
    hint = did_you_mean(names[0], block.columns.keys() - {trainer, sampler}).replace("mean", "mean to use")
    raise (InputError if trainer or sampler else NoLogProbs)(
        f"{block.where(0)}: the field for the {side}'s log-probabilities is missing. Call it one of "
        f"{', '.join(names)}; the fields are {list(block.columns)!r:.300}.{hint} offbeat.Recorder saves both sides."
    )
