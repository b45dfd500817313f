"""Log-probability dumps in, a verdict and its report out."""
