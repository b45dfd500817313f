from .disagreement import Disagreement as Disagreement
from .layers import CategoricalLatent as CategoricalLatent
