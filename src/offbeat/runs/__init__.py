"""A run is a folder: its files, their formats, and the settings that every run has."""
