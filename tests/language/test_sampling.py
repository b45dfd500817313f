import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from tiny_models import SHAPES

from offbeat.language import scoring
from offbeat.language.causal_lm import CausalLM
from offbeat.language.linear import calibrated
from offbeat.language.local_engine import LocalEngine
from offbeat.language.onnx_decoder import OnnxDecoder
from offbeat.language.sampler import sample
from offbeat.language.sampling_params import SamplingParams
from offbeat.language.scoring import score_completions

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12], [20, 21, 22]]
STOPS = list(range(30, 40))


def plainly(network, prompt, ids, temperature=1.0):
    """One sequence through transformers alone: no padding, no cache and no chunks."""
    logits = network(input_ids=torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(dim=1)[range(len(ids)), ids]


def sampled(engine, sampling, length=8):
    with engine.running() as reader:
        done = sample(reader, PROMPTS, 8, length, STOPS, sampling, np.random.default_rng(0))
    return [prompt for prompt in PROMPTS for _ in range(8)], done


def gaps(model, engine, temperature=1.0):
    with torch.no_grad():
        pairs = zip(*sampled(engine, SamplingParams(temperature)), strict=True)
        return np.concatenate(
            [plainly(model.network, a, b.ids, temperature).numpy() - b.logp_sampler for a, b in pairs]
        )


@pytest.mark.parametrize("shape", SHAPES)
def test_the_sampler_reports_the_tempered_law_whatever_the_padding_and_who_has_finished(model_of, shape):
    model = model_of(shape)
    engine = LocalEngine(model.network, "fp32", 7)
    assert np.abs(gaps(model, engine, 0.7)).max() < 1e-4
    _, done = sampled(engine, SamplingParams())
    assert len({len(own.ids) for own in done}) > 3
    assert all(own.is_cut_off == (own.ids[-1] not in STOPS) and not set(own.ids[:-1]) & set(STOPS) for own in done)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("prompts", [PROMPTS, [PROMPTS[0], PROMPTS[1], PROMPTS[0]]], ids=["distinct", "shared"])
def test_scores_and_their_gradients_equal_those_of_lone_sequences(model_of, monkeypatch, shape, prompts):
    monkeypatch.setattr(scoring, "LOGITS_A_CHUNK", 300)
    model, completions = model_of(shape), [[3, 4], [9, 8, 7, 6, 5, 4], [2]]
    ours = score_completions(CausalLM(model.network), prompts, completions, SamplingParams(1.3))
    theirs = torch.cat([plainly(model.network, *pair, 1.3) for pair in zip(prompts, completions, strict=True)])
    torch.testing.assert_close(ours.logp[ours.mask], theirs, atol=1e-4, rtol=0)
    gradients = (torch.autograd.grad(own.sum(), list(model.trained().values())) for own in (ours.logp, theirs))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_logits_are_made_a_chunk_at_a_time_and_each_prompt_is_read_once(model_of, monkeypatch):
    monkeypatch.setattr(scoring, "LOGITS_A_CHUNK", 1000)
    model, logits, read = model_of("llama"), [], []
    causal_lm = CausalLM(model.network)
    model.network.lm_head.register_forward_hook(lambda _, __, out: logits.append(out.numel()))
    model.network.model.embed_tokens.register_forward_hook(lambda _, ids, __: read.append(tuple(ids[0].shape)))
    score_completions(causal_lm, [PROMPTS[0]] * 8, [[3] * 20] * 8, SamplingParams()).logp.sum().backward()
    assert 0 < max(logits) <= 1000
    assert read == [(1, 7), (8, 19)]

    read.clear()
    done = sample(causal_lm, PROMPTS, 8, 8, STOPS, SamplingParams(), np.random.default_rng(0))
    assert read[0] == (3, 7)
    assert sum(rows for rows, _ in read[1:]) == sum(len(own.ids) - 1 for own in done)


def stretched(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **more}}


