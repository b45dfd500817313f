"""The settings that select a correction in other trainers, and how each trainer is given them."""

import json
from collections.abc import Mapping
from typing import Any

_LEVELS = {"token_tis": "token", "seq_tis": "sequence"}
_SLIME_FUNCTION = "examples.train_infer_mismatch_helper.mis.compute_mis_weights_with_cp"


def trainer_settings(mode: str, C: float | None) -> dict[str, dict[str, Any]]:
    """By trainer, the settings for `token_tis` or `seq_tis` at C, or for no correction if C is None."""
    verl: dict[str, Any] = {"algorithm.rollout_correction.rollout_is": _LEVELS.get(mode)}
    trl: dict[str, Any] = {"vllm_importance_sampling_correction": C is not None}
    slime: dict[str, Any] = {"use_tis": C is not None}
    if C is not None:
        level = _LEVELS[mode]
        verl["algorithm.rollout_correction.rollout_is_threshold"] = C
        trl |= {"vllm_importance_sampling_mode": f"{level}_truncate", "vllm_importance_sampling_clip_max": C}
        # slime's own weights are by token. For the others, one of its examples has a function.
        by_sequence = {"tis_level": level, "tis_mode": "truncate", "tis_upper_bound": C, "use_rs": False}
        slime |= {"tis_clip": C, "tis_clip_low": 0} if level == "token" else by_sequence
    return {"verl": verl, "trl": trl, "slime": slime, "prime_rl": {"trainer.loss.type": "default"}}


def format_trainer_settings(settings: Mapping[str, Any]) -> list[str]:
    """A line for each trainer in the result of `trainer_settings`."""

    def pairs(trainer: str, separator: str) -> list[str]:
        return [key + separator + json.dumps(value).strip('"') for key, value in settings[trainer].items()]

    slime = "leave out --use-tis"
    if "tis_clip" in settings["slime"]:
        slime = f"--use-tis --tis-clip {settings['slime']['tis_clip']} --tis-clip-low 0"
    elif "tis_level" in settings["slime"]:
        config = ", ".join(pairs("slime", ": "))
        slime = f"--custom-tis-function-path {_SLIME_FUNCTION}, with {config} in the file at --custom-config-path"
    return [
        f"In verl: {' '.join(pairs('verl', '='))}",
        f"In TRL: GRPOConfig({', '.join(f'{key}={value!r}' for key, value in settings['trl'].items())})",
        f"In slime: {slime}",
        f"In prime-rl: {pairs('prime_rl', ' = ')[0]}, which always weighs each token, and masks in place of truncating",
    ]
