"""Environments: making them, flattening their spaces, and stepping them through one vectorised interface."""
