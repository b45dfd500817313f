"""Who acts: this process or worker processes. Both hand over the same rollout record."""
