"""Reinforcement learning that is fast on a plain CPU: PPO, behaviour cloning, DreamerV3 and GRPO. See docs/api.md."""

import lazy_loader

from offbeat.host import shorten_thread_spinning

shorten_thread_spinning()

# The public names are in __init__.pyi. Each loads on first use, so a program imports only what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
