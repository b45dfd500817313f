"""Control policies: their spec, file and NumPy actor, and apart from them the compiled and torch forms."""
