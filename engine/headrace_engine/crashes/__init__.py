"""Keeps one piece of work from ending the server, at this start or at every start.

*Work* is anything that a start does again: a batch, a call, a run, loading a run or a table, a source,
a sink, a stream's compaction, or a background task.

| Module | Job |
| --- | --- |
| `work.py` | How work is named, so that the next process knows it again |
| `suspects.py` | The rules by which deaths of the process count against work |
| `record.py` | The evidence that one process leaves for the next |
| `guard.py` | Holds suspects back, tries them, and isolates the guilty |
| `background.py` | Starts a background task again when it raises |
"""
