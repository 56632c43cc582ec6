"""The commit of a batch: a plain record of all its effects, which is applied whole or not at all.

There are three steps:

1. `build_commit` turns a finished transaction into a `BatchCommit`. It does the slow work of
   encoding events, changes nothing, and may run on a worker thread.
2. `check_commit` raises if the commit must be refused. It changes nothing either.
3. `apply_commit` makes every change, and refuses nothing.

The journal ends a transaction only between turns of the event loop. The last two steps have no
`await` in or between them, so the check still holds when the changes are made, and the store gets
the batch's output together with the position that says it is done.
"""

from collections.abc import Mapping, Sequence

import msgspec
import pyarrow as pa
from msgspec import Struct

from headrace_broker.faults import failed
from headrace_dscl.elements.activities import Pipeline
from headrace_engine.log.batches import EncodedBatch
from headrace_engine.log.dead_letters import dead_letters
from headrace_engine.log.streams import Log
from headrace_engine.rows import event_json
from headrace_engine.stages import BUILT_IN, DEAD_LETTERS, OF_OTHER
from headrace_engine.storage.keys import PipelineKey
from headrace_engine.streaming import cuts, unfinished_batch
from headrace_engine.streaming.keyed_state import StateChanges
from headrace_engine.streaming.open_calls import report_unknown_outcome
from headrace_engine.streaming.planner import Position, batch_key
from headrace_engine.streaming.transaction import BatchTransaction, Part, UnknownOutcome
from headrace_engine.workflow import child_runs
from headrace_engine.workflow.context import Context
from headrace_engine.workflow.counters import RowCounts

_CHILD_BYTES = 1024
"""A guess at the encoded size of a child run, with its event."""


class BatchCommit(Struct, frozen=True, kw_only=True):
    """Everything that changes when one batch commits."""

    batch_number: int
    events: Mapping[str, Sequence[EncodedBatch]]
    """By stream: the events to append."""
    dead_letters: EncodedBatch | None
    keyed_state: Mapping[str, StateChanges]
    """By owner."""
    child_runs: Sequence[msgspec.Raw]
    """The child runs to create, in the parts of `workflow/child_runs.py`."""
    unknown_outcomes: Sequence[UnknownOutcome]
    """The calls to report as incidents."""
    counts: Mapping[str, RowCounts]
    """By the id of a stage, or of the pipeline: what to add to its counters."""
    position: Position
    """Where the pipeline stands after the batch."""
    part: Part | None
    """Set if this is only a part of the batch, which leaves the pipeline at the batch's start."""
    stages: list[cuts.StageOutline]
    """With a part: the stages that a later run must have to finish the batch."""
    state_owner: str
    """The name of the pipeline's state. The owner of each stage's keyed state begins with it."""
    is_inherited: bool
    """Whether the position and the keyed state are kept for the document's next run."""


def bytes_to_encode(transaction: BatchTransaction) -> int:
    """Return a measure of how much work `build_commit` will be."""
    event_bytes = sum(events.get_total_buffer_size() for _, events in transaction.events)
    dead_bytes = sum(dead.rows.get_total_buffer_size() for dead in transaction.dead_rows)
    child_bytes = _CHILD_BYTES * sum(len(children) for _, children in transaction.child_runs)
    return int(event_bytes + dead_bytes + child_bytes)


