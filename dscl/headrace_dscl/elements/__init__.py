"""The declarations of the built-in elements. `declare.py` explains how to read them."""
