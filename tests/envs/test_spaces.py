"""Nested spaces: their JSON form, their flat layout, and the mapping of network outputs to actions."""

import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from offbeat import InputError
from offbeat.envs.layout import make_layout
from offbeat.envs.spaces import space_from_json, space_to_json
from offbeat.policies import distributions
from offbeat.policies.actions import ActionMap
from offbeat.policies.preprocessing import encode_features

shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
bounds = st.sampled_from([(-1, 1), (0.1, 0.3), (-np.inf, np.inf), (2, np.inf), (-np.inf, -5), (4, 4), (-3e38, 3e38)])
leaves = st.one_of(
    st.builds(lambda pair, shape, dtype: spaces.Box(*pair, shape, dtype), bounds, shapes, st.sampled_from("fd")),
    st.builds(lambda shape, dtype: spaces.Box(3, 9, shape, dtype), shapes, st.sampled_from(["uint8", "int64"])),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-3, 3)),
    st.just(spaces.MultiDiscrete([[2, 3], [1, 4]], start=[[0, -1], [7, 2]])),
    st.sampled_from([3, (2, 2)]).map(spaces.MultiBinary),
)


def branches(children):
    groups = st.lists(children, min_size=1, max_size=3)
    return groups.map(spaces.Tuple) | groups.map(lambda group: spaces.Dict(list(zip("zab", group, strict=False))))


trees = leaves | branches(leaves | branches(leaves))


@given(trees)
def test_spaces_survive_strict_json(space):
    restored = space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False)))
    assert restored == space
    assert make_layout(restored, "action").signature == make_layout(space, "action").signature


@given(trees, st.integers(0, 100))
def test_any_output_becomes_a_legal_action(space, seed):
    layout, rng = make_layout(space, "action"), np.random.default_rng(seed)
    outputs = rng.normal(0, 50, (4, layout.width)).astype(np.float32)
    raw = distributions.select_actions(layout, outputs, np.zeros(layout.n_continuous), None, rng)
    assert all(space.contains(action) for action in layout.unbatch(ActionMap(layout).to_env(raw)))


@given(trees)
def test_features_hold_the_same_values_as_gymnasiums_flatten(space):
    space.seed(0)
    layout, value = make_layout(space, "observation"), space.sample()
    encoded = encode_features(layout, None, *layout.flatten(layout.split_checked(value, batched=False)))[0]
    reference = spaces.flatten(space, value).astype(np.float32)
    # offbeat puts continuous columns first, and spends two columns on each bit.
    zero_bits = sum(
        np.size(values) - np.sum(values)
        for leaf, values in zip(layout.leaves, layout.split(value), strict=True)
        if isinstance(leaf.space, spaces.MultiBinary)
    )
    assert sorted(encoded[encoded != 0]) == sorted([*reference[reference != 0], *[1] * zero_bits])


def test_start_offsets_apply_to_observations_and_actions():
    space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 2], start=[5, 10])])
    layout = make_layout(space, "action")
    batch = layout.split_checked((1, [5, 11]), batched=False)
    assert encode_features(layout, None, *layout.flatten(batch)).tolist() == [[0, 0, 1, 1, 0, 0, 1]]
    (action,) = layout.unbatch(ActionMap(layout).to_env(np.float32([[0, 1, 0]])))
    assert np.hstack(action).tolist() == [-1, 6, 10]


def test_only_finite_bounds_rescale_an_action():
    space = spaces.Box(np.float32([10, -np.inf, 0, -3e38]), np.float32([20, np.inf, np.inf, 3e38]))
    action_map = ActionMap(make_layout(space, "action"))
    (actions,) = action_map.to_env(np.float32([[0.5] * 4, [-3] * 4]))
    assert actions.tolist() == [[17.5, 0.5, 0.5, 0.5], [10, -3, 0, -3]]
    assert action_map.to_raw([actions[:1]]).tolist() == [[0.5] * 4]


@pytest.mark.parametrize(
    ("space", "role", "message"),
    [
        (
            spaces.Dict(path=spaces.Sequence(spaces.Discrete(2))),
            "observation",
            r"observation\['path'\] is Sequence",
        ),
        (spaces.Text(5), "observation", "holds no numbers"),
        (spaces.Tuple([spaces.Text(5)]), "action", r"action\[0\] is Text"),
    ],
)
def test_unusable_spaces_are_named(space, role, message):
    with pytest.raises(InputError, match=message):
        make_layout(space, role)
