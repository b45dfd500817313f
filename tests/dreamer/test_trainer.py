"""Whole runs of `offbeat.dream`: learning, resuming, warm starts and failures."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from dreamer_runs import TINY, checkpoint
from gymnasium import spaces
from helpers import OFFBEAT, assert_same_weights, metrics, python, settings_of
from toys import Counter, Mimic, Spaces, Toy, toy

import offbeat
from offbeat import InputError, RunError
from offbeat.storage import load_tensors, save_tensors, without_prefix

LEARNING = TINY | {"batch_size": 16, "batch_length": 6, "train_ratio": 24, "learning_rate": 5e-3, "warmup_updates": 10}


class Recall(Toy):
    """Shows a cue at the start, and pays 1 for repeating it a step later.

    The two mistakes cost differently. Were they alike, the reward would be an exclusive or, which a network takes
    an unpredictable time to find.
    """

    observation_space = spaces.Dict(cue=spaces.Discrete(3), time=spaces.Discrete(3))

    def __init__(self):
        super().__init__(length=2, terminates=True)

    def observe(self):
        self.cue = int(self.np_random.integers(2)) if self.t == 0 else self.cue
        return {"cue": self.cue if self.t == 0 else 2, "time": self.t}

    def reward(self, action):
        return float([[1, -1], [0, 1]][self.cue][action] if self.t == 2 else 0)


class Slider(Toy):
    """Moves along a line, and pays for being far to the right."""

    action_space = spaces.Box(-1, 1, (1,))
    steps_taken = 0

    def reset(self, **options):
        self.x = 0.0
        return super().reset(**options)

    def step(self, action):
        Slider.steps_taken += 1
        self.x += float(action[0])
        return super().step(action)

    def observe(self):
        return np.float32([self.x])

    def reward(self, action):
        return self.x


def test_it_learns_a_task_that_needs_memory_and_acts_the_same_in_every_form():
    # With less entropy, the actor can settle on the safe action before the model has learned the cue.
    run = offbeat.dream(Recall, steps=2000, entropy_coef=0.1, **LEARNING | {"size": "micro"})
    assert offbeat.evaluate(run, env=Recall, episodes=40).mean_return == 1
    policy, state = offbeat.load(run), None
    for time, cues in [(0, [0, 1]), (1, [2, 2]), (0, [1, 0]), (1, [2, 2])]:
        actions, state = policy.act_batch({"cue": cues, "time": [time] * 2}, state, first=[time == 0] * 2)
        if time == 0:
            policy.reset()
            shown = cues
        assert policy.act({"cue": cues[0], "time": time}) == actions[0]
        assert time == 0 or actions.tolist() == shown


def test_a_new_task_is_learned_from_an_explored_world_with_no_new_step():
    world = offbeat.dream(Slider, steps=600, explore="pure", **LEARNING | {"train_ratio": 12})
    assert {"explorer_return", "mean_return", "intrinsic_reward"} <= metrics(world)[-1].keys()
    Path("task.py").write_text("def left(obs, action, next_obs):\n    return -next_obs[:, 0]\n")
    before = Slider.steps_taken
    run = offbeat.dream(Slider, init=world, relabel="task.py:left", updates=200, **LEARNING)
    assert (Slider.steps_taken, run.steps, metrics(run)[-1]["updates"]) == (before, 0, 200)
    assert offbeat.evaluate(run, env=Slider).mean_return < -12  # the best is -15

    offbeat.resume(run, env=Slider, steps=20, progress=False)
    saved = checkpoint(run)
    assert [row["steps"] for row in metrics(run)] == [0, 20]
    np.testing.assert_array_equal(saved["replay.reward"], -saved["replay.obs.0"][:, 0])

    with pytest.raises(InputError, match=r"has the rewards of .*task\.py:left"):
        offbeat.dream(Slider, init=run, steps=20, **LEARNING)

    student = offbeat.clone(offbeat.record(run, env=Slider, episodes=5), env=Slider, steps=200, progress=False)
    assert student.mean_return < -12


@pytest.mark.parametrize(
    "observation_space",
    [
        Mimic.observation_space,
        spaces.Box(0, 255, (7, 7, 3), np.uint8),
        spaces.Box(0, 255, (3, 40, 24), np.uint8),
        spaces.Dict(
            depth=spaces.Box(0, 1, (16, 16)), eye=spaces.Box(0, 255, (20, 20, 2), np.uint8), v=spaces.Box(-1, 1, ())
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Skipping the text")
def test_every_kind_of_space(observation_space):
    run = offbeat.dream(lambda: Spaces(observation_space, Mimic.action_space), steps=60, explore="bonus", **TINY)
    policy = offbeat.load(run, seed=0)
    assert metrics(run)[-1]["updates"] > 0
    for deterministic in (True, False):
        assert Mimic.action_space.contains(policy.act(observation_space.sample(), deterministic))


def test_steps_count_every_repeat_and_the_policy_repeats_actions_itself():
    run = offbeat.dream("Pendulum-v1", steps=120, action_repeat=3, **TINY)
    assert run.steps == 120 and len(checkpoint(run)["replay.reward"]) == 40
    policy = offbeat.load(run, seed=0)
    actions = [policy.act(np.zeros(3), deterministic=False).item() for _ in range(6)]
    assert actions == [actions[0]] * 3 + [actions[3]] * 3 and actions[0] != actions[3]


def test_masks_hold_even_against_a_repeat():
    policy = offbeat.load(offbeat.dream(Counter, steps=10, action_repeat=4, **TINY))
    assert [policy.act([0], mask=mask) for mask in ([1, 0], [0, 1], [1, 1], [1, 0])] == [0, 1, 1, 0]


def test_the_same_seed_gives_the_same_run_and_resuming_keeps_the_checkpoint():
    first, second = (offbeat.dream("CartPole-v1", steps=100, log_every=20, **TINY) for _ in range(2))
    saved = checkpoint(first)
    assert_same_weights(saved, checkpoint(second))
    offbeat.resume(first, progress=False)
    assert_same_weights(saved, checkpoint(first))
    offbeat.resume(first, steps=164, progress=False)
    assert checkpoint(first)["updates"] == checkpoint(first)["optimiser.steps"] == saved["updates"] + 4
    length = saved["replay.lengths"][0]
    np.testing.assert_array_equal(checkpoint(first)["replay.obs.0"][:length], saved["replay.obs.0"][:length])
    assert [row["steps"] for row in metrics(first)] == [*range(20, 161, 20), 164]


def test_a_run_that_was_stopped_in_its_last_evaluation_makes_it_on_resuming(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("offbeat.dreamer.trainer.evaluate_during_training", lambda *_: signal.raise_signal(signal.SIGINT))
        offbeat.dream("CartPole-v1", steps=60, explore="pure", out="run", **TINY)
    assert offbeat.resume("run", progress=False).mean_return > 0


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, np.inf, (1,)),
        spaces.Box(3, np.inf, (1,)),
        spaces.Box(-np.inf, np.inf, (2,)),
        spaces.Box(-np.finfo(np.float32).max, np.finfo(np.float32).max, (1,)),
        spaces.Box(np.float32([-1, -np.inf]), np.float32([1, 0])),
        spaces.Box(0, np.iinfo(np.int64).max - 1, (1,), np.int64),
        spaces.Dict(gear=spaces.Discrete(2), thrust=spaces.Box(0, np.inf, ())),
    ],
)
def test_an_action_without_bounds_is_refused(space):
    with pytest.raises(InputError, match=r"action\S* is Box.*needs both bounds"):
        offbeat.dream(lambda: Spaces(action_space=space), steps=10, out="run", **TINY)
    assert not Path("run").exists()


def test_wide_bounds_are_reached():
    run = offbeat.dream(lambda: Spaces(action_space=spaces.Box(3, 1e6, (200,))), steps=10, **TINY)
    action = offbeat.load(run, seed=0).act([0], deterministic=False)
    assert (action.min(), action.max()) == (3, 1e6)


def test_a_stored_run_without_bounds_goes_on_as_it_was(monkeypatch):
    def make():
        return Spaces(spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (50,)))

    with monkeypatch.context() as patch:
        patch.setattr("offbeat.dreamer.spec.AgentSpec.unbounded_action", lambda _: None)
        run = offbeat.dream(make, steps=10, **TINY)
    with pytest.warns(UserWarning, match="-1 to 1"):
        assert offbeat.resume(run, env=make, steps=20, progress=False).steps == 20
    assert np.abs(offbeat.load(run, seed=0).act(0, deterministic=False)).max() == 1


def test_images_of_another_range_are_refused():
    run = offbeat.dream(lambda: Spaces(spaces.Box(0, 255, (16, 16), np.float32)), steps=10, **TINY)
    with pytest.raises(InputError, match="observation space is"):
        offbeat.evaluate(run, env=lambda: Spaces(spaces.Box(0, 1, (16, 16), np.float32)))


def test_the_command_and_a_fresh_process(cli):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items() if name != "progress"]
    result = json.loads(
        cli("dream", "CartPole-v1", "--steps=80", "--eval-every=40", "--classes=3", *flags, "--json").out
    )
    assert result["steps"] == 80 and settings_of(result["run"])["categoricals"] == 4
    env = gym.make("CartPole-v1")
    obs, best = env.reset(seed=0)[0], f"{result['run']}/best.safetensors"
    printed_action = python(f"import offbeat; print(offbeat.load({best!r}).act({obs.tolist()}))")
    assert int(printed_action) == offbeat.load(best).act(obs)


def test_the_method_is_imported_without_torch():
    """Reports and the checks of a new run's settings need it, and should not wait for torch."""
    assert python("import sys, offbeat.dreamer.method; print('torch' in sys.modules)").strip() == "False"


