"""Every command: its function, its flags, and how its result is told."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

from offbeat.cli import results
from offbeat.cloning.config import CloneConfig
from offbeat.data.demos.config import DatasetConfig, DemoConfig
from offbeat.dreamer.config import DreamerConfig, ExplorationConfig
from offbeat.grpo.config import GRPOConfig
from offbeat.language.config import MODEL_HELP, HubConfig, ModelConfig, ProbeConfig
from offbeat.mismatch.config import BiasConfig
from offbeat.policies.config import NetworkConfig
from offbeat.ppo.config import PPOConfig, SamplingConfig, WarmStartConfig
from offbeat.runs.config import EnvConfig, RunConfig
from offbeat.sft.config import SFTConfig


@dataclass(frozen=True)
class Flag:
    """Its value reaches the function as typed, and the function checks it, as it does for Python callers."""

    kind: Any
    help: str
    default: Any = None
    group: str | None = None
    """Its heading in the help."""


@dataclass(frozen=True)
class Command:
    function: str
    """Its name in the `offbeat` package."""
    summary: str
    argument: tuple[str, str] | None
    """The positional argument's name and help. NAME... takes several, and [NAME] may be left out."""
    flags: Mapping[str, Flag]
    describe: Callable[[Any], tuple[dict[str, Any], str]]
    """The result as JSON fields and as text."""


_GROUPS = {
    RunConfig: "running",
    EnvConfig: "the environment",
    NetworkConfig: "the network",
    SamplingConfig: "sampling",
    WarmStartConfig: "warm start",
    ExplorationConfig: "exploration",
    DatasetConfig: "the data",
    DemoConfig: "the data",
    SFTConfig: "the language model",
    HubConfig: "the language model",
    ModelConfig: "the language model",
}


def _flags_of(config_class: Any) -> dict[str, Flag]:
    """A flag for each setting, under the heading of the class that declares it. Inherited ones come last."""
    declared_by = {name: base for base in config_class.__mro__ for name in inspect.get_annotations(base)}
    by_name = {field.name: field for field in fields(config_class)}
    flags = {}
    for name, base in declared_by.items():
        field = by_name[name]
        default = None if field.default is MISSING else field.default
        flags[name] = Flag(
            field.metadata["placeholder"] or field.type, field.metadata["help"], default, _GROUPS.get(base)
        )
    return flags


def _training_flags(config_class: Any) -> dict[str, Flag]:
    return {
        "out": Flag("FOLDER", "the run's folder, new or empty (default: a new one under runs/)"),
        "config": Flag("FILE", "settings in TOML, or a run's config.json; flags override them"),
        "trust": Flag(bool, "run the code that --config names, though it is of a run that you did not make", False),
        "seeds": Flag(tuple[int, ...], "make one run for each of these seeds, as in 0,1,2"),
        **_flags_of(config_class),
        "metadata": Flag(dict[str, Any], "anything to keep in the policy file", group="running"),
        "progress": replace(_PROGRESS, group="running"),
    }


_PPO = _flags_of(PPOConfig)
_PROGRESS = Flag(bool, "show progress on stderr", True)
_TRUST = Flag(bool, "run the code that the run names, though you did not make it; this is remembered", False)
_ENCODER = Flag(
    "FILE.py:NAME", "your own torch module from observations to features: its class or factory", group="the network"
)
_SAME_ENCODER = Flag("FILE.py:NAME", "the one that the policy was trained with, if any")
_ENV_FORMS = "a Gymnasium id, module:Id, envpool:Id or path/file.py:name"
_PLAYER = ("RUN", "a run's folder, a policy file such as RUN/best.safetensors, or a controller as path/file.py:name")
_PLAYING = {
    "episodes": Flag(int, "how many to play", 20),
    "env": Flag("ENV", f"{_ENV_FORMS} (default: the run's own)"),
    "env_kwargs": Flag(dict[str, Any], "keyword arguments for the environment, on top of the run's; {} drops those"),
    "max_episode_steps": Flag(int, "cut episodes off at this length, or none (default: as in the run)"),
    "seed": Flag(int, "picks the episodes", 0),
    "deterministic": Flag(bool, "take each action's mode instead of sampling it", True),
    "encoder": _SAME_ENCODER,
    "device": Flag(str, "where a torch network acts", "cpu"),
    "timeout": Flag(float, f"{_PPO['timeout'].help} (default: the run's own)"),
    "trust": _TRUST,
}

