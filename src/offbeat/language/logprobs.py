"""The trainer's forward pass: the per-token log-probabilities of given completions."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from offbeat.language.causal_lm import CausalLM, TokenIds, pad
from offbeat.language.generation import Completion, SamplingParams, index_distinct, unpack_mask

LOGITS_PER_CHUNK = 1 << 22
# Smaller chunks would leave a GPU waiting for its kernels' launches.
LOGITS_PER_GPU_CHUNK = 1 << 26


class TokenLogprobs(NamedTuple):
    """A batch of completions' sampled tokens. Each field is (B, T), and 0 after a completion's last."""

    logp: Tensor
    entropy: Tensor
    """It carries no gradient."""
    completion_mask: Tensor
    teacher_kl: Tensor
    """KL(model || teacher) over the whole vocabulary, at each token's position. All 0 without a teacher."""


def compute_logprobs(
    causal_lm: CausalLM,
    prompts: Sequence[TokenIds],
    completions: Sequence[TokenIds],
    sampling: SamplingParams,
    sampling_masks: Sequence[np.ndarray] | None = None,
    *,
    is_sampled: Sequence[np.ndarray] | None = None,
    teacher: CausalLM | None = None,
) -> TokenLogprobs:
    """log pi(token | prompt, earlier tokens) for each token of each completion, at the sampling temperature.

    With each completion's `sampling_mask`, pi is renormalised over the tokens that the sampler could have drawn.
    Tokens that `is_sampled` does not flag are only context, and the results close up without them.
    """
    device = causal_lm.device
    completion_ids, attention_mask = pad(completions, device)
    is_scored = completion_mask = attention_mask.bool()
    if is_sampled is not None:
        is_scored = is_scored.masked_scatter(is_scored, torch.from_numpy(np.concatenate(is_sampled)).to(device))
        counts = is_scored.sum(dim=1)
        completion_mask = torch.arange(int(counts.max()), device=device) < counts[:, None]

    hidden = _hidden_states(causal_lm, prompts, completions, completion_ids, attention_mask)[is_scored]
    tokens, teacher_hidden = completion_ids[is_scored], hidden
    if teacher is not None:
        # The student may draw an id from padding that the teacher's vocabulary lacks.
        last_id = teacher.network.get_input_embeddings().num_embeddings - 1
        known = [[min(token, last_id) for token in completion] for completion in completions]
        with torch.no_grad():
            teacher_hidden = _hidden_states(teacher, prompts, known, *pad(known, device))[is_scored]
    packed_masks = None if sampling_masks is None else np.concatenate(sampling_masks)

    def score(chunk_hidden: Tensor, chunk: slice) -> tuple[Tensor, Tensor, Tensor]:
        logits = causal_lm.logits(chunk_hidden)
        sampling_mask = None if packed_masks is None else unpack_mask(packed_masks[chunk], logits)
        log_probs = sampling.log_probs(logits, sampling_mask)
        finite = log_probs.detach().clamp(min=-1e4)
        logp, entropy = log_probs.gather(1, tokens[chunk, None])[:, 0], -torch.linalg.vecdot(finite.exp(), finite)
        if teacher is None:
            return logp, entropy, torch.zeros_like(entropy)
        return logp, entropy, _reverse_kl(logits, teacher.logits(teacher_hidden[chunk]), sampling)

    logits_per_chunk = LOGITS_PER_CHUNK if device.type == "cpu" else LOGITS_PER_GPU_CHUNK
    chunk_size = max(1, logits_per_chunk // causal_lm.network.get_input_embeddings().num_embeddings)
    # With several chunks, the backward pass recomputes each one's logits, so that only one chunk's are ever held.
    uses_checkpointing = torch.is_grad_enabled() and len(tokens) > chunk_size
    score_chunk = partial(checkpoint, score, use_reentrant=False) if uses_checkpointing else score
    chunks = [slice(start, start + chunk_size) for start in range(0, len(tokens), chunk_size)]
    scores = [score_chunk(hidden[chunk], chunk) for chunk in chunks]

    logp, entropy, teacher_kl = (
        values.new_zeros(completion_mask.shape).masked_scatter(completion_mask, values)
        for values in map(torch.cat, zip(*scores, strict=True))
    )
    return TokenLogprobs(logp, entropy, completion_mask, teacher_kl)


def score_completions(
    causal_lm: CausalLM,
    prompts: Sequence[TokenIds],
    completions: Sequence[Completion],
    sampling: SamplingParams,
    teacher: CausalLM | None = None,
) -> TokenLogprobs:
    """`compute_logprobs` of a sampler's completions, with their masks."""
    masks = [completion.sampling_mask for completion in completions if completion.sampling_mask is not None]
    is_sampled = [completion.is_sampled for completion in completions if completion.is_sampled is not None]
    token_ids = [completion.token_ids for completion in completions]
    return compute_logprobs(
        causal_lm, prompts, token_ids, sampling, masks or None, is_sampled=is_sampled or None, teacher=teacher
    )


def _reverse_kl(logits: Tensor, teacher_logits: Tensor, sampling: SamplingParams) -> Tensor:
    """(N,). Models of one family may pad their vocabularies to different sizes, and the padding is left out."""
    size = min(logits.shape[1], teacher_logits.shape[1])
    student, teacher = (sampling.log_probs(side[:, :size], None).clamp(min=-1e4) for side in (logits, teacher_logits))
    return torch.linalg.vecdot(student.exp(), student - teacher)


def _hidden_states(
    causal_lm: CausalLM,
    prompts: Sequence[TokenIds],
    completions: Sequence[TokenIds],
    completion_ids: Tensor,
    attention_mask: Tensor,
) -> Tensor:
    """(B, T, hidden): entry t predicts the completion's token t. A shared prompt is prefilled once, if it can be."""
    device, max_completion_length = causal_lm.device, completion_ids.shape[1]
    unique_prompts, prompt_indices = index_distinct(prompts, device)
    padded_length = max(map(len, prompts)) + max_completion_length
    fits_with_padding = causal_lm.max_length is None or padded_length <= causal_lm.max_length

    if len(unique_prompts) < len(prompts) and causal_lm.has_differentiable_cache and fits_with_padding:
        last_hidden, kv_cache = causal_lm.prefill_hidden(unique_prompts)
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
