"""Checks, before a model is used, that padding and the key-value cache leave its log-probabilities unchanged.

The reference is always transformers' forward pass over one sequence, with no padding and no cache. A check returns
its failure in words, or None if the model passes.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from offbeat.errors import InputError
from offbeat.language.causal_lm import CausalLM, pad
from offbeat.language.generation import Decoder
from offbeat.policies.torch_utils import swapped_parameters

if TYPE_CHECKING:
    from offbeat.language.models import LanguageModel

_LONG_PROMPT_LENGTH = 9
_SHORT_PROMPT_LENGTH = 2
_COMPLETION_LENGTH = 3
_ADAPTER_NOISE = 0.05
# As a share of the logits' standard deviation. Rounding gives about 1e-6, or 1e-3 where a GPU uses TF32.
_CPU_TOLERANCE = 1e-3
_GPU_TOLERANCE = 2e-2
_BFLOAT16_TOLERANCE = 0.15

LogitsPair = tuple[Tensor, Tensor]
"""The logits under test and the reference's, both (tokens, vocab)."""


def check_batched_sampling(model: "LanguageModel") -> None:
    """Refuse a model that cannot be sampled in padded batches, with a cache."""
    if not model.supports_padding:
        failure = sampling_failure(model) or "padding changes its log-probabilities"
        raise unsupported_model_error(model, "sample from", failure)


def sampling_failure(model: "LanguageModel", *, with_padding: bool = True) -> str | None:
    """Check prefill and decoding with the model's own weights."""
    with _nonzero_adapter(model):
        return _compare(model, lambda: _decoding_logits(model, CausalLM(model.network), with_padding))


def decoder_failure(model: "LanguageModel", decoder: Decoder, *, must_match: bool) -> str | None:
    """Check prefill and decoding with a sampler's copy of the model. Unless it `must_match`, it only has to run."""
    return _compare(model, lambda: _decoding_logits(model, decoder, with_padding=True), must_match=must_match)


def make_checked_causal_lm(model: "LanguageModel", **options: bool) -> CausalLM:
    """Wrap the model for `compute_logprobs`, or refuse it. A prompt's cache is shared only if that changes nothing."""
    with _nonzero_adapter(model):
        if failure := _compare(model, lambda: _uncached_logits(model)):
            raise unsupported_model_error(model, "score tokens with", failure)
        causal_lm = CausalLM(model.network, **options)
        if causal_lm.has_differentiable_cache and _compare(model, lambda: _shared_cache_logits(model)):
            causal_lm.has_differentiable_cache = False
    return causal_lm


