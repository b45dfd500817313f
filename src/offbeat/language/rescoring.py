"""Auditing a dump against a local model: which side departs from it, and whether the tokens were drawn from it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import optimize, stats
from torch import Tensor

from offbeat import host
from offbeat.auditing.dumps import Dump
from offbeat.errors import InputError, notify
from offbeat.language.causal_lm import CausalLM
from offbeat.language.checks import make_checked_causal_lm
from offbeat.language.config import ProbeConfig
from offbeat.language.logprobs import LOGITS_PER_CHUNK
from offbeat.language.models import ModelSpec, describe_model, load_model, token_text
from offbeat.mismatch.findings import MIN_TOKENS, Finding, Verdict
from offbeat.mismatch.rollouts import UNKNOWN
from offbeat.mismatch.statistics import freedman_p_value, poisson_surprisal

_MAX_TOKENS_PER_SEQUENCE = 256
_TOKENS_TO_FIT_TEMPERATURE = 256
_SIGNIFICANCE_LEVEL = 1e-4
_TOP_KS = (1, 5, 10, 20, 40, 50, 100)
_TOP_PS = (0.5, 0.8, 0.9, 0.95, 0.98, 0.99)
_RANKED_TOKENS = 1024
# Past this mean gap, the local model's ranks say little about the sampler's.
_MAX_GAP_FOR_RANKS = 0.1


class _Sequence(NamedTuple):
    """The scored tokens of a sequence. Each field but `ids` has an entry for each."""

    ids: Tensor
    positions: Tensor
    hidden: Tensor
    logp_train: np.ndarray
    logp_sampler: np.ndarray


class _Draws(NamedTuple):
    """What the local model says of each token."""

    logp: np.ndarray
    likelier_mass: np.ndarray
    """The probability of all the tokens that are likelier than it."""
    is_cut: np.ndarray
    """(tokens, rules): whether each of `_TOP_KS` and then of `_TOP_PS` excludes it."""
    cut_mass: np.ndarray
    """(tokens, rules): the probability that each excludes."""
    is_repeat: np.ndarray
    repeat_mass: np.ndarray


def consult_model(
    dump: Dump, config: ProbeConfig, temperature: float | None
) -> tuple[Callable[[Verdict], Verdict] | None, Callable[[int], str]]:
    """A function that adds what rescoring shows to a verdict, if it can, and one from a token's id to its text."""
    assert config.model is not None
    if dump.rollouts.tokens is None:
        raise InputError(f"--model needs token ids, and there are none in {dump.name}. Record `tokens` too.")
    spec = ModelSpec(config.model, config.revision)
    tokenizer, parameters, vocab_size = describe_model(spec, trust_remote_code=config.trust_remote_code)
    largest_id = max(int(ids.values.max(initial=0)) for ids in (dump.rollouts.tokens, dump.rollouts.prompts) if ids)
    if largest_id >= vocab_size:
        raise InputError(f"{dump.name} has the id {largest_id}, which {config.model} lacks. Give the run's model.")

    decode = partial(token_text, tokenizer)
    if config.rescore and 4 * parameters > 0.8 * host.memory_bytes():
        notify(f"{config.model} does not fit in memory in float32, so it is used only to show the tokens as text.")
    elif config.rescore:
        model = load_model(spec, config.device, trust_remote_code=config.trust_remote_code)
        return partial(rescore, dump, make_checked_causal_lm(model), config.sequences, temperature), decode
    return None, decode


@torch.no_grad()
def rescore(dump: Dump, causal_lm: CausalLM, count: int, temperature: float | None, verdict: Verdict) -> Verdict:
    """The verdict, with what `count` of the sequences show. A `temperature` of None is fitted."""
    first = verdict.findings[0]
    sequences = list(islice(_run_model(dump, causal_lm, first.where, is_inside=True), count))
    if sum(len(sequence.positions) for sequence in sequences) < MIN_TOKENS:
        caveat = f"Not rescored: that needs {MIN_TOKENS} tokens whose `prompt_tokens` are known."
        return replace(verdict, caveats=(*verdict.caveats, caveat))
    train, sampler = _both_sides(sequences)
    if temperature is None:  # the run's own is that of the workers, steps and turns without the fault
        sound = list(islice(_run_model(dump, causal_lm, first.where, is_inside=False), 8)) if first.where else []
        temperature = _fit_temperature(causal_lm, sound or sequences)
    draws = _Draws(*map(np.concatenate, zip(*_score(causal_lm, sequences, temperature), strict=True)))

    gaps = {side: float(np.abs(logp - draws.logp).mean()) for side, logp in (("trainer", train), ("sampler", sampler))}
    closer, further = sorted(gaps, key=gaps.__getitem__)
    evidence = (
        f"Rescored locally at temperature {temperature:.2g}, {len(train):,} tokens have a mean gap of "
        f"{gaps['trainer']:.2g} to the trainer and {gaps['sampler']:.2g} to the sampler."
    )
    details = {"local_temperature": temperature, "local_gaps": gaps}
    if gaps[further] > 2 * gaps[closer] + 1e-3 and first.cause != "stale":  # there the trainer has rightly moved on
        evidence += f" So the {further} is the side that {'is wrong' if first.is_bug else 'departs from the model'}."
        details["wrong_side"] = further
    elif gaps[closer] > _MAX_GAP_FOR_RANKS:
        evidence += " Both are far from it: it may have other weights, or they may share a wrong prompt."
    first = replace(first, evidence=(*first.evidence, evidence), details=first.details | details)
    verdict = replace(verdict, findings=(first, *verdict.findings[1:]))

    explains_ranks = any(bug.cause in ("temperature", "truncation", "penalty") for bug in verdict.bugs)
    if gaps["sampler"] > _MAX_GAP_FOR_RANKS or explains_ranks:
        return verdict
    if (finding := _test_draws(draws, np.expm1((draws.logp - sampler).clip(None, 1)))) is None:
        note = "The tokens' ranks fit the local model: no top-p, top-k, greedy decoding or penalty shows in them."
        return replace(verdict, notes=(*verdict.notes, note), caveats=verdict.caveats[:-1])
    finding = replace(finding, evidence=(*finding.evidence, evidence), details=finding.details | details)
    return Verdict((*verdict.bugs, finding), verdict.notes, verdict.caveats[:-1])


