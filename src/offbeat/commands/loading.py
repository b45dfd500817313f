"""Opening a saved policy."""

import os
from typing import Any

from offbeat import registry, settings, storage
from offbeat.errors import InputError
from offbeat.runs.folder import policy_path


def load(run: str | os.PathLike, *, device: str = "cpu", encoder: Any = None, seed: int | None = None) -> Any:
    """The policy of a run's folder, or in a policy file such as `RUN/best.safetensors`.

    Args:
        run: the folder or the file.
        device: the torch device, for a policy that needs torch. A plain MLP always acts in NumPy.
        encoder: the custom encoder that the policy was trained with, if any: a module, or its factory.
        seed: the seed of the actions that the policy samples.
    """
    path = policy_path(run)
    tensors, header = storage.load_tensors(path)
    load_policy = registry.get_policy_loader(registry.check_kind(header.get("kind"), registry.POLICY_FORMATS, path))
    seed = settings.convert("seed", seed, int | None, {"at least": 0})
    with storage.reporting_damage(path):
        policy = load_policy(path, tensors, header, seed, device)
    if hasattr(policy, "attach_encoder"):
        policy.attach_encoder(encoder, path)
    elif encoder is not None:
        raise InputError(f"{path} was trained without an encoder. Leave it out.")
    return policy
