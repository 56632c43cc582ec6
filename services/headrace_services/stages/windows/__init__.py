"""Tumbling windows, with revisions."""
