"""Self-contained HTML pages with charts. They hold no script, and every text is escaped."""
