"""Every way of naming an environment."""

import json
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import OFFBEAT, SMALL, metrics, python
from toys import Counter, Spaces, Toy, toy

import offbeat

SIMULATOR = """
import dataclasses
import gymnasium as gym

@dataclasses.dataclass
class Sim(gym.Env):
    reward: float = 1.0
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        import neighbour_of_sim
        return 0, self.reward * neighbour_of_sim.FACTOR, False, False, {}

gym.register("Sim-v0", entry_point=Sim)
"""


@pytest.mark.parametrize(("folder", "env"), [("my models", "my models/sim.py:Sim"), (".", "sim:Sim-v0")])
def test_a_users_simulator_imports_its_neighbours_in_workers_too(folder, env):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "sim.py").write_text(SIMULATOR)
    Path(folder, "neighbour_of_sim.py").write_text("FACTOR = 10")
    flags = ['--env-kwargs={"reward": 2}', "--max-episode-steps=7", "--workers=2", "--steps=300", "--json"]
    script = Path(OFFBEAT[0]).with_name("offbeat")
    trained = json.loads(subprocess.check_output([script, "train", env, *flags]))
    assert trained["mean_return"] == 140
    eval_cwd = Path("runs") if env.endswith(":Sim") else Path()
    run = Path(trained["run"]).resolve()
    assert json.loads(subprocess.check_output([script, "eval", run, "--json"], cwd=eval_cwd))["mean_return"] == 140


def test_one_process_never_trains_on_stale_code():
    def train_on_new_code(folder, factor, reward=1.0, is_package=False):
        Path(folder).mkdir(exist_ok=True)
        imports = f"from {'.' if is_package else ''}settings_of_sim import FACTOR\n"
        code = SIMULATOR.replace("neighbour_of_sim.", "").replace("import neighbour_of_sim", "")
        Path(folder, "sim.py").write_text(imports + code.replace("1.0", str(reward)).replace("gym.register", "#"))
        Path(folder, "settings_of_sim.py").write_text(f"FACTOR = {factor}")
        if is_package:
            Path(folder, "__init__.py").touch()
        return offbeat.train(f"{folder}/sim.py:Sim", steps=32, max_episode_steps=1, **SMALL).mean_return

    assert train_on_new_code("one", 1) == 1
    assert train_on_new_code("two", 2) == 2
    assert train_on_new_code("two", 30) == 30
    assert train_on_new_code("two", 30, reward=2.0) == 60
    assert train_on_new_code("a_package", 7, is_package=True) == 7


def test_workers_close_every_simulator_however_slowly():
    class SlowToClose(Toy):
        def close(self):
            if self.lifetime:  # not the copy that was only probed
                time.sleep(0.5)
                with Path("closed").open("a") as file:
                    file.write("x")

    offbeat.train(SlowToClose, steps=64, envs=4, workers=1, final_episodes=0, progress=False)
    assert Path("closed").read_text() == "xxxx"


def test_a_script_without_a_main_guard_can_use_workers():
    Path("neighbour_of_sim.py").write_text("FACTOR = 10")
    train = "print(offbeat.train({}, steps=200, workers=2, max_episode_steps=3).mean_return)\n"
    script = SIMULATOR + "import offbeat\n" + train.format("'Sim-v0'") + train.format("lambda: Sim(2)")
    assert python(script) == "30.0\n60.0\n"


@pytest.mark.filterwarnings("ignore:Skipping the text")
@pytest.mark.parametrize(
    "env",
    [
        "minigrid:MiniGrid-Empty-5x5-v0",
        "Taxi-v4",
        "FrozenLake",
        "envpool:CartpoleSwingup-v1",
        "HalfCheetah-v5",
    ],
)
def test_real_environments_train_and_evaluate(env):
    run = offbeat.train(env, steps=100, max_episode_steps=20, **SMALL)
    assert 0 < offbeat.evaluate(run, episodes=2).mean_length <= 20


