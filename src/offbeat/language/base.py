"""How a policy file names the model under it, and how that model is found again."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offbeat.errors import InputError, notify
from offbeat.language.models import LanguageModel, Recipe, located


def base_header(model: LanguageModel, policy_file: Path) -> dict[str, Any]:
    """A folder is named twice: from the file, for a project that moves, and absolutely, for a file that moves alone."""
    recipe = model.recipe
    header: dict[str, Any] = {"name": recipe.name, "revision": recipe.revision, "lora_rank": recipe.lora_rank}
    if Path(recipe.name).is_absolute():
        with contextlib.suppress(ValueError):  # no relative path leads to another drive
            header["relative_path"] = Path(os.path.relpath(recipe.name, policy_file.resolve().parent)).as_posix()
    if recipe.chat_template_kwargs:
        header["chat_template_kwargs"] = dict(recipe.chat_template_kwargs)
    return header | {"checksum": model.frozen_checksum}


def base_recipe(header: Mapping[str, Any], policy_file: Path, named: str | None = None) -> Recipe:
    """The model that `base_header` described. `named` is the model that the user gave, which must be that one."""
    stored = header["name"]
    folders = [Path(stored)]
    if "relative_path" in header:
        folders.insert(0, (policy_file.resolve().parent / header["relative_path"]).resolve())
    found = [str(folder.resolve()) for folder in folders if (folder / "config.json").is_file()]
    is_lost = not found and (Path(stored).is_absolute() or "relative_path" in header)
    name = found[0] if found else stored
    if named is not None:
        has_moved = is_lost and Path(located(named)).name == Path(stored).name
        if located(named) not in (*found, stored) and not has_moved:
            raise InputError(f"{policy_file} was trained from {name}, but the model is {named}.")
        name = named
    elif is_lost:
        places = " or at ".join(dict.fromkeys(map(str, folders)))
        raise InputError(f"The model under {policy_file} is not at {places}. Put its folder there.")
    return Recipe(name, header["revision"], header["lora_rank"], header.get("chat_template_kwargs", {}))


def check_same_weights(model: LanguageModel, header: Mapping[str, Any]) -> None:
    if header.get("checksum", model.frozen_checksum) != model.frozen_checksum:
        notify(f"The weights of {model.recipe.name} are not those that this policy's adapter was trained on.")
