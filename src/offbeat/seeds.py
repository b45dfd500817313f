"""One seed drives every stream of random numbers.

A stream is a pure function of the run's seed, its purpose and a counter such as the update's number.
Restoring the counters therefore restores the generators, and no stream depends on who else drew first.
"""

import contextlib
import enum
import random
from collections.abc import Iterator

import numpy as np


class Stream(enum.IntEnum):
    """What random numbers are for. Stored runs depend on these values, so they never change."""

    WEIGHTS = 0
    ACTIONS = 1
    MINIBATCHES = 2
    TRAINING_ENVS = 3
    SELECTION_ENVS = 4
    EVALUATION_ENVS = 5
    RECORDING_ENVS = 6
    SPLIT = 7
    DEMONSTRATIONS = 8
    IMAGINATION = 9
    FINAL_EVALUATION_ENVS = 10
    COST_ENVS = 11
    SWEEP = 12
    ENSEMBLE = 13
    ESTIMATION = 14
    RESAMPLING = 15


def generator(seed: int, stream: Stream, counter: int = 0) -> np.random.Generator:
    """An independent generator for each run's seed, purpose and counter."""
    return np.random.default_rng([stream, counter, seed])


def env_seed(seed: int, stream: Stream, counter: int = 0) -> int:
    """The first environment's seed. The others count up from it, and all fit in an int32."""
    return int(generator(seed, stream, counter).integers(2**30))


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed `random` and `numpy.random`, which many simulators draw from, and put them back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
