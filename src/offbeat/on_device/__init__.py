"""Training on a simulator that computes in torch or JAX, with all the data on its device. PPO and SAC share it."""