def test_without_a_compiler_it_says_so_and_goes_on():
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items() if name != "progress"]
    env = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").resolve())}
    process = subprocess.run(
        [*OFFBEAT, "dream", "CartPole-v1", "--steps=60", "--compile", "--out=run", *flags],
        env=env,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0 and "the updates run eagerly" in process.stderr and metrics("run")[-1]["updates"] > 0


@pytest.mark.parametrize(
    ("fault", "message"), [("nan", r"observation\['gauge'\]\[2\] is nan"), ("reward", "reward is inf")]
)
def test_an_unusable_value_stops_the_run_and_never_enters_the_replay_buffer(fault, message):
    with pytest.raises(RunError, match=f"{message}, in environment 0 at its step 30"):
        offbeat.dream(toy("Faulty"), env_kwargs={"fault": fault, "when": 30}, steps=200, out="run", **TINY)
    assert metrics("run")[-1]["steps"] == 58 and all(np.isfinite(array).all() for array in checkpoint("run").values())


def test_bad_settings_make_no_run(run):
    world = offbeat.dream(Counter, steps=40, out="world", **TINY)
    for settings, message in [
        ({"replay_size": 10**11}, r"100,000,000,000 steps would take 14,06\d\.\d GiB"),
        ({"updates": 5}, "--init"),
        ({"init": run}, "not a single run of `offbeat dream`"),
        ({"init": world, "size": "1m"}, "has nano"),
        (
            {"init": world, "updates": 1, "relabel": lambda obs, *_: obs.T},
            r"returned shape \(1, 40\) for 40 transitions",
        ),
        ({"init": world, "updates": 1, "relabel": lambda obs, *_: obs * np.nan}, "returned nan"),
    ]:
        with pytest.raises(InputError, match=message):
            offbeat.dream(Counter, out="refused", **TINY | settings)
    assert not list(Path("refused").glob("*"))


def test_the_report(visit):
    space = spaces.Dict(eye=spaces.Box(0, 255, (16, 16, 3), np.uint8), gauge=spaces.Box(-1, 1, (2,)))
    page = visit(offbeat.dream(lambda: Spaces(space), steps=60, explore="pure", **TINY).run / "report.html")
    for title in (
        "Imagined against real",
        "observation['gauge'][1]",
        "Explorer's return",
        "Intrinsic reward",
        "Reconstruction loss",
    ):
        assert title in page.inner_text("body")
    assert page.evaluate("[document.images[0].naturalWidth, document.images[0].naturalHeight]") == [6 * 17, 2 * 17]


def test_a_slow_run_is_saved_between_the_rows_that_were_asked_for():
    saved = []

    def record_steps(row):
        saved.append((row["steps"], load_tensors(Path("run/checkpoint.safetensors"))[1]["steps"]))

    offbeat.dream(
        "CartPole-v1", steps=40, log_every=40, checkpoint_seconds=1e-9, callback=record_steps, out="run", **TINY
    )
    assert saved[0] == (2, 2)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights.task.critic.0.weight", {}, "task.critic.0.weight is missing"),
        (
            "weights.world.continues.2.bias",
            {"weights.world.goes_on.2.bias": np.zeros(1)},
            "continues.2.bias is missing",
        ),
        ("", {"weights.world.extra": np.zeros(1)}, "world.extra has no place"),
        ("", {"weights.world.continues.2.bias": np.zeros((1, 1))}, r"has shape \(1, 1\), not \(1,\)"),
        ("replay.h", {}, "'h' is missing"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(name, change, message):
    path = offbeat.dream(Counter, steps=10, **TINY).run / "checkpoint.safetensors"
    tensors, header = load_tensors(path)
    tensors.pop(name, None)
    save_tensors(path, tensors | change, header)
    before = path.read_bytes()
    with pytest.raises(InputError, match=message):
        offbeat.resume(path.parent, env=Counter, steps=20, progress=False)
    with pytest.raises(InputError, match=message):
        offbeat.dream(Counter, init=path.parent, steps=10, **TINY)
    assert path.read_bytes() == before


def test_a_relabelled_run_goes_on_from_its_previous_checkpoint_without_the_run_it_began_from():
    world = offbeat.dream(Counter, steps=20, **TINY).run
    run = offbeat.dream(Counter, init=world, relabel=lambda obs, *_: obs, updates=3, checkpoint_seconds=0, **TINY).run
    (run / "checkpoint.safetensors").unlink()
    shutil.rmtree(world)
    with pytest.warns(UserWarning, match="the checkpoint before it"):
        assert offbeat.resume(run, env=Counter, progress=False).details["updates"] == 3


def test_init_takes_an_explorer_and_an_ensemble_only_where_they_fit():
    world = offbeat.dream(Counter, steps=10, explore="pure", ensemble="latent", eval_every=0, **TINY)
    run = offbeat.dream(Counter, init=world, steps=2, explore="bonus", ensemble_size=3, seed=1, **TINY)
    before, after = (without_prefix("weights.", checkpoint(result)) for result in (world, run))
    assert_same_weights(without_prefix("world.", before), without_prefix("world.", after))
    assert len(after["ensemble.weights.0"]) == 3


def test_init_keeps_the_environments_settings_unless_they_are_given_again():
    world = offbeat.dream(toy("Counter"), steps=20, env_kwargs={"length": 9}, max_episode_steps=7, **TINY)
    for given, length in [({}, 7), ({"max_episode_steps": 20}, 9), ({"env_kwargs": {"length": 3}}, 3)]:
        run = offbeat.dream(toy("Counter"), init=world, steps=20, **TINY | given)
        assert metrics(run)[-1]["mean_length"] == length


def test_init_never_imports_the_relabel_function_of_its_run():
    Path("task.py").write_text("def pay(obs, action, next_obs):\n    return next_obs[:, 0]\n")
    world = offbeat.dream(Counter, steps=20, **TINY)
    run = offbeat.dream(Counter, init=world, relabel="task.py:pay", updates=1, **TINY)
    Path("task.py").unlink()
    again = offbeat.dream(Counter, init=run, updates=1, **TINY)
    assert settings_of(again)["relabel"] is None and again.details["updates"] == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("time.sleep(600)", "pay has not answered for 0.5 seconds"),
        ("return None", "returned None"),
        ("raise SystemExit", "sys.exit"),
    ],
)
def test_a_relabel_function_that_fails_in_mid_run_loses_nothing(fault, message):
    Path("task.py").write_text(
        "import time\n"
        "def pay(obs, action, next_obs):\n"
        f"    if next_obs.max() == 14:\n        {fault}\n"
        "    return -next_obs[:, 0]\n"
    )
    world = offbeat.dream(Counter, steps=20, env_kwargs={"length": 99}, **TINY)
    with pytest.raises((RunError, InputError), match=message):
        offbeat.dream(Counter, init=world, relabel="task.py:pay", steps=99, timeout=0.5, out="run", **TINY)
    saved = checkpoint("run")
    assert metrics("run")[-1]["steps"] == 28 and len(saved["replay.reward"]) == 48
    np.testing.assert_array_equal(saved["replay.reward"], -saved["replay.obs.0"][:, 0])


