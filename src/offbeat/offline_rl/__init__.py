"""Offline RL: SAC's or DQN's learner, regularised towards a clone of the logger."""
