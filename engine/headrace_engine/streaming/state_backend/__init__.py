"""The state backend: rows that a stateful stage keeps by key, and that may be larger than memory.

A stage's `State` maps text to bytes. `state_table.py` builds a table of Arrow rows on top of that,
which is read and written a batch at a time. `revisions.py` uses such a table to remember the rows
that may be revised, and `key_aliases.py` to find the state that format 1 has stored for a key.
`key_migration.py` unites that state where it is under several spellings, or `key_merits.py` picks one.
"""
