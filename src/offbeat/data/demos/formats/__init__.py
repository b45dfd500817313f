"""Other programs' file formats and layouts. Each reader turns its own into blocks with a row for each step."""
