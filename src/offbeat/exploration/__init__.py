"""What Dreamer, SAC and DQN share of exploring: the ensemble over states, and the bonus for its disagreement."""
