"""Binds the logical name of a service to a live endpoint, and makes the call."""
