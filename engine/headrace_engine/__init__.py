"""The engine: it executes documents durably, from their control flow to their streams.

It has five floors. Each imports only the floors below it.

- `runtime/` schedules runs, parks those that only wait, and changes their documents.
- `streaming/` executes pipelines: it plans batches, runs their operators, and commits each batch.
- `workflow/` executes control flow: activities, exception handlers, sagas and checkpoints.
- `log/` holds the streams, in the store and in segment files.
- `storage/` is the journal with its group commit, the stores, and the stored format.

Beside them, `rows/` has the helpers for Arrow and DuckDB, `stages.py` is the interface that a stage
implements, `tasks.py` has task groups and halting, and `engine.py` holds what all runs share. Start
reading at `workflow/__init__.py`, which follows one call from end to end.
"""
