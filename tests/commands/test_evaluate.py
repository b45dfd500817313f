import shutil
from functools import partial
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv
from helpers import SMALL
from scipy import stats
from toys import Faulty, Spaces, Toy, toy

import offbeat
from offbeat.sampling import evaluation


def test_the_interval_is_students(run):
    result = offbeat.evaluate(run, episodes=12, deterministic=False)
    assert len(result.returns) == result.episodes == 12
    assert result.ci95 == pytest.approx(tuple(stats.ttest_1samp(result.returns, 0).confidence_interval()))
    assert offbeat.evaluate(run, episodes=1).ci95 is None


def test_the_seed_picks_the_episodes(run):
    first, again, other = (offbeat.evaluate(run, seed=seed, deterministic=False) for seed in (1, 1, 2))
    assert first == again != other


def test_short_episodes_are_not_favoured():
    run = offbeat.train(Toy, steps=32, **SMALL)
    envs = SyncVectorEnv([partial(Toy, length=1), partial(Toy, length=9)])
    assert offbeat.evaluate(run, env=envs, episodes=4).mean_return == 5


def test_the_runs_arguments_are_kept_unless_overridden():
    run = offbeat.train(toy("Toy"), steps=32, env_kwargs={"length": 7}, **SMALL)
    assert offbeat.evaluate(run).mean_return == 7
    assert offbeat.evaluate(run, env_kwargs={"length": 9}).mean_return == 9
    assert offbeat.evaluate(run, max_episode_steps=2).mean_return == 2
    assert offbeat.evaluate(run, env_kwargs={}).mean_return == 5


def test_the_runs_arguments_hold_in_another_environment():
    run = offbeat.train(toy("Toy"), steps=32, env_kwargs={"length": 9}, max_episode_steps=7, **SMALL)
    copy = toy("Timeless")
    assert offbeat.evaluate(run, env=copy).mean_return == 7
    assert offbeat.evaluate(run, env=copy, max_episode_steps="none").mean_return == 9
    assert offbeat.evaluate(run, env=copy, env_kwargs={"terminates": True}).mean_return == 7
    assert offbeat.record(run.run / "policy.safetensors", env=copy).mean_return == 7
    assert offbeat.train(copy, init=run, steps=64, **SMALL).mean_return == 7
    assert offbeat.train(copy, init=run, steps=64, env_kwargs={"length": 3}, **SMALL).mean_return == 3
    assert offbeat.clone(offbeat.record(run), env=copy, init=run, steps=1, progress=False).mean_return == 7


def test_an_environment_that_rejects_the_runs_arguments_is_refused_by_name():
    run = offbeat.train(toy("Toy"), steps=32, env_kwargs={"length": 7}, **SMALL)
    for command in (partial(offbeat.evaluate, run), partial(offbeat.record, run), partial(offbeat.train, init=run)):
        with pytest.raises(offbeat.InputError, match=r"toys\.py:Chatty does not take: length"):
            command(env=toy("Chatty"))
    assert offbeat.evaluate(run, env=toy("Chatty"), env_kwargs={}).mean_return == 5


def test_a_lone_file_needs_an_environment_that_fits(run):
    shutil.copy(run / "policy.safetensors", ".")
    with pytest.raises(offbeat.InputError, match="Give --env"):
        offbeat.evaluate("policy.safetensors")
    with pytest.raises(offbeat.InputError, match=r"(?s)observation space is Box.*Pendulum-v1 has Box"):
        offbeat.evaluate("policy.safetensors", env="Pendulum-v1")
    assert offbeat.evaluate("policy.safetensors", env="CartPole-v1") == offbeat.evaluate(run)


def test_an_episode_that_never_ends_is_reported(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_EPISODE_STEPS", 100)
    run = offbeat.train(toy("Toy"), steps=32, env_kwargs={"length": 10**9}, **SMALL)
    assert run.mean_return is None
    with pytest.warns(UserWarning, match="--max-episode-steps"):
        assert offbeat.evaluate(run).returns == (100,)


def test_other_action_bounds_are_refused():
    run = offbeat.train(partial(Spaces, action_space=Box(-9, 9)), steps=32, **SMALL)
    with pytest.raises(offbeat.InputError, match=r"action space is Box.-9"):
        offbeat.evaluate(run, env=partial(Spaces, action_space=Box(-1, 1)))


@pytest.mark.parametrize("fault", ["nan", "reward"])
def test_an_unusable_value_stops_an_evaluation(fault):
    with pytest.raises(offbeat.RunError, match="at step 3 of an evaluation episode"):
        offbeat.evaluate(offbeat.train(Faulty, steps=32, **SMALL), env=partial(Faulty, fault, when=3))


@pytest.mark.parametrize("name", ["films/first.mp4", "first.gif"])
def test_the_video_is_the_first_episode(run, name):
    result = offbeat.evaluate(run, episodes=2, video=name, max_episode_steps=30)
    reader = imageio_ffmpeg.read_frames(name)
    assert next(reader)["size"] == (600, 400)
    frames = [np.frombuffer(frame, np.uint8) for frame in reader]
    assert len(frames) == result.returns[0]
    assert not np.array_equal(frames[0], frames[-1])


def test_a_simulator_that_cannot_draw_is_named():
    with pytest.raises(offbeat.InputError, match="draws no RGB frames"):
        offbeat.evaluate(offbeat.train(toy("Toy"), steps=32, **SMALL), video="none.mp4")
    assert not list(Path().glob("*.mp4"))
