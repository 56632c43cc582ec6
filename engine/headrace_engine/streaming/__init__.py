"""Pipelines: micro-batch stream processing, with exactly-once state and output.

A `<pipeline>` reads a stream in batches, as Spark's Structured Streaming does. `PipelineDriver`
(`driver.py`) keeps a few batches in flight. This is the life of one batch:

1. **Plan.** `InputWaiter` (`input_waiter.py`) waits for events beyond the pipeline's cursor
   (`input_cursor.py`). `BatchPlanner` (`planner.py`) fixes the batch's offset range and its time in a
   `BatchPlan`. `batch_size.py` says how many rows it may take, and `batch_reader.py` reads them. The
   plan is stored in the run's state tree, so after a crash the same batch is read again.
2. **Process.** The rows pass through the operators that `operator_chain.py` has built from the
   pipeline's stages. Each operator takes batches in order, so that different batches can be at
   different operators at the same time. An operator changes nothing that others can see. It adds
   its output events, dead letters, changes to keyed state and counts to the `BatchTransaction`
   (`transaction.py`). If an operator would make the batch too large, `batch_parts.py` takes it on
   from there in parts, which commit by themselves.
3. **Commit.** The transaction becomes a `BatchCommit` (`commit.py`): a plain record, which includes
   the pipeline's new position. When all earlier batches have committed, the record is checked and
   then applied with no `await`. So the journal stores all of it in one transaction, or none of it.
4. **Release.** Once that transaction is on disk, the batch's changes to keyed state are dropped
   from memory (`keyed_state.py`), and there is room for another batch.

A batch that had not committed before a crash runs again from step 2. Its result is the same,
because operators are deterministic, and because whatever comes from outside (a service's reply, a
query's answer) is stored beside the plan.

The operators are:

- `sql_operator.py`: filters and projections. Adjacent stages run as one query.
- `stateful_operator.py`: windows, joins and other stages with keyed state, which they keep with the
  help of `state_backend/`. `partitions.py` spreads their keys over threads.
- `observer_operator.py`: adjacent stateful stages, such as alerts, that pass their rows on as is.
  `drafts.py` builds the events of them all as one table.
- `invoke_operator.py`: calls to a service.
- `constraint_operator.py`: the conditions that a stage requires of its rows.
- `routing.py`: sequences, conditions, parallel branches, and writing to a stream.

When rows fail in an operator, `stage_handlers.py` decides what becomes of them.

The modules of this package import Arrow and DuckDB, so a run imports them only when it needs them.
"""
