"""A log that is cut into files in mid-episode reads like the whole, and separate logs stay apart."""

from pathlib import Path

import numpy as np
import pytest

from offbeat import InputError
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.reading import read_data

pytestmark = pytest.mark.filterwarnings("ignore::offbeat.errors.Notice")


def log_lines(lengths, *, has_steps, seed=0, label="{}", ends=True):
    rng = np.random.default_rng(seed)
    return [
        f"{label.format(episode)},{rng.normal():.4f},{rng.choice(['dry', 'wet', 'icy'])},{rng.integers(2)},"
        f"{rng.normal():.4f},{int(ends and step == length - 1)}" + (f",{step}" if has_steps else "")
        for episode, length in enumerate(lengths)
        for step in range(length)
    ]


def read(*parts):
    files = [Path(f"part-{index}.csv") for index in range(len(parts))]
    for file, lines in zip(files, parts, strict=True):
        header = "episode,x,road,action,reward,terminated" + ",step" * (lines[0].count(",") == 6)
        file.write_text("\n".join([header, *lines]))
    return read_data(files, DemoConfig(validation=0), reads_outcomes=True).dataset


def episodes(dataset):
    """Each episode's rows as text, whatever the episodes' order."""
    columns = (*dataset.obs, *dataset.actions, dataset.outcomes.rewards, dataset.outcomes.continues)
    rows = [repr([column[row].tolist() for column in columns]) for row in dataset.order]
    starts = np.flatnonzero(np.diff(dataset.episode[dataset.order])) + 1
    return sorted(map(tuple, np.split(rows, starts)))


@pytest.mark.parametrize(("has_steps", "order"), [(True, (0, 1, 2, 3)), (True, (2, 0, 3, 1)), (False, (0, 1, 2, 3))])
def test_episodes_go_on_in_the_next_file(has_steps, order):
    lines = log_lines([20, 25, 70, 15, 30], has_steps=has_steps)
    parts = [lines[:30], lines[30:60], lines[60:90], lines[90:]]
    assert episodes(read(*(parts[index] for index in order))) == episodes(read(lines))


def test_interleaved_episodes_go_on_in_the_next_file():
    first, second = (log_lines([40], has_steps=True, seed=seed, label=f"env-{seed}") for seed in range(2))
    lines = [line for pair in zip(first, second, strict=True) for line in pair]
    assert episodes(read(lines[:31], lines[31:])) == episodes(read(lines))


@pytest.mark.parametrize("has_steps", [True, False])
@pytest.mark.parametrize("lengths", [[30], [10, 20]])
def test_files_that_number_their_episodes_afresh_stay_apart(has_steps, lengths):
    dataset = read(*(log_lines(lengths, has_steps=has_steps, seed=seed, ends=False) for seed in range(3)))
    assert np.bincount(dataset.episode).tolist() == 3 * lengths


def test_a_bad_row_is_still_found_in_its_own_file():
    lines = [line + ",1" for line in log_lines([20, 25], has_steps=False)]
    lines[-1] = lines[-1][:-1] + "-1"
    for name, part in (("a.csv", lines[:30]), ("b.csv", lines[30:])):
        Path(name).write_text("\n".join(["episode,x,road,action,reward,terminated,weight", *part]))
    with pytest.raises(InputError, match=r"b\.csv, line 16: column 'weight'"):
        read_data(["a.csv", "b.csv"], DemoConfig())
