"""Samplers as Ray actors. One that is lost is replaced, on whichever node is left, with fresh episodes."""

import contextlib
import os
import pickle
import tempfile
import traceback
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, ObjectLostError, OutOfMemoryError, RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from offbeat.envs.user_files import pickle_for_worker
from offbeat.errors import InputError, RunError, notify
from offbeat.sampling.connecting import LOCAL, connected
from offbeat.sampling.local import LocalSampler, SamplerSpec
from offbeat.sampling.rollout import Rollout, RolloutRequest, side_by_side
from offbeat.sampling.shipping import Parcel, parcel_for
from offbeat.seeds import Stream, env_seed
from offbeat.version import __version__

MOST_LOSSES_IN_A_ROW = 3
_SECONDS_TO_CLOSE = 3.0
_LOST = (RayActorError, ActorUnschedulableError, ObjectLostError, OutOfMemoryError)


class _Actor:
    """Requests and answers travel as bytes, since Ray would hand over arrays that cannot be written to."""

    def __init__(self, parcel: Parcel, assignment: bytes, version: str, home: str | None) -> None:
        self._given, self._stack = (parcel, assignment, version, home), contextlib.ExitStack()
        self._sampler: LocalSampler | None = None

    def answer(self, request: bytes) -> bytes:
        answer: Rollout | Exception
        try:
            self._sampler = self._sampler or self._opened(*self._given)
            self._sampler.submit(pickle.loads(request))
            answer = self._sampler.collect()
        except (InputError, RunError) as error:
            answer = error
        except Exception:
            answer = RunError(f"A Ray actor failed in the environment's code:\n\n{traceback.format_exc()}")
        return pickle.dumps(answer, pickle.HIGHEST_PROTOCOL)

    def close(self) -> None:
        self._stack.close()

    def _opened(self, parcel: Parcel, assignment: bytes, version: str, home: str | None) -> LocalSampler:
        if version != __version__:
            raise InputError(f"A node has offbeat {__version__}, but the learner has {version}. Install the same.")
        os.environ.update({} if home is None else {"HOME": home})
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="offbeat-code-")))
        parcel.unpack(folder)
        # This pickle, like the requests, comes from the run's own learner.
        sampler = LocalSampler(parcel.relocated(pickle.loads(assignment), folder))
        self._stack.callback(sampler.close)
        return sampler


@dataclass
class _Member:
    assignment: SamplerSpec
    actor: Any = None
    node: str | None = None
    answers: deque[ray.ObjectRef] = field(default_factory=deque)


class RaySampler:
    """`workers` is None for one actor for each of the cluster's CPUs."""

    def __init__(self, assignment: SamplerSpec, address: str, workers: int | None) -> None:
        self._requests: deque[RolloutRequest] = deque()
        self._members: list[_Member] = []
        # A local cluster is started under another home folder, which is not for the user's simulator.
        self._home = os.environ.get("HOME") if address == LOCAL else None
        with contextlib.ExitStack() as stack:
            parcel = parcel_for(assignment, stays_here=address == LOCAL)
            stack.enter_context(connected(address))
            stack.callback(self._dismiss)
            self._parcel, self._class = ray.put(parcel), ray.remote(_Actor)
            count = workers or max(1, min(assignment.total_envs, int(ray.cluster_resources().get("CPU", 0))))
            for share in assignment.split(count):
                self._members.append(self._started(_Member(share)))
            self.close = stack.pop_all().close

    def submit(self, request: RolloutRequest) -> None:
        self._requests.append(request)
        for member in self._members:
            self._ask(member, request)

    def collect(self) -> Rollout:
        parts, restarted = [], []
        for member in self._members:
            part, was_lost = self._answer_of(member)
            parts.append(part)
            restarted += list(member.assignment.envs) * was_lost
        self._requests.popleft()
        return replace(side_by_side(parts), restarted=tuple(restarted))

    def _started(self, member: _Member) -> _Member:
        """On the node with the most CPUs for each actor. It reserves none, or a full cluster would stall the run."""
        cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
        load = Counter(other.node for other in self._members if other is not member)
        # A node that has just failed may still count as alive.
        member.node = node = max(cpus, key=lambda node: (node != member.node, cpus[node] / (1 + load[node])))
        # Ray ignores a soft affinity for an actor that reserves nothing, and places it at random.
        placed = self._class.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
        member.actor = placed.remote(self._parcel, pickle_for_worker(member.assignment), __version__, self._home)
        member.answers.clear()
        return member

    def _ask(self, member: _Member, request: RolloutRequest) -> None:
        message = pickle.dumps(request.share(member.assignment.envs), pickle.HIGHEST_PROTOCOL)
        member.answers.append(member.actor.answer.remote(message))

    def _answer_of(self, member: _Member) -> tuple[Rollout, bool]:
        envs = member.assignment.envs
        name = f"The Ray actor of environments {envs[0]} to {envs[-1]}"
        for losses in range(MOST_LOSSES_IN_A_ROW):
            try:
                answer = pickle.loads(ray.get(member.answers.popleft()))
            except _LOST as error:
                last = error
                if losses + 1 < MOST_LOSSES_IN_A_ROW:
                    notify(f"{name} was lost at step {self._requests[0].steps_before:,}. Another takes its place.")
                    self._replace(member)
                continue
            if isinstance(answer, Exception):
                raise answer
            return answer, losses > 0
        raise RunError(
            f"{name} was lost {MOST_LOSSES_IN_A_ROW} times in a row. The simulator may crash, or a node may lack "
            f"offbeat. Ray says:\n\n{last}"
        )

    def _replace(self, member: _Member) -> None:
        ray.kill(member.actor)
        seed = env_seed(member.assignment.seed, Stream.TRAINING_ENVS, self._requests[0].steps_before)
        member.assignment = replace(member.assignment, seed=seed)
        self._started(member)
        for request in self._requests:
            self._ask(member, request)

    def _dismiss(self) -> None:
        if self._members:
            closing = [member.actor.close.remote() for member in self._members]
            ray.wait(closing, num_returns=len(closing), timeout=_SECONDS_TO_CLOSE)
        for member in self._members:
            ray.kill(member.actor)
