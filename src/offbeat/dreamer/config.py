"""DreamerV3's settings. `offbeat.dreamer.defaults` has the presets and rules for the automatic ones."""

from dataclasses import dataclass
from typing import Literal

from offbeat.data.demos.config import LogConfig
from offbeat.policies.config import MASKS_HELP
from offbeat.sampling.config import WorkerConfig
from offbeat.settings import automatic, setting
from offbeat.training.config import FinalEvaluationConfig

SizeName = Literal["nano", "micro", "mini", "1m", "12m", "25m", "50m", "100m", "200m", "400m"]


@dataclass(frozen=True, kw_only=True)
class ExplorationConfig:
    """The settings of Plan2Explore."""

    explore: Literal["none", "bonus", "pure"] = setting(
        "none",
        "collect with an explorer that seeks an ensemble's disagreement: as a bonus on the reward, taking turns with "
        "the task policy (bonus), or alone and always (pure)",
    )
    ensemble: Literal["states", "latent"] = automatic(
        "what the ensemble reads: the observed states, or the world model's latent (default: states, unless there "
        "are images or an --ensemble-size, or the preset is paper)"
    )
    ensemble_size: int = setting(8, "networks in the ensemble over the latent", at_least=2)
    intrinsic_scale: float = setting(1.0, "coefficient of the intrinsic reward", at_least=0)
    explorer_gamma: float = automatic("the explorer's discount factor (default: by --preset)", above=0, at_most=1)
    explorer_barrier: float = automatic("the explorer's --barrier-coef (default: by --preset)", at_least=0)
    frontier_share: float = automatic(
        "when exploring, the share of replayed sequences that end where the ensemble disagrees (default: by --preset)",
        at_least=0,
        at_most=1,
    )


@dataclass(frozen=True, kw_only=True)
class DreamerConfig(FinalEvaluationConfig, LogConfig, WorkerConfig, ExplorationConfig):
    """The resolved settings of a DreamerV3 run."""

    steps: int = automatic(
        "transitions to collect, counting every action repeat (default: 30k, or 0 with --updates)", at_least=0
    )
    preset: Literal["cpu", "paper"] = automatic(
        "set of defaults: small and quick, or the paper's (default: by --device)"
    )
    envs: int = automatic("parallel copies of the environment (default: by --preset)", at_least=1)
    action_repeat: int = setting(1, "repeat each action for this many transitions", at_least=1)
    noise_hold: int = automatic(
        "hold the actions' noise for up to this many steps (default: by --preset)", at_least=1, at_most=10**6
    )
    masks: bool | None = setting(None, MASKS_HELP)
    normalise_obs: bool = setting(True, "rescale observed numbers that are tiny, huge or far from 0")
    scale_rewards: bool = setting(True, "rescale rewards that are all tiny, or huge")
    precision: Literal["fp32", "bf16"] = automatic("precision of the matrix products (default: bf16 on CUDA)")
    engine: Literal["fused", "torch"] = automatic(
        "what computes the updates: Numba kernels, or torch alone (default: fused on the CPU, up to size 1m)"
    )
    compile: bool = automatic("use torch.compile (default: with the torch engine, if the run is long enough)")

    size: SizeName = automatic("size of the networks (default: by --preset)")
    categoricals: int = automatic("categorical variables in the latent state (default: by --size)", at_least=1)
    classes: int = automatic("classes of each latent variable (default: by --size)", at_least=2, at_most=256)
    image_size: int = automatic("scale larger images down to this side: 16, 32 or 64 (default: by --preset)")

    batch_size: int = automatic("sequences in an update (default: by --preset)", at_least=1)
    batch_length: int = automatic("steps in each replayed sequence (default: by --preset)", at_least=2)
    train_ratio: float = automatic("steps replayed for each action chosen (default: by --preset)", at_least=0)
    learning_starts: int = automatic(
        "steps in the replay buffer before the first update (default: by --preset)", at_least=0
    )
    replay_size: int | None = setting(
        None, "capacity of the replay buffer (default: the whole run, up to the preset's limit)", at_least=1
    )
    learning_rate: float = automatic("learning rate of the LaProp optimiser (default: by --preset)", at_least=0)
    warmup_updates: int = automatic(
        "updates over which the learning rate rises from 0 (default: by --preset)", at_least=0
    )
    anneal: bool = automatic("decay the learning rate to 0 over the second half of --steps (default: by --preset)")
    free_nats: float = setting(1.0, "free bits: a step's KL loss is clipped from below at this many nats", at_least=0)
    mode_share: float = automatic(
        "share of replayed sequences whose latents are modes, as a deterministic policy's are (default: by --preset)",
        at_least=0,
        at_most=1,
    )
    vector_weight: float = automatic(
        "coefficient of the reconstruction loss on an observation's real numbers (default: by --preset)", at_least=0
    )

    horizon: int = setting(15, "steps in an imagined rollout", at_least=1)
    imagine_every: int = automatic(
        "start an imagined rollout from one replayed step in this many (default: by --preset)", at_least=1
    )
    paired_dreams: bool = automatic("imagine rollouts in pairs, with antithetic action noise (default: by --preset)")
    gamma: float = automatic("discount factor (default: by --preset)", above=0, at_most=1)
    return_lambda: float = setting(0.95, "lambda of the lambda-returns", at_least=0, at_most=1)
    entropy_coef: float = automatic("coefficient of the entropy bonus (default: by --preset)", at_least=0)
    barrier_coef: float = automatic(
        "coefficient of a log barrier that keeps discrete actions' probabilities above 0 (default: by --preset)",
        at_least=0,
    )

    init: str | None = setting(None, "Dreamer run whose world model and replay buffer to start from", placeholder="RUN")
    demos: tuple[str, ...] = setting(
        (), "logged transitions to fill the replay buffer with: files, or a cloning run", placeholder="DATA"
    )
    relabel: str | None = setting(
        None,
        "with --init or --demos, a new task's reward function of batches of (obs, action, next_obs)",
        placeholder="FILE.py:FN",
    )
    updates: int = setting(0, "with --init or --demos, updates on the replay buffer before any new step", at_least=0)

    log_every: int = automatic("steps between rows of metrics (default: by --steps)", at_least=1)
    eval_every: int = automatic(
        "evaluate after every so many steps, keeping the best policy (default: 0, never; with --explore pure, a "
        "tenth of the run)",
        at_least=0,
    )
    eval_episodes: int = automatic(
        "episodes in each evaluation (default: 10, or 2 if --eval-every is automatic)", at_least=1
    )

    @property
    def frontier_sequences(self) -> int:
        """The number of sequences in a batch, its last ones, that are drawn by the ensemble's disagreement."""
        return 0 if self.explore == "none" else round(self.frontier_share * self.batch_size)
