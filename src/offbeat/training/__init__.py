"""What every method trains under: starting and resuming runs, and the runner that drives a trainer."""
