"""Asking an inference server for completions, by token ids. The contracts are llama-server's and vLLM's."""

import base64
import json
import math
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote, unquote_to_bytes

import urllib3
from urllib3 import exceptions

from offbeat.errors import InputError, RunError
from offbeat.language.config import ProbeConfig
from offbeat.redaction import MASK, secrets_in

RIVALS = 20
"""The likeliest tokens to ask about at each position. vLLM allows no more by default."""
RETRIES = 2
KEY_VARIABLE = "OFFBEAT_API_KEY"

# Servers truncate and penalise by their own defaults, so each such field is sent with the value that turns it off.
_NEUTRAL = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_NEUTRAL_FOR_VLLM = _NEUTRAL | {"repetition_penalty": 1.0}
_NEUTRAL_FOR_LLAMA = _NEUTRAL | {
    "repeat_penalty": 1.0,
    "dry_multiplier": 0.0,
    "typical_p": 1.0,
    "xtc_probability": 0.0,
    "top_n_sigma": -1.0,
    "dynatemp_range": 0.0,
    "mirostat": 0,
    "adaptive_target": -1.0,
}


class Token(NamedTuple):
    id: int
    logp: float | None
    """None where the server has no entry for it."""
    rivals: dict[int, float]
    """The log-probabilities of the likeliest tokens."""


def likeliest(token: Token) -> dict[int, float]:
    """The probabilities that were reported at its position, likeliest first. Empty if any is missing or NaN."""
    if token.logp is None or any(map(math.isnan, (token.logp, *token.rivals.values()))):
        return {}
    ranked = sorted(token.rivals, key=lambda rival: (-token.rivals[rival], rival))[:RIVALS]
    return {rival: math.exp(min(token.rivals[rival], 0)) for rival in ranked}


