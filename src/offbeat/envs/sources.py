"""From what the user calls an environment to running copies of it."""

import contextlib
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from offbeat.envs.atari import AtariSteps
from offbeat.envs.guarding import guard_calls
from offbeat.envs.layout import Layout
from offbeat.envs.masks import mention_unused_masks, provides_masks
from offbeat.envs.stepping import ASYNCHRONOUS_POOL, SingleEnvs, VecEnv, VectorEnvs
from offbeat.envs.user_files import absolute_reference, is_file_reference, load_callable, pickle_for_worker
from offbeat.errors import InputError, did_you_mean, import_extra, install_hint, missing_extra, notify
from offbeat.seeds import seeded_globals
from offbeat.settings import DEFAULT_TIMEOUT

EnvLike = str | os.PathLike | Callable[..., Any] | gym.Env | VectorEnv

_ENVPOOL = "envpool:"


@dataclass(frozen=True)
class EnvSource:
    """A recipe for an environment. It can be sent to a worker, unless `target` is a live environment."""

    target: Any
    """An ENV string, a factory, or a ready environment."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    registration: EnvSpec | None = None
    """Kept for workers, which never ran the caller's `gymnasium.register`."""
    has_atari_steps: bool = False
    timeout: float = DEFAULT_TIMEOUT
    """For making one copy, and for each reset, step or closing of all that one process has."""

    @property
    def text(self) -> str | None:
        """The ENV string that makes it again in another process, if there is one."""
        return self.target if isinstance(self.target, str) else None

    @property
    def name(self) -> str:
        if self.text is not None:
            return Path(self.text).name if is_file_reference(self.text) else self.text
        spec = getattr(self.target, "spec", None)
        return getattr(spec, "id", None) or getattr(self.target, "__name__", type(self.target).__name__)

    @property
    def is_ready(self) -> bool:
        return isinstance(self.target, gym.Env | VectorEnv)

    @property
    def is_envpool(self) -> bool:
        return self.text is not None and self.text.startswith(_ENVPOOL)

    @property
    def is_atari(self) -> bool:
        """Whether it is a game of the Arcade Learning Environment that nobody has wrapped yet."""
        return self.registration is not None and str(self.registration.entry_point).startswith("ale_py.")

    @property
    def is_part_of_gymnasium(self) -> bool:
        return self.registration is not None and str(self.registration.entry_point).startswith("gymnasium.")


class EnvProbe(NamedTuple):
    obs: Layout
    action: Layout
    fixed_envs: int | None
    """The number of copies, if that cannot be chosen."""
    has_masks: bool
    """Whether its reset gives an action mask. One can still turn up later."""


