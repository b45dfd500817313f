"""Importing this calls `audit_verl`. verl does so in each of its processes, if VERL_USE_EXTERNAL_MODULES names it."""

from offbeat.integrations.verl import audit_verl

audit_verl()
