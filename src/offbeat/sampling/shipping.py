"""Getting the user's code to Ray's actors: the `runtime_env` that uploads it, and finding it again on a node."""

import contextlib
import hashlib
import os
import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offbeat.envs.sources import EnvSource
from offbeat.envs.user_code import import_root
from offbeat.errors import InputError, notify

# Ray's limit for one folder. Ray itself checks it only after it has zipped the folder and read that into memory.
MAX_UPLOAD_BYTES = 512 * 2**20
_EXCLUDED_NAMES = {"__pycache__", "site-packages", "node_modules", "venv"}
# A folder that holds one of these is a virtual environment, a run, or Ray's temporary folder.
_EXCLUDED_FOLDER_MARKERS = ("pyvenv.cfg", "conda-meta", "metrics.jsonl", "session_latest")


@dataclass(frozen=True)
class CodeFolder:
    """The import root of one of the user's files. That file's path and hash identify a copy of the folder."""

    path: Path
    file: Path
    """Relative to `path`."""
    digest: str

    def find_copy(self, upload_dirs: Sequence[Path]) -> Path:
        """Where Ray has unpacked this folder, or else its original path. The upload may be of a folder above it."""
        for upload_dir in upload_dirs:
            for uploaded in (*reversed(self.path.parents), self.path):
                copy = upload_dir / self.path.relative_to(uploaded)
                if (copy / self.file).is_file() and _file_digest(copy / self.file) == self.digest:
                    return copy
        return self.path


@dataclass(frozen=True)
class UserCode:
    """The folders that the environment and the encoder come from, and the learner's working directory."""

    folders: tuple[CodeFolder, ...]
    cwd: Path

    def runtime_env(self) -> dict[str, Any] | None:
        """The `runtime_env` that uploads the folders. It notifies the user of what is sent."""
        if not self.folders:
            return None
        roots = [folder.path for folder in self.folders]
        # These hold much that has nothing to do with the simulator, and some of it may be private.
        python_only = not {Path.home().resolve(), Path(tempfile.gettempdir()).resolve()}.isdisjoint(roots)

        n_files, excludes = 0, []
        for root in roots:
            files, excluded = _select_files(root, python_only)
            _check_size(root, files)
            n_files += len(files)
            excludes += [_exclude_pattern(path.relative_to(root)) for path in excluded]

        names = [str(root) for root in roots]
        notify(
            f"Sending {n_files:,} files{' (.py only)' if python_only else ''} from {', '.join(names)} to the cluster."
        )
        others = {"py_modules": names[1:]} if names[1:] else {}  # Ray fails on an empty list
        return {"working_dir": names[0], **others, "excludes": excludes}

    def on_this_node(self, *, is_uploaded: bool) -> "NodeCode":
        """Find the folders on an actor's node. Ray puts the folders that it unpacks at the front of PYTHONPATH."""
        upload_dirs = [Path(entry) for entry in os.environ["PYTHONPATH"].split(os.pathsep)] if is_uploaded else []
        return NodeCode({folder.path: folder.find_copy(upload_dirs) for folder in self.folders}, self.cwd)


@dataclass(frozen=True)
class NodeCode:
    """The user's code as an actor finds it."""

    copies: dict[Path, Path]
    """Maps each folder's path on the learner's machine to its path on this node."""
    learner_cwd: Path

    def activate(self) -> None:
        """Make the folders importable, and enter the learner's working directory so that relative paths work."""
        sys.path[:0] = map(str, self.copies.values())
        with contextlib.suppress(OSError):  # it may be outside the folders, and absent from this node
            os.chdir(self._translate(self.learner_cwd))

    def relocate(self, source: EnvSource) -> EnvSource:
        """Point a `path/file.py:name` source at this node's copy of the file."""
        if source.file is None:
            return source
        file = self._translate(source.file)
        if not file.is_file():
            raise InputError(
                f"A Ray node has no copy of {source.file}. If your program calls ray.init, pass "
                f"runtime_env={{'working_dir': {str(source.file.parent)!r}}} there."
            )
        return replace(source, target=f"{file}:{source.target.rpartition(':')[2]}")

    def _translate(self, path: Path) -> Path:
        for original, copy in self.copies.items():
            if path.is_relative_to(original):
                return copy / path.relative_to(original)
        return path


def find_user_code(source: EnvSource, encoder: Any) -> UserCode:
    """Find the folders that an actor needs. Whatever is installed here is assumed to be installed on every node."""
    folders: dict[Path, CodeFolder] = {}
    for file in _user_files(source, encoder):
        root = import_root(file)
        folders.setdefault(root, CodeFolder(root, file.relative_to(root), _file_digest(file)))
    return UserCode(tuple(folders.values()), Path.cwd())


def _user_files(source: EnvSource, encoder: Any) -> Iterator[Path]:
    """The files that define the environment and the encoder, unless they are installed."""
    if source.file is not None:
        yield source.file

    # `func` is that of a functools.partial.
    factory = source.registration.entry_point if source.registration else getattr(source.target, "func", source.target)
    env_module = factory.partition(":")[0] if isinstance(factory, str) else getattr(factory, "__module__", "")
    for module in (env_module, type(encoder).__module__):
        file = Path(getattr(sys.modules.get(module), "__file__", None) or "").resolve()
        if file.is_file() and not _is_installed(file):
            yield file


def _is_installed(file: Path) -> bool:
    stdlib, offbeat_package = Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]
    in_site_packages = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return in_site_packages or file.is_relative_to(stdlib) or file.is_relative_to(offbeat_package)


def _select_files(folder: Path, python_only: bool) -> tuple[list[Path], list[Path]]:
    """The files under `folder` to upload, and the files and folders to exclude."""
    files, excluded = [], []
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in _EXCLUDED_NAMES:
            excluded.append(path)
        elif _is_uploadable_folder(path):
            inner_files, inner_excluded = _select_files(path, python_only)
            files += inner_files
            # Ray tries every pattern on every path, so one for the whole folder is much faster.
            excluded += [path] if python_only and not inner_files else inner_excluded
        elif os.path.isfile(path) and (path.suffix == ".py" or not python_only):  # noqa: PTH113 (never raises)
            files.append(path)
        else:
            excluded.append(path)
    return files, excluded


def _is_uploadable_folder(path: Path) -> bool:
    if path.is_symlink() or not path.is_dir() or not os.access(path, os.R_OK | os.X_OK):
        return False
    return not any(os.path.lexists(path / marker) for marker in _EXCLUDED_FOLDER_MARKERS)


def _check_size(root: Path, files: Sequence[Path]) -> None:
    size = sum(file.stat().st_size for file in files)
    if size >= MAX_UPLOAD_BYTES:
        largest = max(files, key=lambda file: file.stat().st_size)
        raise InputError(
            f"{root} holds {size / 2**20:,.0f} MiB to send to the cluster, and Ray's limit is "
            f"{MAX_UPLOAD_BYTES // 2**20} MiB. Move out what the simulator does not need; the largest file is "
            f"{largest}."
        )


def _exclude_pattern(relative_path: Path) -> str:
    """A pattern in .gitignore's syntax that matches this path alone."""
    return "/" + re.sub(r"([\\\[\]*? ])", r"\\\1", relative_path.as_posix())


def _file_digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
