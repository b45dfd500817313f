"""Auditing a running inference server: it samples completions, and a local model scores the same token ids.

Paired log-probabilities cannot show whether the server samples from the distribution that it reports, so two
statistical tests check that: one on the ranks of the sampled tokens, and one on how often they repeat.
"""

import math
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
from offbeat.language.models import ModelSpec, load_model
from offbeat.language.prompts import read_prompts, tokenise_prompts
from offbeat.language.servers import SampledToken, Server
from offbeat.mismatch.diagnosis import BUGS, MIN_TOKENS, Verdict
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


def probe_server(config: ProbeConfig) -> tuple[Dump, Callable[[Verdict], Verdict]]:
    """Both sides' log-probabilities, and a function that adds the sampling tests' results to the verdict on them."""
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
    completions, logp_train = [], []
    for index in range(config.sequences):
        prompt_ids = prompts[index % len(prompts)].token_ids
        completion = server.complete(prompt_ids, int(rng.integers(2**31)))
        if not completion:
            continue
        token_ids = [token.id for token in completion]
        if min(token_ids) < 0 or max(token_ids) >= model.vocab_size:
            raise InputError(f"{server.url} sampled ids that {config.model} lacks. Give the model that it serves.")
        with torch.no_grad():
            logprobs = compute_logprobs(causal_lm, [prompt_ids], [token_ids], SamplingParams(config.temperature))
        completions.append(completion)
        logp_train.append(logprobs.logp[0].cpu().numpy())
        repetition_test.add(prompt_ids, completion)
    _report_missing_data(config, server, completions)

    arrays = {
        "logp_train": logp_train,
        "logp_sampler": [[token.logp or 0.0 for token in completion] for completion in completions],
        "mask": [[token.logp is not None for token in completion] for completion in completions],
    }
    quantiles = randomised_quantiles([token for completion in completions for token in completion], rng)
    dump = replace(dump_from_arrays(arrays), name=server.url)
    return dump, partial(_add_sampling_tests, quantiles=quantiles, repetition_test=repetition_test)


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
        """For each n, a p-value and the finding in words.

        Each token depends on those before it, so the p-value is Freedman's bound for a martingale:
        p = 2 exp(-d^2 / (2 (variance + d / 3))), where d = |observed - expected|.
        """
        for n, name in _NGRAM_NAMES.items():
            probs, observed = np.array(self._repeat_probs[n]), self._repeat_counts[n]
            expected, variance = probs.sum(), probs @ (1 - probs)
            gap = abs(observed - expected)
            p_value = min(1.0, 2 * math.exp(-(gap**2) / (2 * (variance + gap / 3)))) if gap else 1.0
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
        finding = f"Only {len(quantiles)} tokens came with top log-probabilities: too few to test the server's draws."
        return replace(verdict, evidence=(*verdict.evidence, finding))

    p_value, finding = _uniformity_test(quantiles)
    if p_value >= SIGNIFICANCE_LEVEL:
        p_value, finding = min((p_value, finding), *repetition_test.results())
    samples_as_reported = p_value >= SIGNIFICANCE_LEVEL
    details = verdict.details | {"samples_as_reported": samples_as_reported, "sampling_p_value": p_value}
    if samples_as_reported:
        finding = f"Its {len(quantiles):,} draws fit the probabilities that it reports (p = {p_value:.2g})."
        return replace(verdict, evidence=(*verdict.evidence, finding), details=details)

    remedy = (
        "Switch off whatever the server applies after it takes log-probabilities, or have it report the final ones: "
        "post_sampling_probs in a llama-server request, or --logprobs-mode processed_logprobs for vLLM."
    )
    if verdict.cause in BUGS:
        evidence = (*verdict.evidence, finding)
        return replace(verdict, evidence=evidence, remedy=f"{verdict.remedy} {remedy}", details=details)
    summary = "The server does not sample from the distribution that it reports."
    return Verdict("misreported", summary, (finding, f"Of what it reports: {verdict.summary}"), remedy, details)


def _uniformity_test(quantiles: np.ndarray) -> tuple[float, str]:
    """The p-value of a Kolmogorov-Smirnov test against Uniform(0, 1), and what a rejection means, in words."""
    p_value = float(stats.kstest(quantiles, "uniform").pvalue)
    finding = (
        f"It draws {'likelier' if quantiles.mean() < 0.5 else 'rarer'} tokens than it reports: their mean quantile in "
        f"the reported distribution is {quantiles.mean():.2f}, where 0.50 is expected (p = {p_value:.1g})."
    )
    return p_value, finding
