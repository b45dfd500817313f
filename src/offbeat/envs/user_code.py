"""The user's code: importing `path/file.py:name`, pickling it for workers, and guarding calls that may hang or exit.

Such a file may import its neighbours. One process may load files from several folders, or the same file after an edit,
as a notebook does. Python would return the modules that it cached first, so those from a user's folder are dropped
from `sys.modules` whenever they could be stale.
"""

import contextlib
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from offbeat.errors import SIGNAL_STATUSES, InputError, did_you_mean, early_exit
from offbeat.timeouts import CallGuard, call_timeout


@dataclass
class _UserModules:
    """The modules that this process has imported from the user's folder."""

    folder: Path | None = None
    files: dict[str, tuple[Path, int]] = field(default_factory=dict)
    """By module name: its file, and that file's modification time when it was imported."""

    def record(self, names: set[str], root: Path) -> None:
        """Remember those of the named modules whose files are under `root`, unless they are installed there."""
        for name in names:
            file = Path(getattr(sys.modules[name], "__file__", None) or "")
            if file.is_relative_to(root) and "site-packages" not in file.relative_to(root).parts and file.is_file():
                self.files[name] = (file, file.stat().st_mtime_ns)

    def drop_if_stale(self, folder: Path) -> None:
        """Drop all the modules if one has been edited, or if the next import is from another folder."""
        is_edited = any(not file.exists() or file.stat().st_mtime_ns != mtime for file, mtime in self.files.values())
        if is_edited or folder != self.folder:
            for name in self.files:
                sys.modules.pop(name, None)
            importlib.invalidate_caches()
            self.folder, self.files = folder, {}


_user_modules = _UserModules()
_standalone_modules: dict[str, ModuleType] = {}


def is_file_reference(text: str) -> bool:
    """Whether the text has the form `path/file.py:name`."""
    return text.rpartition(":")[0].endswith(".py")


def absolute_reference(text: str) -> str:
    """Make the path in `path/file.py:name` absolute. Any other text is returned unchanged."""
    file, _, name = text.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{name}" if is_file_reference(text) else text


def load_callable(text: str) -> Any:
    """Load the class, function or controller that `path/file.py:name` names, from the file's current content."""
    file, _, name = text.rpartition(":")
    module = _import_file(Path(file).expanduser().resolve())
    target = getattr(module, name, None)
    if not (callable(target) or hasattr(target, "act")):
        raise InputError(f"{file} has no class or function {name!r}.{did_you_mean(name, vars(module))}")
    return target


def import_root(file: Path) -> Path:
    """The folder that must be on `sys.path` to import the file: its parent, or the parent of its top-level package."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").exists())


def pickle_for_worker(value: Any) -> bytes:
    """Pickle a value for another process. Classes from standalone files go by value, as it could not import them."""
    modules = [module for name, module in _standalone_modules.items() if sys.modules.get(name) is module]
    with contextlib.ExitStack() as stack:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(value)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}. If a run's simulator has moved, name it with --env.")
    _user_modules.drop_if_stale(path.parent)
    root = import_root(path)
    for folder in (str(root), str(path.parent)):
        sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]

    already_imported = set(sys.modules)
    try:
        if root != path.parent:  # part of a package, so it may use relative imports
            return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
        return _import_standalone_file(path)
    finally:
        _user_modules.record(sys.modules.keys() - already_imported, root)


def _import_standalone_file(path: Path) -> ModuleType:
    """Import a file outside any package under a unique name, so that an env.py or a random.py shadows nothing."""
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = _standalone_modules[name] = module
        try:
            # From the source, since cached bytecode misses an edit made within the same second.
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextlib.contextmanager
def guard_calls(name: str, timeout: float) -> Iterator[CallGuard]:
    """Yield a decorator under which a call raises RunError if it takes over `timeout` seconds or calls `sys.exit`."""
    with call_timeout(name, timeout) as with_timeout:

        def guard(function: Any) -> Any:
            timed_function = with_timeout(function)

            def call(*args: Any, **kwargs: Any) -> Any:
                try:
                    return timed_function(*args, **kwargs)
                except SystemExit as error:
                    if error.code in SIGNAL_STATUSES:
                        raise
                    raise early_exit(name, error) from error

            return call

        yield guard
