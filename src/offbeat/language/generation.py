"""Generating completions: the sampling distribution, and the decoding loop.

A prompt that repeats is prefilled once, and a sequence leaves the batch as soon as it ends.
"""

import math
from collections.abc import Callable, Sequence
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

    @classmethod
    def of(cls, config: Any) -> "SamplingParams":
        """From the settings of the same names."""
        return cls(config.temperature, config.top_k, config.top_p)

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
    """The tokens that follow one prompt."""

    token_ids: list[int]
    """With the stop token, if one came."""
    logp_sampler: np.ndarray
    """Each sampled token's log-probability under the distribution that it was sampled from."""
    sampling_mask: np.ndarray | None
    """Under top-k or top-p, each sampled token's `SamplingParams.sampling_mask`, packed by `pack_mask`."""
    is_truncated: bool
    """Whether a limit on its length ended it."""
    is_sampled: np.ndarray | None = None
    """For each token, whether the model chose it, and not a tool or an environment. None if it chose all."""


Sampler = Callable[[Sequence[TokenIds], np.ndarray | None], list[Completion]]
"""Completes each prompt, given uniform numbers of shape (max_new_tokens, prompts), or None for greedy decoding."""


def non_finite_logits_error() -> RunError:
    return RunError("The sampler's logits are not finite. If training made them so, lower the learning rate.")


def index_distinct(prompts: Sequence[TokenIds], device: torch.device) -> tuple[list[tuple[int, ...]], Tensor]:
    """The distinct prompts, and each prompt's index among them."""
    positions: dict[tuple[int, ...], int] = {}
    indices = [positions.setdefault(tuple(prompt), len(positions)) for prompt in prompts]
    return list(positions), torch.tensor(indices, device=device)


@torch.no_grad()
def sample(
    decoder: Decoder,
    prompts: Sequence[TokenIds],
    *,
    max_new_tokens: int,
    stop_token_ids: Sequence[int],
    sampling: SamplingParams,
    rng: np.random.Generator | np.ndarray | None,
) -> list[Completion]:
    """Sample a completion of each prompt. Without `rng`, decoding is greedy.

    `rng` may also be its draws: uniform numbers, (max_new_tokens, completions).
    """
    count, device = len(prompts), decoder.device
    # Drawn ahead, so that no sequence depends on when another ended.
    draws = rng.random((max_new_tokens, count)) if isinstance(rng, np.random.Generator) else rng
    uniforms = None if draws is None else torch.from_numpy(draws).to(device)
    token_ids = np.zeros((count, max_new_tokens), np.int64)
    logp = np.zeros((count, max_new_tokens), np.float32)
    lengths = np.zeros(count, np.int64)
    packed_masks: list[list[np.ndarray]] = [[] for _ in range(count)]

    active = np.arange(count)  # the sequences that have not ended
    distinct, cache_indices = index_distinct(prompts, device)  # of each active one
    logits, kv_cache = decoder.prefill(distinct)
    logits = logits[cache_indices]

    for position in range(max_new_tokens):
        mask = sampling.sampling_mask(logits)
        log_probs = sampling.log_probs(logits, mask)
        if log_probs[:, 0].isnan().any():  # one bad logit spoils its whole row
            raise non_finite_logits_error()
        tokens = log_probs.argmax(dim=1) if uniforms is None else sample_tokens(log_probs, uniforms[position, active])

        token_ids[active, position] = tokens.cpu().numpy()
        logp[active, position] = log_probs.gather(1, tokens[:, None])[:, 0].cpu().numpy()
        lengths[active] = position + 1
        if mask is not None:
            for sequence, bits in zip(active, pack_mask(mask).cpu().numpy(), strict=True):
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
    rng: np.random.Generator | np.ndarray | None,
) -> list[Completion]:
    """One completion of each prompt by the model's own weights, for acting and evaluation. See `sample`."""
    batch_size = INFERENCE_BATCH_SIZE if model.supports_padding else 1
    causal_lm = CausalLM(model.network)
    completions = []
    for start in range(0, len(prompts), batch_size):
        completions += sample(
            causal_lm,
            prompts[start : start + batch_size],
            max_new_tokens=max_new_tokens,
            stop_token_ids=model.stop_token_ids,
            sampling=sampling,
            rng=rng[:, start : start + batch_size] if isinstance(rng, np.ndarray) else rng,
        )
    return completions


def detokenise(model: "LanguageModel", completion: Completion) -> str:
    """The completion's text, without its stop token or any special token."""
    token_ids = completion.token_ids if completion.is_truncated else completion.token_ids[:-1]
    return model.tokenizer.decode(token_ids, skip_special_tokens=True)


def pack_mask(mask: Tensor) -> Tensor:
    """A (N, vocab) mask as bits, in the order of `np.packbits`, since one is stored for every token of a batch."""
    bits = torch.nn.functional.pad(mask.to(torch.uint8), (0, -mask.shape[1] % 8)).unflatten(1, (-1, 8))
    shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=mask.device)
    return (bits << shifts).sum(dim=2, dtype=torch.uint8)


def unpack_mask(bits: np.ndarray, logits: Tensor) -> Tensor:
    """The inverse of `pack_mask`, with the shape and device of `logits`."""
    return torch.from_numpy(np.unpackbits(bits, axis=1, count=logits.shape[1]).view(bool)).to(logits.device)


def sample_tokens(log_probs: Tensor, uniforms: Tensor) -> Tensor:
    """(N,) tokens, by inverse transform sampling. In float32, the CDF would round a long tail away."""
    cdf = log_probs.exp().cumsum(dim=1, dtype=torch.float64)
    return torch.searchsorted(cdf, uniforms[:, None] * cdf[:, -1:], right=True)[:, 0]
