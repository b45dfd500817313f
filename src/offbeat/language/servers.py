"""A client that asks llama-server or vLLM for completions, as token ids with their log-probabilities."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from offbeat.errors import InputError, RunError
from offbeat.language.config import ProbeConfig
from offbeat.language.connection import Connection

TOP_LOGPROBS = 20
"""How many of the likeliest tokens to ask about at each position. vLLM allows no more by default."""

# Servers truncate and penalise by default, so each such field is sent with the value that turns it off.
_NEUTRAL_SAMPLING = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
VLLM_FIELDS = _NEUTRAL_SAMPLING | {
    "repetition_penalty": 1.0,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
}
_NEUTRAL_LLAMA_SAMPLING = _NEUTRAL_SAMPLING | {
    "repeat_penalty": 1.0,
    "dry_multiplier": 0.0,
    "typical_p": 1.0,
    "xtc_probability": 0.0,
    "top_n_sigma": -1.0,
    "dynatemp_range": 0.0,
    "mirostat": 0,
    "adaptive_target": -1.0,
}


class SampledToken(NamedTuple):
    """A token of a completion, with what the server reported at its position."""

    id: int
    logp: float | None
    """None where the server has no entry for it."""
    top_logprobs: dict[int, float]
    """The log-probabilities of the likeliest tokens, by id."""

    def top_probs(self) -> dict[int, float]:
        """The probabilities of the likeliest tokens, likeliest first. Empty if a value is missing or NaN."""
        if self.logp is None or any(map(math.isnan, (self.logp, *self.top_logprobs.values()))):
            return {}
        ranked = sorted(self.top_logprobs, key=lambda token: (-self.top_logprobs[token], token))[:TOP_LOGPROBS]
        return {token: math.exp(min(self.top_logprobs[token], 0)) for token in ranked}


class Server:
    """The inference server that `config.server` names. No error message shows a password or an API key."""

    def __init__(self, config: ProbeConfig) -> None:
        self._config = config
        self.last_error = ""
        """The server's response to the last request for which `complete` returned None."""
        self._connection = Connection(config.server or "", config.timeout, config.concurrency, config.request)
        self.url, self._redact = self._connection.url, self._connection.redact
        self._is_llama = self._detect_llama_server() if config.api is None else config.api == "llama"
        self._served_model = None if self._is_llama else config.served_model or next(iter(self._connection.models()))

    def complete(self, prompt: Sequence[int], seed: int) -> list[SampledToken] | None:
        """Sample one completion. None if the server could not put it into JSON, as when it is not valid UTF-8."""
        path = "/completion" if self._is_llama else "/v1/completions"
        status, text = self._connection.call("POST", path, self._request_body(prompt, seed))
        if status == 500 and self._is_llama:
            self.last_error = self._redact(text)
            return None
        if status != 200:
            error_type = InputError if status < 500 else RunError
            raise error_type(f"{self.url}{path} answered {status}: {self._redact(text)!r:.300}")

        parse = parse_llama_response if self._is_llama else parse_vllm_response
        try:
            return parse(json.loads(text))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise InputError(
                f"{self.url}{path} answered without log-probabilities for its token ids "
                f"({self._redact(repr(error)):.200}): {self._redact(text)!r:.200}. "
                "Check --api and --request, and that the server is allowed to report them."
            ) from None

    def complete_all(self, prompts: Sequence[Sequence[int]], seeds: Sequence[int]) -> list[list[SampledToken] | None]:
        """`complete` for each prompt, `concurrency` at a time. After an error, no further request is sent."""
        return self._connection.map(self.complete, prompts, seeds)

    def _request_body(self, prompt: Sequence[int], seed: int) -> dict[str, Any]:
        config = self._config
        api_fields: dict[str, Any]
        if self._is_llama:
            api_fields = {
                "n_predict": config.max_new_tokens,
                "n_probs": TOP_LOGPROBS,
                "return_tokens": True,
                "cache_prompt": False,
                **_NEUTRAL_LLAMA_SAMPLING,
            }
        else:
            api_fields = {
                "model": self._served_model,
                "max_tokens": config.max_new_tokens,
                "logprobs": TOP_LOGPROBS,
                **VLLM_FIELDS,
            }
        body = {"prompt": list(prompt), "temperature": config.temperature, **api_fields, "seed": seed}
        return body | (config.request or {})

    def _detect_llama_server(self) -> bool:
        """Whether the server answers at /props, as only llama-server does."""
        status, text = self._connection.call("GET", "/props")
        if status == 503:
            raise InputError(f"{self.url} is not ready: /props gives 503, {self._redact(text)!r:.120}. Wait for it.")
        return status == 200


def parse_llama_response(response: Any) -> list[SampledToken]:
    """The tokens of llama-server's /completion. One that ends in mid-character has no entry, so ids match them up."""

    def entry_logp(entry: Any) -> float:
        if "prob" in entry:  # with post_sampling_probs
            return math.log(entry["prob"]) if entry["prob"] > 0 else -math.inf
        return _float_or_nan(entry["logprob"])

    unmatched = list(response["completion_probabilities"])[::-1]  # the next entry is last
    tokens = []
    for token_id in map(int, response["tokens"]):
        if unmatched and unmatched[-1]["id"] == token_id:
            entry = unmatched.pop()
            top_entries = entry.get("top_logprobs") or entry.get("top_probs") or []
            top_logprobs = {top["id"]: entry_logp(top) for top in top_entries}
            tokens.append(SampledToken(token_id, entry_logp(entry), top_logprobs))
        else:
            tokens.append(SampledToken(token_id, None, {}))
    return tokens


def parse_vllm_response(response: Any) -> list[SampledToken]:
    """The tokens of vLLM's /v1/completions."""
    choice = response["choices"][0]
    token_ids, logprobs = choice["token_ids"], choice["logprobs"]
    top_by_position = logprobs.get("top_logprobs") or [{}] * len(token_ids)

    tokens = []
    for token_id, logp, top in zip(token_ids, logprobs["token_logprobs"], top_by_position, strict=True):
        top_logprobs = {int(key.removeprefix("token_id:")): _float_or_nan(value) for key, value in (top or {}).items()}
        tokens.append(SampledToken(int(token_id), _float_or_nan(logp), top_logprobs))
    return tokens


def _float_or_nan(value: Any) -> float:
    """JSON has no NaN, so servers write null."""
    return math.nan if value is None else float(value)
