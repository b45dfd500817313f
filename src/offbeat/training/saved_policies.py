"""The saved MLP policies that a run builds on: the one that `--init` names, and a resumed run's own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from offbeat import storage
from offbeat.errors import InputError
from offbeat.policies.actions import off_policy_algo_for
from offbeat.policies.policy import KIND, Policy, load_policy, with_saved_encoder
from offbeat.policies.spec import PolicySpec, network_settings
from offbeat.runs.folder import RunFolder, policy_path
from offbeat.training.method import BuildRequest

FixedSettings = Callable[[PolicySpec, Path], dict[str, Any]]
"""From a starting policy's spec and file to the settings that it fixes. Raises InputError if it cannot be used."""


def whole_architecture(spec: PolicySpec, path: Path) -> dict[str, Any]:
    """The settings that a starting policy fixes for PPO and cloning, which go on training its very weights."""
    if spec.head != "gaussian":
        algo = off_policy_algo_for(spec.action)
        raise InputError(
            f"{path} was trained with --algo {algo}, and only `offbeat train --algo {algo}` can start from it. For "
            "another method, `offbeat record` it and clone the recording."
        )
    return network_settings(spec)


def load_starting_policy(
    request: BuildRequest, settings_fixed_by: FixedSettings = whole_architecture
) -> tuple[Policy | None, dict[str, Any]]:
    """The policy that `init` names, and the settings that it fixes. There is none once a run has a checkpoint."""
    name = request.settings.get("init")
    if name is None or request.has_checkpoint:
        return None, {}
    return request.read_once("init", lambda: _load_starting_policy(request, name, settings_fixed_by))


def _load_starting_policy(
    request: BuildRequest, name: str, settings_fixed_by: FixedSettings
) -> tuple[Policy, dict[str, Any]]:
    path = policy_path(name)
    tensors, header = storage.load_tensors(path)
    if header.get("kind") != KIND:
        raise InputError(
            f"{path} is of the kind {header.get('kind')!r}, but --init takes an MLP policy, of `clone` or `train`."
        )
    with storage.reporting_damage(path):
        policy = load_policy(path, tensors, header, None)
    policy.attach_encoder(request.inputs.get("encoder"), path)

    fixed = settings_fixed_by(policy.spec, path) | {"normalise_obs": policy.normaliser is not None}
    for setting, value in fixed.items():
        if (given := request.settings.get(setting, value)) != value:
            raise InputError(f"{setting} is {given}, but {path} has {value}. With --init, leave {setting} out.")
    return policy, fixed | {"init": str(path.resolve())}


def load_saved_spec(folder: RunFolder, encoder: Any) -> PolicySpec:
    """The spec of a run that is being resumed, with the user's `encoder` if the run has one."""
    weights = storage.load_tensors(folder.policy)[0] if encoder is not None and folder.policy.exists() else {}
    with storage.reporting_damage(folder.config):
        spec = PolicySpec.from_json(folder.read_config()["policy"])
    return with_saved_encoder(spec, encoder, weights, folder.path)
