"""Every command: its function, its flags, and how its result is shown."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, NamedTuple

from offbeat.cli import logs, results
from offbeat.cloning.config import CloneConfig
from offbeat.data.demos.config import DatasetConfig, InferenceConfig, InspectConfig, LogConfig, TableConfig
from offbeat.dqn.config import DQNConfig
from offbeat.dreamer.config import DreamerConfig, ExplorationConfig
from offbeat.estimation.config import EstimateConfig
from offbeat.grpo.config import GRPOConfig, MemoryConfig, ObjectiveConfig, SamplerConfig, TurnConfig
from offbeat.language.config import MODEL_HELP, HubConfig, ModelConfig, ProbeConfig
from offbeat.mismatch.config import BiasConfig
from offbeat.offline_rl.config import OfflineConfig
from offbeat.offpolicy.config import BonusConfig, CollectionConfig, ImitationConfig, ReplayConfig
from offbeat.policies.config import NetworkConfig, PreprocessingConfig
from offbeat.ppo.config import PPOConfig, SamplingConfig, WarmStartConfig
from offbeat.registry import Algo
from offbeat.runs.config import EnvConfig, RunConfig
from offbeat.sac.config import SACConfig
from offbeat.sampling.config import WorkerConfig
from offbeat.sft.config import SFTConfig
from offbeat.sweeping.config import SweepConfig


@dataclass(frozen=True)
class Flag:
    """A flag's value reaches the function as it was typed. The function checks it, as it does for Python callers."""

    kind: Any
    help: str
    default: Any = None
    group: str | None = None
    """The heading that it stands under in the help."""


class Argument(NamedTuple):
    """A command's positional argument."""

    placeholder: str
    """NAME... takes several values, and [NAME] may be left out."""
    help: str


@dataclass(frozen=True)
class Command:
    function: str
    """The name of the public function in the `offbeat` package."""
    summary: str
    argument: Argument | None
    flags: Mapping[str, Flag]
    describe: Callable[[Any], tuple[dict[str, Any], str]]
    """The result as JSON fields and as text."""
    flags_by_algo: Mapping[str, Mapping[str, Flag]] | None = None
    """For a command with --algo, the flags that its help shows for each. `flags` holds them all."""

    def flags_for(self, algo: str | None) -> Mapping[str, Flag]:
        """The flags that apply with this value of --algo, or without one."""
        by_algo = self.flags_by_algo
        return self.flags if by_algo is None else by_algo.get(algo or "ppo", by_algo["ppo"])


_GROUPS = {
    RunConfig: "running",
    EnvConfig: "the environment",
    NetworkConfig: "the network",
    PreprocessingConfig: "the network",
    SamplingConfig: "sampling",
    CollectionConfig: "sampling",
    WorkerConfig: "sampling",
    ReplayConfig: "the replay buffer",
    ImitationConfig: "warm start",
    WarmStartConfig: "warm start",
    ExplorationConfig: "exploration",
    BonusConfig: "exploration",
    DatasetConfig: "the data",
    InferenceConfig: "the data",
    InspectConfig: "the data",
    LogConfig: "the data",
    TableConfig: "the data",
    SFTConfig: "the language model",
    HubConfig: "the language model",
    ModelConfig: "the language model",
    ObjectiveConfig: "the objective",
    SamplerConfig: "sampling",
    TurnConfig: "turns and tools",
    MemoryConfig: "precision and memory",
}


def _config_flags(config_class: Any) -> dict[str, Flag]:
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
        "trust": Flag(
            bool, "run the code that --config names, even if it belongs to a run that you did not make", False
        ),
        "seeds": Flag(tuple[int, ...], "make one run for each of these seeds, as in 0,1,2"),
        **_config_flags(config_class),
        "metadata": Flag(dict[str, Any], "your own values, to keep in the policy file", group="running"),
        "progress": replace(_PROGRESS, group="running"),
    }


