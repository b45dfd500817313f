"""Importance weights and diagnostics for the mismatch between the policy that sampled and the one being trained.

mu is the sampler's distribution and pi the trainer's. For one token, the log-ratio is logp_train - logp_sampler, the
raw importance weight is w = exp(log-ratio) = pi / mu, and the gap is |log w|.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