def describe_failure(error: Exception) -> str:
    """Put what the model raised into words. Running out of memory is not the model's failure, and is raised again."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        raise error
    return f"on a short test batch it raises {type(error).__name__} ({error!s:.200})"


def unsupported_model_error(model: "LanguageModel", action: str, failure: str) -> InputError:
    return InputError(
        f"offbeat cannot {action} {model.spec.name}, a {type(model.network).__name__}: {failure}. "
        "Use a causal language model of another architecture."
    )


@torch.no_grad()
def _compare(
    model: "LanguageModel", compute_logits: Callable[[], LogitsPair], *, must_match: bool = True
) -> str | None:
    try:
        logits, reference = compute_logits()
        errors = logits.log_softmax(dim=1) - reference.log_softmax(dim=1)
    except Exception as error:  # an architecture that keeps its state in an unusual way can raise anything
        return describe_failure(error)

    is_finite = reference.isfinite()  # some models rule tokens out, and sampling itself reports a NaN
    errors = errors.where(is_finite, 0).abs()
    logits_std = reference.where(is_finite, 0).clamp(min=-1e3).std(dim=1)
    tolerance = _CPU_TOLERANCE if model.device.type == "cpu" else _GPU_TOLERANCE
    tolerance = _BFLOAT16_TOLERANCE if model.spec.precision == "bf16" else tolerance
    if must_match and not (errors.mean(dim=1) <= tolerance * logits_std + 1e-6).all():
        return (
            f"on a short test batch its log-probabilities are up to {errors.max():.2g} from those of each sequence "
            "alone"
        )
    return None


def _decoding_logits(model: "LanguageModel", decoder: Decoder, with_padding: bool) -> LogitsPair:
    """Decode as `sample` does: two prompts are prefilled and expanded to three sequences, and the first ends early."""
    prompts, completions = _test_batch(model, with_padding)
    tokens = torch.tensor(completions, device=decoder.device)
    cache_indices = torch.tensor([1, 0, 1], device=decoder.device)

    prefill_logits, kv_cache = decoder.prefill([prompts[1], prompts[0]])
    logits = [prefill_logits[cache_indices]]
    kv_cache.select(cache_indices)
    logits.append(decoder.decode(kv_cache, tokens[:, 0]))
    kv_cache.select(torch.tensor([1, 2], device=decoder.device))
    logits += [decoder.decode(kv_cache, tokens[1:, position]) for position in range(1, _COMPLETION_LENGTH)]

    reference = _reference_logits(model, prompts, completions)
    expected = [reference[:, 0], reference[:, 1], *reference[1:, 2:].unbind(dim=1)]
    return torch.cat(logits), torch.cat(expected)


def _uncached_logits(model: "LanguageModel") -> LogitsPair:
    """A forward pass with padding on the right and no mask, which changes nothing only if the model is causal."""
    prompts, completions = _test_batch(model, with_padding=True)
    causal_lm = CausalLM(model.network)
    input_ids, _ = pad([prompts[0] + completions[0], prompts[1] + completions[1]], model.device)
    hidden = causal_lm.hidden_states(input_ids)[0, _SHORT_PROMPT_LENGTH - 1 : _SHORT_PROMPT_LENGTH + _COMPLETION_LENGTH]
    return causal_lm.logits(hidden), _reference_logits(model, prompts[:1], completions[:1])[0]


def _shared_cache_logits(model: "LanguageModel") -> LogitsPair:
    """A forward pass over whole completions, two of which continue from one prompt's cache."""
    prompts, completions = _test_batch(model, with_padding=True)
    causal_lm = CausalLM(model.network)
    _, kv_cache = causal_lm.prefill_hidden(prompts[:2])
    kv_cache.select(torch.tensor([0, 1, 0], device=model.device))
    hidden = causal_lm.extend_hidden(kv_cache, *pad(completions, model.device))
    reference = _reference_logits(model, prompts, completions)[:, 1:]
    return causal_lm.logits(hidden.flatten(0, 1)), reference.flatten(0, 1)


def _test_batch(model: "LanguageModel", with_padding: bool) -> tuple[list[list[int]], list[list[int]]]:
    """Three random prompts, of which the first and the last are the same, and a completion for each."""
    special_ids = set(model.tokenizer.all_special_ids)
    ordinary_ids = torch.tensor([token for token in range(min(model.vocab_size, 1000)) if token not in special_ids])
    generator = torch.Generator().manual_seed(0)

    def random_tokens(count: int) -> list[int]:
        return ordinary_ids[torch.randint(len(ordinary_ids), (count,), generator=generator)].tolist()

    long_length = _LONG_PROMPT_LENGTH
    if model.max_length is not None:
        long_length = min(long_length, model.max_length - _COMPLETION_LENGTH)
    shared_prompt = random_tokens(_SHORT_PROMPT_LENGTH if with_padding else long_length)
    prompts = [shared_prompt, random_tokens(long_length), shared_prompt]
    return prompts, [random_tokens(_COMPLETION_LENGTH) for _ in prompts]


def _reference_logits(model: "LanguageModel", prompts: Sequence[list[int]], completions: Sequence[list[int]]) -> Tensor:
    """(B, 1 + T, vocab): the logits after each prompt, and after each token of its completion."""
    logits = []
    for prompt, completion in zip(prompts, completions, strict=True):
        input_ids = torch.tensor([prompt + completion], device=model.device)
        logits.append(model.network(input_ids=input_ids, use_cache=False).logits[0, len(prompt) - 1 :])
    return torch.stack(logits).float()


def _nonzero_adapter(model: "LanguageModel") -> contextlib.AbstractContextManager[Any]:
    """Fill a new adapter's zero matrices with noise for a while. Zeros would hide a code path that skips it."""
    generator = torch.Generator().manual_seed(0)
    parameters = model.trainable_parameters()
    zeros = {name: matrix for name, matrix in parameters.items() if ".lora_B." in name and not matrix.any()}
    noise = {
        name: _ADAPTER_NOISE * torch.randn(matrix.shape, generator=generator) / matrix.shape[1] ** 0.5
        for name, matrix in zeros.items()
    }
    return swapped_parameters(zeros, noise)