def _both_sides(sequences: list[_Sequence]) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate([x.logp_train for x in sequences]), np.concatenate([x.logp_sampler for x in sequences])


def _run_model(dump: Dump, causal_lm: CausalLM, where: dict[str, list[Any]], *, is_inside: bool) -> Iterator[_Sequence]:
    """Sequences inside or outside `where`, the earliest first, since training moves away from the local weights."""
    paired, rollouts = dump.paired, dump.rollouts
    steps = np.zeros(len(paired.lengths)) if paired.steps is None else paired.steps
    is_member = np.ones(len(steps), bool)
    if "worker" in where and rollouts.workers is not None:
        is_member &= np.isin(rollouts.workers, where["worker"])
    if "step" in where:
        is_member &= np.any([(steps >= first) & (steps <= last) for first, last in where["step"]], axis=0)
    order = np.lexsort((np.random.default_rng(0).random(len(steps)), steps))
    order = order[is_member[order] == (is_inside or "turn" in where)]

    for index in order.tolist():
        (ids, positions), sequence = rollouts.context(index), paired.take(np.array([index]))
        length = min([*np.flatnonzero(ids == UNKNOWN)[:1], causal_lm.max_length or len(ids), len(ids)])
        is_usable = sequence.is_scored & (positions < length) & (positions[0] > 0)
        if "turn" in where and rollouts.turns is not None:
            is_usable &= np.isin(rollouts.turns.row(index)[rollouts.mask.row(index)], where["turn"]) == is_inside
        if len(rows := np.flatnonzero(is_usable)[:_MAX_TOKENS_PER_SEQUENCE]):
            tensors = (torch.tensor(x, dtype=torch.long, device=causal_lm.device) for x in (ids, positions[rows]))
            id_tensor, position_tensor = tensors
            hidden = causal_lm.hidden_states(id_tensor[None, : positions[rows[-1]]])[0, position_tensor - 1]
            yield _Sequence(id_tensor, position_tensor, hidden, sequence.logp_train[rows], sequence.logp_sampler[rows])


def _fit_temperature(causal_lm: CausalLM, sequences: list[_Sequence]) -> float:
    """The temperature at which the model gives one side's values. If each side has one, the tokens choose."""
    train, sampler = _both_sides(sequences)
    rows = np.linspace(0, len(train) - 1, min(len(train), _TOKENS_TO_FIT_TEMPERATURE)).astype(int)
    logits = causal_lm.logits(torch.cat([sequence.hidden for sequence in sequences])[rows])
    tokens = torch.cat([sequence.ids[sequence.positions] for sequence in sequences])[rows, None]

    def logp_at(temperature: float) -> np.ndarray:
        return (logits / temperature).log_softmax(dim=1).gather(1, tokens)[:, 0].cpu().numpy()

    def fit(logp: np.ndarray) -> tuple[float, float]:
        def gap_at(temperature: float) -> float:
            return float(np.abs(logp_at(temperature) - logp[rows]).mean())

        best = optimize.minimize_scalar(gap_at, bounds=(0.05, 3), options={"xatol": 2e-3})
        return (1.0, gap_at(1.0)) if gap_at(1.0) < 1.2 * best.fun else (round(float(best.x), 2), float(best.fun))

    fits = [fit(train), fit(sampler)]
    close_enough = 2 * min(gap for _, gap in fits) + 0.03
    return max((temperature for temperature, gap in fits if gap < close_enough), key=lambda x: logp_at(x).sum())