def build_commit(
    transaction: BatchTransaction, pipeline: Pipeline, state_owner: str
) -> BatchCommit:
    """Collect the effects of a batch that has passed through all operators."""
    plan = transaction.plan
    events: dict[str, list[EncodedBatch]] = {}
    for stream, table in transaction.events:
        events.setdefault(stream, []).append(EncodedBatch.of(table))
    keyed_state: dict[str, StateChanges] = {}
    for state, changes in transaction.state_updates:
        keyed_state.setdefault(state.owner, {}).update(changes)
    stop = plan.offset if transaction.part else plan.stop
    entered = plan.stop - max(plan.offset, min(transaction.pipeline.read_until, plan.stop))
    return BatchCommit(
        batch_number=plan.number,
        events=events,
        dead_letters=_encode_dead_letters(transaction, pipeline),
        keyed_state=keyed_state,
        child_runs=[
            part
            for stage, children in transaction.child_runs
            for part in child_runs.encode_parts(stage, children)
        ],
        unknown_outcomes=transaction.unknown_outcomes,
        counts={**transaction.counts, pipeline.id: RowCounts(entered=entered)},
        position=Position(
            offset=stop,
            number=plan.number if transaction.part else plan.number + 1,
            now_us=plan.now_us,
            until=transaction.pipeline.until,
            finished=transaction.is_final and not plan.is_taken_over,
            partly_until=plan.stop if transaction.part else None,
        ),
        part=transaction.part,
        stages=cuts.outline(pipeline) if transaction.part else [],
        state_owner=state_owner,
        is_inherited=transaction.pipeline.is_inherited,
    )


def _encode_dead_letters(transaction: BatchTransaction, pipeline: Pipeline) -> EncodedBatch | None:
    context = transaction.context
    letters: list[Mapping[str, object]] = []
    for stage, rows, reasons, extra_fields in transaction.dead_rows:
        stream = pipeline.source
        if stage.endswith(OF_OTHER):
            stream = context.network.steps[stage.removesuffix(OF_OTHER)].streams_read()[0]
        records = event_json.records(rows)
        decimals = [field.name for field in rows.schema if pa.types.is_decimal(field.type)]
        types = {"decimals": msgspec.json.encode(decimals).decode()} if decimals else {}
        for record, reason, fields in zip(records, reasons, extra_fields, strict=True):
            letter = {
                "id": context.key("dead letter", len(letters)),
                "stream": stream,
                "run": context.run.id,
                "activity": stage,
                "reason": reason,
                "record": record,
                **types,
                **fields,
            }
            letters.append(letter)
    if not letters:
        return None
    return EncodedBatch.of(dead_letters(letters, transaction.plan.now_us))


def check_commit(commit: BatchCommit, log: Log) -> None:
    """Raise `FailedError` if the commit would append to a stream that has ended."""
    for stream in commit.events:
        if stream not in BUILT_IN and log[stream].head.ended:
            raise failed("error", f"the stream {stream!r} has ended", "write to another")


def apply_commit(commit: BatchCommit, context: Context) -> None:
    """Make all the changes of a commit that has just been checked. `context` is the pipeline's."""
    run = context.run
    engine = run.engine

    for stream, batches in commit.events.items():
        for batch in batches:
            engine.log[stream].append(batch)
    if commit.dead_letters is not None:
        engine.log[DEAD_LETTERS].append(commit.dead_letters)

    for owner, changes in commit.keyed_state.items():
        entries = (((owner, key), value) for key, value in changes.items())
        engine.journal.changes.keyed_state.update(entries)

    if commit.child_runs:
        child_runs.add(run, commit.child_runs)
    for stage, idempotency_key in commit.unknown_outcomes:
        report_unknown_outcome(run, stage, idempotency_key)

    for step, counts in commit.counts.items():
        counters = run.history.count(step)
        counters.rows = counters.rows or RowCounts()
        counters.rows.add(counts)

    context.tree.set(PipelineKey.POSITION, commit.position)
    if part := commit.part:
        part.tree.set(PipelineKey.PROGRESS, part.progress)
        part.tree.drop(part.key)
    else:
        context.tree.drop(batch_key(commit.batch_number))
    if commit.is_inherited:
        context.environment.inheritance.set(commit.state_owner, commit.position)
        inherited = context.environment.inheritance.child(commit.state_owner)
        if commit.part:
            batch_tree = context.tree.child(batch_key(commit.batch_number))
            unfinished_batch.record(batch_tree, commit.stages, inherited)
        else:
            inherited.drop(PipelineKey.UNFINISHED)
    elif commit.position.finished:
        engine.journal.clear_keyed_state(commit.state_owner)
