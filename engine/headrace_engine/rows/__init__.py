"""Rows as Arrow tables. Everything here imports Arrow, and runs on worker threads."""
