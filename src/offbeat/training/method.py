"""What a learning method gives the rest of offbeat. `offbeat.registry` says where each method's `METHOD` is."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from offbeat.envs.sources import EnvSource, make_env_source
from offbeat.errors import InputError
from offbeat.policies.spec import PolicySpec
from offbeat.ranks import ALONE, Ranks
from offbeat.reporting.method_report import MethodReport
from offbeat.runs.config import EnvConfig, RunConfig
from offbeat.runs.folder import RunFolder
from offbeat.settings import resolve_config
from offbeat.training.trainer import TrainerFactory

Value = TypeVar("Value")


@dataclass(frozen=True)
class BuildRequest:
    """What the user asked for, whether to start a run or to resume one."""

    settings: Mapping[str, Any]
    """Checked and converted: those that the user gave, or all of the run's on resuming and for a further seed."""
    inputs: Mapping[str, Any]
    """The method's `inputs` that were given, unchecked."""
    show_progress: bool
    resumed: RunFolder | None = None
    """The run to continue, or None for a new one."""
    changed: Collection[str] = ()
    """On resuming, the names of the settings and inputs that the user gave anew."""
    prefers_one_process: bool = False
    """A callback may share variables with the environment, so workers are used only if they are asked for."""
    ranks: Ranks = ALONE
    cache: dict[str, Any] = field(default_factory=dict)
    """For `read_once`. The requests for all the seeds of one command share it."""

    @property
    def has_checkpoint(self) -> bool:
        """Whether the weights will come from a checkpoint, so that `--init` need not be read."""
        return self.resumed is not None and self.resumed.has_checkpoint

    def read_once(self, name: str, read: Callable[[], Value]) -> Value:
        """Call `read` for the first seed only, so that every seed gets the same input even if its file changes."""
        if name not in self.cache:
            self.cache[name] = read()
        return self.cache[name]

    def env_source(self) -> EnvSource:
        """The environment that was given, or else the resumed run's."""
        config = resolve_config(EnvConfig, self.settings)
        env = self.inputs.get("env")
        if env is None and self.resumed is not None:
            env = self.resumed.env()
        if env is None:
            raise InputError("There is no environment. Give an id, a factory or a vector environment.")
        return make_env_source(env, config.env_kwargs, config.max_episode_steps, config.timeout)

    def optional_env_source(self) -> EnvSource | None:
        """`env_source`, for a method that can learn without an environment."""
        if "env" in self.inputs or (self.resumed is not None and self.resumed.read_config()["env"] is not None):
            return self.env_source()
        if self.resumed is None and (self.settings.get("env_kwargs") or self.settings.get("max_episode_steps")):
            raise InputError("env_kwargs and max_episode_steps are for an environment, but none is given. Add --env.")
        return None


@dataclass(frozen=True)
class Setup:
    """A run that is ready to train: its config is resolved, and its inputs have been read and checked."""

    config: RunConfig
    make_trainer: TrainerFactory
    source: EnvSource | None
    record: Mapping[str, Any] = field(default_factory=dict)
    """The method's entries for a new run's config.json. Without a `source` they include `env_name`, the run's title."""


@dataclass(frozen=True)
class Range:
    """The numbers between two bounds, which are whole numbers if both bounds are."""

    low: float
    high: float
    log: bool = False


SearchSpace = dict[str, Range | tuple[Any, ...]]
"""By the name of a setting, a range of values or the choices."""


@dataclass(frozen=True, kw_only=True)
class Method:
    config: type[RunConfig]
    """The dataclass that declares its settings, which include `steps`."""
    inputs: Collection[str]
    """The keywords that may be Python objects, such as `env`. They reach `build` as they were given."""
    resume_options: Collection[str]
    """Which of the keywords of `offbeat.resume` apply, besides `steps`, `device` and `timeout`."""
    build: Callable[[BuildRequest], Setup]
    """Called for each seed and on resuming. It writes nothing, and raises InputError if the request is wrong."""
    report: MethodReport
    memory_settings: str = "the batch size"
    """What to lower if it runs out of memory."""
    is_data_parallel: bool = False
    """Whether its trainer can share the work among `RunContext.ranks`."""
    search_space: Callable[[PolicySpec], SearchSpace] | None = None
    """What `sweep` varies by default, for an algorithm of `train`."""
