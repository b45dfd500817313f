"""Soft actor-critic (Haarnoja et al., 2018), with distributional critics."""
