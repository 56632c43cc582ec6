"""What ships with Headrace on top of the engine.

- `formats/` reads and writes JSON, CSV and Parquet, and `ingest/` commits what it reads to a stream.
- `connectors/` has the sources, the sinks and the lookup tables.
- `stages/` and `mining/` have the built-in stages that compute.
- `alerting/` raises and delivers alerts.
- `warehouse/` answers queries over streams.
- `diagnosis/` finds the root cause of a failure.
"""
