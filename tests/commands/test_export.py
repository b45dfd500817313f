"""onnxruntime against `policy.act`, for every kind of policy."""

import json
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from encoders import Reader
from gymnasium import spaces
from helpers import ROOT, SMALL
from offpolicy_runs import tiny
from toys import Mimic, Quiz, Spaces

import offbeat
from offbeat.storage import load_tensors, save_tensors

ROWS = 3
WHOLE_NUMBERS = spaces.Box(-2, 3, (2,), np.int32)
# An environment, and settings.
KINDS = {
    "discrete": (partial(Spaces, spaces.Discrete(9, start=-4), spaces.Discrete(5, start=2)), {"normalise_obs": False}),
    "far from zero": (partial(Spaces, spaces.Box(1e9, 1e9 + 1, (2,), np.float64), WHOLE_NUMBERS), {"frames": 2}),
    "elu": ("Pendulum-v1", {"activation": "elu"}),
    "trees": (Mimic, {"activation": "relu", "frames": 2}),
    "masks": (partial(Quiz, masks="info"), {}),
    "image": (partial(Spaces, spaces.Box(0, 1, (2, 30, 20)), spaces.Box(-1, 3, (2,))), {"image_size": 24}),
    "atari": (
        partial(Spaces, spaces.Box(0, 255, (210, 160, 3), np.uint8), spaces.Box(-np.inf, np.inf, (2,))),
        {"atari": True},
    ),
    "all": (partial(Quiz, (16, 16), delay=2, masks="obs"), {"memory": "gru", "frames": 2}),
    "encoder": (partial(Quiz, (16, 16, 3), masks="method"), {"memory": "gru", "encoder": Reader}),
}


def assert_acts_alike(run, encoder=None):
    exported = offbeat.export(run, encoder=encoder)
    session, policies = (
        onnxruntime.InferenceSession(exported),
        [offbeat.load(run, encoder=encoder) for _ in range(ROWS)],
    )
    spec, rng, distinct = policies[0].spec, np.random.default_rng(0), set()
    spec.obs.space.seed(0)
    forms = {value.name: value for value in session.get_inputs()}
    state = {
        name: np.zeros((ROWS, *forms[name].shape[1:]), form.split()[0])
        for name, form in exported.inputs.items()
        if name.startswith("state")
    }
    for step in range(12):
        trees, masks = [spec.obs.space.sample() for _ in range(ROWS)], rng.random((ROWS, spec.action.options)) < 0.5
        first = (rng.random(ROWS) < 0.2) | (step == 0)
        for tree, mask in zip(trees, masks, strict=True) if policies[0].needs_masks else ():
            mask[rng.integers(4)] = True
            tree |= {"action_mask": mask.astype(np.int8)} if "action_mask" in tree else {}
        leaves = zip(spec.obs.leaves, zip(*map(spec.obs.split, trees), strict=True), strict=True)
        given = {".".join(map(str, ("obs", *leaf.path))): np.array(values, leaf.dtype) for leaf, values in leaves}
        given |= {name: array for name, array in {"mask": masks, "first": first, **state}.items() if name in forms}
        results = dict(zip(exported.outputs, session.run(None, given), strict=True))
        assert results["valid"].all()
        state = {name: results[f"next_{name}"] for name in state}
        for row, policy in enumerate(policies):
            if first[row]:
                policy.reset()
            action = policy.act(trees[row], mask=masks[row] if "mask" in forms else None)
            for leaf, ours, theirs in zip(
                spec.action.leaves, spec.action.split(action), results.values(), strict=False
            ):
                assert theirs.dtype == leaf.dtype and theirs[row].shape == leaf.shape
                np.testing.assert_allclose(
                    theirs[row], ours, rtol=1e-4, atol=2e-3 * bool(spec.preprocessor.image_fields) + 1e-6
                )
            distinct.add(str(action))
    assert len(distinct) > 1


@pytest.mark.parametrize(("env", "settings"), KINDS.values(), ids=KINDS)
def test_a_ppo_policy_acts_the_same(env, settings):
    run = offbeat.train(env, steps=32, actor_gain=2.0, learning_rate=0.0, **SMALL, **settings)
    assert_acts_alike(run, settings.get("encoder"))


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("sac", partial(Spaces, spaces.Box(-1, 1, (3,)), spaces.Box(np.float32([-1, 5]), np.float32([3, 900]))), {}),
        ("sac", *KINDS["image"]),
        ("dqn", partial(Quiz, masks="obs"), {"frames": 2}),
        ("dqn", partial(Spaces, spaces.Box(-1, 1, (3,)), spaces.MultiDiscrete([5, 4, 4], start=[1, -1, 0])), {}),
    ],
)
def test_an_off_policy_run_acts_the_same(algo, env, settings):
    assert_acts_alike(offbeat.train(env, **tiny(algo, steps=160, learning_rate=0.01, **settings)))


