"""Demonstrations: `reading.read_demonstrations` takes every format to checked, split and weighted rows."""
