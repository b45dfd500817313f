"""Self-contained HTML pages with charts, and plain tables. Whatever text they are given stays text."""
