from .advantages import gae as gae
from .advantages import vtrace as vtrace
