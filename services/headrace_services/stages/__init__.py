"""The built-in stages that compute: shaping, windows, and matching rows by key.

A stateful stage has two halves. Its declaration (in `element.py` or `elements.py`) is the XML
element. It imports no Arrow, so that `headrace check` starts quickly. Its machine takes the
batches. The declaration imports the machine only when a pipeline starts, and passes it plain
values, so a machine never imports its declaration.

The names of the columns that a machine puts in a state table are part of the stored format.
"""
