"""State by key, as Arrow tables, that may be larger than memory."""
