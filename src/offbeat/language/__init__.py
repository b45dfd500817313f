"""Token policies: sampling, scoring, tuning, cloning, and probing inference servers."""
