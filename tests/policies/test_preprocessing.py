"""Images, stacked frames and Atari, against worked values and Gymnasium's own wrappers."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import settings_of, spec_of
from PIL import Image
from toys import Counter, Quiz

import offbeat
from offbeat.envs.atari import AtariWrapper
from offbeat.envs.layout import make_layout
from offbeat.envs.sources import make_env_source, make_vec_env
from offbeat.policies.preprocessing import ObsPreprocessor, Preprocessing
from offbeat.sampling.local import TransformedEnv


def preprocess(space, values, **preprocessing):
    preprocessor = ObsPreprocessor(make_layout(space, "observation"), Preprocessing(**preprocessing))
    return preprocessor.process([values[None]], None, np.ones(1, bool))[0][0, 0]


def test_every_form_of_an_image_becomes_the_same_bytes():
    pixels = np.random.default_rng(0).integers(256, size=(20, 24, 3), dtype=np.uint8)
    for values in (pixels, pixels.transpose(2, 0, 1), pixels / 255, pixels.transpose(2, 0, 1).astype(np.float32)):
        result = preprocess(spaces.Box(0, round(values.max()), values.shape, values.dtype), values)
        assert result.dtype == np.uint8
        np.testing.assert_array_equal(result, pixels)


def test_an_atari_frame_is_its_grey_mean_over_each_area():
    pixels = np.random.default_rng(0).integers(256, size=(210, 160, 3), dtype=np.uint8)
    # Enlarged first, so that every new pixel covers whole old ones.
    grey = np.asarray(Image.fromarray(pixels).convert("F")).repeat(2, axis=0).repeat(21, axis=1)
    result = preprocess(spaces.Box(0, 255, pixels.shape, np.uint8), pixels, image_size=84, atari=True)
    assert np.abs(result[..., 0] - grey.reshape(84, 5, 84, 40).mean(axis=(1, 3))).max() < 0.501


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_stacks_never_reach_into_another_episode(mode):
    factory = partial(Counter, length=3)
    env = factory if mode is None else SyncVectorEnv([factory], autoreset_mode=mode)
    spec = replace(spec_of(Counter.observation_space, Counter.action_space), preprocessing=Preprocessing(frames=3))
    with closing(make_vec_env(make_env_source(env), 1, 0)) as envs:
        transformed, acted_on, finals = TransformedEnv(envs, spec, "Counter"), [], []
        while len(finals) < 2:
            before, step = transformed.obs[0].ravel().tolist(), transformed.step([np.zeros(1, int)])
            acted_on += [] if step.idle else [before]
            finals += [ending.final_obs[0].ravel().tolist() for ending in step.episode_ends]
    assert acted_on == [[0, 0, 0], [0, 0, 1], [0, 1, 2]] * 2
    assert finals == [[1, 2, 3]] * 2


def test_a_nan_in_an_image_is_not_lost_in_its_bytes():
    class Blinded(Quiz):
        def observe(self):
            obs = super().observe()
            obs["screen"][2, 5] = np.nan if self.lifetime == 7 else 0
            return obs

    with pytest.raises(offbeat.RunError, match=r"\['screen'\]\[2, 5\] is nan, in environment 0 at its step 7 "):
        offbeat.train(partial(Blinded, (16, 16), "float32"), envs=1, steps=64, progress=False)


def test_atari_steps_are_gymnasiums():
    make = partial(gym.make, "ale_py:ALE/Pong-v5", frameskip=1)
    wrapped, gymnasium_env = AtariWrapper(make()), gym.wrappers.MaxAndSkipObservation(make(), skip=4)
    n_noops = wrapped.reset(seed=3)[1]["episode_frame_number"]
    assert 1 <= n_noops <= 30
    gymnasium_env.reset(seed=3)
    for _ in range(n_noops):
        gymnasium_env.env.step(0)
    for action in np.random.default_rng(0).integers(6, size=100):
        (frame, reward, *_), (expected, expected_reward, *_) = wrapped.step(action), gymnasium_env.step(action)
        np.testing.assert_array_equal(frame, expected)
        assert reward == expected_reward


def test_an_atari_policy_takes_the_plain_game():
    game = "ale_py:ALE/SpaceInvaders-v5"
    run = offbeat.train(game, steps=150, envs=1, epochs=1, max_episode_steps=150, progress=False)
    assert [settings_of(run)[name] for name in ("atari", "frames", "image_size", "engine")] == [True, 4, 84, "torch"]
    assert run.mean_return > 0 and run.mean_return % 5 == 0  # the game's score, though it learns from signs
    policy, env = offbeat.load(run), gym.make(game)
    assert policy.value_scale < 2
    assert env.action_space.contains(policy.act(env.reset(seed=0)[0]))
    assert offbeat.evaluate(run, episodes=1, max_episode_steps=20).mean_length == 20


def test_image_settings_need_an_image(cli):
    result = cli("train", "CartPole-v1", "--image-size", 64)
    assert result.status == 2 and "image_size is for images" in result.err
    result = cli("train", "CartPole-v1", "--memory", "gru", "--engine", "fused")
    assert result.status == 2 and "--engine torch" in result.err
