"""Deep Q-learning (Mnih et al., 2015), with double Q-learning and a duelling network."""
