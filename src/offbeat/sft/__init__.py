"""Supervised fine-tuning of a causal language model: `offbeat clone --model`."""
