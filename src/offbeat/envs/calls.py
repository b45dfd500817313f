"""Reading and setting attributes, and calling methods, on every copy of an environment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from offbeat.errors import InputError, did_you_mean

# The attributes under which the wrappers of Gymnasium, PettingZoo and Stable-Baselines3 keep what they wrap.
_INNER_NAMES = ("env", "venv", "aec_env")


@dataclass(frozen=True)
class EnvCall:
    """What to do with the attribute `name`. To set it, `args` holds the one value."""

    kind: Literal["get", "set", "call"]
    name: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def apply(self, env: Any) -> Any:
        """Act on the outermost wrapper that has the attribute itself, where setting it takes effect."""
        owner = _owner(env, self.name)
        if self.kind == "set":
            return setattr(owner, self.name, *self.args)
        value = getattr(owner, self.name)
        return value(*self.args, **self.kwargs) if self.kind == "call" else value


def _owner(env: Any, name: str) -> Any:
    while name not in dir(env):  # `hasattr` would follow a wrapper's `__getattr__`
        inner = next((vars(env)[key] for key in _INNER_NAMES if key in vars(env)), None)
        if inner is None:
            hint = did_you_mean(name, dir(env)) or " Set it in __init__."
            raise InputError(f"{type(env).__name__} has no attribute {name!r}.{hint}")
        env = inner
    return env
