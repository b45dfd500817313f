"""The actor that samplers run for SAC and DQN."""

import numpy as np

from offbeat.envs.layout import Leaves
from offbeat.errors import RunError
from offbeat.policies import squashed_gaussian
from offbeat.policies.policy import mlp_outputs, network_inputs
from offbeat.policies.preprocessing import RunningMeanStd
from offbeat.policies.spec import PolicySpec
from offbeat.storage import Tensors


class ExploringActor:
    """Has `CompiledActor`'s methods, in NumPy, whose cost is small beside an update for every transition.

    It leaves `logp` at 0, since noise that is held for several steps has no density of its own at each.
    """

    def __init__(self, spec: PolicySpec, n_envs: int, device: str = "cpu") -> None:
        self._spec = spec
        self.memory = np.zeros((n_envs, 0), np.float32)
        self._weights: Tensors = {}
        self._normaliser: RunningMeanStd | None = None
        self._trunk = None
        if spec.has_trunk:
            from offbeat.policies.trunk import Embedder

            self._trunk = Embedder(spec, device=device)

    def load(self, weights: Tensors, normaliser: RunningMeanStd | None) -> None:
        """Act with these weights and this normaliser from now on."""
        # BLAS's sums depend on the order in memory, which differs between engines and after a checkpoint.
        self._weights = {name: np.asarray(values, order="C") for name, values in weights.items()}
        self._normaliser = normaliser
        if self._trunk is not None:
            self._trunk.load(weights)

    def sample(
        self, obs: Leaves, masks: np.ndarray, noise: np.ndarray, actions: np.ndarray, logp: np.ndarray, t: int
    ) -> bool:
        """Write `actions[t]` for the preprocessed `obs`, using `noise[t]`. False if `obs` is invalid."""
        spec, vectors = self._spec, self._spec.preprocessor.vectors
        if vectors.first_invalid(obs[: len(vectors.leaves)]):
            return False
        inputs = network_inputs(spec, self._normaliser, obs)
        embedding = inputs.features if self._trunk is None else self._trunk(inputs)
        if self._trunk is not None and not np.isfinite(embedding).all():
            raise RunError("The encoder gave a value that is not finite, for an observation that was.")

        # A product for each row, so that the result does not depend on how environments are divided among workers.
        outputs = mlp_outputs(spec, self._weights, "actor", embedding[:, None])[:, 0]
        if spec.head == "squashed_gaussian":
            actions[t] = squashed_gaussian.sample(outputs, noise[t])
        else:
            heads = spec.q_heads
            legal = heads.legal_columns(masks) if len(masks) else None
            actions[t] = heads.to_raw(heads.select(outputs, legal, noise[t]))
        return True
