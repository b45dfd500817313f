"""Where the code is for each kind of run and of policy file.

A stored `kind` only picks an entry here, so a file never names code. Entries are module names, so that using one
method does not import the libraries of the others.
"""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from offbeat.errors import InputError, import_extra

if TYPE_CHECKING:
    from offbeat.training.method import Method

METHODS = {
    "ppo": "offbeat.ppo.method",
    "sac": "offbeat.sac.method",
    "dqn": "offbeat.dqn.method",
    "clone": "offbeat.cloning.method",
    "offline": "offbeat.offline_rl.method",
    "dream": "offbeat.dreamer.method",
    "clone_language": "offbeat.sft.method",
    "tune": "offbeat.grpo.method",
}
"""From the `kind` in a run's config.json to a module that has a `METHOD`."""

Algo = Literal["ppo", "sac", "dqn"]
"""The kinds that `train` chooses among."""

LANGUAGE_POLICY = "language"
POLICY_FORMATS = {
    "actor_critic": "offbeat.policies.policy",
    "dreamer": "offbeat.dreamer.policy",
    LANGUAGE_POLICY: "offbeat.language.policy",
}
"""From the `kind` in a policy file's header to a module that has a `load_policy`. Methods may share a format."""


def get_method(kind: str) -> "Method":
    return importlib.import_module(METHODS[kind]).METHOD


def get_policy_loader(kind: str) -> Any:
    module = POLICY_FORMATS[kind]
    return (
        import_extra(module, "language") if kind == LANGUAGE_POLICY else importlib.import_module(module)
    ).load_policy


def check_kind(kind: object, known: dict[str, str], path: Path) -> str:
    """Return the `kind` that was read from the file at `path`, if it is among the `known` ones."""
    if not isinstance(kind, str) or kind not in known:
        raise InputError(
            f"{path} is of the kind {kind!r}, but this needs one of: {', '.join(known)}. "
            "Check the path; if a newer offbeat wrote it, upgrade."
        )
    return kind
