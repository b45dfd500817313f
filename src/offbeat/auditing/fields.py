"""The fields of a dump: what each trainer calls them, and how callers' tensors become their values.

Where a dump has several names for one field, the name that is listed first wins.
"""

from collections.abc import Iterable
from typing import Any

import array_api_compat
import numpy as np

from offbeat.data.blocks import Block
from offbeat.errors import InputError, did_you_mean

DENSITIES = ("logdensity_train", "logdensity_sampler")
"""Log-densities of a control policy's actions. They may be positive, and the tests for token bugs do not apply."""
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
"""A token counts only if every mask that is present keeps it."""
STEP = ("step", "global_step", "training_step")
SEQUENCE = (
    *("sequence", "sequence_id", "sequence_index", "seq", "seq_id", "seq_idx", "sample", "sample_id"),
    *("sample_index", "completion_id", "request_id", "episode", "uid", "id"),
)
POSITION = ("position", "pos", "token_position", "token_index", "token_idx", "t")
TEXT = ("text", "completion", "response", "output", "token")

TOKENS = ("tokens", "token_ids", "token_id", "completion_ids", "completion_tokens", "response_tokens", "responses")
PROMPT = ("prompt_tokens", "prompt_ids", "prompt_token_ids", "prompts")
WORKER = ("worker", "worker_id", "engine_id", "replica", "rank")
TURN = ("turn", "turn_id", "turn_index")
VERSION = ("version", "weight_version", "sampler_version", "policy_version")
PACKING = ("lengths", "cu_seqlens")

OPTIONAL = frozenset((*TOKENS, *PROMPT, "prompt_mask", "prompt_lengths", *WORKER, *TURN, *VERSION, *PACKING))
"""A dump is read without one of these if it does not fit."""
KNOWN = frozenset((*SAMPLER, *TRAINER, *MASKS, *STEP, *SEQUENCE, *POSITION, *TEXT, *OPTIONAL))


class NoLogProbsError(InputError):
    """The file has neither side's field, so it is some other kind of table."""


def find_field(names: Iterable[str], block: Block) -> str | None:
    """The first of `names` that is a column of `block`."""
    return next((name for name in names if name in block.columns), None)


def logprob_fields(block: Block) -> tuple[str, str]:
    """The names of the trainer's and the sampler's columns. Raises InputError if either is missing."""
    trainer, sampler = find_field(TRAINER, block), find_field(SAMPLER, block)
    if trainer and sampler:
        return trainer, sampler

    side, names = ("trainer", TRAINER) if sampler else ("sampler", SAMPLER)
    hint = did_you_mean(names[0], block.columns.keys() - {trainer, sampler}).replace("mean", "mean to use")
    error_type = InputError if trainer or sampler else NoLogProbsError
    raise error_type(
        f"{block.where(0)}: the field for the {side}'s log-probabilities is missing. Call it one of "
        f"{', '.join(names)}; the fields are {list(block.columns)!r:.300}.{hint} offbeat.Recorder saves both sides."
    )


def to_sequences(name: str, values: Any) -> np.ndarray | list[np.ndarray]:
    """Convert a field of any library, device and dtype to a float64 (N, T) array, or to a list of N 1-D arrays.

    A 1-D input is a single sequence.
    """
    if is_list_of_sequences(values):
        sequences = [_to_float64(name, sequence) for sequence in values]
        if any(sequence.ndim != 1 for sequence in sequences):
            raise InputError(f"{name} must be (sequences, tokens), or a list with a row of numbers for each sequence.")
        return sequences
    array = _to_float64(name, values)
    if array.ndim > 2:
        raise InputError(f"{name} has shape {array.shape}, but must be (sequences, tokens): the sampled tokens' alone.")
    return np.atleast_2d(array)


def to_labels(name: str, values: Any, count: int) -> list[Any]:
    """A number or a text for each of `count` sequences, from one for all or one for each."""
    values = values.tolist() if hasattr(values, "tolist") else values
    labels: list[Any] = list(values) if isinstance(values, list | tuple | range) else [values] * count
    labels = [label.item() if getattr(label, "ndim", None) == 0 else label for label in labels]
    if len(labels) not in (1, count):
        raise InputError(f"{name} has {len(labels)} entries, but there are {count} sequences.")
    if not all(label is None or isinstance(label, str | int | float) for label in labels):
        raise InputError(f"{name} must be one number or text for the batch, or one for each sequence.")
    return labels if len(labels) == count else labels * count


def is_list_of_sequences(values: Any) -> bool:
    """Whether `values` is a list, tuple or object array of sequences, whose lengths may differ."""
    if not (isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)):
        return False
    return len(values) > 0 and (isinstance(values[0], list | tuple) or getattr(values[0], "ndim", 0) > 0)


def _to_float64(name: str, values: Any) -> np.ndarray:
    if array_api_compat.is_torch_array(values):
        values = values.detach().cpu().double()  # NumPy has no bfloat16
    try:
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}.") from error