class Unpaid(Toy):
    def reward(self, action):
        return 0.0


def test_rewards_that_are_all_zero_get_a_notice_unless_they_are_not_needed(recwarn):
    def notices(env, **settings):
        recwarn.clear()
        offbeat.dream(env, steps=20, **TINY | settings)
        return " ".join(str(warning.message) for warning in recwarn)

    assert "Every reward of Unpaid has been 0" in notices(Unpaid)
    assert not notices(Counter)
    assert not notices(Unpaid, explore="pure", out="world")
    assert not notices(Unpaid, init="world", relabel=lambda obs, *_: obs)
    assert "gives 0 for every transition" in notices(Unpaid, init="world", relabel=lambda obs, *_: 0 * obs)


class Breaking(Toy):
    observation_space = spaces.Box(-1, 1, (3,))

    def __init__(self, exits):
        super().__init__()
        self.exits = exits

    def observe(self):
        if self.lifetime == 23 and self.exits:
            sys.exit(0)
        return np.zeros(1 if self.lifetime == 23 else 3, np.float32)


@pytest.mark.parametrize(("exits", "message"), [(True, "exit"), (False, r"shape \(1,\).*environment 0 at its step 23")])
def test_a_simulator_that_exits_or_changes_its_shape_leaves_a_saved_run(exits, message):
    with pytest.raises(RunError, match=message):
        offbeat.dream(Breaking, env_kwargs={"exits": exits}, steps=200, out="run", **TINY)
    assert load_tensors(Path("run/checkpoint.safetensors"))[1]["steps"] == 44
