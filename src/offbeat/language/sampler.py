"""Sampling completions. A prompt is read once for its whole group, and a sequence that ends leaves the batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from offbeat.errors import RunError
from offbeat.language.causal_lm import Ids
from offbeat.language.sampling_params import SamplingParams, draw, packed


class Reader(Protocol):
    """A network that gives (B, vocabulary) logits, and a past whose `select(rows)` keeps those rows."""

    device: torch.device

    def first_logits(self, prompts: Sequence[Ids]) -> tuple[Tensor, Any]: ...

    def next_logits(self, past: Any, tokens: Tensor) -> Tensor: ...


class Completion(NamedTuple):
    ids: list[int]
    """With the stop token, if one came."""
    logp_sampler: np.ndarray
    """Of the law that each token was really drawn from."""
    kept: np.ndarray | None
    """Under top-k or top-p, the packed set that each was drawn from."""
    is_cut_off: bool


@torch.no_grad()
def sample(
    reader: Reader,
    prompts: Sequence[Ids],
    group_size: int,
    max_new_tokens: int,
    stop_ids: Sequence[int],
    sampling: SamplingParams,
    rng: np.random.Generator | None,
) -> list[Completion]:
    """`group_size` for the first prompt, then for the next. Without `rng`, it takes the likeliest tokens."""
    count, device = len(prompts) * group_size, reader.device
    # Drawn ahead, so that no sequence depends on when another ended.
    uniform = None if rng is None else torch.from_numpy(rng.random((max_new_tokens, count))).to(device)
    ids, logp = np.zeros((count, max_new_tokens), np.int64), np.zeros((count, max_new_tokens), np.float32)
    sets: list[list[np.ndarray]] = [[] for _ in range(count)]
    lengths, live = np.zeros(count, np.int64), np.arange(count)

    logits, past = reader.first_logits(prompts)
    rows = torch.arange(len(prompts), device=device).repeat_interleave(group_size)
    logits = logits[rows]
    for position in range(max_new_tokens):
        kept = sampling.kept(logits)
        log_probs = sampling.log_probs(logits, kept)
        if log_probs[:, 0].isnan().any():  # one bad logit spoils its whole row
            raise RunError("The sampler's logits are not finite. If training made them so, lower the learning rate.")
        tokens = log_probs.argmax(dim=1) if uniform is None else draw(log_probs, uniform[position, live])
        ids[live, position], lengths[live] = tokens.cpu().numpy(), position + 1
        logp[live, position] = log_probs.gather(1, tokens[:, None])[:, 0].cpu().numpy()
        for sequence, bits in zip(live, () if kept is None else packed(kept), strict=False):
            sets[sequence].append(bits)

        going = np.flatnonzero(~np.isin(ids[live, position], stop_ids))
        if not len(going) or position + 1 == max_new_tokens:
            break
        if not position or len(going) < len(live):
            past.select(rows[going])
        live, rows = live[going], torch.arange(len(going), device=device)
        logits = reader.next_logits(past, tokens[going])
    return [
        Completion(own[:n].tolist(), scores[:n], np.stack(bits) if bits else None, own[n - 1] not in stop_ids)
        for own, scores, bits, n in zip(ids, logp, sets, lengths, strict=True)
    ]