def make_env_source(
    env: EnvLike,
    kwargs: Mapping[str, Any] | None = None,
    limit: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> EnvSource:
    """Resolve the `env` argument of a command. `limit` is `max_episode_steps`."""
    target = os.fspath(env) if isinstance(env, os.PathLike) else env
    source = EnvSource(target, kwargs or {}, limit, timeout=timeout)
    if source.is_ready and kwargs:
        raise InputError("env_kwargs cannot change an environment that is already made. Pass a factory.")
    if not isinstance(target, str):
        if not (source.is_ready or callable(target)):
            raise InputError(f"{target!r} is no environment. Give an id, a factory or a vector environment.")
        return source
    if is_file_reference(target):
        return replace(source, target=absolute_reference(target))
    if target.endswith(".py"):
        raise InputError(f"Name the class or factory in {target}, as in {target}:MyEnv.")
    return source if source.is_envpool else replace(source, registration=_registration(target))


def imports_code(text: str) -> bool:
    """Whether an ENV string has a file or a module imported, rather than naming an environment that is registered."""
    return is_file_reference(text) or (":" in text and not text.startswith(_ENVPOOL))


def inherited_kwargs(
    env: EnvLike, inherited: Mapping[str, Any] | None, given: Mapping[str, Any] | None, whose: object
) -> dict[str, Any]:
    """An earlier run's env_kwargs, for `env`, with `given` on top. An empty `given` drops them all.

    Where some are given, those of the run that `env` does not take are left out. Otherwise they are refused.
    """
    source = make_env_source(env)
    if not inherited or given == {} or source.is_ready:
        return dict(given or {})
    rejected = [] if source.is_envpool else [key for key in inherited if _rejection(_creator(source), {key: None})]
    if rejected and given is None:
        raise InputError(
            f"{whose} was trained with env_kwargs that {source.name} does not take: {', '.join(rejected)}. Give an "
            "environment that takes them, or --env-kwargs '{}' (env_kwargs={}) to go without."
        )
    return {key: value for key, value in inherited.items() if key not in rejected} | dict(given or {})


def env_digest(source: EnvSource) -> str | None:
    """A digest that tells two simulators of one name apart: of a file's content, or of a Python object."""
    if source.text is not None:
        file = Path(source.text.rpartition(":")[0])
        return hashlib.sha256(file.read_bytes()).hexdigest() if is_file_reference(source.text) else None
    if not source.is_ready:
        with contextlib.suppress(Exception):  # pickling runs the object's own code, which may raise anything
            return hashlib.sha256(pickle_for_worker(source.target)).hexdigest()
    return uuid.uuid4().hex


def make_vec_env(source: EnvSource, count: int, seed: int, info_keys: tuple[str, ...] = ()) -> VecEnv:
    """Make `count` environments, seeded `seed`, `seed + 1`, ... A vector or ready one keeps its own count."""
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as on_failure:
        watched = stack.enter_context(guard_calls(source.name, source.timeout))

        @watched
        def make() -> Any:
            env = _make_pool(source, count, seed) if source.is_envpool else _make(source)
            if not source.is_ready:
                on_failure.callback(watched(env.close))
            return env

        envs: Any
        first = make()
        if isinstance(first, VectorEnv):
            reset_seed = None if source.is_envpool else seed
            envs = VectorEnvs(source.name, first, info_keys, owned=not source.is_ready, seed=reset_seed)
        else:
            copies = [first] if source.is_ready else [first, *(make() for _ in range(count - 1))]
            if len({id(env.unwrapped) for env in copies}) < len(copies):
                raise InputError(f"{source.name} returned the same environment twice. Make a new one at each call.")
            envs = SingleEnvs(source.name, copies, info_keys, owned=not source.is_ready, seed=seed)
        on_failure.pop_all()
        for call in ("reset", "step", "masks_by_method", "render"):
            setattr(envs, call, watched(getattr(envs, call)))
        stack.callback(watched(envs.close))
        envs.close = stack.pop_all().close
    return envs


@contextlib.contextmanager
def single_env(source: EnvSource) -> Iterator[Any]:
    """One copy's `reset`, `step` and `action_space`, for a policy that reads what layouts leave out, such as text."""
    with guard_calls(source.name, source.timeout) as watched:
        env = None if source.is_envpool else watched(_make)(source)
        if not isinstance(env, gym.Env):
            raise InputError(f"{source.name} is a vector environment, but a language policy plays a single one.")
        try:
            yield SimpleNamespace(reset=watched(env.reset), step=watched(env.step), action_space=env.action_space)
        finally:
            if not source.is_ready:
                watched(env.close)()


def probe_env(source: EnvSource, *, is_evaluated: bool = False, seeks_masks: bool = False) -> EnvProbe:
    """Look at one copy. Only to seek masks is it reset."""
    if is_evaluated and source.is_ready:
        raise InputError("eval_every needs an environment of its own. Pass an id or a factory, not a ready one.")
    with seeded_globals(0), contextlib.closing(make_vec_env(source, 1, 0)) as envs:
        can_be_copied = source.is_envpool or (isinstance(envs, SingleEnvs) and not source.is_ready)
        if has_masks := seeks_masks and envs.action_layout.options > 0:
            envs.reset()
            has_masks = provides_masks(envs)
            if not has_masks:
                mention_unused_masks(envs, source.name)
    if envs.obs_layout.skipped:
        notify(f"Skipping the text in {', '.join(envs.obs_layout.skipped)}: the policy reads only numbers.")
    return EnvProbe(envs.obs_layout, envs.action_layout, None if can_be_copied else envs.count, has_masks)


def with_rendering(source: EnvSource) -> EnvSource:
    """The same source, asked for RGB frames if it takes a `render_mode`."""
    wanted = replace(source, kwargs={**source.kwargs, "render_mode": "rgb_array"})
    if source.is_ready or (not source.is_envpool and _rejection(_creator(source), wanted.kwargs)):
        return source
    return wanted


def _registration(text: str) -> EnvSpec:
    module, _, env_id = text.rpartition(":")
    if module:
        _import_registering_module(module)
    if env_id in gym.registry:
        return gym.registry[env_id]
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == env_id]
    if versions:
        return max(versions, key=lambda spec: spec.version or 0)
    raise InputError(
        f"There is no environment {env_id!r}.{did_you_mean(env_id, gym.registry)} Give a Gymnasium id, "
        "module:Id for one that a package registers, envpool:Id, or path/file.py:name."
    )


