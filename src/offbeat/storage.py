"""Atomic writes, and the one container for tensors: safetensors with a versioned, checksummed header."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors

from offbeat.errors import DamagedFileError, InputError, RunError

FORMAT_VERSION = 2
"""Of all that offbeat stores. Every earlier format must still open: see tests/frozen."""


PARTIAL_SUFFIX = ".partial"

_FOREIGN_MODELS = {".zip": "a Stable-Baselines3 model"}
_FOREIGN_MODELS |= dict.fromkeys((".pt", ".pth", ".ckpt", ".bin"), "a PyTorch checkpoint")
_FOREIGN_MODELS |= dict.fromkeys((".pkl", ".pickle", ".joblib", ".d3"), "another library's model")

Tensors = dict[str, np.ndarray]


def check_format(path: Path, version: object) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} has no format version, so offbeat did not write it.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this offbeat reads up to {FORMAT_VERSION}. "
            "Upgrade offbeat to open it."
        )


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a refusal by the file system into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def replacing(path: Path, *, backup: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds. The old file becomes `backup`."""
    scratch = scratch_path(path)
    try:
        yield scratch
        with writing(path):
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            if backup is not None and path.exists():
                path.replace(backup)
            scratch.replace(path)
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def scratch_path(path: Path) -> Path:
    return path.with_name(f".{path.stem}{PARTIAL_SUFFIX}{path.suffix}")


def is_partial(path: Path) -> bool:
    """Whether it is a scratch file: one that is being written, or that a killed process left."""
    return path.name.startswith(".") and PARTIAL_SUFFIX in path.name


def write_atomically(path: Path, content: bytes, *, is_private: bool = False, backup: Path | None = None) -> None:
    """Replace the file whole or not at all. A private file is readable by its owner alone, from its first byte."""
    with replacing(path, backup=backup) as scratch, writing(path):
        if is_private:
            scratch.unlink(missing_ok=True)
            scratch.touch(mode=0o600)
        scratch.write_bytes(content)


def output_path(name: str | os.PathLike, setting: str) -> Path:
    """A file that the user asked for, with its folder made."""
    path = Path(name).expanduser()
    if path.is_dir():
        raise InputError(f"{setting} is {str(name)!r}, which is a folder. Give a file's name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder for {path}: {error.strerror}.") from error
    return path


def new_file(wanted: Path) -> Path:
    """Claims `wanted`, or the first free name after it, so that two commands at once cannot take the same."""
    for number in itertools.count(1):
        path = wanted if number == 1 else wanted.with_stem(f"{wanted.stem}-{number}")
        with writing(path), contextlib.suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    return path


def page_path(name: str | os.PathLike) -> Path:
    """`output_path` for an HTML page. It must end in .html, so that a slip cannot overwrite a policy or a data file."""
    if Path(name).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"out (--out) is {str(name)!r}, but the page's name must end in .html.")
    return output_path(name, "out")


def save_tensors(
    path: Path, tensors: Mapping[str, np.ndarray], header: Mapping[str, Any], *, backup: Path | None = None
) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    content = {"format": FORMAT_VERSION, **header}
    # A single metadata entry, because safetensors writes several in a random order.
    metadata = {"offbeat": json.dumps({**content, "sha256": _checksum(arrays, content)})}
    with replacing(path, backup=backup) as scratch, writing(path), scratch.open("wb") as file:
        _write_safetensors(file, arrays, metadata)


def _write_safetensors(file: BinaryIO, arrays: Tensors, metadata: Mapping[str, str]) -> None:
    """Write contiguous arrays without copying them, since they may be a replay buffer that fills the memory.

    The library's `save` makes two copies, and its `save_file` leaves a scratch file of its own if the process dies.
    """
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))  # the widest first, so that all are aligned
    index: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        array = arrays[name]
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        index[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [end, end := end + array.nbytes]}
    text = json.dumps(index, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.writelines([len(text).to_bytes(8, "little"), text, *(arrays[name].data for name in names)])


def load_tensors(path: Path) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and header that `save_tensors` wrote, or an InputError that says what is wrong."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            text = (file.metadata() or {}).get("offbeat")
            if text is None:
                raise DamagedFileError(f"{path} is a safetensors file, but offbeat did not write it.")
            header = dict(json.loads(text))
            check_format(path, header.get("format"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (safetensors.SafetensorError, ValueError, TypeError, RecursionError) as error:
        raise _foreign(path) or _damaged(path, str(error)) from error
    if header.pop("sha256", None) != _checksum(tensors, header):
        raise _damaged(path, "its checksum does not match")
    return tensors, header


def read_kind(path: Path) -> object:
    """The `kind` of a file of tensors, from its header alone. None if that cannot be read."""
    with (
        contextlib.suppress(OSError, safetensors.SafetensorError, ValueError, TypeError, LookupError, RecursionError),
        safetensors.safe_open(path, framework="numpy") as file,
    ):
        return json.loads(file.metadata()["offbeat"])["kind"]
    return None


@contextlib.contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Around the use of a file's tensors and header: if one is missing or misshapen, blame the file."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AssertionError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} does not describe a whole policy ({error!r}). Restore it from a copy.") from error


def with_prefix(prefix: str, tensors: Mapping[str, np.ndarray]) -> Tensors:
    return {prefix + name: array for name, array in tensors.items()}


def without_prefix(prefix: str, tensors: Mapping[str, np.ndarray]) -> Tensors:
    """The inverse of `with_prefix`: the tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}


def _damaged(path: Path, reason: str) -> InputError:
    return DamagedFileError(f"{path} is damaged or is not an offbeat file ({reason}). Restore it from a copy.")


def _foreign(path: Path) -> InputError | None:
    """The error for another program's model, if the file's name shows it to be one. It is never opened."""
    if path.suffix.lower() == ".onnx":
        return InputError(f"{path} is an ONNX model, which onnxruntime runs. Give the run that it was exported from.")
    if path.suffix.lower() not in _FOREIGN_MODELS:
        return None
    return InputError(
        f"{path} is no offbeat policy, but looks like {_FOREIGN_MODELS[path.suffix.lower()]}. Such files hold "
        "pickles, which offbeat never opens. Load one of Stable-Baselines3's yourself, for offbeat.from_sb3. Wrap "
        "any other in a controller for `offbeat record file.py:name`, and clone the recording. If the file is an "
        "archive of a run, unpack it."
    )


def _checksum(tensors: Tensors, header: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()
