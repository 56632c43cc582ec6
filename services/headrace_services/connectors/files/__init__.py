"""The file source, which tails files through rotation, and the file sink."""
