"""The declarations of the elements, by concept."""
