"""An estimate leaves out the episodes that an offline run learned from, wherever they stand, and no others."""

import numpy as np
import pytest

import offbeat
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.logs import as_logs
from offbeat.data.demos.reading import read_data
from offbeat.errors import Notice
from offbeat.offline_rl.holdout import episodes_learned_from, training_hashes

pytestmark = pytest.mark.filterwarnings("ignore::offbeat.errors.Notice")


def random_episodes(count, length, seed, *, is_tabular=False):
    """(count, length) arrays. Every episode begins with the same row."""
    rng = np.random.default_rng(seed)
    x = rng.integers(3, size=(count, length)) if is_tabular else rng.normal(size=(count, length))
    columns = {"x": x, "action": rng.integers(2, size=x.shape), "reward": rng.integers(2, size=x.shape)}
    for column in columns.values():
        column[:, : length > 1] = 0
    return columns


def as_table(*parts):
    """Each part is some episodes, and which of them to take."""
    columns = {name: np.concatenate([episodes[name][rows] for episodes, rows in parts]) for name in parts[0][0]}
    count, length = columns["x"].shape
    ends = np.arange(count * length) % length == length - 1
    return {name: column.ravel() for name, column in columns.items()} | {"terminated": ends}


def logs_of(*parts):
    config = DemoConfig(validation=0)
    return as_logs(read_data(as_table(*parts), config, reads_outcomes=True), config, None)


@pytest.mark.parametrize(("length", "is_tabular"), [(1, False), (30, False), (60, True)])
def test_a_shuffled_subset_is_told_from_new_episodes(length, is_tabular):
    old, new = (random_episodes(200, length, seed, is_tabular=is_tabular) for seed in range(2))
    logs = logs_of((old, slice(None)))
    known = training_hashes(logs, np.flatnonzero(logs.episode % 4 > 0))
    subset = np.random.default_rng(0).permutation(200)[:70]
    found = episodes_learned_from(logs_of((new, slice(50)), (old, subset)), *known)
    assert found.tolist() == [False] * 50 + (subset % 4 > 0).tolist()


def test_new_rows_of_a_tabular_bandit_are_not_taken_for_the_old_ones_that_they_equal():
    old, new = (logs_of((random_episodes(3000, 1, seed, is_tabular=True), slice(None))) for seed in range(2))
    train = np.flatnonzero(old.episode % 4 > 0)
    known = training_hashes(old, train)
    is_found = episodes_learned_from(old, *known)
    assert is_found[train].all() and is_found.sum() <= len(train) + 3 and episodes_learned_from(new, *known).sum() <= 6


def test_an_estimate_is_from_the_new_episodes_alone():
    old, new = (random_episodes(300, 1, seed) for seed in range(2))
    new["reward"] += 10
    run = offbeat.offline(as_table((old, slice(None))), steps=2, validation=0, progress=False)
    with pytest.warns(Notice, match="from the other 100 episodes"):
        estimate = offbeat.estimate(run, as_table((new, slice(100)), (old, slice(250, 50, -1))))
    assert estimate.logged_value == pytest.approx(new["reward"][:100].mean())
