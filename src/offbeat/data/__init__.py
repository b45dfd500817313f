"""Users' data files. `tables.read_blocks` is the one reader; nothing here unpickles."""
