"""The samplers and the trainer's log-probabilities, against transformers' forward pass over one sequence."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from tiny_models import ARCHITECTURES

from offbeat.language import logprobs
from offbeat.language.causal_lm import CausalLM
from offbeat.language.generation import SamplingParams, sample
from offbeat.language.linear import calibrate
from offbeat.language.local_engine import LocalEngine
from offbeat.language.logprobs import compute_logprobs
from offbeat.language.onnx_decoder import OnnxDecoder

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12], [20, 21, 22]]
STOPS = list(range(30, 40))


def reference_logp(network, prompt, ids, temperature=1.0):
    """One sequence through transformers alone: no padding, no cache and no chunks."""
    logits = network(input_ids=torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(dim=1)[range(len(ids)), ids]


def seeded_sample(decoder, prompts, sampling, *, group_size=8, max_new_tokens=8, stop_token_ids=STOPS):
    prompts = [prompt for prompt in prompts for _ in range(group_size)]
    options = {"max_new_tokens": max_new_tokens, "stop_token_ids": stop_token_ids}
    return sample(decoder, prompts, sampling=sampling, rng=np.random.default_rng(0), **options)


def sample_groups(engine, sampling):
    """Eight completions of each of the prompts, and each completion's prompt."""
    with engine.inference() as decoder:
        completions = seeded_sample(decoder, PROMPTS, sampling)
    return [prompt for prompt in PROMPTS for _ in range(8)], completions


def logp_errors(model, engine, temperature=1.0):
    """The reference's log-probability minus the engine's, for each token that the engine samples."""
    differences = []
    with torch.no_grad():
        for prompt, completion in zip(*sample_groups(engine, SamplingParams(temperature)), strict=True):
            reference = reference_logp(model.network, prompt, completion.token_ids, temperature).numpy()
            differences.append(reference - completion.logp_sampler)
    return np.concatenate(differences)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_sampler_reports_tempered_logprobs_despite_padding_and_finished_sequences(make_model, architecture):
    model = make_model(architecture)
    engine = LocalEngine(model.network, "fp32", 7)
    assert np.abs(logp_errors(model, engine, 0.7)).max() < 1e-4
    _, completions = sample_groups(engine, SamplingParams())
    assert len({len(completion.token_ids) for completion in completions}) > 3
    for completion in completions:
        assert completion.is_truncated == (completion.token_ids[-1] not in STOPS)
        assert not set(completion.token_ids[:-1]) & set(STOPS)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("prompts", [PROMPTS, [PROMPTS[0], PROMPTS[1], PROMPTS[0]]], ids=["distinct", "shared"])
def test_logprobs_and_their_gradients_equal_those_of_lone_sequences(make_model, monkeypatch, architecture, prompts):
    monkeypatch.setattr(logprobs, "LOGITS_PER_CHUNK", 300)
    model, completions = make_model(architecture), [[3, 4], [9, 8, 7, 6, 5, 4], [2]]
    actual = compute_logprobs(CausalLM(model.network), prompts, completions, SamplingParams(1.3))
    expected = torch.cat([reference_logp(model.network, *pair, 1.3) for pair in zip(prompts, completions, strict=True)])
    torch.testing.assert_close(actual.logp[actual.completion_mask], expected, atol=1e-4, rtol=0)

    parameters = list(model.trainable_parameters().values())
    actual_gradients = torch.autograd.grad(actual.logp.sum(), parameters)
    expected_gradients = torch.autograd.grad(expected.sum(), parameters)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-3, rtol=1e-3)


def test_logits_are_made_a_chunk_at_a_time_and_each_prompt_is_prefilled_once(make_model, monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_PER_CHUNK", 1000)
    model = make_model("llama")
    logits_sizes, input_shapes = [], []
    causal_lm = CausalLM(model.network)
    model.network.lm_head.register_forward_hook(lambda _, __, out: logits_sizes.append(out.numel()))
    model.network.model.embed_tokens.register_forward_hook(lambda _, ids, __: input_shapes.append(tuple(ids[0].shape)))
    compute_logprobs(causal_lm, [PROMPTS[0]] * 8, [[3] * 20] * 8, SamplingParams()).logp.sum().backward()
    assert 0 < max(logits_sizes) <= 1000
    assert input_shapes == [(1, 7), (8, 19)]

    input_shapes.clear()
    completions = seeded_sample(causal_lm, PROMPTS, SamplingParams())
    assert input_shapes[0] == (3, 7)
    assert sum(rows for rows, _ in input_shapes[1:]) == sum(len(completion.token_ids) - 1 for completion in completions)


def rope_scaling(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **more}}