class Server:
    def __init__(self, config: ProbeConfig) -> None:
        self._config, self.last_refusal = config, ""
        self.url, login = _root_and_login(config.server or "")
        self._authorisation, secrets = _authorisation(login)
        self._secrets = sorted(filter(None, {*secrets, *secrets_in(config.request)}), key=len, reverse=True)
        statuses = (429, 502, 503, 504)
        retries = urllib3.Retry(
            RETRIES,
            backoff_factor=0.25,
            status_forcelist=statuses,
            allowed_methods=None,
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        headers = {"Authorization": self._authorisation} if self._authorisation else None
        self._pool = urllib3.PoolManager(headers=headers, retries=retries, timeout=config.timeout)
        self._is_llama = self._has_props() if config.api is None else config.api == "llama"
        self._served = None if self._is_llama else config.served_model or self._first_model()

    def complete(self, prompt: Sequence[int], seed: int) -> list[Token] | None:
        """None if the server could not put its own output into JSON, as when that is not valid UTF-8."""
        config = self._config
        body: dict[str, Any] = {"prompt": list(prompt), "temperature": config.temperature}
        if self._is_llama:
            path, parse = "/completion", _llama_tokens
            body |= {"n_predict": config.max_new_tokens, "n_probs": RIVALS, "return_tokens": True}
            body |= {"cache_prompt": False, **_NEUTRAL_FOR_LLAMA}
        else:
            path, parse = "/v1/completions", _vllm_tokens
            body |= {"model": self._served, "max_tokens": config.max_new_tokens, "logprobs": RIVALS}
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": True, **_NEUTRAL_FOR_VLLM}
        status, text = self._call("POST", path, body | {"seed": seed} | (config.request or {}))
        if status == 500 and self._is_llama:
            self.last_refusal = self._masked(text)
            return None
        if status != 200:
            kind = InputError if status < 500 else RunError
            raise kind(f"{self.url}{path} answered {status}: {self._masked(text)!r:.300}")
        try:
            return parse(json.loads(text))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise InputError(
                f"{self.url}{path} answered without log-probabilities for its token ids "
                f"({self._masked(repr(error)):.200}): {self._masked(text)!r:.200}. "
                "Check --api and --request, and that the server is allowed to report them."
            ) from None

    def _has_props(self) -> bool:
        """Only llama-server has that endpoint."""
        status, text = self._call("GET", "/props")
        if status == 503:
            raise InputError(f"{self.url} is not ready: /props gives 503, {self._masked(text)!r:.120}. Wait for it.")
        return status == 200

    def _first_model(self) -> str:
        status, text = self._call("GET", "/v1/models")
        try:
            return json.loads(text)["data"][0]["id"]
        except (ValueError, LookupError, TypeError):
            raise InputError(
                f"{self.url} is no llama-server or vLLM that is ready: /v1/models gives {status}, "
                f"{self._masked(text)!r:.120}."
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
            raise RunError(f"{self.url}{path} failed in {1 + RETRIES} tries: {self._masked(str(reason))}") from None
        # A gateway may forbid every path but the API's, so only a 401 says anything at /props.
        if answer.status == 401 or (answer.status == 403 and path != "/props"):
            raise InputError(f"{self.url}{path} answered {answer.status}: {self._why_unauthorised()}")
        return answer.status, answer.data.decode(errors="replace")

    def _why_unauthorised(self) -> str:
        if not self._authorisation:
            return f"it wants an API key. Put the key in the environment variable {KEY_VARIABLE}."
        if self._authorisation.startswith("Basic"):
            return f"it refuses the URL's user and password. For an API key, leave them out and set {KEY_VARIABLE}."
        return f"it refuses the API key in {KEY_VARIABLE}. Check the key."

    def _masked(self, text: str) -> str:
        """A server's complaint may quote the request."""
        for secret in self._secrets:
            for form in (json.dumps(secret)[1:-1], secret):
                text = text.replace(form, MASK)
        return text


def _root_and_login(url: str) -> tuple[str, str]:
    """The URL without its `user:password`, which is safe to show, and those. No refusal quotes either."""
    scheme, _, rest = url.strip().partition("://") if re.match(r"\s*\w+://", url) else ("http", "", url.strip())
    login, _, address = rest.rpartition("@")
    if any(character in login for character in "/?#"):
        raise InputError("server (--server) has /, ? or # before an @. In a password, write them as %2F, %3F and %23.")
    if "?" in address or "#" in address:
        raise InputError(f"server (--server) has a ? or a #. Give only the address, and any API key in {KEY_VARIABLE}.")
    try:
        parts = urllib3.util.parse_url(f"{scheme}://{address}")
    except exceptions.LocationParseError:
        parts = urllib3.util.Url()
    if parts.scheme not in ("http", "https") or not parts.host:
        shown = re.sub(r":(?!\d+(/|$)).*", f":{MASK}", address)  # what is no port may be a password with no host
        raise InputError(f"server (--server) is '{scheme}://{shown}', but must be a URL such as http://127.0.0.1:8080.")
    return parts.url.rstrip("/").removesuffix("/v1"), login


def _authorisation(login: str) -> tuple[str | None, list[str]]:
    """The header's value, from the URL's `user:password` or else the environment, and each form of its secret."""
    if login:
        user, _, password = login.partition(":")
        encoded = base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
        secret = password or user  # a lone name is a token
        return f"Basic {encoded}", [encoded, secret, unquote(secret)]
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} has a line break, or another character that no API key has. Set it again.")
    return f"Bearer {key}" if key else None, [key]


def _number(value: Any) -> float:
    """JSON has no NaN, so servers write null."""
    return math.nan if value is None else float(value)


def _llama_tokens(answer: Any) -> list[Token]:
    """A token that ends in mid-character has no entry, so entries are matched to tokens by their ids."""

    def logp(entry: Any) -> float:
        if "prob" in entry:  # with post_sampling_probs
            return math.log(entry["prob"]) if entry["prob"] > 0 else -math.inf
        return _number(entry["logprob"])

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
        Token(
            int(own),
            _number(logp),
            {int(key.removeprefix("token_id:")): _number(value) for key, value in (top or {}).items()},
        )
        for own, logp, top in zip(ids, scores["token_logprobs"], tops, strict=True)
    ]
