"""Queries and cubes over everything that has arrived. They run in worker processes."""
