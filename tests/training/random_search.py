"""A whole method in one file, to copy from: hill climbing on an MLP policy's weights."""

from dataclasses import dataclass
from functools import partial

from offbeat import storage
from offbeat.envs.probe import probe_env
from offbeat.policies.policy import Policy
from offbeat.policies.spec import PolicySpec, initial_weights
from offbeat.reporting.method_report import ChartText, MethodReport
from offbeat.runs.config import EnvConfig
from offbeat.runs.folder import Checkpoint
from offbeat.runs.result import Result
from offbeat.sampling.evaluation import evaluate_during_training, evaluate_policy
from offbeat.seeds import Stream, env_seed, generator
from offbeat.settings import automatic, resolve_config, setting
from offbeat.training.method import Method, Setup
from offbeat.training.trainer import EvalResult, Schedule


@dataclass(frozen=True, kw_only=True)
class SearchConfig(EnvConfig):
    steps: int = setting(1000, "transitions to collect", at_least=1)
    noise_std: float = setting(0.5, "standard deviation of each perturbation of the weights", above=0)
    eval_every: int = automatic("evaluate after every so many steps (default: half of the run)", at_least=0)


class SearchTrainer:
    def __init__(self, config, source, spec, context, checkpoint):
        self._config, self._source, self._spec, self._context = config, source, spec, context
        self.schedule = Schedule(total_steps=config.steps, eval_every=config.eval_every)
        if checkpoint is None:
            rng = generator(config.seed, Stream.WEIGHTS)
            self._weights = initial_weights(spec, rng, actor_gain=0.01, critic_gain=1.0, log_std=0.0)
            self.steps, self._best_return = 0, None
        else:
            self._weights = storage.without_prefix("weights.", checkpoint.tensors)
            self.steps, self._best_return = checkpoint.header["steps"], checkpoint.header["best_return"]

    @property
    def is_finished(self):
        return self.steps >= self._config.steps

    def train(self):
        config = self._config
        while not self.is_finished:
            rng = generator(config.seed, Stream.ACTIONS, self.steps)
            candidate = {
                name: array + config.noise_std * rng.standard_normal(array.shape, "float32")
                for name, array in sorted(self._weights.items())
            }
            with self._context.collecting():
                seed = env_seed(config.seed, Stream.TRAINING_ENVS, self.steps)
                episode = evaluate_policy(self._policy(candidate), self._source, 1, seed)
            with self._context.updating():
                self.steps += int(episode.mean_length)
                if self._best_return is None or episode.mean_return >= self._best_return:
                    self._weights, self._best_return = candidate, episode.mean_return
            yield

    def metrics(self):
        return {"best_return": self._best_return}

    def evaluate(self):
        policy = self._policy(self._weights)
        return EvalResult(evaluate_during_training(policy, self._source, 2, self._config.seed).metrics(), policy)

    def checkpoint(self):
        return Checkpoint(storage.with_prefix("weights.", self._weights), {"best_return": self._best_return})

    def save_policy(self):
        self._policy(self._weights).save(self._context.folder.policy, {"steps": self.steps})

    def finish(self):
        return Result(self._context.folder.path, self.steps, self._best_return)

    def _policy(self, weights):
        return Policy(self._spec, weights, None, value_scale=None, metadata=self._context.metadata)


def build(request):
    source = request.env_source()
    probe = probe_env(source)
    spec = PolicySpec(probe.obs, probe.action, hidden=(8,), activation="tanh")
    defaults = {"eval_every": request.settings.get("steps", SearchConfig.steps) // 2}
    config = resolve_config(SearchConfig, defaults, request.settings)
    return Setup(config, partial(SearchTrainer, config, source, spec), source)


METHOD = Method(
    config=SearchConfig,
    inputs=("env",),
    resume_options=("env",),
    build=build,
    report=MethodReport(title="Random search", charts={"best_return": ChartText("Best episode", "So far.")}),
)
