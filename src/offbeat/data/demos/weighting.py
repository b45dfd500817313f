"""Weights for rows, and the choice of rows to validate on. Every array has an entry for each row."""

import numpy as np

# Half a standard deviation of return counts e^3 = 20 times, so that many poor episodes cannot outvote a few good
# ones. The best fifth count alike, since among them a lower return mostly means a harder start.
RETURN_SHARPNESS, RETURN_CEILING = 6.0, 0.8
BLOCKS = 20


def balanced(episode: np.ndarray, level: np.ndarray) -> np.ndarray:
    """A level's share goes by the root of its episodes, which split it evenly, as their rows do. The mean is 1."""
    runs = episode.astype(np.int64) * (level.max() + 1) + level  # an episode may pass through several levels
    _, firsts, episode, rows = np.unique(runs, return_index=True, return_inverse=True, return_counts=True)
    episodes = np.bincount(level[firsts])
    shares = np.sqrt(episodes) / np.sqrt(episodes).sum()
    return len(level) * shares[level] / (episodes[level] * rows[episode])


def by_return(episode: np.ndarray, level: np.ndarray, returns: np.ndarray) -> np.ndarray:
    """At most 1. Episodes are compared within their level, since levels differ in what can be won."""
    _, firsts, episode = np.unique(episode, return_index=True, return_inverse=True)
    weights = np.ones(len(firsts))
    for own in _groups(level[firsts]):
        values = returns[firsts[own]]
        if values.std() > 1e-9 * np.abs(values).max():
            shortfall = (values - np.quantile(values, RETURN_CEILING, method="higher")) / values.std()
            weights[own] = np.exp(RETURN_SHARPNESS * shortfall.clip(None, 0))
    return weights[episode]


def held_out(
    episode: np.ndarray, level: np.ndarray, weights: np.ndarray, share: float, rng: np.random.Generator
) -> np.ndarray | None:
    """Whole episodes, spread evenly over levels and weights. None if none can stand in for the rest."""
    _, firsts, episode, rows = np.unique(episode, return_index=True, return_inverse=True, return_counts=True)
    mass, level = np.bincount(episode, weights), level[firsts]
    is_spare = np.bincount(level)[level] > 1  # a level's only episode is needed for training
    is_spare[mass.argmax()] = False  # and so is the one that counts most
    order = np.lexsort((rng.random(len(rows)), (mass / rows).round(9), level))
    order = order[is_spare[order]]
    least = share * mass.sum() / 4
    if not len(order) or mass[order].sum() < least:
        return None
    count = min(len(order), max(1, round(share * len(rows))))
    chosen = np.zeros(len(rows), bool)
    chosen[order[((np.arange(count) + rng.random()) * len(order) / count).astype(int)]] = True
    # Episodes that hardly count would stop the training before it had learned from those that do.
    while mass[chosen].sum() < least and (is_spare & ~chosen).any():
        chosen[np.where(is_spare & ~chosen, mass, -1).argmax()] = True
    return chosen[episode]


def blocks(rows: int) -> np.ndarray:
    """Contiguous stretches to stand in for episodes. Neighbouring rows are too alike to be split at random."""
    return np.arange(rows) * min(BLOCKS, rows) // rows


def _groups(keys: np.ndarray) -> list[np.ndarray]:
    order = keys.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
