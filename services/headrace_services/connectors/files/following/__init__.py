"""The parts of the file source, which identify files through rotation and read what is new.

A log is a path that a program writes to. Its generations are the files that have had that path, and
a rotation is a generation that has been renamed, copied or compressed. A file's offset
(`offsets.py`) holds its read position and a fingerprint of the bytes that were read.

Start with `tracker.py`, which scans. It lists folders with `listing.py` and `names.py`, and makes a
`plan.py` for each log whose files have changed. `reading.py` then reads each file from its offset.
"""
