from .disagreement import Disagreement as Disagreement
from .latent import CategoricalLatent as CategoricalLatent
