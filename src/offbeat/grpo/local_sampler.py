"""The sampler that runs in the trainer's process."""

from collections.abc import Sequence

import numpy as np
import torch

from offbeat.cuda import graphs
from offbeat.errors import InputError, notify
from offbeat.grpo.config import GRPOConfig
from offbeat.language.causal_lm import CausalLM, TokenIds
from offbeat.language.checks import decoder_failure, describe_failure
from offbeat.language.generation import INFERENCE_BATCH_SIZE, Completion, SamplingParams, generate, sample
from offbeat.language.linear import calibrate
from offbeat.language.local_engine import LocalEngine
from offbeat.language.models import LanguageModel
from offbeat.language.prompts import Prompt
from offbeat.language.static_decoder import StaticDecoder
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors

CALIBRATION_PROMPTS = 8
CALIBRATION_TOKENS = 16
# Between two ways of decoding, in nats. A large logit in bfloat16 is a multiple of 0.125.
_MAX_DECODING_GAPS = {torch.float32: 0.02, torch.bfloat16: 0.3}
# So that the test shows a model that counts a window from the end of its cache, as GPT-Neo does.
_TEST_CAPACITY = 4096


class LocalSampler:
    """A `Sampler` on a copy of the model, in the precision of `config.sampler`. int8 needs `calibrate_int8`."""

    def __init__(self, config: GRPOConfig, model: LanguageModel, calibration: Tensors) -> None:
        self._max_new_tokens, self._stop_token_ids = config.max_new_tokens, model.stop_token_ids
        self._sampling = SamplingParams.of(config)
        # Only an evaluation has more prompts than this, and it must need no more memory than training.
        self._batch_size = max(config.batch_completions, INFERENCE_BATCH_SIZE)
        self._engine = _make_engine(config, model, calibration)

        decoder, self._static_decoder = self._engine.decoder, None
        if graphs.can_capture(model.device) and isinstance(decoder, CausalLM):
            if _works_with_static_cache(decoder):
                self._static_decoder = StaticDecoder(
                    decoder, config.max_new_tokens, model.stop_token_ids, self._sampling
                )
            else:
                notify(f"{model.spec.name} cannot decode from a static cache, so it has no CUDA graph, and is slower.")

    def sync_weights(self, _version: int) -> None:
        self._engine.sync_weights()

    def __call__(self, prompts: Sequence[TokenIds], uniforms: np.ndarray | None) -> list[Completion]:
        batches = (slice(start, start + self._batch_size) for start in range(0, len(prompts), self._batch_size))
        sample_batch = self._static_decoder or self._sample
        return [
            completion
            for batch in batches
            for completion in sample_batch(prompts[batch], None if uniforms is None else uniforms[:, batch])
        ]

    def _sample(self, prompts: Sequence[TokenIds], uniforms: np.ndarray | None) -> list[Completion]:
        with self._engine.inference() as decoder:
            return sample(
                decoder,
                prompts,
                max_new_tokens=self._max_new_tokens,
                stop_token_ids=self._stop_token_ids,
                sampling=self._sampling,
                rng=uniforms,
            )


def calibrate_int8(config: GRPOConfig, model: LanguageModel, prompts: Sequence[Prompt]) -> Tensors:
    """The int8 sampler's activation statistics by layer index, from a few prompts and their sampled completions."""
    if config.sampler != "int8":
        return {}
    stride = max(1, len(prompts) // CALIBRATION_PROMPTS)
    prompt_ids = [prompt.token_ids for prompt in prompts[::stride]][:CALIBRATION_PROMPTS]
    completions = generate(
        model,
        prompt_ids,
        max_new_tokens=min(CALIBRATION_TOKENS, config.max_new_tokens),
        sampling=SamplingParams(config.temperature),
        rng=generator(config.seed, Stream.DEMONSTRATIONS),
    )
    sequences = [[*prompt, *completion.token_ids] for prompt, completion in zip(prompt_ids, completions, strict=True)]
    return {str(index): input_max.numpy() for index, input_max in enumerate(calibrate(model.network, sequences))}


def _make_engine(config: GRPOConfig, model: LanguageModel, calibration: Tensors) -> LocalEngine:
    """The rollout engine, once it has passed a test batch."""
    input_maxima = [torch.tensor(calibration[str(index)]) for index in range(len(calibration))]
    failure: str | None
    try:
        engine = LocalEngine(model.network, config.sampler, config.sampler_bits, input_maxima)
    except RuntimeError as error:  # as when a model mixes float32 buffers into bfloat16 layers
        failure = describe_failure(error)
    else:
        with engine.inference() as decoder:
            failure = decoder_failure(model, decoder, must_match=config.sampler == "fp32")

    if failure:
        remedy = "Use --precision fp32." if config.precision == "bf16" else "Use another --sampler."
        raise InputError(
            f"The {config.sampler} sampler cannot run {model.spec.name}, a {type(model.network).__name__}: {failure}. "
            + remedy
        )
    return engine


def _works_with_static_cache(causal_lm: CausalLM) -> bool:
    """Whether `StaticDecoder` gives a padded test batch the log-probabilities that the growing cache does."""
    if not causal_lm.has_only_full_attention:
        return False
    prompts, sampling = [[3, 1, 2, 0, 3], [2, 3]], SamplingParams()
    try:
        completions = StaticDecoder(causal_lm, graphs.EAGER_CALLS, [], sampling, _TEST_CAPACITY)(prompts, None)
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError):  # it reads its cache or mask otherwise
        return False
    with torch.no_grad():
        logits, _ = causal_lm.prefill([[*p, *c.token_ids[:-1]] for p, c in zip(prompts, completions, strict=True)])
    expected = [
        row[completion.token_ids[-1]].item() for row, completion in zip(logits.log_softmax(1), completions, strict=True)
    ]
    return np.allclose(
        [completion.logp_sampler[-1] for completion in completions],
        expected,
        atol=_MAX_DECODING_GAPS[causal_lm.network.dtype],
    )
