"""The built-in stages that compute: shaping, windows, and matching rows by key."""