@pytest.mark.parametrize(
    ("shape", "changes", "is_fused"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, True),
        ("llama", stretched("yarn", original_max_position_embeddings=24), True),
        (
            "llama",
            stretched("llama3", original_max_position_embeddings=24, low_freq_factor=1.0, high_freq_factor=4.0),
            True,
        ),
        ("llama", stretched("linear") | {"num_key_value_heads": 4}, True),
        ("qwen2", {}, True),
        ("qwen3", {"head_dim": 32}, True),
        ("mistral", {"sliding_window": None}, True),
        ("mistral", {"sliding_window": 4}, False),
        ("llama", {"hidden_act": "gelu"}, False),
    ],
)
def test_a_network_is_fused_only_where_that_gives_its_own_law(model_of, shape, changes, is_fused):
    model = model_of(shape, **{"hidden_size": 64, "initializer_range": 0.1} | changes)
    rng = torch.Generator().manual_seed(0)
    for own in model.network.parameters():  # a new model's biases are all 0, and its norms' weights 1
        own.data += 0.2 * torch.randn(own.shape, generator=rng) * (own.ndim == 1)
    engine = LocalEngine(model.network, "fp32", 7)
    with engine.running() as reader:
        assert isinstance(reader, OnnxDecoder) == is_fused
        (lone,) = sample(reader, [[12]], 1, 70, [], SamplingParams(), None)  # past the cache's first size
    assert np.abs(gaps(model, engine)).max() < 1e-4
    assert plainly(model.network, [12], lone.ids).tolist() == pytest.approx(lone.logp_sampler, abs=1e-4)


def test_a_layer_of_another_kind_keeps_its_own_arithmetic(model_of):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = model_of("qwen3", rank=None)
    model.network.requires_grad_(False).model.layers[0].mlp.up_proj.__class__ = Doubled
    assert np.abs(gaps(model, LocalEngine(model.network, "fp32", 7))).max() < 1e-4


def test_truncation_keeps_the_worked_sets():
    logits = torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log()
    assert SamplingParams(top_p=0.7).kept(logits).tolist() == [[False, True, False, True]]
    assert SamplingParams(top_k=3).kept(logits).tolist() == [[False, True, True, True]]
    assert SamplingParams(top_k=2, top_p=0.6).kept(logits).tolist() == [
        [False, True, False, False]
    ]  # 0.5 of 0.75 is enough
    assert SamplingParams(0.5, top_p=0.7).kept(logits).tolist() == [[False, True, False, False]]  # 0.25 of 0.345 is


@pytest.mark.parametrize(
    "sampling", [SamplingParams(1.5), SamplingParams(2.0, top_k=3), SamplingParams(2.0, top_p=0.8)]
)
def test_pairs_of_tokens_come_as_often_as_is_reported(model_of, sampling):
    model = model_of("llama", "ab")
    done = sample(CausalLM(model.network), [[3, 4]], 4000, 2, [], sampling, np.random.default_rng(0))
    reported = {tuple(own.ids): np.exp(own.logp_sampler.sum(dtype=np.float64)) for own in done}
    counts = [sum(tuple(own.ids) == pair for own in done) for pair in reported]
    expected = np.array(list(reported.values()))
    assert expected.sum() == pytest.approx(1, abs=5e-3)
    assert stats.chisquare(counts, expected / expected.sum() * 4000).pvalue > 1e-3
    assert (len(reported) < 20) == sampling.truncates


def test_the_trainer_renormalises_over_the_samplers_set_and_not_its_own(model_of):
    model, sampling = model_of("llama"), SamplingParams(top_k=5)
    prompts, done = sampled(LocalEngine(model.network, "int8", 3, calibrated(model.network, PROMPTS)), sampling)
    with torch.no_grad():
        ours = score_completions(
            CausalLM(model.network), prompts, [own.ids for own in done], sampling, [own.kept for own in done]
        ).logp
        differing = 0
        for row, (prompt, own) in enumerate(zip(prompts, done, strict=True)):
            probs = model.network(input_ids=torch.tensor([prompt])).logits[0, -1].softmax(dim=0)
            kept = np.flatnonzero(np.unpackbits(own.kept[0]))
            assert ours[row, 0].exp().item() == pytest.approx((probs[own.ids[0]] / probs[kept].sum()).item(), rel=1e-3)
            differing += set(kept) != set(probs.topk(5).indices.tolist())
    assert differing


@pytest.mark.parametrize(("shape", "rank"), list(itertools.product(["llama", "qwen3", "gpt2"], [4, None])))
@pytest.mark.parametrize(("precision", "least", "most"), [("fp32", 0, 1e-5), ("bf16", 1e-3, 0.06), ("int8", 1e-3, 0.1)])
def test_every_sampler_stays_near_the_trainer_as_its_weights_move(model_of, shape, rank, precision, least, most):
    model = model_of(shape, rank=rank)
    engine = LocalEngine(model.network, precision, 7, calibrated(model.network, PROMPTS))
    assert least <= np.abs(gaps(model, engine)).mean() < most
    for own in model.trained().values():
        own.data = own.data + 0.05 * torch.randn(own.shape, generator=torch.Generator().manual_seed(own.numel()))
    assert np.abs(gaps(model, engine)).mean() > 2 * most
    engine.take_weights()
    assert np.abs(gaps(model, engine)).mean() < most
    assert all(own.dtype == torch.float32 for own in model.network.parameters())
