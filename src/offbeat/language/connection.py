"""An HTTP connection to an inference server, with retries, that keeps its password or API key out of every error."""

import base64
import json
import os
import re
from collections.abc import Callable, Iterable
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar
from urllib.parse import unquote, unquote_to_bytes

import urllib3
from urllib3 import exceptions

from offbeat.errors import InputError, RunError
from offbeat.pages.markup import format_count
from offbeat.redaction import MASK, secrets_in

Answer = TypeVar("Answer")

RETRIES = 2
KEY_VARIABLE = "OFFBEAT_API_KEY"


class Unreachable(InputError):
    """Nothing takes a connection at the server's address."""


class TimedOut(RunError):
    """The server took a request, and gave no answer."""


class Connection:
    """`request` holds any fields of the user's that will be sent, since an answer may quote their secrets."""

    def __init__(
        self, url: str, timeout: float | None, concurrency: int, request: Any = None, retries: int = RETRIES
    ) -> None:
        self._timeout, self._concurrency = timeout, concurrency
        self._tries = format_count(1 + retries, "try", "tries")
        self.url, login = _split_url(url)
        self._authorisation, secrets = _authorisation_header(login)
        self._secrets = sorted(filter(None, {*secrets, *secrets_in(request)}), key=len, reverse=True)

        policy = urllib3.Retry(
            retries,
            backoff_factor=0.25,
            status_forcelist=(429, 502, 503, 504),
            allowed_methods=None,
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        headers = {"Authorization": self._authorisation} if self._authorisation else None
        self._pool = urllib3.PoolManager(headers=headers, retries=policy, timeout=timeout, maxsize=concurrency)

    def models(self) -> dict[str, int | None]:
        """The models that a vLLM server lists, each with the most tokens that it takes in a sequence, if it says."""
        status, text = self.call("GET", "/v1/models")
        try:
            first, *others = json.loads(text)["data"]
            lengths = {model["id"]: model.get("max_model_len") for model in (first, *others)}
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(
                f"{self.url} is no llama-server or vLLM that is ready: /v1/models gives {status}, "
                f"{self.redact(text)!r:.120}."
            ) from None
        return {name: length if isinstance(length, int) else None for name, length in lengths.items()}

    def call(self, method: str, path: str, body: Any = None) -> tuple[int, str]:
        """Send a request, with retries, and return the response's status and text."""
        try:
            response = self._pool.request(method, self.url + path, json=body, redirect=False)
        except exceptions.HTTPError as error:
            reason = getattr(error, "reason", error)
            if isinstance(reason, exceptions.NewConnectionError):
                why = "the connection was refused" if "refused" in str(reason) else str(reason).rpartition(": ")[2]
                raise Unreachable(f"Cannot reach {self.url}: {why}. Start the server, or check --server.") from error
            if isinstance(reason, exceptions.TimeoutError):
                raise TimedOut(
                    f"{self.url}{path} timed out: no answer within {self._timeout:g} s, in {self._tries}. "
                    "Raise --timeout."
                ) from error
            raise RunError(f"{self.url}{path} failed in {self._tries}: {self.redact(str(reason))}") from None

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

    def redact(self, text: str) -> str:
        """Mask the secrets in a server's response, which may quote the request."""
        for secret in self._secrets:
            json_escaped = json.dumps(secret)[1:-1]
            text = text.replace(json_escaped, MASK).replace(secret, MASK)
        return text

    def map(self, send: Callable[..., Answer], *arguments: Iterable[Any]) -> list[Answer]:
        """Like the built-in `map`, with `concurrency` calls at a time. After an error, no further call is begun."""
        requests = list(zip(*arguments, strict=True))
        # Unlike an executor's, its threads are not waited for at exit, which a server that hangs would block.
        with ThreadPool(max(1, min(self._concurrency, len(requests)))) as pool:
            answers = dict(pool.imap_unordered(lambda index: (index, send(*requests[index])), range(len(requests))))
        return [answers[index] for index in range(len(requests))]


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
