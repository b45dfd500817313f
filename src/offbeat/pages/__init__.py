"""Self-contained HTML pages with charts, and tables for a terminal. Any text that they are given is escaped."""
