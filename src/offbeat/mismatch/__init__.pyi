from .calculator import bias as bias
from .weights import MODES as MODES
from .weights import importance_weights as importance_weights
from .weights import pg_estimate as pg_estimate
