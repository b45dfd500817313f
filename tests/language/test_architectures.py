"""Each architecture is either sampled and scored correctly, or refused by name."""

from pathlib import Path

import pytest
import torch
import transformers
from helpers import metrics

import offbeat
from offbeat.language import checks
from offbeat.language.causal_lm import max_sequence_length
from offbeat.language.generation import SamplingParams
from offbeat.language.logprobs import compute_logprobs
from offbeat.language.models import ModelSpec, load_model

TUNE = {
    "prompts": ["a", "bcd", "efghij"],
    "reward": lambda completion_ids: [sum(ids) % 2 for ids in completion_ids],
    "steps": 2,
    "batch_prompts": 3,
    "group_size": 4,
    "max_new_tokens": 10,
    "validation": 0,
    "learning_rate": 0.01,
    "progress": False,
}
ROWS = [{"prompt": prompt, "completion": "xy"} for prompt in ("a", "a", "bcd")]
CLONE = {"steps": 1, "validation": 0, "progress": False}
BART = {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32, "init_std": 0.2}
LONGROPE = {
    "pad_token_id": 0,
    "original_max_position_embeddings": 16,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4},
}


@pytest.mark.parametrize(("architecture", "changes"), [("mamba", {}), ("llama4_text", {}), ("phi3", LONGROPE)])
def test_an_adapter_is_tuned_with_no_mismatch(model_folder, architecture, changes):
    result = offbeat.tune(model_folder(architecture, **changes), **TUNE)
    assert offbeat.audit(result).cause == "match"
    assert metrics(result.run)[-1]["gradient_norm"] > 0


def test_longrope_is_limited_to_the_length_at_which_its_factors_change(model_folder):
    with pytest.raises(offbeat.InputError, match=r"row 3: .* 6 tokens and 11 more do not fit in the model's 16 "):
        offbeat.tune(model_folder("phi3", **LONGROPE), **TUNE | {"max_new_tokens": 11})


def test_the_limit_on_length_is_read_wherever_a_config_keeps_it():
    rope = {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 16, "short_factor": [1.0] * 64}

    def limit(architecture, **settings):
        return max_sequence_length(transformers.AutoConfig.for_model(architecture, **settings))

    assert limit("llama", max_position_embeddings=64, rope_parameters=rope | {"long_factor": [2.0] * 64}) == 16
    assert limit("llama", max_position_embeddings=64, rope_parameters=rope | {"long_factor": [1.0] * 64}) == 64
    assert (limit("mpt", max_seq_len=40), limit("llama4_text", floor_scale=50), limit("mamba")) == (40, 50, None)


@pytest.mark.parametrize(
    ("architecture", "changes", "name"),
    [
        ("rwkv", {}, "RwkvForCausalLM"),
        ("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 32}, "RecurrentGemmaForCausalLM"),
    ],
)
def test_a_model_without_a_usable_cache_is_cloned_but_never_sampled(model_folder, architecture, changes, name):
    model = model_folder(architecture, **changes)
    with pytest.raises(offbeat.InputError, match=f"cannot sample from .*{name}"):
        offbeat.tune(model, out="run", **TUNE)
    assert not Path("run").exists()
    policy = offbeat.load(offbeat.clone(ROWS, model=model, **CLONE))
    with pytest.raises(offbeat.InputError, match=f"cannot sample from .*{name}"):
        policy.act("a")


def test_a_model_whose_positions_count_padding_is_not_tuned_and_acts_on_each_prompt_alone(model_folder):
    folder = model_folder("bart", **BART)
    with pytest.raises(offbeat.InputError, match="BartForCausalLM: on a short test batch its log-probabilities are"):
        offbeat.tune(folder, **TUNE)
    policy, prompts = offbeat.load(offbeat.clone(ROWS, model=folder, **CLONE)), ["a", "bcdefgh"]
    network, tokenizer = policy.model.network, policy.model.tokenizer
    expected = []
    for prompt in prompts:
        ids = tokenizer(prompt)["input_ids"]
        for _ in range(5):
            ids.append(network(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item())
        expected.append(tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True))
    assert policy.act_batch(prompts, max_new_tokens=5) == expected

    completions = [[5, 6, 7]] * 3
    causal_lm = checks.make_checked_causal_lm(policy.model)
    shared = compute_logprobs(causal_lm, [[8], [8], [9, 10, 11, 12]], completions, SamplingParams()).logp[0]
    alone = network(input_ids=torch.tensor([[8, 5, 6]]), use_cache=False).logits[0].log_softmax(dim=1)
    torch.testing.assert_close(shared, alone[range(3), completions[0]], atol=1e-4, rtol=0)


def test_a_sampler_that_cannot_run_the_model_is_named(model_folder):
    model = model_folder("xglm", d_model=32, ffn_dim=32, num_layers=1, attention_heads=4)
    with pytest.raises(offbeat.InputError, match=r"The bf16 sampler cannot run .*XGLMForCausalLM"):
        offbeat.tune(model, sampler="bf16", **TUNE)


def test_a_model_that_sees_later_tokens_is_not_cloned(model_folder):
    with pytest.raises(offbeat.InputError, match=r"cannot score tokens with .*BertLMHeadModel"):
        offbeat.clone(ROWS, model=model_folder("bert", is_decoder=False), **CLONE)


def test_a_path_that_leaves_the_adapter_out_is_found_while_the_adapter_is_still_zero(model_folder):
    model = load_model(ModelSpec(model_folder("llama"), lora_rank=4), "cpu")
    assert checks.sampling_failure(model) is None
    layer = model.network.model.layers[0].mlp.down_proj
    layer.register_forward_hook(lambda _, x, y: layer.base_layer(x[0]) if x[0].shape[1] == 1 else y)
    assert "log-probabilities are up to" in checks.sampling_failure(model)
    assert not layer.lora_B.default.weight.any()
