"""Making environments from what the user names: an id, a file, a factory or an instance."""

import contextlib
import hashlib
import inspect
import math
import os
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from offbeat.envs.arrays import is_instance_of
from offbeat.envs.atari import AtariWrapper
from offbeat.envs.multi_agent import MultiAgentVecEnv, possible_agents
from offbeat.envs.registration import find_registration
from offbeat.envs.rsl_rl import RslRlVectorEnv
from offbeat.envs.serial import SerialVecEnv
from offbeat.envs.stable_baselines import StableBaselinesVectorEnv
from offbeat.envs.user_code import absolute_reference, guard_calls, is_file_reference, load_callable, pickle_for_worker
from offbeat.envs.vec_env import VecEnv
from offbeat.envs.vector import VectorEnvAdapter, async_envpool_error
from offbeat.errors import InputError, did_you_mean, import_extra, missing_extra
from offbeat.settings import DEFAULT_TIMEOUT

EnvLike = str | os.PathLike | Callable[..., Any] | gym.Env | VectorEnv

_ENVPOOL_PREFIX = "envpool:"


@dataclass(frozen=True)
class EnvSource:
    """All that is needed to make an environment. It can be sent to a worker, unless `target` is an instance."""

    target: Any
    """An ENV string, a factory, or an environment instance."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    registration: EnvSpec | None = None
    """The id's entry in Gymnasium's registry. Workers need it, since they never ran the caller's `gym.register`."""
    use_atari_wrapper: bool = False
    timeout: float = DEFAULT_TIMEOUT
    """The seconds allowed for making one copy, and for each reset, step or close of all the copies in a process."""
    label: str | None = None
    """For an instance that was made from another source, that one's name."""
    has_played: bool = False
    """Whether an instance has been through an episode, and so has shown that it fits its spaces."""

    @property
    def env_string(self) -> str | None:
        """The ENV string, or None for a factory or an instance."""
        return self.target if isinstance(self.target, str) else None

    @property
    def file(self) -> Path | None:
        """The file that a `path/file.py:name` string names, or None for any other target."""
        if self.env_string is None or not is_file_reference(self.env_string):
            return None
        return Path(self.env_string.rpartition(":")[0])

    @property
    def name(self) -> str:
        """A short name for messages."""
        if self.label is not None:
            return self.label
        if self.env_string is not None:
            return Path(self.env_string).name if is_file_reference(self.env_string) else self.env_string
        spec = getattr(self.target, "spec", None)
        return getattr(spec, "id", None) or getattr(self.target, "__name__", type(self.target).__name__)

    @property
    def time_limit(self) -> int | None:
        """The length at which episodes are truncated, unless only the simulator's own code knows it."""
        spec = self.registration or getattr(self.target, "spec", None)
        return self.max_episode_steps or getattr(spec, "max_episode_steps", None)

    @property
    def is_instance(self) -> bool:
        """Whether the user made the environment. It then cannot be copied, and is never closed."""
        target = self.target
        return isinstance(target, gym.Env | VectorEnv) or is_multi_agent(target) or bool(_vector_wrapper(target))

    @property
    def is_envpool(self) -> bool:
        return self.env_string is not None and self.env_string.startswith(_ENVPOOL_PREFIX)

    @property
    def is_atari(self) -> bool:
        """Whether it is an unwrapped game of the Arcade Learning Environment."""
        return self.registration is not None and str(self.registration.entry_point).startswith("ale_py.")

    @property
    def is_part_of_gymnasium(self) -> bool:
        return self.registration is not None and str(self.registration.entry_point).startswith("gymnasium.")


def is_multi_agent(env: Any) -> bool:
    return is_instance_of(env, "pettingzoo", "ParallelEnv")


def _vector_wrapper(env: Any) -> Callable[[Any, str], VectorEnv] | None:
    """What makes a Gymnasium vector environment of another library's, if `env` is one."""
    if is_instance_of(env, "stable_baselines3.common.vec_env", "VecEnv"):
        return StableBaselinesVectorEnv
    return RslRlVectorEnv if is_instance_of(env, "rsl_rl.env", "VecEnv") else None


