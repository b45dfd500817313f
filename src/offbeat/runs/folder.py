"""A run is a folder. This module knows its files, and how to find one."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from offbeat import settings, storage
from offbeat.envs.sources import EnvSource
from offbeat.errors import DamagedFileError, InputError, notify
from offbeat.redaction import secrets_in
from offbeat.runs import references
from offbeat.runs.migrations import migrated
from offbeat.storage import FORMAT_VERSION, Tensors, check_format

_RECORD_TYPES: dict[str, Any] = {"kind": str, "env": str | None, "env_name": str, "settings": dict, "metadata": dict}
_OPTIONAL_RECORD_TYPES = {"data": list | None, "policy": dict | None, "largest_entropy": float | None}


class Checkpoint(NamedTuple):
    tensors: Tensors
    header: dict[str, Any]
    """JSON values. The runner adds `kind`, `steps`, `seconds`, `has_rows` and `evaluated_at`."""


@dataclass(frozen=True)
class RunFolder:
    """The paths of a run's files, and the reading and writing of its config and checkpoint."""

    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def policy(self) -> Path:
        return self.path / "policy.safetensors"

    @property
    def best(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def previous_checkpoint(self) -> Path:
        return self.path / "checkpoint.previous.safetensors"

    @property
    def fit(self) -> Path:
        """For the report: how well a clone fits its data, or the estimated values of offline RL's candidates."""
        return self.path / "fit.json"

    @property
    def evaluation(self) -> Path:
        """The saved policy's results on fresh episodes."""
        return self.path / "evaluation.json"

    @property
    def open_loop(self) -> Path:
        """A world model's open-loop prediction beside the real trajectory, for the report."""
        return self.path / "foresight.safetensors"

    @property
    def model(self) -> Path:
        """A language model's weights again, as transformers or peft load them."""
        return self.path / "model"

    @property
    def logprobs(self) -> Path:
        return self.path / "logprobs"

    @property
    def completions(self) -> Path:
        """A sample of what a language model wrote in training."""
        return self.path / "completions.jsonl"

    @property
    def adapters(self) -> Path:
        """Where an inference server reads the adapters from, while the run goes."""
        return self.path / "adapters"

    @property
    def inputs(self) -> Path:
        """Copies of what the run was given in Python, and needs in order to resume."""
        return self.path / "inputs"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def wandb(self) -> Path:
        """Where the client of Weights & Biases keeps its files."""
        return self.path / "wandb"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def has_checkpoint(self) -> bool:
        return self.checkpoint.exists() or self.previous_checkpoint.exists()

    @property
    def has_env(self) -> bool:
        """Whether the run was trained with an environment."""
        return self.read_config().get("has_env") is not False

    def read_config(self) -> dict[str, Any]:
        """The content of config.json, in today's format and with absolute paths."""
        return references.with_absolute_paths(read_stored_config(self.config), self.path)

    def check_trust(self, keys: Collection[str], trust: bool) -> None:
        """To be called before running any code that config.json names under `keys`, such as `env` or `reward`."""
        references.check_trust(read_stored_config(self.config), self.path, keys, trust)

    def write_config(self, record: Mapping[str, Any], untrusted: Collection[str] = ()) -> None:
        """Write config.json, and note that this user trusts the code that it names, except under `untrusted` keys."""
        stored = references.with_relative_paths(record, self.path)
        content = encode_record(stored)
        trusted = [reference for reference in references.references_in(stored) if reference.key not in untrusted]
        references.remember_trust(stored, self.path, trusted)
        storage.write_atomically(self.config, content, is_private=any(secrets_in(stored)))

    def write_settings(self, config: Any, source: EnvSource | None = None) -> None:
        """Record the config that a resumed run goes on with, and its environment if that has a name to be found by."""
        stored = read_stored_config(self.config)
        before = references.with_absolute_paths(stored, self.path)
        record: dict[str, Any] = before | {"format": FORMAT_VERSION, "settings": asdict(config)}
        record.setdefault("id", uuid.uuid4().hex)
        if source is not None and source.env_string is not None:
            if source.name != record["env_name"] and record.pop("has_env", True):
                notify(f"{self.path} began on {record['env_name']}, and goes on with {source.name}.")
            record |= {"env": source.env_string, "env_name": source.name}
        # Code that ran only by OFFBEAT_TRUST stays untrusted, unless the user has now named other code instead.
        keys = {reference.key for reference in references.untrusted_code(stored, self.path)}
        named_before, named_now = _settings_and_env(before), _settings_and_env(record)
        self.write_config(record, untrusted={key for key in keys if named_before.get(key) == named_now.get(key)})

    def read_checkpoint(self) -> Checkpoint | None:
        """The last checkpoint, or the one before if that is damaged or gone. None if the run has saved none."""
        if self.checkpoint.exists():
            try:
                return Checkpoint(*storage.load_tensors(self.checkpoint))
            except DamagedFileError:
                with contextlib.suppress(InputError):  # the error to show is the last checkpoint's
                    return self._read_previous_checkpoint("is damaged")
                raise
        if self.previous_checkpoint.exists():
            return self._read_previous_checkpoint("is missing")
        if self.policy.exists():  # always written after a checkpoint, so starting afresh would destroy it
            raise InputError(f"{self.path} has a policy but no {self.checkpoint.name}. Restore it from a copy.")
        return None

    def _read_previous_checkpoint(self, problem: str) -> Checkpoint:
        tensors, header = storage.load_tensors(self.previous_checkpoint)
        notify(f"{self.checkpoint} {problem}, so the checkpoint before it is used, from step {header['steps']:,}.")
        return Checkpoint(tensors, header)

    def steps_done(self) -> int:
        checkpoint = self.read_checkpoint()
        return checkpoint.header["steps"] if checkpoint else 0

    def has_begun(self) -> bool:
        """Whether it has saved any progress. Dreamer can make updates before its first step."""
        checkpoint = self.read_checkpoint()
        return checkpoint is not None and bool(checkpoint.header["steps"] or checkpoint.header.get("updates"))

    def check_new_total(self, steps: int | None) -> None:
        done = self.steps_done()
        if steps is None or steps < min(done, self.read_config()["settings"]["steps"]):
            raise InputError(f"steps is {steps}, but {self.path} has done {done}. Give the new total.")

    def data_paths(self) -> list[str]:
        """The demonstrations that the run learned from."""
        paths = self.read_config().get("data")
        if not paths:
            raise InputError(f"{self.path} did not learn from files, so it has no data to read again.")
        return paths

    def env(self) -> str:
        """The ENV string that the run trained on. See `check_trust`."""
        record = self.read_config()
        if not self.has_env:
            raise InputError(f"{self.path} was trained without an environment. Give --env.")
        if record["env"] is None:
            raise InputError(
                f"{self.path} began from the Python object {record['env_name']}, which a run cannot keep. "
                "Give it again with env= (or --env file.py:name)."
            )
        return record["env"]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """One writer at a time. The system frees the lock however its holder dies."""
        lock = filelock.FileLock(self.lock, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another process is writing {self.path}. Wait for it, or stop it.") from None
        except OSError as error:
            raise InputError(f"Cannot write in {self.path}: {error.strerror}.") from error
        try:
            # A killed writer's scratch copy of the best policy might never be written over.
            with contextlib.suppress(OSError):
                storage.scratch_path(self.best).unlink()
            yield
        finally:
            lock.release()


def read_stored_config(path: Path) -> dict[str, Any]:
    """A run's config.json in today's format, with its paths as they are stored."""
    text = settings.read_text(path)
    try:
        record = dict(json.loads(text))
        settings.check_nesting(record, 2 * settings.MAX_NESTING_DEPTH)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    check_format(path, record.get("format"))
    with_defaults: dict[str, Any] = dict.fromkeys(_OPTIONAL_RECORD_TYPES) | {"versions": {}} | record
    for key, kind in (_RECORD_TYPES | _OPTIONAL_RECORD_TYPES | {"versions": dict}).items():
        if key not in with_defaults or not isinstance(with_defaults[key], kind):
            raise InputError(f"{path} has no usable {key!r}. Restore it from a copy.")
    for key in ("seed", "steps", "epochs"):
        if not isinstance(record["settings"].get(key, 0), int):
            raise InputError(f"{path} has no usable {key!r} in its settings. Give it a whole number.")
    if unchecked := record["settings"].keys() & {"env", "encoder", "data"}:  # they would escape the check of trust
        raise InputError(f"{path} has {min(unchecked)!r} among its settings, where it does not belong. Remove it.")
    return migrated(record)


def find_runs(name: str | os.PathLike) -> list[RunFolder]:
    """The run at `name`, or the runs in its subfolders."""
    path = Path(name).expanduser()
    if path.is_file() and (run := RunFolder(path.parent)).config.is_file():
        if path.suffix == ".safetensors" and path not in (run.checkpoint, run.policy):
            raise not_resumable(path)
        path = path.parent
    if not path.is_dir():
        raise InputError(f"There is no run at {path}. Give the folder that training printed.")
    if RunFolder(path).config.is_file():
        return [RunFolder(path)]
    configs = [*path.glob("*/config.json"), *path.glob("*/seed-*/config.json")]
    if not configs:
        raise InputError(f"{path} is not a run: it has no config.json. Give the folder that training printed.")
    return [RunFolder(config.parent) for config in sorted(configs, key=_natural_order)]


def not_resumable(path: Path) -> InputError:
    return InputError(
        f"{path} is one file of a run, but a run goes on only from its last checkpoint. For that, give {path.parent}. "
        f"To start a new run from a PPO, cloned or language policy, give it as --init {path}."
    )


def policy_path(run: str | os.PathLike) -> Path:
    """The policy file that `run` is, or that the run's folder holds."""
    path = Path(run).expanduser()
    if path.is_file():
        return path
    if (path / "policy.safetensors").is_file():
        return path / "policy.safetensors"
    if path.suffix == ".safetensors":
        raise InputError(f"There is no file {path}. A run keeps best.safetensors only with --eval-every.")
    folders = find_runs(path)
    if len(folders) > 1:
        raise InputError(f"{path} holds {len(folders)} runs. Choose one, such as {folders[0].path}.")
    if not folders[0].policy.is_file():
        raise InputError(f"{folders[0].path} has no policy yet. Continue it with `offbeat resume {folders[0].path}`.")
    return folders[0].policy


def encode_record(record: Mapping[str, Any]) -> bytes:
    try:
        return (json.dumps(record, indent=2, ensure_ascii=False) + "\n").encode()
    except (TypeError, ValueError) as error:
        raise InputError(
            f"env_kwargs and metadata are saved with the run, so they must be plain JSON values ({error}). "
            "To give an environment other objects, pass a factory."
        ) from error


def _settings_and_env(record: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON gives them back, so that a tuple equals the list that was stored for it."""
    return json.loads(encode_record(record["settings"] | {"env": record["env"]}))


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))
