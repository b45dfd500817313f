"""One line that makes another library's trainer record its log-probabilities, and audit them as it goes."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
