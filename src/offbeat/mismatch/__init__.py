"""The gap between the policy that sampled and the one being trained: arrays in, arrays out.

mu is the sampler's law and pi the trainer's. For one token, the log-ratio is logp_train - logp_sampler,
and the raw weight w is its exponential, pi / mu.
"""

from typing import TYPE_CHECKING

from offbeat.lazy import lazy_names

if TYPE_CHECKING:
    from offbeat.mismatch.calculator import bias
    from offbeat.mismatch.weights import MODES, importance_weights, pg_estimate
else:
    __getattr__, __dir__ = lazy_names(
        __name__, MODES="weights", bias="calculator", importance_weights="weights", pg_estimate="weights"
    )

__all__ = ["MODES", "bias", "importance_weights", "pg_estimate"]