def _score(causal_lm: CausalLM, sequences: list[_Sequence], temperature: float) -> Iterator[_Draws]:
    vocab_size = causal_lm.network.get_input_embeddings().num_embeddings
    chunk_size = max(1, LOGITS_PER_CHUNK // vocab_size)
    for ids, all_positions, all_hidden, _, _ in sequences:
        first_positions = torch.full((vocab_size,), len(ids), device=ids.device)
        first_positions.scatter_reduce_(0, ids, torch.arange(len(ids), device=ids.device), "amin")
        for positions, hidden in zip(all_positions.split(chunk_size), all_hidden.split(chunk_size), strict=True):
            log_probs = (causal_lm.logits(hidden) / temperature).log_softmax(dim=1)
            logp, probs = log_probs.gather(1, ids[positions, None]), log_probs.exp()
            is_likelier = log_probs > logp
            likelier_mass = (probs * is_likelier).sum(dim=1, keepdim=True)

            cdf = probs.topk(min(_RANKED_TOKENS, probs.shape[1])).values.cumsum(dim=1)
            top_ks = torch.tensor(_TOP_KS, device=ids.device)
            top_ps = cdf.new_tensor(_TOP_PS).repeat(len(cdf), 1)
            last_kept = torch.cat([top_ks.expand(len(cdf), -1) - 1, torch.searchsorted(cdf, top_ps)], dim=1)
            kept_mass = cdf.gather(1, last_kept.clamp(max=cdf.shape[1] - 1))
            kept_mass[:, len(_TOP_KS) :].clamp_(min=top_ps)
            is_cut = torch.cat([is_likelier.sum(dim=1, keepdim=True) >= top_ks, likelier_mass >= top_ps], dim=1)

            repeat_mass = (probs * (first_positions[: probs.shape[1]] < positions[:, None])).sum(dim=1)
            is_repeat = first_positions[ids[positions]] < positions
            columns = logp[:, 0], likelier_mass[:, 0], is_cut, (1 - kept_mass).clamp(min=0), is_repeat, repeat_mass
            yield _Draws(*(column.cpu().numpy() for column in columns))


def _test_draws(draws: _Draws, excess_weights: np.ndarray) -> Finding | None:
    """Test for a cut-off in rank, for a shift in the tokens' quantiles, and for too few repeats.

    `excess_weights` are the local model's probabilities over the sampler's, minus 1. They bound how far the two differ,
    as by training, and so what the model may expect of the sampler's tokens.
    """
    total_variation = float(np.abs(excess_weights).mean() / 2)
    tokens_never_drawn = max(0.0, 2 * np.linalg.norm(excess_weights) - excess_weights.sum())
    count, rules = len(draws.logp), [f"top-k {k}" for k in _TOP_KS] + [f"top-p {p}" for p in _TOP_PS]
    observed, expected = draws.is_cut.sum(axis=0), (draws.cut_mass.sum(axis=0) - tokens_never_drawn).clip(0)
    for rule in np.argsort(-expected):
        is_absent = observed[rule] < 0.05 * expected[rule]
        if is_absent and poisson_surprisal(observed[rule], expected[rule]) > math.log(len(rules) / _SIGNIFICANCE_LEVEL):
            name = "greedy decoding" if rules[rule] == "top-k 1" else f"about {rules[rule]}"
            evidence = f"{observed[rule]} tokens lie outside {rules[rule]}, where {expected[rule]:.0f} are expected."
            return _misreported(name, evidence)

    repeats, repeat_mass = int(draws.is_repeat.sum()), draws.repeat_mass.clip(0, 1)
    is_short = repeats < 0.85 * repeat_mass.sum() - count * total_variation
    if is_short and freedman_p_value(repeats, repeat_mass) < _SIGNIFICANCE_LEVEL:
        return _misreported(
            "a repetition penalty", f"{repeats} tokens are repeats, where {repeat_mass.sum():.0f} are expected."
        )

    quantiles = draws.likelier_mass + np.random.default_rng(0).random(count) * np.exp(draws.logp)
    distance = stats.kstest(quantiles, "uniform").statistic - total_variation
    if distance > 0.03 and stats.kstwo.sf(distance, count) < _SIGNIFICANCE_LEVEL:
        name = f"a {'lower' if quantiles.mean() < 0.5 else 'higher'} temperature"
        return _misreported(
            name, f"The tokens' mean quantile, likeliest first, is {quantiles.mean():.2f}, and not 0.5."
        )
    return None


def _misreported(decoding: str, evidence: str) -> Finding:
    return Finding(
        cause="misreported",
        summary=f"The sampler does not draw from the distribution that it reports: its tokens show {decoding}.",
        evidence=(evidence,),
        remedy="Switch that off; or apply it on both sides, and have the sampler report its final log-probabilities "
        "(in vLLM, --logprobs-mode processed_logprobs). The model's generation_config.json may be what sets it.",
        details={"decoding": decoding, "samples_as_reported": False},
    )
