"""The `cpu` preset's engine: Dreamer's layers in Numba kernels, with hand-derived gradients, behind autograd."""
