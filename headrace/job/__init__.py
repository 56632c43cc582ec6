"""`headrace run`: the whole system in one process, for one document."""
