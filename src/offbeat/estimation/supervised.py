"""Fits an MLP to fixed targets, with early stopping."""

from collections.abc import Callable

import numpy as np

from offbeat.estimation.mlp import BATCH_SIZE, MLP
from offbeat.offpolicy.kernels import TARGET, WEIGHTS

_LEARNING_RATE = 2e-3
_MAX_VALIDATIONS, _MAX_HALVINGS, _PATIENCE = 100, 5, 3
_MIN_INTERVAL, _MAX_INTERVAL = 10, 150
_MAX_VALIDATION_ROWS = 4096

Loss = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From the outputs for some rows, and those rows, to each one's loss and its gradient in the outputs."""


def fit(
    mlp: MLP, inputs: Callable[[np.ndarray], np.ndarray], loss: Loss, rows: np.ndarray, rng: np.random.Generator
) -> None:
    """Train on most `rows`. Whenever the loss on the rest stalls, go back to its best and halve the learning rate.

    What is validated and kept is a moving average of the weights, whose outputs have far less of the steps' noise.
    """
    rows = rng.permutation(rows)
    n_validation = max(1, min(_MAX_VALIDATION_ROWS, len(rows) // 5))
    validation, train = rows[:n_validation], rows[min(n_validation, len(rows) - 1) :]
    validation_inputs = inputs(validation)
    interval = int(np.clip(len(train) // BATCH_SIZE, _MIN_INTERVAL, _MAX_INTERVAL))

    best_loss, best_state = np.inf, mlp.state.copy()
    halvings = stalls = 0
    for _ in range(_MAX_VALIDATIONS):
        for batch in rng.choice(train, (interval, BATCH_SIZE)):
            mlp.step(loss(mlp.forward(inputs(batch)), batch)[1], _LEARNING_RATE / 2**halvings, tau=2 / interval)
        validation_loss, stalls = (
            loss(mlp.predict(validation_inputs, uses_target=True), validation)[0].mean(),
            stalls + 1,
        )
        if validation_loss < best_loss:
            best_loss, best_state, stalls = validation_loss, mlp.state.copy(), 0
        elif stalls == _PATIENCE:
            mlp.state[...], halvings, stalls = best_state, halvings + 1, 0
            if halvings == _MAX_HALVINGS:
                break
    mlp.state[...] = best_state
    mlp.state[WEIGHTS] = mlp.state[TARGET]
