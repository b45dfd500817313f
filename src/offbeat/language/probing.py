"""Auditing a running inference server: it samples completions, and a local model scores the same token ids.

Paired log-probabilities cannot show whether the server samples from the distribution that it reports, so two
statistical tests check that: one on the ranks of the sampled tokens, and one on how often they repeat.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from scipy import stats

from offbeat.auditing.dumps import Dump, dump_from_arrays
from offbeat.errors import InputError, RunError, notify
from offbeat.language.chat import warn_of_unused_template_kwargs
from offbeat.language.checks import make_checked_causal_lm
from offbeat.language.config import ProbeConfig
from offbeat.language.generation import SamplingParams
from offbeat.language.logprobs import compute_logprobs
from offbeat.language.models import ModelSpec, load_model, token_text
from offbeat.language.prompts import read_prompts, tokenise_prompts
from offbeat.language.rescoring import rescore
from offbeat.language.servers import SampledToken, Server
from offbeat.mismatch.findings import MIN_TOKENS, Finding, Verdict
from offbeat.mismatch.statistics import freedman_p_value
from offbeat.seeds import Stream, generator

DEFAULT_PROMPTS = (
    "Once upon a time",
    "The best way to",
    "In the morning,",
    "My view is that",
    "Here is a list of",
    "We",
)
SIGNIFICANCE_LEVEL = 1e-4
_NGRAM_NAMES = {1: "a token", 2: "a pair of tokens", 3: "three tokens in a row"}


def probe_server(config: ProbeConfig) -> tuple[Dump, Callable[[Verdict], Verdict], Callable[[int], str]]:
    """Both sides' log-probabilities, a function that adds the sampling tests to their verdict, and a detokeniser."""
    if config.model is None:
        raise InputError("A server is audited against a local model. Give --model too.")
    if "temperature" in (config.request or {}):
        raise InputError("request (--request) has a temperature. Give it as --temperature, so that both sides use it.")

    server = Server(config)
    prompts = read_prompts(config.prompts or DEFAULT_PROMPTS)[: config.sequences]
    spec = ModelSpec(config.model, config.revision, chat_template_kwargs=config.chat_template_kwargs or {})
    model = load_model(spec, config.device, trust_remote_code=config.trust_remote_code)
    warn_of_unused_template_kwargs(model)
    prompts = tokenise_prompts(model, prompts, config.max_new_tokens)
    causal_lm = make_checked_causal_lm(model)

    rng = generator(config.seed, Stream.ACTIONS)
    repetition_test = RepetitionTest()
    completions, logp_train, answered_prompts = [], [], []
    all_prompts = [prompts[index % len(prompts)].token_ids for index in range(config.sequences)]
    seeds = [int(rng.integers(2**31)) for _ in all_prompts]
    for prompt_ids, completion in zip(all_prompts, server.complete_all(all_prompts, seeds), strict=True):
        if not completion:
            continue
        token_ids = [token.id for token in completion]
        if min(token_ids) < 0 or max(token_ids) >= model.vocab_size:
            raise InputError(f"{server.url} sampled ids that {config.model} lacks. Give the model that it serves.")
        with torch.no_grad():
            logprobs = compute_logprobs(causal_lm, [prompt_ids], [token_ids], SamplingParams(config.temperature))
        completions.append(completion)
        answered_prompts.append(prompt_ids)
        logp_train.append(logprobs.logp[0].cpu().numpy())
        repetition_test.add(prompt_ids, completion)
    _report_missing_data(config, server, completions)

    arrays = {
        "logp_train": logp_train,
        "logp_sampler": [[token.logp or 0.0 for token in completion] for completion in completions],
        "mask": [[token.logp is not None for token in completion] for completion in completions],
        "tokens": [[token.id for token in completion] for completion in completions],
        "prompt_tokens": answered_prompts,
    }
    quantiles = randomised_quantiles([token for completion in completions for token in completion], rng)
    dump = replace(dump_from_arrays(arrays), name=server.url)

    def amend(verdict: Verdict) -> Verdict:
        tested = _add_sampling_tests(verdict, quantiles, repetition_test)
        # The server reports only its top tokens, which hides a cut in the tail.
        rescored = tested if tested.bugs else rescore(dump, causal_lm, config.sequences, config.temperature, verdict)
        return rescored if rescored.bugs else tested

    return dump, amend, partial(token_text, model.tokenizer)


def randomised_quantiles(tokens: Sequence[SampledToken], rng: np.random.Generator) -> np.ndarray:
    """The randomised probability integral transform of each token, under the distribution that was reported for it.

    With the reported tokens sorted likeliest first and F their CDF, a token of rank r gives u ~ Uniform(F(r-1), F(r)).
    If the server samples as it reports, these are independent and uniform on [0, 1], whatever the model. The tokens
    outside the reported top ones share the last rank.
    """
    quantiles = []
    for token in tokens:
        if top_probs := token.top_probs():
            ranked_ids = list(top_probs)
            rank = ranked_ids.index(token.id) if token.id in ranked_ids else len(ranked_ids)
            cdf = np.cumsum([0, *top_probs.values(), 1]).clip(None, 1)
            quantiles.append(rng.uniform(cdf[rank], cdf[rank + 1]))
    return np.array(quantiles)


