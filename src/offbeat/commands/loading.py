"""Opening a saved policy."""

import os
from pathlib import Path
from typing import Any

from offbeat import settings, storage
from offbeat.commands.kinds import POLICY_READERS, handler
from offbeat.errors import InputError
from offbeat.policies.policy import Policy
from offbeat.runs.folder import find_runs


def load(run: str | os.PathLike, *, device: str = "cpu", encoder: Any = None, seed: int | None = None) -> Policy:
    """The policy of a run's folder, or in a policy file such as `RUN/best.safetensors`.

    Args:
        run: the folder or the file.
        device: where a torch network acts. An MLP policy acts in NumPy, on the CPU, whatever this says.
        encoder: the caller's own network, for a policy that was trained with one.
        seed: for the actions that the policy samples.
    """
    path = policy_path(run)
    tensors, header = storage.load_tensors(path)
    restore = handler(POLICY_READERS, header.get("kind"), path)
    if encoder is not None:
        raise InputError(f"{path} was not trained with an encoder of your own. Leave encoder out.")
    seed = settings.convert("seed", seed, int | None, {"at least": 0})
    try:
        return restore(tensors, header, seed)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a whole policy ({error!r}). Restore it from a copy.") from error


def policy_path(run: str | os.PathLike) -> Path:
    path = Path(run).expanduser()
    if path.is_file():
        return path
    if (path / "policy.safetensors").is_file():
        return path / "policy.safetensors"
    if path.suffix == ".safetensors":
        raise InputError(f"There is no file {path}. A run keeps best.safetensors only with --eval-every.")
    folders = find_runs(path)
    if len(folders) > 1:
        raise InputError(f"{path} holds {len(folders)} runs. Choose one, such as {folders[0].path}.")
    if not folders[0].policy.is_file():
        raise InputError(f"{folders[0].path} has no policy yet. Continue it with `offbeat resume {folders[0].path}`.")
    return folders[0].policy
