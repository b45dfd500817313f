"""The run folder and what goes into it: checkpoints, metrics, progress and the report."""
