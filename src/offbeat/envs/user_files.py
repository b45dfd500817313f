"""Importing `path/file.py:name`.

The file is free to import its neighbours. One process may meet several such folders, or the same one
after an edit, as a notebook does. Python would hand back the modules that it met first, so those that
came from a user's folder are forgotten whenever they could be the wrong ones.
"""

import contextlib
import hashlib
import importlib
import importlib.util
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from offbeat.errors import InputError, did_you_mean


@dataclass
class _Imported:
    """The user's modules that this process holds."""

    root: Path | None = None
    modified: dict[str, tuple[Path, int]] = field(default_factory=dict)
    """Each module's file, and when that was written."""


_imported = _Imported()
_lone_files: dict[str, ModuleType] = {}


def is_file_reference(text: str) -> bool:
    return text.rpartition(":")[0].endswith(".py")


def absolute_reference(text: str) -> str:
    """So that a run finds the file from any folder. Text that names no file is left as it is."""
    file, _, name = text.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{name}" if is_file_reference(text) else text


def load_callable(text: str) -> Any:
    """The class, function or controller that `path/file.py:name` names, as the file stands now."""
    file, _, name = text.rpartition(":")
    module = _import_file(Path(file).expanduser().resolve())
    found = getattr(module, name, None)
    if not (callable(found) or hasattr(found, "act")):
        raise InputError(f"{file} has no class or function {name!r}.{did_you_mean(name, vars(module))}")
    return found


def import_root(file: Path) -> Path:
    """The file's folder, or the one above its package."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").exists())


def pickle_for_worker(value: Any) -> bytes:
    """For another process. That could not import a lone file by the name it has here, so its classes go by value."""
    modules = [module for name, module in _lone_files.items() if sys.modules.get(name) is module]
    with contextlib.ExitStack() as stack:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(value)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}. If a run's simulator has moved, name it with --env.")
    _forget_if_stale(path.parent)
    root = import_root(path)
    for folder in dict.fromkeys(map(str, (root, path.parent))):
        sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    before = set(sys.modules)
    try:
        if root != path.parent:  # part of a package, so it may use relative imports
            return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
        return _import_lone_file(path)
    finally:
        for name in sys.modules.keys() - before:
            file = Path(getattr(sys.modules[name], "__file__", None) or "")
            if file.is_relative_to(root) and "site-packages" not in file.relative_to(root).parts and file.is_file():
                _imported.modified[name] = (file, file.stat().st_mtime_ns)


def _import_lone_file(path: Path) -> ModuleType:
    # A name of its own, so that a file called env.py or random.py shadows nothing.
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = _lone_files[name] = importlib.util.module_from_spec(spec)
        try:
            # From the source, since cached bytecode misses an edit made within the same second.
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _forget_if_stale(root: Path) -> None:
    is_edited = any(not file.exists() or file.stat().st_mtime_ns != when for file, when in _imported.modified.values())
    if is_edited or root != _imported.root:
        for name in _imported.modified:
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        _imported.root, _imported.modified = root, {}