COMMANDS = {
    "train": Command(
        "train",
        "Train a policy with PPO.",
        ("ENV", _ENV_FORMS),
        {**_training_flags(PPOConfig), "encoder": _ENCODER},
        results.training,
    ),
    "clone": Command(
        "clone",
        "Learn a policy from demonstrations.",
        ("DATA...", "Minari datasets, NPZ or HDF5 arrays, or CSV, TSV, JSON Lines or Parquet tables; up to 4 GiB"),
        {
            "env": Flag("ENV", f"{_ENV_FORMS} (default: none, and the spaces are inferred)"),
            **_training_flags(CloneConfig),
            "encoder": _ENCODER,
            **_flags_of(SFTConfig),
        },
        results.training,
    ),
    "dream": Command(
        "dream",
        "Train a DreamerV3 agent, which learns in a world model's imagination.",
        ("ENV", _ENV_FORMS),
        _training_flags(DreamerConfig),
        results.training,
    ),
    "tune": Command(
        "tune",
        "Reinforce a language model with reward functions.",
        ("MODEL", MODEL_HELP),
        {name: flag for name, flag in _training_flags(GRPOConfig).items() if name != "model"},
        results.training,
    ),
    "resume": Command(
        "resume",
        "Continue a run from its last checkpoint.",
        ("RUN", "a run's folder, or a folder of runs"),
        {
            "steps": Flag(int, "a new total, which the rates anneal against"),
            "env": Flag("ENV", "the environment, if the run cannot find its own"),
            "reward": Flag("FILE.py:FN,...", "likewise, a tuning run's reward functions"),
            "relabel": Flag("FILE.py:FN", "likewise, the function that relabels a Dreamer's replay"),
            "stop_on_bug": Flag(bool, "whether a bug in a tuning run's log-probabilities stops it"),
            "encoder": _SAME_ENCODER,
            "workers": Flag(int, "a new number of worker processes"),
            "ray": Flag("ADDRESS", "a new Ray cluster, or none"),
            "device": Flag(str, "a new device"),
            "timeout": Flag(
                float, "new seconds to wait for a call of the simulator or a reward function; 0 is for ever"
            ),
            "trust": _TRUST,
            "progress": _PROGRESS,
        },
        results.training,
    ),
    "eval": Command(
        "evaluate",
        "Score a policy on fresh episodes.",
        _PLAYER,
        {
            **_PLAYING,
            "video": Flag("FILE", "film the first episode, as .mp4, .webm or .gif"),
            "reward": Flag("FILE.py:FN,...", "for a tuned language model (default: the run's own)"),
        },
        results.evaluation,
    ),
    "record": Command(
        "record",
        "Write a policy's episodes as demonstrations.",
        _PLAYER,
        {
            "out": Flag("FILE", "a new .npz or .csv file, or a folder for a Minari dataset (default: demos-N.npz)"),
            "format": Flag("npz|csv|minari", "(default: as --out ends)"),
            **_PLAYING,
        },
        results.recording,
    ),
    "export": Command(
        "export",
        "Write a policy as ONNX, from raw observations to legal actions.",
        ("RUN", "a PPO or cloning run's folder, or a policy file"),
        {"out": Flag("FILE", "the model (default: policy.onnx, beside the policy)"), "encoder": _SAME_ENCODER},
        results.export,
    ),
    "report": Command(
        "report",
        "Write one HTML page for one run or several.",
        ("RUN...", "folders of runs; those that differ only in seed are pooled"),
        {"out": Flag("FILE", "the page (default: report.html, inside RUN if there is only one)")},
        results.page,
    ),
    "audit": Command(
        "audit",
        "Measure the gap between a sampler and a trainer, and name its cause.",
        ("[FILE]", "paired log-probabilities: JSON Lines, JSON, NPZ, CSV, TSV or Parquet, a folder of them, or a run"),
        {
            "out": Flag("FILE", "also write an HTML report, with plots"),
            "strict": Flag(bool, "exit 1 if the cause is a bug", False),
            "C": Flag(float, "the bound at which to show what each correction clips or drops", 2.0),
            **_flags_of(ProbeConfig),
        },
        results.audit,
    ),
    "bias": Command(
        "mismatch.bias",
        "Work out each correction's exact bias and variance on a small policy.",
        None,
        {
            **_flags_of(BiasConfig),
            "out": Flag("FILE", "an HTML page that also plots sweeps over mismatch, length and C"),
        },
        results.costs,
    ),
}
