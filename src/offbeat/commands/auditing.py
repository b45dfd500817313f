"""`audit`, of a dump or of a running server."""

import os
from pathlib import Path
from typing import Any

from offbeat import settings, storage
from offbeat.auditing.analysis import audit_dump, load_dump
from offbeat.auditing.dumps import list_files
from offbeat.auditing.report import Audit
from offbeat.data.tables import is_table
from offbeat.errors import InputError, import_extra
from offbeat.language.config import ProbeConfig
from offbeat.runs.folder import RunFolder

_RESCORING_SETTINGS = {"model", "revision", "trust_remote_code", "rescore", "sequences", "temperature", "device"}


def audit(
    source: Any = None,
    logp_sampler: Any = None,
    mask: Any = None,
    *,
    logp_train: Any = None,
    step: Any = None,
    tokens: Any = None,
    prompt_tokens: Any = None,
    worker: Any = None,
    C: float = 2.0,
    out: str | os.PathLike | None = None,
    strict: bool = False,
    **probe: Any,
) -> Audit:
    """Measure the mismatch between a sampler's and a trainer's log-probabilities, and name its cause.

    Args:
        source: a file, a folder of files, a run, a mapping with a dump's field names, or the trainer's array.
        logp_sampler: with the trainer's array, the sampler's: (N, T) in any library, or a list of rows.
        mask: (N, T), 0 where a position does not count.
        logp_train: the trainer's array, by name.
        step: the training step of all the arrays' sequences, or of each.
        tokens: the ids that the log-probabilities are of. For a dump's further fields, give a mapping.
        prompt_tokens: each sequence's prompt ids.
        worker: a name or number for each sequence's sampler.
        C: the upper bound on the importance weight, at which to show what each correction clips or drops.
        out: an HTML file for the report.
        strict: raise RunError if the cause is a bug, or an unknown fault. The error's `result` is the audit.
        probe: `model`, to rescore the tokens; `server`, instead of a source; and the flags that go with those.
    """
    C = settings.convert("C", C, float, {"at least": 1})
    arrays = {"logp_train": logp_train, "logp_sampler": logp_sampler, "mask": mask, "step": step}
    arrays |= {"tokens": tokens, "prompt_tokens": prompt_tokens, "worker": worker}
    arrays = {name: array for name, array in arrays.items() if array is not None}
    path, config = None if out is None else storage.page_path(out), settings.parse_config(ProbeConfig, probe)
    if config.server is None and (unused := probe.keys() - _RESCORING_SETTINGS):
        raise InputError(f"{min(unused)} is for auditing a server. Give --server URL too, or leave it out.")
    if config.server is None and config.model is None and probe.keys() - {"model"}:
        raise InputError(f"{min(probe)} is for a local model. Give --model too, or leave it out.")
    if path is not None and path.exists():
        _refuse_to_replace_an_input(path, source, config.prompts)
    if config.server is None:
        dump = load_dump(source, arrays)
        if config.model is None:
            return audit_dump(dump, C, path, strict)
        consult_model = import_extra("offbeat.language.rescoring", "language").consult_model
        temperature = config.temperature if "temperature" in probe else None
        return audit_dump(dump, C, path, strict, *consult_model(dump, config, temperature))
    if source is not None or arrays:
        raise InputError("Both a server and log-probabilities are given. Audit one or the other.")
    dump, amend, decode = import_extra("offbeat.language.probing", "language").probe_server(config)
    return audit_dump(dump, C, path, strict, amend, decode)


def _refuse_to_replace_an_input(page: Path, *given: Any) -> None:
    """A table's content decides its format, so a file whose name ends in .html, or a link to one, can be an input."""
    for path in (Path(name).expanduser() for name in given if isinstance(name, str | os.PathLike)):
        inputs = [file for file in list_files(path) if is_table(file)] if path.is_dir() else [path]
        if RunFolder(path).config.is_file() and RunFolder(path).logprobs.is_dir():
            inputs.append(RunFolder(path).report)
        if any(file.exists() and file.samefile(page) for file in inputs):
            raise InputError(f"out (--out) is {str(page)!r}, which is part of the audit's input. Give another name.")
