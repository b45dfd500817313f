"""What SAC and DQN share: the replay buffer, hindsight relabelling, the training loop and the parts of engines."""
