"""Demonstrations: `reading.read_demonstrations` turns any format into a checked, split and weighted dataset."""
