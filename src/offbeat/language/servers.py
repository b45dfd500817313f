"""Asking an inference server for completions, by token ids. The contracts are llama-server's and vLLM's."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import urllib3
from urllib3 import exceptions

from offbeat.errors import InputError, RunError
from offbeat.language.config import ProbeConfig

RIVALS = 20
"""The likeliest tokens to ask about at each position. vLLM allows no more by default."""
RETRIES = 2


class Token(NamedTuple):
    id: int
    logp: float | None
    """None where the server has no entry for it."""
    rivals: dict[int, float]
    """The log-probabilities of the likeliest tokens."""


class Server:
    def __init__(self, config: ProbeConfig) -> None:
        self._config, self.url, self.last_refusal = config, _root(config.server or ""), ""
        statuses = (429, 502, 503, 504)
        retries = urllib3.Retry(
            RETRIES,
            backoff_factor=0.25,
            status_forcelist=statuses,
            allowed_methods=None,
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        self._pool = urllib3.PoolManager(retries=retries, timeout=config.timeout)
        self._is_llama = self._call("GET", "/props")[0] == 200 if config.api is None else config.api == "llama"
        self._served = None if self._is_llama else config.served_model or self._first_model()

    def complete(self, prompt: Sequence[int], seed: int) -> list[Token] | None:
        """None if the server could not put its own output into JSON, as when that is not valid UTF-8."""
        config = self._config
        # Servers truncate by default, so every such field is sent.
        body = {"prompt": list(prompt), "temperature": config.temperature, "top_p": 1.0, "top_k": 0, "min_p": 0.0}
        if self._is_llama:
            path, parse = "/completion", _llama_tokens
            body |= {"n_predict": config.max_new_tokens, "n_probs": RIVALS, "return_tokens": True}
            body |= {"cache_prompt": False, "samplers": ["top_k", "top_p", "min_p", "temperature"]}
        else:
            path, parse = "/v1/completions", _vllm_tokens
            body |= {"model": self._served, "max_tokens": config.max_new_tokens, "logprobs": RIVALS}
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": True, "repetition_penalty": 1.0}
        status, text = self._call("POST", path, body | {"seed": seed} | (config.request or {}))
        if status == 500 and self._is_llama:
            self.last_refusal = text
            return None
        if status != 200:
            raise (InputError if status < 500 else RunError)(f"{self.url}{path} answered {status}: {text!r:.300}")
        try:
            return parse(json.loads(text))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise InputError(
                f"{self.url}{path} answered without log-probabilities for its token ids ({error!r}): {text!r:.200}. "
                "Check --api and --request, and that the server is allowed to report them."
            ) from error

    def _first_model(self) -> str:
        status, text = self._call("GET", "/v1/models")
        try:
            return json.loads(text)["data"][0]["id"]
        except (ValueError, LookupError, TypeError):
            raise InputError(
                f"{self.url} is no llama-server or vLLM that is ready: /v1/models gives {status}, {text!r:.120}."
            ) from None

    def _call(self, method: str, path: str, body: Any = None) -> tuple[int, str]:
        try:
            answer = self._pool.request(method, self.url + path, json=body, redirect=False)
        except exceptions.HTTPError as error:
            reason = getattr(error, "reason", error)
            if isinstance(reason, exceptions.NewConnectionError):
                why = "the connection was refused" if "refused" in str(reason) else str(reason).rpartition(": ")[2]
                raise InputError(f"Cannot reach {self.url}: {why}. Start the server, or check --server.") from error
            if isinstance(reason, exceptions.TimeoutError):
                raise RunError(
                    f"{self.url}{path} timed out: no answer within {self._config.timeout:g} s, in {1 + RETRIES} tries. "
                    "Raise --timeout."
                ) from error
            raise RunError(f"{self.url}{path} failed in {1 + RETRIES} tries: {reason}") from error
        return answer.status, answer.data.decode(errors="replace")


def _root(url: str) -> str:
    try:
        parts = urllib3.util.parse_url(url if "://" in url else f"http://{url}")
    except exceptions.LocationParseError:
        parts = urllib3.util.Url()
    if parts.scheme not in ("http", "https") or not parts.host:
        raise InputError(f"server (--server) is {url!r}, but must be a URL such as http://127.0.0.1:8080.")
    return parts.url.rstrip("/").removesuffix("/v1")


def _llama_tokens(answer: Any) -> list[Token]:
    """A token that ends in mid-character has no entry, so entries are matched to tokens by their ids."""

    def logp(entry: Any) -> float:
        if "prob" in entry:  # with post_sampling_probs
            return math.log(entry["prob"]) if entry["prob"] > 0 else -math.inf
        return float(entry["logprob"])

    entries, tokens = list(answer["completion_probabilities"])[::-1], []
    for own in map(int, answer["tokens"]):
        if entries and entries[-1]["id"] == own:
            entry = entries.pop()
            rivals = entry.get("top_logprobs") or entry.get("top_probs") or []
            tokens.append(Token(own, logp(entry), {rival["id"]: logp(rival) for rival in rivals}))
        else:
            tokens.append(Token(own, None, {}))
    return tokens


def _vllm_tokens(answer: Any) -> list[Token]:
    choice = answer["choices"][0]
    ids, scores = choice["token_ids"], choice["logprobs"]
    tops = scores.get("top_logprobs") or [{}] * len(ids)
    return [
        Token(int(own), float(logp), {int(key.removeprefix("token_id:")): float(value) for key, value in top.items()})
        for own, logp, top in zip(ids, scores["token_logprobs"], tops, strict=True)
    ]
