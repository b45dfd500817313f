"""Searching the settings of `train`."""
