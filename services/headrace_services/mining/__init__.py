"""`<mine>`: a model for each key, which answers for a row and then learns from it."""
