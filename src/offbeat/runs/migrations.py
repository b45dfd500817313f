"""Bringing the config.json of an earlier format up to today's."""

from typing import Any


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    """The record with today's settings and meanings. Its `format` says what is on disk, and stays."""
    return _from_format_1(record) if record["format"] < 2 else record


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
