"""Opening a saved policy."""

import os
from typing import Any

from offbeat import settings, storage
from offbeat.commands.kinds import POLICY_READERS, handler
from offbeat.errors import InputError
from offbeat.runs.folder import policy_path


def load(run: str | os.PathLike, *, device: str = "cpu", encoder: Any = None, seed: int | None = None) -> Any:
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
    with storage.expected_whole(path):
        return restore(tensors, header, seed, device)
