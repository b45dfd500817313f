"""Sampling from a vLLM server by token ids, and sending it each new LoRA adapter.

The server reads an adapter from the run's folder. Each has a new name and path, on which the prefix cache is keyed.
"""

import contextlib
import json
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from offbeat import storage
from offbeat.errors import InputError, RunError
from offbeat.grpo.config import GRPOConfig
from offbeat.language.causal_lm import TokenIds
from offbeat.language.connection import Connection, TimedOut, Unreachable
from offbeat.language.generation import Completion
from offbeat.language.models import LanguageModel
from offbeat.language.servers import VLLM_FIELDS, parse_vllm_response
from offbeat.ranks import Ranks

Answer = TypeVar("Answer")

_SECONDS_BETWEEN_RETRIES = 1.0
_SECONDS_TO_UNLOAD_AT_THE_END = 2.0
_HOW_TO_START = (
    "Start vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank of at least {rank}, on a "
    "machine where it can read {folder}."
)


class ServerSampler:
    """A `Sampler` that asks `config.server`. The first rank writes the adapters, into `folder`."""

    def __init__(self, config: GRPOConfig, model: LanguageModel, folder: Path, ranks: Ranks) -> None:
        self._config, self._model, self._folder, self._ranks = config, model, folder.resolve(), ranks
        self._connection = Connection(config.server or "", config.timeout or None, config.concurrency, retries=0)
        self.url = self._connection.url
        self._prefix = ranks.gather(f"offbeat-{uuid.uuid4().hex[:8]}")[0]
        self._adapter_name = ""
        self._is_closed = threading.Event()

    def sync_weights(self, version: int) -> None:
        """Have the server sample from the model's current adapter. Every rank must call it."""
        previous, name = self._adapter_name, f"{self._prefix}-{version}"
        if name == previous:
            return
        self._adapter_name = name
        if self._ranks.is_first:
            with storage.writing(self._folder):
                self._model.peft_model.save_pretrained(self._folder / name, save_embedding_layers=False)
            self._with_retries(self._load_adapter)
        self._ranks.gather(None)  # after this, no rank is using the previous one
        if self._ranks.is_first and previous:
            self._unload_adapter(self._connection, previous)

    def __call__(self, prompts: Sequence[TokenIds], uniforms: np.ndarray | None) -> list[Completion]:
        assert uniforms is not None  # greedy evaluation is local
        seeds = (uniforms[0] * 2**31).astype(int).tolist()
        return self._connection.map(
            lambda *request: self._with_retries(partial(self._complete, *request)), prompts, seeds
        )

    def close(self) -> None:
        """End any retries, and leave no adapter behind, on the server or on the disk."""
        self._is_closed.set()
        if self._ranks.is_first:
            if self._adapter_name:
                impatient = Connection(
                    self._config.server or "", _SECONDS_TO_UNLOAD_AT_THE_END, concurrency=1, retries=0
                )
                self._unload_adapter(impatient, self._adapter_name)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _complete(self, prompt: TokenIds, seed: int) -> Completion:
        config, stop_token_ids = self._config, self._model.stop_token_ids
        body = VLLM_FIELDS | {
            "model": self._adapter_name,
            "prompt": list(prompt),
            "max_tokens": config.max_new_tokens,
            "temperature": config.temperature,
            "stop_token_ids": stop_token_ids,
            "logprobs": 1,
            "seed": seed,
        }
        status, text = self._post("/v1/completions", body)
        if status == 404:  # it has restarted, and forgotten the adapter
            self._load_adapter()
            status, text = self._post("/v1/completions", body)
        if status != 200:
            raise InputError(f"{self.url} refused a request with {status}: {self._connection.redact(text)!r:.300}")

        try:
            tokens = parse_vllm_response(json.loads(text))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            tokens = []
        token_ids = [token.id for token in tokens]
        if not (
            0 < len(tokens) <= config.max_new_tokens and 0 <= min(token_ids) <= max(token_ids) < self._model.vocab_size
        ):
            raise InputError(
                f"{self.url} did not answer with token ids of {self._model.spec.name} and their log-probabilities, but "
                f"with {self._connection.redact(text)!r:.200}. It must be a vLLM that serves this model."
            )
        logp = np.array([token.logp for token in tokens], np.float32)
        return Completion(token_ids, logp, None, is_truncated=token_ids[-1] not in stop_token_ids)

    def _load_adapter(self) -> None:
        body = {"lora_name": self._adapter_name, "lora_path": str(self._folder / self._adapter_name)}
        status, text = self._connection.call("POST", "/v1/load_lora_adapter", body)
        if status == 200 or "already been loaded" in text:
            return
        advice = _HOW_TO_START.format(rank=self._config.lora_rank, folder=self._folder)
        error_type = RunError if status > 500 else InputError  # it gives 500 for an adapter that it cannot take
        raise error_type(
            f"{self.url} did not load the adapter: {status}, {self._connection.redact(text)!r:.300}. {advice}"
        )

    def _unload_adapter(self, connection: Connection, name: str) -> None:
        with contextlib.suppress(InputError, RunError):  # a server that has gone holds nothing
            connection.call("POST", "/v1/unload_lora_adapter", {"lora_name": name})
        shutil.rmtree(self._folder / name, ignore_errors=True)

    def _post(self, path: str, body: dict[str, Any]) -> tuple[int, str]:
        status, text = self._connection.call("POST", path, body)
        if status >= 500 or status == 429:
            raise RunError(f"{self.url}{path} answered {status}: {self._connection.redact(text)!r:.200}")
        return status, text

    def _with_retries(self, request: Callable[[], Answer]) -> Answer:
        """Repeat a request that fails for want of a working server, until `retry_seconds` after its first failure."""
        deadline = None
        while True:
            try:
                return request()
            except TimedOut:
                raise
            except (Unreachable, RunError) as error:
                is_late = (
                    deadline is not None and time.monotonic() >= deadline
                )  # an idle connection may just have closed
                deadline = deadline or time.monotonic() + self._config.retry_seconds
                if is_late or self._is_closed.wait(min(_SECONDS_BETWEEN_RETRIES, self._config.retry_seconds)):
                    raise RunError(
                        f"The server has not come back in {self._config.retry_seconds:g} seconds. {error}"
                    ) from error
