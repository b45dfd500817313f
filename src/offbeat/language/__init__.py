"""Causal language models as policies: loading, chat templates, generation, log-probabilities and inference servers."""
