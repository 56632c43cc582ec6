"""From streams to files."""
