"""Generating completions: the sampling distribution, and the decoding loop.

A prompt is prefilled once for its whole group, and a sequence leaves the batch as soon as it ends.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from offbeat.errors import RunError
from offbeat.language.causal_lm import CausalLM, TokenIds

if TYPE_CHECKING:
    from offbeat.language.models import LanguageModel

INFERENCE_BATCH_SIZE = 32


@dataclass(frozen=True)
class SamplingParams:
    """How logits become the distribution that tokens are sampled from. The sampler and the trainer share it."""

    temperature: float = 1.0
    top_k: int = 0
    """0 means no limit."""
    top_p: float = 1.0

    @property
    def uses_top_k_or_p(self) -> bool:
        return self.top_k > 0 or self.top_p < 1

    def sampling_mask(self, logits: Tensor) -> Tensor | None:
        """(N, vocab): which tokens pass top-k, and then top-p among those. None if neither is in use."""
        if not self.uses_top_k_or_p:
            return None
        vocab_size = logits.shape[1]
        top_logits, top_tokens = (logits / self.temperature).topk(min(self.top_k or vocab_size, vocab_size), dim=1)
        probs = top_logits.softmax(dim=1)
        is_in_nucleus = (probs.cumsum(dim=1) - probs < self.top_p) | (self.top_p == 1)
        return torch.zeros_like(logits, dtype=torch.bool).scatter_(1, top_tokens, is_in_nucleus)

    def log_probs(self, logits: Tensor, sampling_mask: Tensor | None) -> Tensor:
        """(N, vocab): log_softmax(logits / temperature), over the tokens that the mask keeps."""
        if self.temperature != 1:
            logits = logits / self.temperature
        if sampling_mask is not None:
            logits = logits.masked_fill(~sampling_mask, -math.inf)
        return logits.log_softmax(dim=1)


class Decoder(Protocol):
    """A network that generates a token at a time. Its cache has `select(indices)`, to keep or repeat sequences."""

    device: torch.device

    def prefill(self, prompts: Sequence[TokenIds]) -> tuple[Tensor, Any]:
        """The (B, vocab) logits of the token after each prompt, and the key-value cache."""

    def decode(self, kv_cache: Any, tokens: Tensor) -> Tensor:
        """Append (B,) tokens to the cache, and return the (B, vocab) logits of the next ones."""


class Completion(NamedTuple):
    """The tokens that were generated for one prompt."""

    token_ids: list[int]
    """With the stop token, if one came."""
    logp_sampler: np.ndarray
    """Each token's log-probability under the distribution that it was sampled from."""
    sampling_mask: np.ndarray | None
    """Under top-k or top-p, each token's `SamplingParams.sampling_mask`, packed by `pack_mask`."""
    is_truncated: bool
    """Whether it reached `max_new_tokens` without a stop token."""


@torch.no_grad()
def sample(
    decoder: Decoder,
    prompts: Sequence[TokenIds],
    *,
    group_size: int,
    max_new_tokens: int,
    stop_token_ids: Sequence[int],
    sampling: SamplingParams,
    rng: np.random.Generator | np.ndarray | None,
) -> list[Completion]:
    """Sample `group_size` completions of the first prompt, then of the next. Without `rng`, decoding is greedy.

    `rng` may also be its draws: uniform numbers, (max_new_tokens, completions).
    """
    count, device = len(prompts) * group_size, decoder.device
    # Drawn ahead, so that no sequence depends on when another ended.
    draws = rng.random((max_new_tokens, count)) if isinstance(rng, np.random.Generator) else rng
    uniforms = None if draws is None else torch.from_numpy(draws).to(device)
    token_ids = np.zeros((count, max_new_tokens), np.int64)
    logp = np.zeros((count, max_new_tokens), np.float32)
    lengths = np.zeros(count, np.int64)
    packed_masks: list[list[np.ndarray]] = [[] for _ in range(count)]

    logits, kv_cache = decoder.prefill(prompts)
    active = np.arange(count)  # the sequences that have not ended
    cache_indices = torch.arange(len(prompts), device=device).repeat_interleave(group_size)  # of each active one
    logits = logits[cache_indices]

    for position in range(max_new_tokens):
        mask = sampling.sampling_mask(logits)
        log_probs = sampling.log_probs(logits, mask)
        if log_probs[:, 0].isnan().any():  # one bad logit spoils its whole row
            raise RunError("The sampler's logits are not finite. If training made them so, lower the learning rate.")
        tokens = log_probs.argmax(dim=1) if uniforms is None else _sample_tokens(log_probs, uniforms[position, active])

        token_ids[active, position] = tokens.cpu().numpy()
        logp[active, position] = log_probs.gather(1, tokens[:, None])[:, 0].cpu().numpy()
        lengths[active] = position + 1
        if mask is not None:
            for sequence, bits in zip(active, pack_mask(mask), strict=True):
                packed_masks[sequence].append(bits)

        unfinished = np.flatnonzero(~np.isin(token_ids[active, position], stop_token_ids))
        if not len(unfinished) or position + 1 == max_new_tokens:
            break
        if position == 0 or len(unfinished) < len(active):
            kv_cache.select(cache_indices[unfinished])
        active = active[unfinished]
        cache_indices = torch.arange(len(unfinished), device=device)
        logits = decoder.decode(kv_cache, tokens[unfinished])

    return [
        Completion(
            token_ids=token_ids[sequence, :length].tolist(),
            logp_sampler=logp[sequence, :length],
            sampling_mask=np.stack(packed_masks[sequence]) if packed_masks[sequence] else None,
            is_truncated=token_ids[sequence, length - 1] not in stop_token_ids,
        )
        for sequence, length in enumerate(lengths)
    ]


def generate(
    model: "LanguageModel",
    prompts: Sequence[TokenIds],
    max_new_tokens: int,
    sampling: SamplingParams,
    rng: np.random.Generator | None,
) -> list[Completion]:
    """One completion of each prompt by the model's float32 weights, for acting and evaluation. See `sample`."""
    batch_size = INFERENCE_BATCH_SIZE if model.supports_padding else 1
    causal_lm = CausalLM(model.network)
    completions = []
    for start in range(0, len(prompts), batch_size):
        completions += sample(
            causal_lm,
            prompts[start : start + batch_size],
            group_size=1,
            max_new_tokens=max_new_tokens,
            stop_token_ids=model.stop_token_ids,
            sampling=sampling,
            rng=rng,
        )
    return completions


def detokenise(model: "LanguageModel", completion: Completion) -> str:
    """The completion's text, without its stop token or any special token."""
    token_ids = completion.token_ids if completion.is_truncated else completion.token_ids[:-1]
    return model.tokenizer.decode(token_ids, skip_special_tokens=True)


def pack_mask(mask: Tensor) -> np.ndarray:
    """A (N, vocab) mask as bits, since one is stored for every token of a batch."""
    return np.packbits(mask.cpu().numpy(), axis=1)


def unpack_mask(bits: np.ndarray, logits: Tensor) -> Tensor:
    """The inverse of `pack_mask`, with the shape and device of `logits`."""
    return torch.from_numpy(np.unpackbits(bits, axis=1, count=logits.shape[1]).view(bool)).to(logits.device)


def _sample_tokens(log_probs: Tensor, uniforms: Tensor) -> Tensor:
    """(N,) tokens, by inverse transform sampling. In float32, the CDF would round a long tail away."""
    cdf = log_probs.exp().cumsum(dim=1, dtype=torch.float64)
    return torch.searchsorted(cdf, uniforms[:, None] * cdf[:, -1:], right=True)[:, 0]
