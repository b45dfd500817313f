"""The gap between the policy that sampled and the one being trained: arrays in, arrays out.

mu is the sampler's law and pi the trainer's. For one token, the log-ratio is logp_train - logp_sampler,
and the raw weight w is its exponential, pi / mu.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
