from .trl import audit_trl as audit_trl
from .verl import audit_verl as audit_verl
