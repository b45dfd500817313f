"""Making the folders of new runs, and removing them if the runs fail before they learn anything."""

import contextlib
import itertools
import os
import platform
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from offbeat import settings, storage
from offbeat.errors import InputError
from offbeat.runs.folder import RunFolder, encode_record
from offbeat.storage import FORMAT_VERSION
from offbeat.version import __version__

_RECORDED_PACKAGES = ("numpy", "numba", "scipy", "torch", "gymnasium")
_LANGUAGE_PACKAGES = ("transformers", "peft", "onnxruntime")


def create_runs(
    out: str | os.PathLike | None, record: Mapping[str, Any], seeds: Sequence[int] | str | None
) -> tuple[Path, list[RunFolder]]:
    """Make a new run, or one for each seed, all at once so that `resume` finds those that never began."""
    packages = _LANGUAGE_PACKAGES if "model" in record["settings"] else ()
    versions = {"offbeat": __version__, "python": platform.python_version()}
    versions |= {package: _installed_version(package) for package in (*_RECORDED_PACKAGES, *packages)}
    record = {"format": FORMAT_VERSION, "id": uuid.uuid4().hex, **record, "versions": versions}
    encode_record(record)  # to refuse it before there is a folder
    contents = {"": record}
    if seeds is not None:
        numbers = settings.convert("seeds", seeds, tuple[int, ...], {"at least": 0})
        if not numbers or len(set(numbers)) < len(numbers):
            raise InputError(f"seeds (--seeds) is {seeds!r}, but must list different seeds, as in 0,1,2.")
        contents = {f"seed-{n}": record | {"settings": record["settings"] | {"seed": n}} for n in numbers}
    with claim_folder(out, record["env_name"]) as top:
        for name, content in contents.items():
            (top / name).mkdir(exist_ok=True)
            RunFolder(top / name).write_config(content)
    return top, [RunFolder(top / name) for name in contents]


@contextlib.contextmanager
def claim_folder(out: str | os.PathLike | None, title: str) -> Iterator[Path]:
    """Yield `out`, which must be new or empty, or else a new folder named after `title`. The block has its lock."""
    try:
        path = _unused_folder(title) if out is None else Path(out).expanduser()
        path.mkdir(parents=True, exist_ok=True)
        _check_empty(path)  # before locking too, which would leave a file in someone else's folder
        with RunFolder(path).locked():
            _check_empty(path)
            yield path
    except OSError as error:
        raise InputError(f"Cannot make the folder {error.filename}: {error.strerror}. Choose another --out.") from error


def discard_if_unbegun(top: Path, folders: Sequence[RunFolder], *, is_unnamed: bool) -> None:
    """Undo `create_runs` if nothing was learned, so that the same command works once its fault is mended."""
    with contextlib.suppress(OSError, InputError):
        if any(folder.has_begun() for folder in folders):
            return
        for folder in dict.fromkeys([*folders, RunFolder(top)]):
            for inner in (folder.tensorboard, folder.wandb, folder.model, folder.logprobs, folder.inputs):
                shutil.rmtree(inner, ignore_errors=True)
            for file in (
                folder.policy,
                folder.best,
                folder.checkpoint,
                folder.previous_checkpoint,
                folder.metrics,
                folder.fit,
                folder.open_loop,
                folder.report,
                folder.config,
            ):
                file.unlink(missing_ok=True)
            folder.lock.unlink(missing_ok=True)
            if folder.path != top or is_unnamed:
                folder.path.rmdir()


def _check_empty(path: Path) -> None:
    # A process killed before it wrote config.json leaves only these.
    if any(entry != RunFolder(path).lock and not storage.is_partial(entry) for entry in path.iterdir()):
        raise InputError(f"{path} is not empty. Choose another --out, or continue a run with `offbeat resume {path}`.")


def _unused_folder(env_name: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", env_name).strip("-.") or "run"
    for number in itertools.count(1):
        path = Path("runs", f"{stem}-{number}")
        if not path.exists():
            with contextlib.suppress(FileExistsError):
                path.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):  # another process took the name
                path.mkdir()
                break
    return path


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"
