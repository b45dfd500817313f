"""The public functions, one for each command. None of them knows how a method learns."""