class RepetitionTest:
    """Tests whether a server repeats n-grams as often as its reported probabilities say.

    A repetition penalty moves probability among tokens of every rank, so a test of ranks alone can miss it.
    """

    def __init__(self) -> None:
        self._repeat_probs: dict[int, list[float]] = {n: [] for n in _NGRAM_NAMES}
        """For each n, the reported probability at each position that the token completes an earlier n-gram."""
        self._repeat_counts = dict.fromkeys(_NGRAM_NAMES, 0)

    def add(self, prompt_ids: Sequence[int], completion: Sequence[SampledToken]) -> None:
        """Count one completion's repeats. Only the top tokens count, since the server reports no others."""
        token_ids = [*prompt_ids, *(token.id for token in completion)]
        top_probs = [token.top_probs() for token in completion]
        for n in _NGRAM_NAMES:
            followers_by_prefix: dict[tuple[int, ...], set[int]] = {}
            for position in range(n - 1, len(token_ids)):
                followers = followers_by_prefix.setdefault(tuple(token_ids[position - n + 1 : position]), set())
                if position >= len(prompt_ids):
                    candidates = top_probs[position - len(prompt_ids)]
                    repeats = {token: prob for token, prob in candidates.items() if token in followers}
                    self._repeat_probs[n].append(min(sum(repeats.values()), 1))
                    if token_ids[position] in repeats:
                        self._repeat_counts[n] += 1
                followers.add(token_ids[position])

    def results(self) -> Iterator[tuple[float, str]]:
        """For each n, a p-value and the finding in words."""
        for n, name in _NGRAM_NAMES.items():
            probs, observed = np.array(self._repeat_probs[n]), self._repeat_counts[n]
            expected, p_value = probs.sum(), freedman_p_value(observed, probs)
            finding = (
                f"It repeats {name} {observed:,} times, where its reported probabilities give {expected:,.0f}, "
                f"as under a repetition penalty (p = {p_value:.1g})."
            )
            yield p_value, finding


def _report_missing_data(config: ProbeConfig, server: Server, completions: list[list[SampledToken]]) -> None:
    """Report failed requests and tokens without a log-probability, and raise if there are too many."""
    if failed := config.sequences - len(completions):
        message = f"{server.url} gave nothing for {failed} of {config.sequences} requests. {server.last_error:.300}"
        if failed > config.sequences / 2:
            raise RunError(message)
        notify(message)

    has_logp = [token.logp is not None for completion in completions for token in completion]
    if not any(has_logp):
        raise InputError(f"{server.url} answered without log-probabilities for its token ids. Check --request.")
    if not all(has_logp):
        notify(f"{has_logp.count(False)} of {len(has_logp)} tokens came with no log-probability, and are masked.")


def _add_sampling_tests(verdict: Verdict, quantiles: np.ndarray, repetition_test: RepetitionTest) -> Verdict:
    """The verdict with the tests' finding. A failure becomes its cause, unless it already names a bug."""
    if len(quantiles) < MIN_TOKENS:
        note = f"Only {len(quantiles)} tokens came with top log-probabilities: too few to test the server's draws."
        return replace(verdict, notes=(*verdict.notes, note))

    p_value, note = _uniformity_test(quantiles)
    if p_value >= SIGNIFICANCE_LEVEL:
        p_value, note = min((p_value, note), *repetition_test.results())
    first, *others = verdict.findings
    details = first.details | {"samples_as_reported": p_value >= SIGNIFICANCE_LEVEL, "sampling_p_value": p_value}
    remedy = (
        "Switch off whatever the server applies after it takes log-probabilities, or have it report the final ones: "
        "post_sampling_probs in a llama-server request, or --logprobs-mode processed_logprobs for vLLM."
    )
    if p_value >= SIGNIFICANCE_LEVEL:
        note = f"Its {len(quantiles):,} draws fit the probabilities that it reports (p = {p_value:.2g})."
    elif first.is_bug:
        first = replace(first, remedy=f"{first.remedy} {remedy}")
    else:
        summary = "The server does not sample from the distribution that it reports."
        return Verdict(
            (Finding("misreported", summary, (note, f"Of what it reports: {first.summary}"), remedy, details),)
        )
    return replace(
        verdict, findings=(replace(first, details=details), *others), notes=(*verdict.notes, note), caveats=()
    )


def _uniformity_test(quantiles: np.ndarray) -> tuple[float, str]:
    """The p-value of a Kolmogorov-Smirnov test against Uniform(0, 1), and what a rejection means, in words."""
    p_value = float(stats.kstest(quantiles, "uniform").pvalue)
    finding = (
        f"It draws {'likelier' if quantiles.mean() < 0.5 else 'rarer'} tokens than it reports: their mean quantile in "
        f"the reported distribution is {quantiles.mean():.2f}, where 0.50 is expected (p = {p_value:.1g})."
    )
    return p_value, finding
