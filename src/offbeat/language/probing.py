"""Auditing a running server: it samples, the local model scores the same ids, and its draws are tested too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy import stats

from offbeat.auditing.dumps import Dump, dump_from_arrays
from offbeat.errors import InputError, RunError, notify
from offbeat.language.chat import check_kwargs_are_read
from offbeat.language.checks import checked_causal_lm
from offbeat.language.config import ProbeConfig
from offbeat.language.models import Recipe, open_model
from offbeat.language.prompts import read_prompts, tokenised
from offbeat.language.repeats import Repeats
from offbeat.language.sampling_params import SamplingParams
from offbeat.language.scoring import score_completions
from offbeat.language.servers import Server, Token, likeliest
from offbeat.mismatch.causes import BUGS, FEWEST_TOKENS, Verdict
from offbeat.seeds import Stream, generator

OPENINGS = ("Once upon a time", "The best way to", "In the morning,", "My view is that", "Here is a list of", "We")
FALSE_ALARMS = 1e-4


def probe_server(config: ProbeConfig) -> tuple[Dump, Callable[[Verdict], Verdict]]:
    """Both sides' log-probabilities, and what the test of the server's draws adds to the verdict on them."""
    if config.model is None:
        raise InputError("A server is audited against a local model. Give --model too.")
    if "temperature" in (config.request or {}):
        raise InputError("request (--request) has a temperature. Give it as --temperature, so that both sides use it.")
    server, read = Server(config), read_prompts(config.prompts or OPENINGS)[: config.sequences]
    recipe = Recipe(config.model, config.revision, chat_template_kwargs=config.chat_template_kwargs or {})
    model = open_model(recipe, config.device, trust_remote_code=config.trust_remote_code)
    check_kwargs_are_read(model)
    prompts, causal_lm = tokenised(model, read, config.max_new_tokens), checked_causal_lm(model)
    rng, answers, scores, repeats = generator(config.seed, Stream.ACTIONS), [], [], Repeats()
    for number in range(config.sequences):
        prompt = prompts[number % len(prompts)].ids
        if tokens := server.complete(prompt, int(rng.integers(2**31))):
            ids = [token.id for token in tokens]
            if not 0 <= min(ids) <= max(ids) < model.vocabulary:
                raise InputError(f"{server.url} sampled ids that {config.model} lacks. Give the model that it serves.")
            with torch.no_grad():
                scores.append(
                    score_completions(causal_lm, [prompt], [ids], SamplingParams(config.temperature))
                    .logp[0]
                    .cpu()
                    .numpy()
                )
            answers.append(tokens)
            repeats.add(prompt, tokens)
    _account_for_gaps(config, server, answers)
    arrays = {
        "logp_train": scores,
        "logp_sampler": [[token.logp or 0.0 for token in own] for own in answers],
        "mask": [[token.logp is not None for token in own] for own in answers],
    }
    places = places_in_law([token for own in answers for token in own], rng)
    return replace(dump_from_arrays(arrays), name=server.url), partial(_amended, places=places, repeats=repeats)


def places_in_law(tokens: Sequence[Token], rng: np.random.Generator) -> np.ndarray:
    """Lay the reported probabilities end to end, likeliest first, and take a random point in the drawn token's.

    If tokens are drawn as reported, these points are independent and uniform on [0, 1], whatever the model.
    The tokens that are not listed count as one.
    """
    places = []
    for token in tokens:
        if probabilities := likeliest(token):
            ranked, edges = list(probabilities), np.cumsum([0, *probabilities.values(), 1]).clip(None, 1)
            rank = ranked.index(token.id) if token.id in ranked else len(ranked)
            places.append(rng.uniform(edges[rank], edges[rank + 1]))
    return np.array(places)


def _account_for_gaps(config: ProbeConfig, server: Server, answers: list[list[Token]]) -> None:
    if (lost := config.sequences - len(answers)) > config.sequences / 2:
        raise RunError(
            f"{server.url} gave nothing for {lost} of {config.sequences} requests. {server.last_refusal:.300}"
        )
    if lost:
        notify(f"{server.url} gave nothing for {lost} of {config.sequences} requests. {server.last_refusal:.300}")
    has_entry = [token.logp is not None for own in answers for token in own]
    if not any(has_entry):
        raise InputError(f"{server.url} answered without log-probabilities for its token ids. Check --request.")
    if not all(has_entry):
        notify(f"{has_entry.count(False)} of {len(has_entry)} tokens came with no log-probability, and are masked.")


def _amended(verdict: Verdict, places: np.ndarray, repeats: Repeats) -> Verdict:
    if len(places) < FEWEST_TOKENS:
        told = f"Only {len(places)} tokens came with their rivals' probabilities: too few to test the server's draws."
        return replace(verdict, evidence=(*verdict.evidence, told))
    chance = float(stats.kstest(places, "uniform").pvalue)
    told = (
        f"It draws {'likelier' if places.mean() < 0.5 else 'rarer'} tokens than it reports: their mean place in the "
        f"reported law is {places.mean():.2f}, where 0.50 is honest (p = {chance:.1g})."
    )
    if chance >= FALSE_ALARMS:
        chance, told = min((chance, told), *repeats.tests())
    details = verdict.details | {"samples_as_reported": chance >= FALSE_ALARMS, "sampling_p_value": chance}
    if chance >= FALSE_ALARMS:
        told = f"Its {len(places):,} draws fit the probabilities that it reports (p = {chance:.2g})."
        return replace(verdict, evidence=(*verdict.evidence, told), details=details)
    remedy = (
        "Switch off whatever the server applies after it takes log-probabilities, or have it report the final ones: "
        "post_sampling_probs in a llama-server request, or --logprobs-mode processed_logprobs for vLLM."
    )
    if verdict.cause in BUGS:
        return replace(
            verdict, evidence=(*verdict.evidence, told), remedy=f"{verdict.remedy} {remedy}", details=details
        )
    summary = "The server does not sample from the law that it reports."
    return Verdict("misreported", summary, (told, f"Of what it reports: {verdict.summary}"), remedy, details)
