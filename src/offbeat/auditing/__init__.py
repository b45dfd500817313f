"""Reads dumps of log-probabilities, diagnoses the mismatch between sampler and trainer, and reports it."""