def make_env_source(
    env: EnvLike,
    kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> EnvSource:
    """Check and resolve the `env` argument of a command, without making the environment."""
    target = os.fspath(env) if isinstance(env, os.PathLike) else env
    source = EnvSource(target, kwargs or {}, max_episode_steps, timeout=timeout)
    if source.is_instance and kwargs:
        raise InputError("env_kwargs cannot change an environment that is already made. Pass a factory.")
    if not isinstance(target, str):
        if not (source.is_instance or callable(target)):
            _refuse_turn_based(target, source.name)
            raise InputError(f"{target!r} is no environment. Give an id, a factory or a vector environment.")
        return source

    if is_file_reference(target):
        return replace(source, target=absolute_reference(target))
    if target.endswith(".py"):
        raise InputError(f"Name the class or factory in {target}, as in {target}:MyEnv.")
    return source if source.is_envpool else replace(source, registration=find_registration(target))


def imports_code(text: str) -> bool:
    """Whether an ENV string names a file or a module to import, and not just an id."""
    return is_file_reference(text) or (":" in text and not text.startswith(_ENVPOOL_PREFIX))


def inherited_kwargs(
    env: EnvLike, inherited: Mapping[str, Any] | None, given: Mapping[str, Any] | None, earlier_run: object
) -> dict[str, Any]:
    """The env_kwargs for `env`: those `inherited` from an earlier run, updated with those `given` now.

    An empty `given` drops all the inherited ones. One that `env` does not take raises InputError if `given` is None,
    and is dropped otherwise.
    """
    source = make_env_source(env)
    if not inherited or given == {} or source.is_instance:
        return dict(given or {})

    rejected = []
    if not source.is_envpool:
        factory = _load_factory(source)
        rejected = [key for key in inherited if _signature_mismatch(factory, {key: None})]
    if rejected and given is None:
        raise InputError(
            f"{earlier_run} was trained with env_kwargs that {source.name} does not take: {', '.join(rejected)}. "
            "Give an environment that takes them, or --env-kwargs '{}' (env_kwargs={}) to go without."
        )
    return {key: value for key, value in inherited.items() if key not in rejected} | dict(given or {})


def env_digest(source: EnvSource) -> str | None:
    """A hash of the simulator's file or pickled factory, to distinguish two of the same name. None for an id.

    What cannot be hashed gets a random value, and so equals nothing else.
    """
    if source.env_string is not None:
        return None if source.file is None else hashlib.sha256(source.file.read_bytes()).hexdigest()
    if not source.is_instance:
        with contextlib.suppress(Exception):  # pickling runs the user's code, which may raise anything
            return hashlib.sha256(pickle_for_worker(source.target)).hexdigest()
    return uuid.uuid4().hex


def with_rendering(source: EnvSource) -> EnvSource:
    """The same source with `render_mode="rgb_array"`, if its environment takes that argument."""
    kwargs = {**source.kwargs, "render_mode": "rgb_array"}
    if source.is_instance or (not source.is_envpool and _signature_mismatch(_load_factory(source), kwargs)):
        return source
    return replace(source, kwargs=kwargs)


def make_env(source: EnvSource) -> Any:
    """Make one environment, with its time limit but with no timeout on its calls. It does not make an envpool."""
    if source.is_instance:
        return _check_and_limit(source.target, source)

    factory = _checked_factory(source)
    if source.registration is None:
        return _check_and_limit(factory(**source.kwargs), source)

    if source.use_atari_wrapper and source.is_atari:
        if source.kwargs.get("frameskip", 1) != 1:
            raise InputError("The Atari preprocessing skips frames itself. Leave frameskip out, or use --no-atari.")
        game = gym.make(source.registration, **{**source.kwargs, "frameskip": 1})
        return _check_and_limit(AtariWrapper(game), source)

    try:
        return gym.make(source.registration, max_episode_steps=source.max_episode_steps, **source.kwargs)
    except (TypeError, ValueError, LookupError, ImportError, gym.error.Error) as error:
        if not source.is_part_of_gymnasium:
            raise
        raise InputError(f"Gymnasium cannot make {source.name}: {error!r}") from error


def make_text_env(source: EnvSource) -> Any:
    """Make one environment that reads and writes text. It needs no spaces, which could not describe all text."""
    if source.is_instance or source.is_envpool:
        raise InputError(f"Each completion needs its own copy of {source.name}. Give a class or a factory.")
    factory = _checked_factory(source)
    if source.registration is None:
        env = factory(**source.kwargs)
    else:
        env = gym.make(source.registration, disable_env_checker=True, **source.kwargs)
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise InputError(f"{source.name} gave a {type(env).__name__}, which lacks Gymnasium's reset and step.")
    return env


def make_vec_env(source: EnvSource, count: int, seed: int, info_keys: tuple[str, ...] = ()) -> VecEnv:
    """Make `count` environments, seeded `seed`, `seed + 1`, ..., whose calls are under the source's timeout.

    A vector environment or an instance ignores `count`.
    """
    with contextlib.ExitStack() as on_close, contextlib.ExitStack() as on_failure:
        guard = on_close.enter_context(guard_calls(source.name, source.timeout))
        closes_envs = not source.is_instance

        @guard
        def make_copy() -> Any:
            env = _make_envpool(source, count, seed) if source.is_envpool else make_env(source)
            if closes_envs:
                on_failure.callback(guard(env.close))
            return env

        envs: VecEnv
        first = make_copy()
        if isinstance(first, VectorEnv):
            reset_seed = None if source.is_envpool else seed
            envs = VectorEnvAdapter(source.name, first, info_keys, closes_envs=closes_envs, seed=reset_seed)
        else:
            n_copies = math.ceil(count / len(possible_agents(first, source.name))) if is_multi_agent(first) else count
            copies = [first] if source.is_instance else [first, *(make_copy() for _ in range(n_copies - 1))]
            if len({id(env.unwrapped) for env in copies}) < len(copies):
                raise InputError(f"{source.name} returned the same environment twice. Make a new one at each call.")
            if is_multi_agent(first):
                envs = MultiAgentVecEnv(
                    source.name,
                    copies,
                    info_keys,
                    closes_envs=closes_envs,
                    seed=seed,
                    time_limit=source.max_episode_steps,
                )
            else:
                envs = SerialVecEnv(
                    source.name, copies, info_keys, closes_envs=closes_envs, seed=seed, has_played=source.has_played
                )
        on_failure.pop_all()

        stepping = ("raw_reset", "raw_step") if isinstance(envs, VectorEnvAdapter) else ("reset", "step")
        for method in (*stepping, "masks_from_method", "apply", "render"):
            setattr(envs, method, guard(getattr(envs, method)))
        on_close.callback(guard(envs.close))
        envs.close = on_close.pop_all().close  # type: ignore[method-assign]
    return envs


@contextlib.contextmanager
def single_env(source: EnvSource) -> Iterator[Any]:
    """Yield one environment's `reset`, `step` and `action_space`. Unlike a `VecEnv`, it keeps text observations."""
    with guard_calls(source.name, source.timeout) as guard:
        env = None if source.is_envpool else guard(make_env)(source)
        if not isinstance(env, gym.Env):
            raise InputError(f"{source.name} is a vector environment, but a language policy plays a single one.")
        try:
            yield SimpleNamespace(reset=guard(env.reset), step=guard(env.step), action_space=env.action_space)
        finally:
            if not source.is_instance:
                guard(env.close)()


def _checked_factory(source: EnvSource) -> Callable[..., Any]:
    """`_load_factory`, if that takes the source's keyword arguments."""
    factory = _load_factory(source)
    # A registration may supply the arguments that the user left out.
    if mismatch := _signature_mismatch(factory, source.kwargs, require_all=source.registration is None):
        raise InputError(f"{source.name} cannot be made: {mismatch}. Check env_kwargs (--env-kwargs).")
    return factory


def _load_factory(source: EnvSource) -> Callable[..., Any]:
    """The class or function that makes the environment."""
    if source.registration is None:
        return source.target if source.env_string is None else load_callable(source.env_string)
    entry_point = source.registration.entry_point
    if entry_point is None:
        raise InputError(f"{source.name} exists only as a vector environment. Pass one, made in Python.")
    try:
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    except (gym.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        if not source.is_part_of_gymnasium:
            raise
        raise missing_extra(f"A package that {source.name} needs", "envs") from error


def _signature_mismatch(
    factory: Callable[..., Any], kwargs: Mapping[str, Any], *, require_all: bool = False
) -> str | None:
    """Why the factory's signature does not take `kwargs`, or None. With `require_all`, a missing argument counts."""
    try:
        signature = inspect.signature(factory)
        bind = signature.bind if require_all else signature.bind_partial
        bind(**kwargs)
    except TypeError as error:
        return str(error)
    except ValueError:  # a compiled class, which has no signature to check
        pass
    return None


def _refuse_turn_based(env: Any, name: str) -> None:
    if is_instance_of(env, "pettingzoo", "AECEnv"):
        raise InputError(f"The agents of {name} take turns, but must act at once. Use its parallel_env.")


def _check_and_limit(env: Any, source: EnvSource) -> Any:
    """Check the kind of `env`, and apply `max_episode_steps`. A `MultiAgentVecEnv` applies that itself."""
    if is_multi_agent(env):
        return env
    _refuse_turn_based(env, source.name)
    if wrap := _vector_wrapper(env):
        env = wrap(env, source.name)
    if isinstance(env, VectorEnv):
        if source.max_episode_steps is not None:
            raise InputError("max_episode_steps cannot bound a vector environment. Set its own time limit.")
        return env
    if not isinstance(env, gym.Env):
        raise InputError(f"{source.name} gave a {type(env).__name__}, which is not a gymnasium.Env.")
    for attribute in ("observation_space", "action_space"):
        if not isinstance(getattr(env, attribute, None), gym.Space):
            raise InputError(f"{source.name} has no {attribute}. Set it to a Gymnasium space in __init__.")
    return env if source.max_episode_steps is None else gym.wrappers.TimeLimit(env, source.max_episode_steps)


def _make_envpool(source: EnvSource, count: int, seed: int) -> Any:
    envpool = import_extra("envpool", "envs")
    task = source.target.removeprefix(_ENVPOOL_PREFIX)
    if task not in envpool.list_all_envs():
        raise InputError(f"envpool has no task {task!r}.{did_you_mean(task, envpool.list_all_envs())}")
    if source.kwargs.get("batch_size"):
        raise async_envpool_error(f"{source.name} with batch_size {source.kwargs['batch_size']}")

    time_limit = {} if source.max_episode_steps is None else {"max_episode_steps": source.max_episode_steps}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # about envpool's bounds
            # envpool takes its seed here, and ignores that of `reset`.
            pool = envpool.make(task, env_type="gymnasium", num_envs=count, seed=seed, **time_limit, **source.kwargs)
            _ = pool.single_observation_space, pool.single_action_space  # built on first use, which warns
    except TypeError as error:
        raise InputError(f"{source.name} cannot be made: {error}. Check env_kwargs (--env-kwargs).") from error
    return pool