@pytest.mark.parametrize(
    ("architecture", "changes", "uses_onnx_decoder"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, True),
        ("llama", rope_scaling("yarn", original_max_position_embeddings=24), True),
        (
            "llama",
            rope_scaling("llama3", original_max_position_embeddings=24, low_freq_factor=1.0, high_freq_factor=4.0),
            True,
        ),
        ("llama", rope_scaling("linear") | {"num_key_value_heads": 4}, True),
        ("qwen2", {}, True),
        ("qwen3", {"head_dim": 32}, True),
        ("mistral", {"sliding_window": None}, True),
        ("mistral", {"sliding_window": 4}, False),
        ("llama", {"hidden_act": "gelu"}, False),
    ],
)
def test_a_network_runs_as_one_onnx_graph_only_where_that_keeps_its_distribution(
    make_model, architecture, changes, uses_onnx_decoder
):
    model = make_model(architecture, **{"hidden_size": 64, "initializer_range": 0.1} | changes)
    rng = torch.Generator().manual_seed(0)
    for parameter in model.network.parameters():
        noise = 0.2 * torch.randn(parameter.shape, generator=rng)
        if parameter.ndim == 1:  # a new model's biases are all 0, and its norms' weights 1
            parameter.data += noise
    engine = LocalEngine(model.network, "fp32", 7)
    with engine.inference() as decoder:
        assert isinstance(decoder, OnnxDecoder) == uses_onnx_decoder
        # Long enough to outgrow the cache's first allocation.
        (lone,) = sample(decoder, [[12]], max_new_tokens=70, stop_token_ids=[], sampling=SamplingParams(), rng=None)
    assert np.abs(logp_errors(model, engine)).max() < 1e-4
    assert reference_logp(model.network, [12], lone.token_ids).tolist() == pytest.approx(lone.logp_sampler, abs=1e-4)


def test_a_layer_of_another_kind_is_not_replaced(make_model):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = make_model("qwen3", rank=None)
    model.network.requires_grad_(False).model.layers[0].mlp.up_proj.__class__ = Doubled
    assert np.abs(logp_errors(model, LocalEngine(model.network, "fp32", 7))).max() < 1e-4


def test_top_k_and_top_p_keep_the_worked_sets():
    logits = torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log()
    assert SamplingParams(top_p=0.7).sampling_mask(logits).tolist() == [[False, True, False, True]]
    assert SamplingParams(top_k=3).sampling_mask(logits).tolist() == [[False, True, True, True]]
    # After top-k the likeliest token has 0.5 / 0.75, and at temperature 0.5 it has 0.25 / 0.345. Both are enough.
    assert SamplingParams(top_k=2, top_p=0.6).sampling_mask(logits).tolist() == [[False, True, False, False]]
    assert SamplingParams(0.5, top_p=0.7).sampling_mask(logits).tolist() == [[False, True, False, False]]


@pytest.mark.parametrize(
    "sampling", [SamplingParams(1.5), SamplingParams(2.0, top_k=3), SamplingParams(2.0, top_p=0.8)]
)
def test_pairs_of_tokens_come_as_often_as_is_reported(make_model, sampling):
    model = make_model("llama", "ab")
    completions = seeded_sample(
        CausalLM(model.network), [[3, 4]], sampling, group_size=4000, max_new_tokens=2, stop_token_ids=[]
    )
    reported = {
        tuple(completion.token_ids): np.exp(completion.logp_sampler.sum(dtype=np.float64)) for completion in completions
    }
    counts = [sum(tuple(completion.token_ids) == pair for completion in completions) for pair in reported]
    expected = np.array(list(reported.values()))
    assert expected.sum() == pytest.approx(1, abs=5e-3)
    assert stats.chisquare(counts, expected / expected.sum() * 4000).pvalue > 1e-3
    assert (len(reported) < 20) == sampling.uses_top_k_or_p


def test_the_trainer_renormalises_over_the_tokens_that_the_sampler_kept(make_model):
    model, sampling = make_model("llama"), SamplingParams(top_k=5)
    prompts, completions = sample_groups(
        LocalEngine(model.network, "int8", 3, calibrate(model.network, PROMPTS)), sampling
    )
    completion_ids = [completion.token_ids for completion in completions]
    masks = [completion.sampling_mask for completion in completions]
    with torch.no_grad():
        logp = compute_logprobs(CausalLM(model.network), prompts, completion_ids, sampling, masks).logp
        differing = 0
        for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            probs = model.network(input_ids=torch.tensor([prompt])).logits[0, -1].softmax(dim=0)
            kept = np.flatnonzero(np.unpackbits(completion.sampling_mask[0]))
            expected = probs[completion.token_ids[0]] / probs[kept].sum()
            assert logp[row, 0].exp().item() == pytest.approx(expected.item(), rel=1e-3)
            differing += set(kept) != set(probs.topk(5).indices.tolist())
    assert differing


@pytest.mark.parametrize(("architecture", "rank"), list(itertools.product(["llama", "qwen3", "gpt2"], [4, None])))
@pytest.mark.parametrize(
    ("precision", "min_error", "max_error"), [("fp32", 0, 1e-5), ("bf16", 1e-3, 0.06), ("int8", 1e-3, 0.1)]
)
def test_every_sampler_stays_near_the_trainer_across_a_weight_sync(
    make_model, architecture, rank, precision, min_error, max_error
):
    model = make_model(architecture, rank=rank)
    engine = LocalEngine(model.network, precision, 7, calibrate(model.network, PROMPTS))
    assert min_error <= np.abs(logp_errors(model, engine)).mean() < max_error
    for parameter in model.trainable_parameters().values():
        rng = torch.Generator().manual_seed(parameter.numel())
        parameter.data = parameter.data + 0.05 * torch.randn(parameter.shape, generator=rng)
    assert np.abs(logp_errors(model, engine)).mean() > 2 * max_error
    engine.sync_weights()
    assert np.abs(logp_errors(model, engine)).mean() < max_error
    assert all(parameter.dtype == torch.float32 for parameter in model.network.parameters())
