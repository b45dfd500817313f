"""Where a simulator's arrays are, and whether the training data can stay there."""

from typing import Any

from offbeat.envs.probe import EnvProbe
from offbeat.errors import InputError, notify
from offbeat.policies.spec import PolicySpec
from offbeat.training.placement import Given

# The settings that need the data on the host.
_HOST_SETTINGS = ("init", "demos", "her", "lag", "vtrace", "cost_limit")


def settings_from_simulator(given: Given, probe: EnvProbe, env_name: str) -> dict[str, Any]:
    """The device and the privileged observations, where the user has left them to the simulator."""
    settings: dict[str, Any] = {}
    if probe.critic_keys and not {"critic_keys", "init"} & given.keys():
        settings["critic_keys"] = probe.critic_keys
        notify(f"Only the critic will see {', '.join(probe.critic_keys)}. --critic-keys changes that.")
    if probe.arrays is None or not _can_torch_reach(probe.arrays.device):
        return settings

    there = probe.arrays.device
    if "device" not in given and there.startswith("cuda") and given.get("engine") != "fused":
        return settings | {"device": "cuda" if _is_same_device("cuda", there) else there}
    if "device" in given and given.get("on_device") is not False and not _is_same_device(given["device"], there):
        raise InputError(
            f"{env_name} computes on {there}, but device (--device) is {given['device']!r}, so every step would be "
            f"copied between them. Give --device {there}, or make the simulator on {given['device']}, probably through "
            "--env-kwargs. To copy all the same, start a run with --no-on-device."
        )
    return settings


def choose_on_device(given: Given, spec: PolicySpec, probe: EnvProbe, engine: str) -> bool:
    """Whether the rollouts stay on the simulator's device: wherever they can, unless the user has chosen."""
    obstacle = _why_not_on_device(given, spec, probe, engine)
    if given.get("on_device") and obstacle:
        raise InputError(f"on_device (--on-device) is on, but {obstacle}. Start a run without it.")
    return given.get("on_device", obstacle is None)


def _why_not_on_device(given: Given, spec: PolicySpec, probe: EnvProbe, engine: str) -> str | None:
    if probe.arrays is None or not _can_torch_reach(probe.arrays.device):
        return "the environment is no vector environment in torch or JAX, on the CPU or on a CUDA card that torch sees"
    if engine != "torch":
        return "the fused engine works in NumPy"
    if given.get("explore", "none") != "none":
        return "the explorer's ensemble works in NumPy"
    if spec.head == "q_values":
        return "it is for PPO and SAC"
    if spec.has_trunk or spec.is_stateful or spec.uses_masks or spec.obs.options:
        return "it takes only Box observations, with no images, memory, frames, encoder or action masks"
    used = [name for name in _HOST_SETTINGS if given.get(name) or (name == "cost_limit" and given.get(name) == 0)]
    return f"{used[0]} needs the data on the host" if used else None


def _can_torch_reach(device: str) -> bool:
    """JAX may have a card that this build of torch cannot use."""
    if not device.startswith("cuda"):
        return device == "cpu"
    import torch

    return torch.cuda.is_available()


def _is_same_device(given: str, actual: str) -> bool:
    if given == "cuda":
        import torch

        given = f"cuda:{torch.cuda.current_device()}"
    return given.removesuffix(":0") == actual.removesuffix(":0")
