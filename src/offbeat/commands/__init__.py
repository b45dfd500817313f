"""What works on any run, whichever method made it."""