def test_declared_bounds_never_clip_an_observation():
    run = offbeat.train("envpool:CartpoleSwingup-v1", steps=100, **SMALL)  # declares a lower bound above 0
    assert offbeat.load(run).normaliser.mean.min() < -0.9


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.make_vec("CartPole-v1", 3),
        lambda: gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 3, "sync")),
        lambda: AsyncVectorEnv([lambda: gym.make("CartPole-v1")] * 3, context="spawn", autoreset_mode="SameStep"),
        lambda: gym.make("CartPole-v1"),
    ],
)
def test_environment_instances_are_used_and_left_open(make):
    env = make()
    run = offbeat.train(env, steps=1000, progress=False)
    assert run.details["training_return"] == metrics(run)[-1]["mean_length"] > 8  # a reward of 1 for each real step
    evaluation = offbeat.evaluate(run, env=env, episodes=4)
    assert (evaluation.episodes, evaluation.mean_return) == (4, evaluation.mean_length)
    env.close()


def test_the_instances_autoreset_mode_overrides_shared_metadata():
    env = SyncVectorEnv([Counter] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    env.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # as Gymnasium 1.1 to 1.3 can leave it
    assert offbeat.train(env, steps=200, **SMALL).mean_return == 15


@pytest.mark.parametrize(
    "space", [spaces.Box(0, 255, (2, 3), np.uint8), spaces.Box(-1, 1, ()), spaces.MultiBinary((2, 2))]
)
def test_unusual_leaf_spaces_give_legal_actions(space):
    policy = offbeat.load(offbeat.train(lambda: Spaces(space, space), steps=64, **SMALL))
    assert space.contains(policy.act(space.sample()))


class ResetWithoutInfo(Toy):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0]


class Unseedable(Toy):
    def reset(self):
        return super().reset()


class Fractional(Toy):
    observation_space = spaces.Discrete(2)

    def observe(self):
        return self.t / 2


class StepWithFourValues(Toy):
    def step(self, action):
        return self.observe(), 0.0, False, {}


class WrongShape(Toy):
    observation_space = spaces.Box(0, 1, (4,))


SHARED_INSTANCE = Toy()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Cartpole-v1", {}, "no environment 'Cartpole-v1'. Did you mean 'CartPole-v1'"),
        ("Taxi-v3", {}, "Did you mean 'Taxi-v4'"),
        ("envpool:Cartpol-v1", {}, "envpool has no task 'Cartpol-v1'. Did you mean"),
        ("envpool:CartPole-v1", {"env_kwargs": {"mass": 1}}, "mass"),
        ("no_such_package:Thing-v0", {}, "no module 'no_such_package'"),
        ("absent.py:Sim", {}, "no file .*absent.py"),
        ("sim.py", {}, "as in sim.py:MyEnv"),
        (toy("Countr"), {}, "no class or function 'Countr'. Did you mean 'Counter'"),
        (toy("Toy"), {"env_kwargs": {"lenght": 3}}, "lenght"),
        ("CartPole-v1", {"env_kwargs": {"mass": 1}}, "mass"),
        (42, {}, "42 is no environment"),
        (lambda: "text", {}, "gave a str"),
        (lambda: SHARED_INSTANCE, {}, "same environment twice"),
        (ResetWithoutInfo, {}, r"return \(observation, info\)"),
        (Unseedable, {}, r"reset\(self, \*, seed=None"),
        (Fractional, {}, "is 0.5, but its space, Discrete.2., holds whole numbers"),
        ("FrozenLake-v1", {"env_kwargs": {"map_name": "5x5"}}, "5x5"),
        (StepWithFourValues, {}, r"step\(\) must return"),
        (WrongShape, {}, r"shape \(1,\), but its space says \(4,\)"),
        (Counter, {"info_keys": ["words"]}, r"info\['words'\] is 'hello'"),
        (SyncVectorEnv([Toy] * 3), {"envs": 2}, "comes as 3"),
        (SyncVectorEnv([Toy] * 3), {"workers": 2}, "already made"),
        (SyncVectorEnv([Toy] * 3), {"eval_every": 9}, "environment of its own"),
        (SyncVectorEnv([Toy] * 3), {"max_episode_steps": 9}, "own time limit"),
    ],
)
def test_mistakes_are_named_and_leave_nothing_behind(env, settings, message):
    with pytest.raises(offbeat.InputError, match=message):
        offbeat.train(env, out="run", steps=100, **settings)
    assert offbeat.train(Toy, out="run", steps=32, **SMALL).steps == 32
