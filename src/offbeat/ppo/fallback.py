"""The policy that a warm start began from, kept to compare the trained one with, and to be saved if it is better."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from offbeat import storage
from offbeat.envs.sources import EnvSource
from offbeat.policies.policy import Policy
from offbeat.ppo import start_comparison
from offbeat.ppo.start_comparison import StartComparison, compare_returns
from offbeat.sampling.paired_evaluation import paired_returns
from offbeat.seeds import Stream, env_seed
from offbeat.storage import Tensors


class Fallback:
    """It lives in the checkpoint, beside the learner's state, so that resuming needs no other run."""

    def __init__(
        self, weights: Tensors, value_scale: float | None, settled_at: int, comparison: StartComparison | None
    ) -> None:
        self._weights, self._value_scale = weights, value_scale
        self.settled_at = settled_at
        """The steps at which the choice of the saved policy was last made."""
        self.comparison = comparison

    @staticmethod
    def of_run(start: Policy | None, tensors: Tensors | None, saved: Mapping[str, Any]) -> "Fallback | None":
        """From the run's checkpoint, or from `start` if it has none. None for a run that began from no policy."""
        if tensors is None:
            return None if start is None else Fallback(start.weights, start.value_scale, 0, None)
        if weights := storage.without_prefix("start.", tensors):
            record = saved[start_comparison.KEY]
            comparison = None if record is None else StartComparison(**record)
            return Fallback(weights, saved["start_value_scale"], saved["settled_at"], comparison)
        # Format 1 kept only the actor that the KL penalty holds to, whose deterministic actions are the start's.
        held_actor = storage.without_prefix("anchor.held.", tensors)
        return Fallback(held_actor, None, saved["steps"], None) if held_actor else None

    def tensors(self) -> Tensors:
        return storage.with_prefix("start.", self._weights)

    def header(self) -> dict[str, Any]:
        return {"start_value_scale": self._value_scale, "settled_at": self.settled_at, **self.record()}

    def record(self) -> dict[str, Any]:
        return {start_comparison.KEY: None if self.comparison is None else asdict(self.comparison)}

    @property
    def keeps_start(self) -> bool:
        return self.comparison is not None and self.comparison.keeps_start

    def starting_policy(self, trained: Policy) -> Policy:
        """With the run's spaces, frozen normaliser and metadata. A clone gets the run's critic, where that fits it."""
        weights, value_scale = trained.weights | self._weights, self._value_scale
        if value_scale is None and not trained.spec.has_trunk:  # a critic reads the trunk that it was trained with
            weights |= {name: values for name, values in trained.weights.items() if name.startswith("critic.")}
            value_scale = trained.value_scale
        return Policy(trained.spec, weights, trained.normaliser, value_scale=value_scale, metadata=trained.metadata)

    def compare(self, trained: Policy, source: EnvSource, seed: int, steps: int, mean_length: float) -> None:
        """Play both, on seeds that neither training nor `offbeat eval` uses."""
        first_seed = env_seed(seed, Stream.SELECTION_ENVS, counter=steps)
        returns = paired_returns(self.starting_policy(trained), trained, source, first_seed, steps, mean_length)
        self.comparison = compare_returns(returns.first, returns.second, steps, returns.cut_off_at)
        self.settled_at = steps

    def save_better(self, trained: Policy, path: Path, steps: int) -> None:
        """The latest comparison decides, and the trained policy is saved until there is one."""
        policy = self.starting_policy(trained) if self.keeps_start else trained
        policy.save(path, {"steps": 0 if self.keeps_start else steps, **self.record()})

    @contextlib.contextmanager
    def explaining_a_stop(self, steps: Callable[[], int]) -> Iterator[None]:
        """A signal or a failure is not kept waiting for a comparison, so its message says that there was none."""
        try:
            yield
        except BaseException as error:
            if steps() != self.settled_at:
                saved = "starting" if self.keeps_start else "trained"
                error.add_note(f"The latest policy was not compared with the starting one; the {saved} one is saved.")
            raise