def _import_registering_module(module: str) -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # `python -m` looks there, but an installed command does not
    if not all(part.isidentifier() for part in module.split(".")):
        raise InputError(f"{module!r} is neither a module's name nor a path that ends in .py.")
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the user's module is there, and fails
        raise InputError(
            f"There is no module {module!r}. Check the spelling, or install it; for the usual "
            f"environments, {install_hint('envs')}."
        ) from error


def _creator(source: EnvSource) -> Callable[..., Any]:
    if source.registration is None:
        return source.target if source.text is None else load_callable(source.text)
    entry_point = source.registration.entry_point
    if entry_point is None:
        raise InputError(f"{source.name} exists only as a vector environment. Pass one, made in Python.")
    try:
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    except (gym.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        if not source.is_part_of_gymnasium:
            raise
        raise missing_extra(f"A package that {source.name} needs", "envs") from error


def _rejection(creator: Callable[..., Any], kwargs: Mapping[str, Any], *, complete: bool = False) -> str | None:
    """Why `creator` would refuse these keywords, found without calling it."""
    try:
        signature = inspect.signature(creator)
        (signature.bind if complete else signature.bind_partial)(**kwargs)
    except TypeError as error:
        return str(error)
    except ValueError:  # a compiled class, which has no signature to check
        pass
    return None


def _make(source: EnvSource) -> Any:
    if source.is_ready:
        return _limited(source.target, source)
    creator = _creator(source)
    if rejection := _rejection(creator, source.kwargs, complete=source.registration is None):
        raise InputError(f"{source.name} cannot be made: {rejection}. Check env_kwargs (--env-kwargs).")
    if source.registration is None:
        return _limited(creator(**source.kwargs), source)
    if source.has_atari_steps and source.is_atari:
        if source.kwargs.get("frameskip", 1) != 1:
            raise InputError("The Atari preprocessing skips frames itself. Leave frameskip out, or use --no-atari.")
        return _limited(AtariSteps(gym.make(source.registration, **{**source.kwargs, "frameskip": 1})), source)
    try:
        return gym.make(source.registration, max_episode_steps=source.max_episode_steps, **source.kwargs)
    except (TypeError, ValueError, LookupError, ImportError, gym.error.Error) as error:
        if not source.is_part_of_gymnasium:
            raise
        raise InputError(f"Gymnasium cannot make {source.name}: {error!r}") from error


def _limited(env: Any, source: EnvSource) -> Any:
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


def _make_pool(source: EnvSource, count: int, seed: int) -> Any:
    envpool = import_extra("envpool", "envs")
    task = source.target.removeprefix(_ENVPOOL)
    if task not in envpool.list_all_envs():
        raise InputError(f"envpool has no task {task!r}.{did_you_mean(task, envpool.list_all_envs())}")
    if source.kwargs.get("batch_size"):
        raise InputError(f"{source.name} with batch_size {source.kwargs['batch_size']} {ASYNCHRONOUS_POOL}")
    limit = {} if source.max_episode_steps is None else {"max_episode_steps": source.max_episode_steps}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # about envpool's own bounds
            # envpool ignores the seed of `reset`.
            pool = envpool.make(task, env_type="gymnasium", num_envs=count, seed=seed, **limit, **source.kwargs)
            _ = pool.single_observation_space, pool.single_action_space
    except TypeError as error:
        raise InputError(f"{source.name} cannot be made: {error}. Check env_kwargs (--env-kwargs).") from error
    return pool
