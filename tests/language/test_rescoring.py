"""`offbeat audit DUMP --model`: which side is wrong, what the tokens' ranks show, and the tokens as text."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import offbeat


@pytest.fixture(scope="module")
def sample(model_folder):
    """A function that makes a dump with transformers' own sampler. Each side scores at the temperature given."""
    network = transformers.AutoModelForCausalLM.from_pretrained(model_folder("llama"))

    @torch.no_grad()
    def make(train=1.0, sampler=1.0, **decoding):
        torch.manual_seed(0)
        prompts = torch.randint(5, 50, (32, 3))
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": 32, "eos_token_id": [], "pad_token_id": 0}
        ids = network.generate(prompts, attention_mask=torch.ones_like(prompts), **options | decoding)
        logits, tokens = network(ids).logits[:, 2:-1], ids[:, 3:]
        sides = [(logits / x).log_softmax(dim=2).gather(2, tokens[..., None])[..., 0] for x in (train, sampler)]
        return {"logp_train": sides[0], "logp_sampler": sides[1], "tokens": tokens, "prompt_tokens": prompts}

    return make


@pytest.mark.parametrize(("wrong_side", "sides"), [("trainer", (1.0, 0.6)), ("sampler", (0.6, 1.0))])
def test_the_side_that_leaves_the_temperature_out_is_named(sample, model_folder, wrong_side, sides):
    result = offbeat.audit(sample(*sides, temperature=0.6), model=model_folder("llama"))
    assert (result.causes, result.details["wrong_side"]) == (["temperature"], wrong_side)
    assert result.details["local_temperature"] == pytest.approx(0.6, abs=0.011)


@pytest.mark.parametrize(
    ("decoding", "name"),
    [
        ({"do_sample": False, "top_k": None}, "greedy decoding"),
        ({"top_p": 0.9}, "about top-p 0.9"),
        ({"top_k": 20}, "about top-k 20"),
        ({"temperature": 0.85}, "a lower temperature"),
        ({"repetition_penalty": 2.0}, "a repetition penalty"),
    ],
)
def test_decoding_behind_raw_log_probabilities_shows_in_the_ranks(sample, model_folder, decoding, name):
    dump = sample(**decoding)
    assert offbeat.audit(dump).cause == "match"
    result = offbeat.audit(dump, model=model_folder("llama"))
    assert (result.causes, result.is_bug, result.details["decoding"]) == (["misreported"], True, name)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_a_sound_sampler_passes_at_a_temperature_that_is_not_given(sample, model_folder, temperature):
    result = offbeat.audit(sample(temperature, temperature, temperature=temperature), model=model_folder("llama"))
    assert (result.cause, result.details["local_temperature"]) == ("match", temperature)
    assert "ranks fit" in result.evidence[-1]


def test_another_model_or_no_prompts_accuses_nobody(sample, model_folder):
    result = offbeat.audit(sample(), model=model_folder("gpt2"))
    assert result.cause == "match" and "Both are far from it" in result.evidence[-1]
    result = offbeat.audit(sample() | {"prompt_tokens": None}, model=model_folder("llama"))
    assert result.cause == "match" and "Not rescored" in result.caveats[-1]


def test_a_dump_without_ids_or_with_another_vocabulary_is_refused(sample, model_folder):
    dump = sample()
    for tokens, message in ((None, "needs token ids"), (dump["tokens"] + 10**6, "lacks")):
        with pytest.raises(offbeat.InputError, match=message):
            offbeat.audit(dump | {"tokens": tokens}, model=model_folder("llama"))


def test_the_worst_sequences_are_shown_as_text_coloured_by_the_gap(model_folder, cli, visit):
    text = "<b>bold</b>\n!"
    ids = transformers.AutoTokenizer.from_pretrained(model_folder("llama")).encode(text, add_special_tokens=False)
    offbeat.Recorder("dump").add([[-1.0] * (len(ids) - 1) + [-3]], [[-1.0] * len(ids)], tokens=[ids])
    flags = ["--model", model_folder("llama"), "--no-rescore"]
    printed = cli("audit", "dump", *flags, "--out", "audit.html").out
    assert "0: <b>bold</b>\\n[!|-2]" in printed
    assert json.loads(cli("audit", "dump", *flags, "--json").out)["worst"][0]["excerpt"][-1] == {
        "text": "!",
        "log_ratio": -2,
    }

    page = visit(Path("audit.html"))
    assert page.locator("section").last.locator("b").count() == 0
    assert page.locator("section").last.inner_text().count("<b>bold</b>") == 1
    colour = page.locator("span[title='log w = -2']").evaluate("span => getComputedStyle(span).backgroundColor")
    assert colour == "rgba(255, 120, 0, 0.7)"


def test_one_cold_worker_is_wrong_and_not_the_trainer(sample, model_folder):
    sound, cold = sample(), sample(1.0, 0.6, temperature=0.6)
    dump = {name: torch.cat([sound[name], cold[name][:16]]) for name in sound} | {"worker": [0] * 32 + [1] * 16}
    assert offbeat.audit(dump, model=model_folder("llama")).details["wrong_side"] == "sampler"


def test_a_policy_that_has_learned_to_avoid_its_tail_is_not_accused_of_cutting_it(sample, model_folder):
    dump = sample(top_p=0.95)
    final = {side: dump[side] - np.log(0.95) for side in ("logp_train", "logp_sampler")}
    assert offbeat.audit(dump | final, model=model_folder("llama"), temperature=1.0).cause == "match"
