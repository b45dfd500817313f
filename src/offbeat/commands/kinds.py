"""The fixed tables of what each kind of run and policy is. A file picks an entry; it never names code."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from offbeat.errors import InputError, import_extra

LANGUAGE_POLICY = "language"

# Named rather than imported, so that opening one kind does not load the libraries of the others.
POLICY_READERS = {
    "actor_critic": "offbeat.policies.policy:load_policy",
    "dreamer": "offbeat.dreamer.policy:load_policy",
    LANGUAGE_POLICY: "offbeat.language.policy:load_policy",
}
RUN_CONTINUERS = {
    "ppo": "offbeat.ppo.training:continue_run",
    "clone": "offbeat.cloning.training:continue_run",
    "dream": "offbeat.dreamer.training:continue_run",
    "clone_language": "offbeat.language.imitation:continue_run",
    "tune": "offbeat.language.tasks:continue_run",
}
# What `resume` can change in each, besides the total, the device and the timeout.
RUN_CHANGES = {
    "ppo": {"env", "encoder", "workers", "ray"},
    "clone": {"env", "encoder"},
    "dream": {"env", "relabel"},
    "clone_language": {"env"},
    "tune": {"reward", "stop_on_bug"},
}


def handler(table: Mapping[str, str], kind: object, path: Path) -> Callable[..., Any]:
    if not isinstance(kind, str) or kind not in table:
        raise InputError(
            f"{path} is of the kind {kind!r}, but this needs one of: {', '.join(table)}. "
            "Check the path; if a newer offbeat wrote it, upgrade."
        )
    module, _, name = table[kind].partition(":")
    return getattr(import_extra(module, "language"), name)  # the only kind that needs one
