"""Reading users' data files. `tables.read_blocks` reads every table format, and nothing is ever unpickled."""
