"""The trainer's log-probabilities of given completions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from offbeat.language.causal_lm import CausalLM, Ids, padded
from offbeat.language.sampling_params import SamplingParams, unpacked

LOGITS_A_CHUNK = 1 << 22


class Scores(NamedTuple):
    """Each is (B, T), and 0 after a completion's end."""

    logp: Tensor
    entropy: Tensor
    """It carries no gradient."""
    mask: Tensor


def score_completions(
    causal_lm: CausalLM,
    prompts: Sequence[Ids],
    completions: Sequence[Ids],
    sampling: SamplingParams,
    kept: Sequence[np.ndarray] | None = None,
) -> Scores:
    """`kept` has, for each completion, the packed sets that its sampler drew each token from."""
    ids, mask = padded(completions, causal_lm.device)
    is_real = mask.bool()
    hidden, tokens = _predicting(causal_lm, prompts, completions, ids, mask)[is_real], ids[is_real]
    bits = None if kept is None else np.concatenate(kept)

    def chunk(states: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        logits = causal_lm.logits(states)
        log_probs = sampling.log_probs(logits, None if bits is None else unpacked(bits[rows], logits))
        finite = log_probs.detach().clamp(min=-1e4)
        return log_probs.gather(1, tokens[rows, None])[:, 0], -torch.linalg.vecdot(finite.exp(), finite)

    size = max(1, LOGITS_A_CHUNK // causal_lm.network.get_input_embeddings().num_embeddings)
    slices = [slice(first, first + size) for first in range(0, len(tokens), size)]
    # Where there are several, a chunk's logits are made again for the backward pass instead of being kept.
    recomputes = torch.is_grad_enabled() and len(slices) > 1
    parts = [
        checkpoint(chunk, hidden[rows], rows, use_reentrant=False) if recomputes else chunk(hidden[rows], rows)
        for rows in slices
    ]
    logp, entropy = (
        own.new_zeros(ids.shape).masked_scatter(is_real, own) for own in map(torch.cat, zip(*parts, strict=True))
    )
    return Scores(logp, entropy, is_real)


def _predicting(
    causal_lm: CausalLM, prompts: Sequence[Ids], completions: Sequence[Ids], ids: Tensor, mask: Tensor
) -> Tensor:
    """(B, T, width): entry t is the state that predicts token t. A prompt that rows share is read once."""
    numbers: dict[tuple[int, ...], int] = {}
    owners = torch.tensor([numbers.setdefault(tuple(own), len(numbers)) for own in prompts], device=causal_lm.device)
    fits_with_padding = causal_lm.positions is None or max(map(len, prompts)) + ids.shape[1] <= causal_lm.positions
    if len(numbers) < len(prompts) and causal_lm.has_differentiable_cache and fits_with_padding:
        last, past = causal_lm.start(list(numbers))
        if ids.shape[1] == 1:
            return last[owners, None]
        past.select(owners)
        # A row's last token predicts nothing, and masking it keeps its padding within the model's positions.
        return torch.cat([last[owners, None], causal_lm.extend(past, ids[:, :-1], mask[:, 1:])], dim=1)
    whole, _ = padded([[*a, *b[:-1]] for a, b in zip(prompts, completions, strict=True)], causal_lm.device)
    firsts = torch.tensor([len(own) - 1 for own in prompts], device=causal_lm.device)
    places = (firsts[:, None] + torch.arange(ids.shape[1], device=causal_lm.device)).clamp(max=whole.shape[1] - 1)
    return causal_lm.hidden(input_ids=whole).take_along_dim(places[..., None], dim=1)
