"""The engine's top floor: which runs execute, and what their documents have declared.

- `scheduler.py` supervises runs, `repository.py` creates and loads them, and `parking.py` keeps
  those that only wait on disk.
- `catalog.py` owns the declarations of streams, which `declarations.py` takes from a document.
- `change.py` gives a run a new document, unless `conflicts.py` finds that state would be lost.
  `succession.py` checks the same for the state that later runs inherit.
- `pipeline_runs.py` indexes the unfinished runs that have pipelines, and `pipeline_offsets.py`
  reports their offsets to the registry of consumers.
- `stream_ends.py` ends the streams of a run whose inputs are bounded.

`headrace/runtime.py` assembles these with the services, which the engine cannot import.
"""
