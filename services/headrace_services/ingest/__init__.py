"""How events enter a stream, from a file or from a published body."""
