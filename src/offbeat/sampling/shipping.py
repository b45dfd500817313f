"""Taking the user's own code to another machine: the folders that the environment and the encoder come from."""

import contextlib
import io
import os
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from offbeat.envs.user_files import import_root, is_file_reference
from offbeat.errors import InputError, notify
from offbeat.sampling.local import SamplerSpec

MOST_BYTES = 100 * 2**20
_NOT_SHIPPED = ("__pycache__", "site-packages", "node_modules")
# A folder with one of these is a virtual environment or a run.
_MARKERS = ("pyvenv.cfg", "conda-meta", "metrics.jsonl")


@dataclass(frozen=True)
class Parcel:
    roots: tuple[str, ...]
    archive: bytes | None
    """A zip file, in which root number i is the folder `i`. None where the roots can be used as they are."""
    working_folder: str

    def unpack(self, folder: Path) -> None:
        """Makes it importable. If the user worked inside it, so does this process, for the sake of relative paths."""
        if self.archive is not None:
            with zipfile.ZipFile(io.BytesIO(self.archive)) as archive:
                archive.extractall(folder)
        sys.path[:0] = [self._moved(root, folder) for root in self.roots]
        with contextlib.suppress(OSError):
            os.chdir(self._moved(self.working_folder, folder))

    def relocated(self, assignment: SamplerSpec, folder: Path) -> SamplerSpec:
        text = assignment.source.text
        if text is None or not is_file_reference(text):
            return assignment
        return replace(assignment, source=replace(assignment.source, target=self._moved(text, folder)))

    def _moved(self, path: str, folder: Path) -> str:
        for number, root in enumerate(self.roots if self.archive is not None else ()):
            if Path(path).is_relative_to(root):
                return str(folder / str(number) / Path(path).relative_to(root))
        return path


def parcel_for(assignment: SamplerSpec, *, stays_here: bool) -> Parcel:
    roots = tuple(dict.fromkeys(str(import_root(file)) for file in _user_files(assignment)))
    if stays_here or not roots:
        return Parcel(roots, None, str(Path.cwd()))
    files = {f"{number}/{file.relative_to(root)}": file for number, root in enumerate(roots) for file in _files(root)}
    is_catch_all = any(Path(root) in (Path.home().resolve(), Path(tempfile.gettempdir()).resolve()) for root in roots)
    is_code_only = is_catch_all or sum(file.stat().st_size for file in files.values()) > MOST_BYTES
    files = {name: file for name, file in files.items() if file.suffix == ".py" or not is_code_only}
    notify(f"Sending {len(files):,} files{' (.py only)' * is_code_only} from {', '.join(roots)} to the cluster.")
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", strict_timestamps=False) as archive:
        for name, file in files.items():
            try:
                archive.write(file, name)
            except OSError as error:
                raise InputError(f"Cannot read {file}, to send it to the cluster: {error.strerror}.") from error
    return Parcel(roots, content.getvalue(), str(Path.cwd()))


def _user_files(assignment: SamplerSpec) -> Iterator[Path]:
    """What is installed here is taken to be installed there."""
    source = assignment.source
    if source.text is not None and is_file_reference(source.text):
        yield Path(source.text.rpartition(":")[0])
    maker = source.registration.entry_point if source.registration else getattr(source.target, "func", source.target)
    names = [maker.partition(":")[0] if isinstance(maker, str) else getattr(maker, "__module__", "")]
    installed = [Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]]
    for name in (*names, type(assignment.spec.encoder).__module__):
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "").resolve()
        is_installed = {"site-packages", "dist-packages"} & set(file.parts) or any(map(file.is_relative_to, installed))
        if file.is_file() and not is_installed:
            yield file


def _files(root: str) -> Iterator[Path]:
    for folder, children, names in os.walk(root):
        children[:] = [
            name
            for name in sorted(children)
            if not (name.startswith(".") or name in _NOT_SHIPPED)
            and not any(Path(folder, name, marker).exists() for marker in _MARKERS)
        ]
        yield from (
            file for name in sorted(names) if not name.startswith(".") and (file := Path(folder, name)).is_file()
        )
