"""Off-policy evaluation: a policy's return, estimated from the logs of another."""
