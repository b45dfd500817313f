"""What a sampler is, wherever it runs: in this process, in workers or on Ray."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic, Protocol, Self, TypeVar

from offbeat.envs.calls import EnvCall
from offbeat.envs.sources import EnvSource


class SamplingRequest(Protocol):
    @property
    def steps_before(self) -> int: ...

    def for_envs(self, env_ids: range) -> Self:
        """The part of the request that is for these environments."""


Request = TypeVar("Request", bound=SamplingRequest)
Request_contra = TypeVar("Request_contra", contravariant=True)
Reply = TypeVar("Reply")
Reply_co = TypeVar("Reply_co", covariant=True)


class Sampler(Protocol[Request_contra, Reply_co]):
    """Answers requests in order, each with a rollout or a single step. Several may be pending."""

    def submit(self, request: Request_contra) -> None: ...

    def collect(self) -> Reply_co:
        """Wait for the reply to the oldest pending request."""

    def apply(self, call: EnvCall) -> list[Any]:
        """Make the call on every copy, once the pending requests have been served. Return each copy's result."""

    def close(self) -> None: ...


class EnvRange(ABC, Generic[Request, Reply]):
    """The base of a dataclass that says what one sampler runs. Its replies are dataclasses with a `restarted`."""

    source: EnvSource
    seed: int
    """The seed of the run's environment 0."""
    env_ids: range
    agents: int = 1
    """The environments that are one copy's agents, and so cannot be divided."""

    @abstractmethod
    def start(self, device: str = "cpu") -> Sampler[Request, Reply]:
        """Make the environments in this process."""

    @abstractmethod
    def join(self, parts: Sequence[Reply]) -> Reply:
        """One reply, from those of the samplers that these environments were split among."""

    @property
    def encoder(self) -> Any:
        """The user's encoder, if the sampler runs one."""
        return None

    @property
    def copies(self) -> int:
        return len(self.env_ids) // self.agents

    def changed(self, **fields: Any) -> Self:
        return replace(self, **fields)  # type: ignore[type-var]

    def split(self, count: int) -> list[Self]:
        """Divide these environments evenly among `count` samplers."""
        boundaries = [self.env_ids.start + self.copies * index // count * self.agents for index in range(count + 1)]
        return [self.changed(env_ids=range(start, stop)) for start, stop in itertools.pairwise(boundaries)]
