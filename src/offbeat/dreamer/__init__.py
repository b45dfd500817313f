"""DreamerV3 (Hafner et al., 2023), with Plan2Explore's disagreement (Sekar et al., 2020)."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
