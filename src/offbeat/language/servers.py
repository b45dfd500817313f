"""A client that asks llama-server or vLLM for completions, as token ids with their log-probabilities."""

import base64
import json
import math
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple
from urllib.parse import unquote, unquote_to_bytes

import urllib3
from urllib3 import exceptions

from offbeat.errors import InputError, RunError
from offbeat.language.config import ProbeConfig
from offbeat.redaction import MASK, secrets_in

TOP_LOGPROBS = 20
"""How many of the likeliest tokens to ask about at each position. vLLM allows no more by default."""
RETRIES = 2
KEY_VARIABLE = "OFFBEAT_API_KEY"

# Servers truncate and penalise by default, so each such field is sent with the value that turns it off.
_NEUTRAL_SAMPLING = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_NEUTRAL_VLLM_SAMPLING = _NEUTRAL_SAMPLING | {"repetition_penalty": 1.0}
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
        self.url, login = _split_url(config.server or "")
        self._authorisation, secrets = _authorisation_header(login)
        self._secrets = sorted(filter(None, {*secrets, *secrets_in(config.request)}), key=len, reverse=True)

        retries = urllib3.Retry(
            RETRIES,
            backoff_factor=0.25,
            status_forcelist=(429, 502, 503, 504),
            allowed_methods=None,
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        headers = {"Authorization": self._authorisation} if self._authorisation else None
        self._pool = urllib3.PoolManager(
            headers=headers, retries=retries, timeout=config.timeout, maxsize=config.concurrency
        )

        self._is_llama = self._detect_llama_server() if config.api is None else config.api == "llama"
        self._served_model = None if self._is_llama else config.served_model or self._first_served_model()

    def complete(self, prompt: Sequence[int], seed: int) -> list[SampledToken] | None:
        """Sample one completion. None if the server could not put it into JSON, as when it is not valid UTF-8."""
        path = "/completion" if self._is_llama else "/v1/completions"
        status, text = self._call("POST", path, self._request_body(prompt, seed))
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
        pool = ThreadPoolExecutor(self._config.concurrency, "offbeat-request")
        try:
            futures = [pool.submit(self.complete, *request) for request in zip(prompts, seeds, strict=True)]
            for future in as_completed(futures):
                future.result()
            return [future.result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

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
                "return_token_ids": True,
                "return_tokens_as_token_ids": True,
                **_NEUTRAL_VLLM_SAMPLING,
            }
        body = {"prompt": list(prompt), "temperature": config.temperature, **api_fields, "seed": seed}
        return body | (config.request or {})

    def _detect_llama_server(self) -> bool:
        """Whether the server answers at /props, as only llama-server does."""
        status, text = self._call("GET", "/props")
        if status == 503:
            raise InputError(f"{self.url} is not ready: /props gives 503, {self._redact(text)!r:.120}. Wait for it.")
        return status == 200

    def _first_served_model(self) -> str:
        status, text = self._call("GET", "/v1/models")
        try:
            return json.loads(text)["data"][0]["id"]
        except (ValueError, LookupError, TypeError):
            raise InputError(
                f"{self.url} is no llama-server or vLLM that is ready: /v1/models gives {status}, "
                f"{self._redact(text)!r:.120}."
            ) from None

    def _call(self, method: str, path: str, body: Any = None) -> tuple[int, str]:
        """Send a request, with retries, and return the response's status and text."""
        try:
            response = self._pool.request(method, self.url + path, json=body, redirect=False)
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
            raise RunError(f"{self.url}{path} failed in {1 + RETRIES} tries: {self._redact(str(reason))}") from None

        # A gateway may forbid every path but the API's, so only a 401 says anything at /props.
        if response.status == 401 or (response.status == 403 and path != "/props"):
            raise InputError(f"{self.url}{path} answered {response.status}: {self._why_unauthorised()}")
        return response.status, response.data.decode(errors="replace")

    def _why_unauthorised(self) -> str:
        if not self._authorisation:
            return f"it wants an API key. Put the key in the environment variable {KEY_VARIABLE}."
        if self._authorisation.startswith("Basic"):
            return f"it refuses the URL's user and password. For an API key, leave them out and set {KEY_VARIABLE}."
        return f"it refuses the API key in {KEY_VARIABLE}. Check the key."

    def _redact(self, text: str) -> str:
        """Mask the secrets in a server's response, which may quote the request."""
        for secret in self._secrets:
            json_escaped = json.dumps(secret)[1:-1]
            text = text.replace(json_escaped, MASK).replace(secret, MASK)
        return text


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


def _split_url(url: str) -> tuple[str, str]:
    """The server's root URL, which is safe to show, and its `user:password`, which no refusal quotes."""
    url = url.strip()
    if not re.match(r"\w+://", url):
        url = f"http://{url}"
    scheme, _, rest = url.partition("://")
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


def _authorisation_header(login: str) -> tuple[str | None, list[str]]:
    """The Authorization header, from the URL's `user:password` or else the environment, and each form of its secret."""
    if login:
        user, _, password = login.partition(":")
        encoded = base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
        secret = password or user  # a lone name is a token
        return f"Basic {encoded}", [encoded, secret, unquote(secret)]

    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} has a line break, or another character that no API key has. Set it again.")
    header = f"Bearer {key}" if key else None
    return header, [key]
