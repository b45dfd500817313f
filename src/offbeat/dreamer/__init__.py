"""DreamerV3 (Hafner et al., 2023), with Plan2Explore's disagreement (Sekar et al., 2020)."""

from typing import TYPE_CHECKING

from offbeat.lazy import lazy_names

if TYPE_CHECKING:
    from offbeat.dreamer.disagreement import Disagreement
    from offbeat.dreamer.latent import CategoricalLatent
else:
    __getattr__, __dir__ = lazy_names(__name__, CategoricalLatent="latent", Disagreement="disagreement")

__all__ = ["CategoricalLatent", "Disagreement"]
