"""Checking, before a model is used, that batching and caching leave its log-probabilities as they are.

The reference is always transformers' own pass over one sequence, with no padding and no cache.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from offbeat.errors import InputError
from offbeat.language.causal_lm import CausalLM, padded
from offbeat.language.sampler import Reader
from offbeat.policies.tensors import swapped_parameters

if TYPE_CHECKING:
    from offbeat.language.models import LanguageModel

_LONG_PROMPT, _SHORT_PROMPT, _NEW_TOKENS = 9, 2, 3
_ADAPTER_NOISE = 0.05
# As a share of the logits' standard deviation. Rounding gives about 1e-6, or 1e-3 where a GPU uses TF32.
_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-3, 2e-2

Comparison = Callable[[], tuple[Tensor, Tensor]]
"""Gives the logits under test and the reference's, both (tokens, vocabulary)."""


def check_sampling(model: "LanguageModel") -> None:
    """Refuse a model that cannot be sampled in batches, with a cache."""
    if not model.can_be_padded:
        raise refusal(model, "sample from", sampling_fault(model) or "padding changes its log-probabilities")


def sampling_fault(model: "LanguageModel", *, is_padded: bool = True) -> str | None:
    """What goes wrong when the model is sampled, or None if nothing does."""
    with _nonzero_adapter(model):
        return _fault(model, lambda: _sampled(model, CausalLM(model.network), is_padded))


def reader_fault(model: "LanguageModel", reader: Reader, *, is_exact: bool) -> str | None:
    """The same for a sampler's copy of the model. One of lower precision only has to run."""
    return _fault(model, lambda: _sampled(model, reader, is_padded=True), is_exact=is_exact)


def checked_causal_lm(model: "LanguageModel") -> CausalLM:
    """The model, for scoring completions. It shares a prompt's cache among them only if that changes nothing."""
    with _nonzero_adapter(model):
        if fault := _fault(model, lambda: _scored(model)):
            raise refusal(model, "score tokens with", fault)
        causal_lm = CausalLM(model.network)
        if causal_lm.has_differentiable_cache and _fault(model, lambda: _scored_from_cache(model, causal_lm)):
            causal_lm.has_differentiable_cache = False
    return causal_lm


def fault_of(error: Exception) -> str:
    """What the model raised, in words. A lack of memory is no fault of the model's, and is raised again."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        raise error
    return f"on a short test batch it raises {type(error).__name__} ({error!s:.200})"


def refusal(model: "LanguageModel", action: str, fault: str) -> InputError:
    return InputError(
        f"offbeat cannot {action} {model.recipe.name}, a {type(model.network).__name__}: {fault}. "
        "Use a causal language model of another architecture."
    )


@torch.no_grad()
def _fault(model: "LanguageModel", compare: Comparison, *, is_exact: bool = True) -> str | None:
    try:
        logits, reference = compare()
        gaps = logits.log_softmax(dim=1) - reference.log_softmax(dim=1)
    except Exception as error:  # an architecture that keeps its state in its own way can raise anything
        return fault_of(error)
    is_finite = reference.isfinite()  # some models rule tokens out, and sampling itself reports a NaN
    gaps, spread = gaps.where(is_finite, 0).abs(), reference.where(is_finite, 0).clamp(min=-1e3).std(dim=1)
    tolerance = _CPU_TOLERANCE if model.device.type == "cpu" else _GPU_TOLERANCE
    if is_exact and not (gaps.mean(dim=1) <= tolerance * spread + 1e-6).all():
        return f"on a short test batch its log-probabilities are up to {gaps.max():.2g} from those of each row alone"
    return None


def _sampled(model: "LanguageModel", reader: Reader, is_padded: bool) -> tuple[Tensor, Tensor]:
    """As the sampler goes: two prompts are read, their rows are repeated, and one of those later ends."""
    prompts, completions = _test_batch(model, is_padded)
    tokens, rows = torch.tensor(completions, device=reader.device), torch.tensor([1, 0, 1], device=reader.device)
    logits, past = reader.first_logits([prompts[1], prompts[0]])
    steps = [logits[rows]]
    past.select(rows)
    steps.append(reader.next_logits(past, tokens[:, 0]))
    past.select(torch.tensor([1, 2], device=reader.device))
    later = [reader.next_logits(past, tokens[1:, position]) for position in range(1, _NEW_TOKENS)]
    reference = _reference(model, prompts, completions)
    expected = [reference[:, 0], reference[:, 1], *reference[1:, 2:].unbind(dim=1)]
    return torch.cat(steps + later), torch.cat(expected)


def _scored(model: "LanguageModel") -> tuple[Tensor, Tensor]:
    """With padding on the right and no mask, which changes nothing only if the model is causal."""
    prompts, completions = _test_batch(model, is_padded=True)
    causal_lm = CausalLM(model.network)
    ids, _ = padded([prompts[0] + completions[0], prompts[1] + completions[1]], model.device)
    hidden = causal_lm.hidden(input_ids=ids)[0, _SHORT_PROMPT - 1 : _SHORT_PROMPT + _NEW_TOKENS]
    return causal_lm.logits(hidden), _reference(model, prompts[:1], completions[:1])[0]


def _scored_from_cache(model: "LanguageModel", causal_lm: CausalLM) -> tuple[Tensor, Tensor]:
    prompts, completions = _test_batch(model, is_padded=True)
    _, past = causal_lm.start(prompts[:2])
    past.select(torch.tensor([0, 1, 0], device=model.device))
    hidden = causal_lm.extend(past, *padded(completions, model.device))
    return causal_lm.logits(hidden.flatten(0, 1)), _reference(model, prompts, completions)[:, 1:].flatten(0, 1)


def _test_batch(model: "LanguageModel", is_padded: bool) -> tuple[list[list[int]], list[list[int]]]:
    """Three prompts, of which the first and the last are one short prompt, and a completion for each."""
    longest = _LONG_PROMPT if model.positions is None else min(_LONG_PROMPT, model.positions - _NEW_TOKENS)
    special = set(model.tokenizer.all_special_ids)
    ordinary = torch.tensor([token for token in range(min(model.vocabulary, 1000)) if token not in special])
    generator = torch.Generator().manual_seed(0)

    def tokens(count: int) -> list[int]:
        return ordinary[torch.randint(len(ordinary), (count,), generator=generator)].tolist()

    short = tokens(_SHORT_PROMPT if is_padded else longest)
    return [short, tokens(longest), short], [tokens(_NEW_TOKENS) for _ in range(3)]


def _reference(model: "LanguageModel", prompts: Sequence[list[int]], completions: Sequence[list[int]]) -> Tensor:
    """(rows, 1 + new tokens, vocabulary): the logits after the prompt, and after each token of the completion."""
    rows = []
    for prompt, completion in zip(prompts, completions, strict=True):
        ids = torch.tensor([prompt + completion], device=model.device)
        rows.append(model.network(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 :])
    return torch.stack(rows).float()


def _nonzero_adapter(model: "LanguageModel") -> contextlib.AbstractContextManager[Any]:
    """A new adapter adds nothing, which would hide a path through the model that leaves it out."""
    generator = torch.Generator().manual_seed(0)
    zeros = {name: matrix for name, matrix in model.trained().items() if ".lora_B." in name and not matrix.any()}
    noise = {
        name: _ADAPTER_NOISE * torch.randn(matrix.shape, generator=generator) / matrix.shape[1] ** 0.5
        for name, matrix in zeros.items()
    }
    return swapped_parameters(zeros, noise)
