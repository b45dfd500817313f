"""Group relative policy optimisation (Shao et al., 2024) of a causal language model: `offbeat tune`."""