@pytest.mark.parametrize(
    ("kind", "repeat"),
    [("discrete", 1), ("far from zero", 1), ("trees", 3), ("image", 1), ("all", 4)],
)
def test_a_dreamer_acts_the_same_and_repeats_its_actions_itself(kind, repeat):
    sizes = {"size": "nano", "batch_size": 2, "batch_length": 4, "horizon": 2, "learning_starts": 20, "train_ratio": 1}
    run = offbeat.dream(KINDS[kind][0], steps=100, action_repeat=repeat, learning_rate=0.0, progress=False, **sizes)
    tensors, header = load_tensors(run.run / "policy.safetensors")
    tensors["actor.layers.6.weight"] *= 100  # an untrained actor hardly depends on its state
    save_tensors(run.run / "policy.safetensors", tensors, header)
    assert_acts_alike(run)


def test_a_joint_head_picks_the_same_legal_action():
    class Masked(Spaces):
        def action_masks(self):
            return np.ones(5, bool)

    space = spaces.MultiDiscrete([2, 3], start=[4, -1])
    run = offbeat.train(partial(Masked, spaces.Box(-1, 1, (3,)), space), **tiny("dqn", steps=160))
    rng = np.random.default_rng(0)
    obs, masks = rng.uniform(-1, 1, (200, 3)).astype(np.float32), rng.random((200, 5)) < 0.6
    masks[np.arange(200)[:, None], rng.integers([0, 2], [2, 5], (200, 2))] = True
    actions, _ = onnxruntime.InferenceSession(offbeat.export(run)).run(None, {"obs": obs, "mask": masks})
    np.testing.assert_array_equal(actions, offbeat.load(run).act_batch(obs, mask=masks)[0])
    assert len(np.unique(actions, axis=0)) == 6


@pytest.mark.parametrize("settings", [{}, {"memory": "gru"}])
def test_a_clone_acts_the_same(settings):
    obs = np.random.default_rng(0).normal(size=(200, 3))
    assert_acts_alike(offbeat.clone({"obs": obs, "action": 50 + obs[:, :2]}, steps=20, progress=False, **settings))


@pytest.mark.parametrize("kind", ["discrete", "trees", "masks", "encoder"])
def test_a_clone_of_a_recording_acts_the_same(kind):
    env, settings = KINDS[kind]
    encoder = settings.get("encoder")
    teacher = offbeat.train(env, steps=32, actor_gain=2.0, learning_rate=0.0, **SMALL, **settings)
    demos = offbeat.record(offbeat.load(teacher, encoder=encoder), env=env, episodes=12, out="demos.npz")
    assert_acts_alike(offbeat.clone(demos, env=env, steps=20, eval_episodes=0, progress=False, **settings), encoder)


def test_an_encoder_that_fixes_the_batch_is_refused():
    class Counting(torch.nn.Module):
        def forward(self, obs):
            return obs.view(len(obs), -1)

    run = offbeat.train("CartPole-v1", encoder=Counting, steps=32, **SMALL)
    with pytest.raises(offbeat.InputError, match="fixes the batch size"):
        offbeat.export(run, encoder=Counting)


def test_the_command_tells_the_inputs_and_keeps_this_machine_out(run, cli):
    result_json = json.loads(cli("export", run, "--json").out)
    assert result_json["inputs"] == {"obs": "float32 (n, 4)"}
    assert result_json["outputs"] == {"action": "int64 (n)", "valid": "bool (n)"}
    assert str(ROOT).encode() not in (run / "policy.onnx").read_bytes()
    result = cli("export", run, "--out", run / "policy.safetensors")
    assert result.status == 2 and "must end in .onnx" in result.err


def test_a_row_that_act_would_refuse_is_flagged():
    fields = {"gear": spaces.Discrete(7, start=1), "speed": spaces.Box(-1, 1, (2,))}
    run = offbeat.train(
        partial(Spaces, spaces.Dict(fields | {"action_mask": spaces.Box(1, 1, (2,))})), steps=32, **SMALL
    )
    rows = [
        (7, [0, 1e30], [1, 0], True),
        (8, [0, 0], [1, 1], False),
        (0, [0, 0], [1, 1], False),
        (1, [np.nan, 0], [1, 1], False),
        (1, [0, -np.inf], [1, 1], False),
        (1, [0, 0], [0, 0], False),
    ]
    gears, speeds, masks, expected = zip(*rows, strict=True)
    given = {"obs.gear": np.int64(gears), "obs.speed": np.float32(speeds), "obs.action_mask": np.float32(masks)}
    (valid,) = onnxruntime.InferenceSession(offbeat.export(run)).run(["valid"], given)
    assert valid.dtype == bool and tuple(valid) == expected


def test_a_file_that_the_user_did_not_name_is_replaced_only_if_it_is_an_export(run):
    assert offbeat.export(run) == offbeat.export(run)
    (run / "policy.onnx").write_text("my own")
    with pytest.raises(offbeat.InputError, match="offbeat did not write it"):
        offbeat.export(run)
    assert (run / "policy.onnx").read_text() == "my own"
