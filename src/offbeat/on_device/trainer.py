"""The training loop for a simulator on the device: collect a rollout, update, and read the results in one wait."""

import contextlib
import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from offbeat.cuda.graphs import Graphed
from offbeat.cuda.transfers import read
from offbeat.envs.sources import make_vec_env
from offbeat.envs.vector import VectorEnvAdapter
from offbeat.errors import RunError
from offbeat.on_device.rollout import Act, DeviceRollout, collect_rollout, summarise
from offbeat.on_device.simulator import Simulator
from offbeat.policies.policy import Policy
from offbeat.runs.folder import Checkpoint
from offbeat.runs.metrics import Metrics
from offbeat.runs.result import Result
from offbeat.sampling.episodes import ZeroRewardNotice
from offbeat.sampling.local import SamplerSpec
from offbeat.sampling.validation import invalid_value_error
from offbeat.seeds import Stream, env_seed, seeded_globals
from offbeat.storage import Tensors
from offbeat.training.config import OnlineConfig
from offbeat.training.online_run import OnlineRun, OnlineTrainer
from offbeat.training.trainer import RunContext


class DeviceLearner(Protocol):
    """An algorithm whose data stays on the device. Only `policy` and `state` may read from it."""

    @property
    def act(self) -> Act: ...

    def draw_noise(self, length: int, generator: torch.Generator) -> Tensor:
        """(T, N, action columns), for a rollout of that length."""

    def update(self, rollout: DeviceRollout, steps: int, generator: torch.Generator) -> dict[str, Tensor]:
        """Learn from a rollout that follows so many `steps`. Return what `accept` needs, and `weights_are_finite`."""

    def accept(self, values: Mapping[str, np.ndarray]) -> None:
        """Take the values of the latest update, with those of `offbeat.on_device.rollout.summarise`."""

    def metrics(self) -> Metrics: ...

    def policy(self, metadata: Mapping[str, Any] | None = None) -> Policy: ...

    def state(self) -> Tensors: ...

    def close(self) -> None: ...


class DeviceTrainer(OnlineTrainer):
    """The `Trainer` of PPO and SAC with `on_device`. `spec` describes this rank's environments, apart from the seed."""

    def __init__(
        self,
        config: OnlineConfig,
        spec: SamplerSpec,
        rollout_steps: int,
        log_every: int,
        make_learner: Callable[[Tensors | None], DeviceLearner],
        context: RunContext,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._config, self._context, self._rollout_steps = config, context, rollout_steps
        source = spec.source
        run = OnlineRun(config, spec.total_envs, source, context, checkpoint, self.policy, None, None)
        super().__init__(run, config, log_every)

        seed = env_seed(config.seed, Stream.TRAINING_ENVS, run.steps) + spec.env_ids.start
        self._spec = replace(spec, seed=seed)
        run.env_resources.enter_context(seeded_globals(seed))
        envs = run.env_resources.enter_context(contextlib.closing(make_vec_env(source, len(spec.env_ids), seed)))
        assert isinstance(envs, VectorEnvAdapter)
        self.call_envs = envs.apply
        self._simulator = Simulator(envs, source.name, config.info_keys, obeys_masks=spec.policy_spec.obeys_masks)
        self._learner = make_learner(checkpoint.tensors if checkpoint else None)
        context.resources.callback(self._learner.close)

        device = self._simulator.device
        self._generator = torch.Generator(device)
        open_episodes = torch.zeros(2, envs.count, dtype=torch.float64, device=device)
        self._summarise = Graphed(lambda rollout: summarise(rollout, open_episodes), device)
        self._zero_rewards = ZeroRewardNotice(source.name, config.steps)

    def train(self) -> Generator[None]:
        config, context, learner, generator = self._config, self._context, self._learner, self._generator
        generator.manual_seed(env_seed(self._spec.seed, Stream.ACTIONS))
        while not self.is_finished:
            length = min(self._rollout_steps, math.ceil((config.steps - self.steps) / self._spec.total_envs))
            with context.collecting():
                rollout = collect_rollout(self._simulator, learner.act, learner.draw_noise(length, generator))
            with context.updating():
                summary = self._summarise(rollout)
                values = read(summary | learner.update(rollout, self.steps, generator))
                if values["not_finite"]:
                    raise self._invalid_value_error(rollout)
                if not values["weights_are_finite"]:
                    raise RunError(
                        f"The update after step {self.steps:,} made the weights non-finite, although the environment's "
                        "numbers were finite. Lower the learning rate, or leave normalise_obs on."
                    )
                values |= self._summed_over_ranks({name: values[name] for name in summary})
                learner.accept(values)
                self._count(values)
            yield

    def metrics(self) -> Metrics:
        return self._run.metrics(self._learner.metrics())

    def checkpoint(self) -> Checkpoint:
        return self._run.checkpoint(self._learner.state())

    def finish(self) -> Result:
        return self._run.finish(workers=0)

    def policy(self) -> Policy:
        return self._learner.policy(self._context.metadata)

    def _summed_over_ranks(self, sums: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        parts = self._context.ranks.gather({name: values.tolist() for name, values in sums.items()})
        return {name: np.sum([part[name] for part in parts], axis=0) for name in sums}

    def _count(self, values: Mapping[str, np.ndarray]) -> None:
        """Each episode that ended counts as their mean, so that the size of the read is fixed."""
        transitions, n_episodes = int(values["transitions"]), int(values["episodes"])
        with np.errstate(invalid="ignore"):
            means, final_means = values["info_sums"] / values["info_counts"]
            mean_episode = [*values["episode_sums"] / n_episodes, final_means[-1]]
        self._run.count_episodes(transitions, np.tile(mean_episode, (n_episodes, 1)))
        self._zero_rewards.update(np.broadcast_to(values["rewarded"], transitions), self.steps)
        for prefix, row in (("info", means), ("final_info", final_means)):
            pairs = zip(self._config.info_keys, row.tolist(), strict=False)  # the last column is the success
            self._run.add_info({f"{prefix}/{key}": mean for key, mean in pairs if not math.isnan(mean)})

    def _invalid_value_error(self, rollout: DeviceRollout) -> RunError:
        """Name the rollout's first number that is not finite."""
        spec, layout = self._spec, self._spec.policy_spec.obs
        columns = torch.cat([rollout.obs, rollout.next_obs, rollout.rewards[..., None]], dim=2).cpu().numpy()
        t, env = np.argwhere(~np.isfinite(columns).all(axis=2))[0].tolist()
        observations = columns[t, env, :-1].reshape(2, -1)
        invalid = layout.first_invalid(
            [observations[:, leaf.columns].reshape(2, *leaf.shape) for leaf in layout.leaves]
        )
        description = f"reward is {columns[t, env, -1]}" if invalid is None else invalid[1]
        where = f"in environment {spec.env_ids[env]}, near step {self.steps + t * spec.total_envs} of the run"
        return invalid_value_error(spec.source.name, description, where)


def are_finite(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm([tensor.detach() for tensor in tensors])).isfinite().all()
