"""Running policies in environments: rollouts for training, here, in workers or on Ray, and episodes for evaluation."""
