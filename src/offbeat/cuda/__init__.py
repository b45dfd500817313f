"""Keeping a GPU busy: CUDA graphs, TF32 and transfers through pinned memory. On a CPU each does nothing."""
