"""Sources and sinks, which connect streams to files, Kafka, MQTT, NATS and PostgreSQL.

The terms are those of Kafka Connect. A connector is an external system that the operator has
declared in headrace.toml (`kinds.py`). A binding makes a connector the source or the sink of one
stream (`bindings.py`). The `ConnectorManager`
(`manager.py`) runs one task for each binding, and restarts the task with backoff whenever it
raises. A task reaches Headrace only through the context that it is given (`source_context.py`,
`sink_context.py`).

To add a source:

1. Write `SYSTEM/source.py` with `async def source(context: SourceTaskContext) -> None`. It connects
   to `context.url`, and reads `context.target` from the offset that it has stored in
   `context.tree`. `kafka/source.py` is an example.
2. Pass each batch to `await context.store(payloads, on_commit)`, and set the new offset in
   `on_commit`. The events and the offset then commit together, so each event is stored once. Keys
   of `context.tree` are declared in `SourceKey`, in `headrace_engine/storage/keys.py`, and are
   pinned in tests/stored/keys.json.
3. Raise `ConnectorError` for a failure, and do not retry. Call `context.report("")` once connected,
   and `context.report_gap` if events may have been missed or repeated.
4. Add a `Kind` and its URL schemes to `kinds.py`. A `Kind` may lack a source, but it needs a sink.
   Its `stored_name` is any name that no other kind has. That name is stored with each binding's
   state, so it can never change.
5. Make the client library an extra in pyproject.toml, describe the connector in the manual, and
   test it in tests/connectors/.

To add a sink, write `SYSTEM/sink.py` with `async def sink(context: SinkTaskContext) -> None`, which
delivers each of `context.batches(...)`, and do steps 4 and 5. `nats/sink.py` is an example.
"""