_ENV_FORMS = "a Gymnasium id, module:Id, envpool:Id or path/file.py:name"
_PROGRESS = Flag(bool, "show progress on stderr", True)
_TRUST = Flag(bool, "run the code that the run names, even if you did not make it; this is remembered", False)
_TIMEOUT = Flag(float, f"{_config_flags(RunConfig)['timeout'].help} (default: as in the run)")
_OPTIONAL_ENV = Flag("ENV", f"{_ENV_FORMS} (default: none, and the spaces are inferred)")
_ENCODER = Flag(
    "FILE.py:NAME", "class or factory of your own torch module from observations to features", group="the network"
)
_SAVED_TOOLS = Flag("FILE.py:FN,...", "a GRPO run's tools, if it can no longer find them")
_SAVED_ENCODER = Flag("FILE.py:NAME", "the custom encoder that the policy was trained with, if any")
_DATA = Argument("DATA...", "tables such as CSV, JSON Lines or Parquet, NPZ or HDF5 arrays, or datasets' folders")
_POLICY = Argument(
    "RUN", "a run's folder, a policy file such as RUN/best.safetensors, or a controller as path/file.py:name"
)
_EPISODE_FLAGS = {
    "episodes": Flag(int, "number of episodes", 20),
    "env": Flag("ENV", f"{_ENV_FORMS} (default: the run's environment)"),
    "env_kwargs": Flag(dict[str, Any], "keyword arguments for the environment, on top of the run's; {} drops those"),
    "max_episode_steps": Flag(int, "truncate episodes at this length, or none (default: as in the run)"),
    "seed": Flag(int, "seed of the episodes, and of sampled actions", 0),
    "deterministic": Flag(bool, "take the mode of the action distribution instead of sampling it", True),
    "encoder": _SAVED_ENCODER,
    "device": Flag(str, "torch device for a policy that needs torch", "cpu"),
    "timeout": _TIMEOUT,
    "trust": _TRUST,
}

_ALGO = Flag(
    Algo,
    "PPO is fastest on a fast simulator. SAC, for Box actions, and DQN, for discrete ones, need far fewer steps. "
    "With --init, the default is one that can go on from it. With --help, it shows that algorithm's settings",
    "ppo",
)
_FLAGS_BY_ALGO = {
    algo: {"algo": _ALGO} | _training_flags(config_class) | {"algo": _ALGO, "encoder": _ENCODER}
    for algo, config_class in (("ppo", PPOConfig), ("sac", SACConfig), ("dqn", DQNConfig))
}

_SWEEP_FLAGS = {
    "space": Flag("FILE", "the settings to vary and their ranges, in TOML (default: the algorithm's own)"),
    **_config_flags(SweepConfig),
    "out": Flag("FOLDER", "the sweep's folder: new, empty, or that of the same sweep, which then goes on"),
}
_SWEEP_FLAGS_BY_ALGO = {
    algo: _SWEEP_FLAGS
    | {name: flag for name, flag in flags.items() if name not in (*_SWEEP_FLAGS, "seeds", "metadata")}
    for algo, flags in _FLAGS_BY_ALGO.items()
}


def _all_flags(flags_by_algo: Mapping[str, Mapping[str, Flag]]) -> dict[str, Flag]:
    return {name: flag for flags in reversed(list(flags_by_algo.values())) for name, flag in flags.items()}


