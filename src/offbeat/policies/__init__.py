"""Control policies: their architecture and file, and their NumPy, Numba, torch and ONNX implementations."""
