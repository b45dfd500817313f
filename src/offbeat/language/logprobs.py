"""The trainer's forward pass: the per-token log-probabilities of given completions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from offbeat.language.causal_lm import CausalLM, TokenIds, pad
from offbeat.language.generation import SamplingParams, unpack_mask

LOGITS_PER_CHUNK = 1 << 22


class TokenLogprobs(NamedTuple):
    """A batch of completions, token by token. Each field is (B, T), and 0 after a completion's end."""

    logp: Tensor
    entropy: Tensor
    """It carries no gradient."""
    completion_mask: Tensor


def compute_logprobs(
    causal_lm: CausalLM,
    prompts: Sequence[TokenIds],
    completions: Sequence[TokenIds],
    sampling: SamplingParams,
    sampling_masks: Sequence[np.ndarray] | None = None,
) -> TokenLogprobs:
    """log pi(token | prompt, earlier tokens) for each token of each completion, at the sampling temperature.

    With each completion's `sampling_mask`, pi is renormalised over the tokens that the sampler could have drawn.
    """
    completion_ids, attention_mask = pad(completions, causal_lm.device)
    completion_mask = attention_mask.bool()
    hidden = _hidden_states(causal_lm, prompts, completions, completion_ids, attention_mask)[completion_mask]
    tokens = completion_ids[completion_mask]
    packed_masks = None if sampling_masks is None else np.concatenate(sampling_masks)

    def logp_and_entropy(chunk_hidden: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
        logits = causal_lm.logits(chunk_hidden)
        sampling_mask = None if packed_masks is None else unpack_mask(packed_masks[chunk], logits)
        log_probs = sampling.log_probs(logits, sampling_mask)
        finite = log_probs.detach().clamp(min=-1e4)
        return log_probs.gather(1, tokens[chunk, None])[:, 0], -torch.linalg.vecdot(finite.exp(), finite)

    chunk_size = max(1, LOGITS_PER_CHUNK // causal_lm.network.get_input_embeddings().num_embeddings)
    # With several chunks, the backward pass recomputes each one's logits, so that only one chunk's are ever held.
    uses_checkpointing = torch.is_grad_enabled() and len(tokens) > chunk_size
    logp_chunks, entropy_chunks = [], []
    for start in range(0, len(tokens), chunk_size):
        chunk = slice(start, start + chunk_size)
        if uses_checkpointing:
            logp, entropy = checkpoint(logp_and_entropy, hidden[chunk], chunk, use_reentrant=False)
        else:
            logp, entropy = logp_and_entropy(hidden[chunk], chunk)
        logp_chunks.append(logp)
        entropy_chunks.append(entropy)

    def to_padded(chunks: list[Tensor]) -> Tensor:
        values = torch.cat(chunks)
        return values.new_zeros(completion_ids.shape).masked_scatter(completion_mask, values)

    return TokenLogprobs(to_padded(logp_chunks), to_padded(entropy_chunks), completion_mask)


def _hidden_states(
    causal_lm: CausalLM,
    prompts: Sequence[TokenIds],
    completions: Sequence[TokenIds],
    completion_ids: Tensor,
    attention_mask: Tensor,
) -> Tensor:
    """(B, T, hidden): entry t predicts the completion's token t. A shared prompt is prefilled once, if it can be."""
    device, max_completion_length = causal_lm.device, completion_ids.shape[1]
    unique_prompts = {prompt: index for index, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    padded_length = max(map(len, prompts)) + max_completion_length
    fits_with_padding = causal_lm.max_length is None or padded_length <= causal_lm.max_length

    if len(unique_prompts) < len(prompts) and causal_lm.has_differentiable_cache and fits_with_padding:
        prompt_indices = torch.tensor([unique_prompts[tuple(prompt)] for prompt in prompts], device=device)
        last_hidden, kv_cache = causal_lm.prefill_hidden(list(unique_prompts))
        if max_completion_length == 1:
            return last_hidden[prompt_indices, None]
        kv_cache.select(prompt_indices)
        first = last_hidden[prompt_indices, None]
        # A completion's last token predicts nothing, and masking it keeps its padding within the model's positions.
        rest = causal_lm.extend_hidden(kv_cache, completion_ids[:, :-1], attention_mask[:, 1:])
        return torch.cat([first, rest], dim=1)

    sequences = [[*prompt, *completion[:-1]] for prompt, completion in zip(prompts, completions, strict=True)]
    input_ids, _ = pad(sequences, device)
    prompt_ends = torch.tensor([len(prompt) - 1 for prompt in prompts], device=device)
    positions = prompt_ends[:, None] + torch.arange(max_completion_length, device=device)
    positions = positions.clamp(max=input_ids.shape[1] - 1)
    return causal_lm.hidden_states(input_ids).take_along_dim(positions[..., None], dim=1)