COMMANDS = {
    "train": Command(
        function="train",
        summary="Train a policy in a simulator, with PPO, SAC or DQN.",
        argument=Argument("ENV", _ENV_FORMS),
        flags=_all_flags(_FLAGS_BY_ALGO),
        flags_by_algo=_FLAGS_BY_ALGO,
        describe=results.training,
    ),
    "sweep": Command(
        function="sweep",
        summary="Search the settings of `train`. Any that you give hold in every trial.",
        argument=Argument("ENV", _ENV_FORMS),
        flags=_all_flags(_SWEEP_FLAGS_BY_ALGO),
        flags_by_algo=_SWEEP_FLAGS_BY_ALGO,
        describe=results.sweep,
    ),
    "inspect": Command(
        function="inspect",
        summary="Show how logs or prompts are read, and what looks wrong with them, without training.",
        argument=_DATA,
        flags=_config_flags(InspectConfig),
        describe=logs.inspection,
    ),
    "clone": Command(
        function="clone",
        summary="Learn a policy from demonstrations: behaviour cloning, or with --model supervised fine-tuning.",
        argument=_DATA,
        flags={
            "env": _OPTIONAL_ENV,
            **_training_flags(CloneConfig),
            "encoder": _ENCODER,
            **_config_flags(SFTConfig),
        },
        describe=results.training,
    ),
    "offline": Command(
        function="offline",
        summary="Learn a better policy than the one that made some logs: offline RL, with no environment.",
        argument=_DATA,
        flags={
            "env": _OPTIONAL_ENV,
            **_training_flags(OfflineConfig),
        },
        describe=results.training,
    ),
    "estimate": Command(
        function="estimate",
        summary="Estimate a policy's return from the logs of another: off-policy evaluation.",
        argument=_POLICY._replace(placeholder="POLICY"),
        flags={
            "data": Flag("DATA,...", f"the logs: {_DATA.help}"),
            "out": Flag("FILE", "the HTML page to write (default: a new estimate.html)"),
            **_config_flags(EstimateConfig),
            "encoder": _SAVED_ENCODER,
        },
        describe=logs.estimate,
    ),
    "dream": Command(
        function="dream",
        summary="Train a DreamerV3 agent, which learns from rollouts imagined by a world model.",
        argument=Argument("ENV", _ENV_FORMS),
        flags=_training_flags(DreamerConfig),
        describe=results.training,
    ),
    "tune": Command(
        function="tune",
        summary="Train a language model with GRPO, on your reward functions.",
        argument=Argument("MODEL", MODEL_HELP),
        flags={
            **{name: flag for name, flag in _training_flags(GRPOConfig).items() if name != "model"},
            "env": Flag("ENV", "a text environment: an id, module:Id or path/file.py:name", group=_GROUPS[TurnConfig]),
        },
        describe=results.training,
    ),
    "resume": Command(
        function="resume",
        summary="Continue a run from its last checkpoint.",
        argument=Argument("RUN", "a run's folder, a folder of runs, or a sweep's folder"),
        flags={
            "steps": Flag(int, "new total of steps, which the learning rate then anneals against"),
            "env": Flag("ENV", "the environment, if the run can no longer find it"),
            "reward": Flag("FILE.py:FN,...", "a GRPO run's reward functions, if it can no longer find them"),
            "tools": _SAVED_TOOLS,
            "server": Flag("URL", "new address of a GRPO run's inference server, or none"),
            "relabel": Flag("FILE.py:FN", "a Dreamer run's --relabel function, if it can no longer find it"),
            "stop_on_bug": Flag(
                bool, "whether a bug in a GRPO run's log-probabilities stops it (default: as in the run)"
            ),
            "encoder": _SAVED_ENCODER,
            "workers": Flag(int, "new number of worker processes, for a run of `train`"),
            "ray": Flag("ADDRESS", "new Ray cluster for the workers, or none"),
            "device": Flag(str, "new torch device to train on"),
            "timeout": _TIMEOUT,
            "trust": _TRUST,
            "progress": _PROGRESS,
        },
        describe=results.resumed,
    ),
    "eval": Command(
        function="evaluate",
        summary="Evaluate a policy on fresh episodes.",
        argument=_POLICY,
        flags={
            **_EPISODE_FLAGS,
            "against": Flag("POLICY", "another policy or controller, to play the same episodes and be compared with"),
            "info_keys": Flag(tuple[str, ...], "keys of numbers in the environment's info to summarise"),
            "video": Flag("FILE", "save a video of the first episode, as .mp4, .webm or .gif"),
            "reward": Flag("FILE.py:FN,...", "reward functions, for a GRPO run (default: the run's)"),
            "tools": _SAVED_TOOLS,
            "samples": Flag(int, "for pass@k, sample this many completions of each prompt (default: as in the run)"),
            "pass_reward": Flag(float, "the reward at which a completion passes (default: as in the run)"),
        },
        describe=results.evaluation,
    ),
    "record": Command(
        function="record",
        summary="Write a policy's episodes as demonstrations.",
        argument=_POLICY,
        flags={
            "out": Flag("FILE", "a new .npz or .csv file, or a folder for a Minari dataset (default: demos-N.npz)"),
            "format": Flag("npz|csv|minari", "format of the recording (default: by the ending of --out)"),
            **_EPISODE_FLAGS,
        },
        describe=results.recording,
    ),
    "export": Command(
        function="export",
        summary="Write a policy as ONNX, from raw observations to legal actions.",
        argument=Argument("RUN", "the folder of a control policy's run, or a policy file"),
        flags={
            "out": Flag("FILE", "the ONNX file to write (default: policy.onnx, beside the policy)"),
            "encoder": _SAVED_ENCODER,
        },
        describe=results.export,
    ),
    "report": Command(
        function="report",
        summary="Write one HTML page for one run or several.",
        argument=Argument(
            "RUN...",
            "folders of runs, which are pooled if they differ only in seed, and after them "
            "any controllers as baselines, as path/file.py:name",
        ),
        flags={
            "out": Flag("FILE", "the HTML file to write (default: the run's report.html, or a new file for several)"),
            "trust": _TRUST,
        },
        describe=results.page,
    ),
    "audit": Command(
        function="audit",
        summary="Measure the mismatch between a sampler's and a trainer's log-probabilities, and name its cause.",
        argument=Argument(
            "[FILE]", "paired log-probabilities: JSON Lines, JSON, NPZ, CSV, TSV or Parquet, a folder of them, or a run"
        ),
        flags={
            "out": Flag("FILE", "also write an HTML report, with plots"),
            "strict": Flag(bool, "exit 1 if the cause is a bug, or cannot be explained", False),
            "C": Flag(float, "upper bound on the importance weight, at which to show what each correction clips", 2.0),
            **_config_flags(ProbeConfig),
        },
        describe=results.audit,
    ),
    "bias": Command(
        function="mismatch.bias",
        summary="Compute the exact bias and variance of each importance-sampling correction, on a small policy.",
        argument=None,
        flags={
            **_config_flags(BiasConfig),
            "out": Flag("FILE", "also write an HTML page, which plots sweeps over mismatch, length and C"),
        },
        describe=results.costs,
    ),
}
