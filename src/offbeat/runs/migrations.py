"""Bringing the config.json of an earlier format up to today's."""

from typing import Any

# By kind of run: the value that each of these settings has where an earlier config.json says null.
_VALUES_FOR_NULL: dict[str, dict[str, int]] = {
    "ppo": {"warmup_steps": 0, "hold_steps": 0, "averaged_updates": 1, "eval_every": 0, "sequence_length": 16},
    "clone": {"sequence_length": 32},
    "dream": {"eval_every": 0},
}
# Earlier defaults, which now follow from other settings.
_ONCE_FIXED_FOR_TUNE = {
    "clip_low": 0.2,
    "clip_high": 0.2,
    "loss_normalisation": "token",
    "sampler": "fp32",
    "microbatch": 16,
}


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    """The record with today's settings and meanings. Its `format` says what is on disk, and stays."""
    return _with_nulls_filled(_from_format_1(record) if record["format"] < 2 else record)


def _with_nulls_filled(record: dict[str, Any]) -> dict[str, Any]:
    """So that the run still pools with its other seeds, and `--config` does not take the values for the user's."""
    settings, automatic = record["settings"], record.get("automatic")
    values = _VALUES_FOR_NULL.get(record["kind"], {})
    filled = {name: value for name, value in values.items() if name in settings and settings[name] is None}
    automatic = [*(automatic if isinstance(automatic, list) else ()), *filled]
    if record["kind"] == "ppo":
        settings = {"algo": "ppo", "centre_rewards": False, "time_baseline": False, "bound_coef": 0.0} | settings
    if record["kind"] == "dream":  # `dreamer/migration.py` has its checkpoint's part
        settings = {"ensemble": "latent", "noise_hold": 1, "mode_share": 0.0} | settings
        settings.pop("centre_intrinsic", None)
        automatic = [name for name in automatic if name != "centre_intrinsic"]
    if record["kind"] == "tune" and "precision" not in settings:
        added = {"precision": "fp32", "gradient_checkpointing": False, "microbatch_tokens": 2048, "tool_timeout": 30.0}
        automatic += [*added, *(name for name, value in _ONCE_FIXED_FOR_TUNE.items() if settings.get(name) == value)]
        settings = added | settings
    return record | {"settings": settings | filled, "automatic": automatic}


def _from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    settings, automatic = dict(record["settings"]), record.get("automatic")
    if record["kind"] == "ppo":  # every correction came with V-trace
        settings.setdefault("vtrace", settings.get("correction") not in (None, "none"))
    if record["kind"] == "dream":  # its networks were trained on the numbers as they came
        settings = {"normalise_obs": False, "scale_rewards": False} | settings
    found_no_masks = isinstance(automatic, list) and "masks" in automatic and settings.get("masks") is False
    if found_no_masks and isinstance(record.get("policy"), dict):  # which was no choice to ignore later ones
        settings["masks"] = None
        record = record | {"policy": {"obeys_masks": True} | record["policy"]}
    return record | {"settings": settings}
