"""Copies of a text environment, which has Gymnasium's `reset` and `step` with text as observations and actions."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from offbeat.envs.sources import EnvSource, make_text_env
from offbeat.envs.user_code import guard_calls
from offbeat.errors import InputError, RewardError


class TextStep(NamedTuple):
    observation: str
    reward: float
    terminated: bool
    truncated: bool
    success: float
    """`info["is_success"]`, or NaN."""


class TextEnvs:
    """Makes a copy for each episode that is played at once, and reuses it for later ones."""

    def __init__(self, source: EnvSource) -> None:
        self._source = source
        self._copies: list[Any] = []

    def reset(self, seeds: Sequence[int], rows: Sequence[Mapping[str, Any]]) -> list[str]:
        """Start an episode in each of the first copies, with a prompt's other columns as its `options`."""
        with guard_calls(self._source.name, self._source.timeout) as guard:
            while len(self._copies) < len(seeds):
                env = guard(make_text_env)(self._source)
                if any(env is other for other in self._copies):
                    raise InputError(
                        f"{self._source.name} returned the same environment twice. Make a new one each time."
                    )
                self._copies.append(env)
            results = [
                guard(env.reset)(seed=seed, **({"options": copy.deepcopy(row)} if row else {}))
                for env, seed, row in zip(self._copies, seeds, rows, strict=False)
            ]
        for result in results:
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], str)):
                raise self._bad_answer("reset", result, "(text, info)")
        return [observation for observation, _ in results]

    def step(self, replies: Mapping[int, str]) -> dict[int, TextStep]:
        """Give each reply to the copy with its index."""
        if not replies:
            return {}
        with guard_calls(self._source.name, self._source.timeout) as guard:
            return {index: self._parse(guard(self._copies[index].step)(reply)) for index, reply in replies.items()}

    def close(self) -> None:
        with guard_calls(self._source.name, self._source.timeout) as guard:
            while self._copies:
                guard(getattr(self._copies.pop(), "close", lambda: None))()

    def _parse(self, result: Any) -> TextStep:
        try:
            observation, reward, terminated, truncated, info = result
            success = float(info.get("is_success", math.nan))
            step = TextStep(observation or "", float(reward), bool(terminated), bool(truncated), success)
        except (TypeError, ValueError, AttributeError):
            step = None
        if step is None or not isinstance(step.observation, str) or not math.isfinite(step.reward):
            raise self._bad_answer("step", result, "(text, a finite reward, terminated, truncated, info)")
        return step

    def _bad_answer(self, method: str, result: Any, wanted: str) -> RewardError:
        return RewardError(f"The {method} of {self._source.name} returned {result!r:.200}, but must return {wanted}.")
