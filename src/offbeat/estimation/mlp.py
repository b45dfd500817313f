"""An MLP with Adam and a target network, on SAC's and DQN's kernels, for losses whose gradients are given in NumPy."""

import itertools

import numpy as np

from offbeat.offpolicy.flat_buffers import parameter_buffers, scratch_buffers
from offbeat.offpolicy.kernels import ACTIVATIONS, DELTAS, SOURCE_DIGEST, TARGET, WEIGHTS, adam_step, backward, forward
from offbeat.policies.compiled import named_views
from offbeat.policies.kernels import ZERO, kernel

BATCH_SIZE = 256


class MLP:
    """Its hidden layers have layer normalisation and ReLU, and its outputs begin at 0."""

    def __init__(self, sizes: tuple[int, ...], rng: np.random.Generator) -> None:
        shapes: dict[str, tuple[int, ...]] = {}
        for layer, (n_inputs, n_outputs) in enumerate(itertools.pairwise(sizes)):
            shapes |= {f"{layer}.weight": (n_outputs, n_inputs), f"{layer}.bias": (n_outputs,)}
        self._sizes, self._steps = np.array(sizes), 0
        self.state = parameter_buffers(shapes, 4)
        self._grads, self._scratch = parameter_buffers(shapes), scratch_buffers(sizes, BATCH_SIZE)

        views = named_views(self.state[WEIGHTS], shapes)
        for layer, n_inputs in enumerate(sizes[:-2]):
            views[f"{layer}.weight"][...] = rng.uniform(-1, 1, shapes[f"{layer}.weight"]) / np.sqrt(n_inputs)
        # Without a large bias, layer normalisation would hide the size of the inputs.
        views["0.bias"][...] = rng.uniform(-0.5, 0.5, sizes[1])
        self.state[TARGET] = self.state[WEIGHTS]
        self.output_bias = views[f"{len(sizes) - 2}.bias"]

    def forward(self, inputs: np.ndarray, *, uses_target: bool = False) -> np.ndarray:
        """The outputs for up to `BATCH_SIZE` inputs, as a view that the next pass overwrites."""
        self._layer(ACTIVATIONS, 0, len(inputs))[...] = inputs
        _forward(self.state[TARGET if uses_target else WEIGHTS], self._sizes, self._scratch, len(inputs))
        return self._layer(ACTIVATIONS, -1, len(inputs))

    def step(self, output_grads: np.ndarray, learning_rate: float, tau: float) -> None:
        """Take a step down the gradient of the mean loss, given each example's in the outputs of the last `forward`."""
        count, self._steps = len(output_grads), self._steps + 1
        self._layer(DELTAS, -1, count)[...] = output_grads / count
        _step(self.state, self._sizes, self._scratch, count, self._grads, self._steps, learning_rate, tau)

    def predict(self, inputs: np.ndarray, *, uses_target: bool = False) -> np.ndarray:
        """The outputs for any number of inputs."""
        outputs = np.empty((len(inputs), self._sizes[-1]), np.float32)
        for start in range(0, len(inputs), BATCH_SIZE):
            outputs[start : start + BATCH_SIZE] = self.forward(
                inputs[start : start + BATCH_SIZE], uses_target=uses_target
            )
        return outputs

    def _layer(self, row: int, layer: int, count: int) -> np.ndarray:
        start = count * self._sizes[:layer].sum()
        return self._scratch[row, start : start + count * self._sizes[layer]].reshape(count, -1)


@kernel
def _forward(
    params: np.ndarray, sizes: np.ndarray, scratch: np.ndarray, count: int, _cache_key: int = SOURCE_DIGEST
) -> None:
    forward(params, sizes, scratch, count)


@kernel
def _step(
    state: np.ndarray,
    sizes: np.ndarray,
    scratch: np.ndarray,
    count: int,
    grads: np.ndarray,
    step: int,
    learning_rate: float,
    tau: float,
    _cache_key: int = SOURCE_DIGEST,
) -> None:
    backward(state[WEIGHTS], sizes, scratch, count, grads)
    adam_step(state, ZERO, grads, step, learning_rate, tau)
