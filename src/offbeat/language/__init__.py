"""Causal language models as policies: loading, chat templates, sampling, scoring, and inference servers."""
