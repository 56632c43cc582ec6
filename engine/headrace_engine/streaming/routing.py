"""What an operator is, and the operators that route rows: into streams, branches and groups."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_dscl.elements.stages import StageCondition
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Node, literal
from headrace_engine.rows import columns, null_padding, tables
from headrace_engine.rows.tables import (
    ARRIVED,
    AS_OF,
    IDENTITY,
    RETRACTED,
    REVISED,
    STORED_HIDDEN,
    Table,
)
from headrace_engine.stages import Fragment, Moment
from headrace_engine.streaming.keyed_state import KeyedState
from headrace_engine.streaming.sql_operator import ColumnTracer, compute
from headrace_engine.streaming.stage_handlers import StageHandlers
from headrace_engine.streaming.state_backend.revisions import Revisions, revisable
from headrace_engine.streaming.transaction import BatchTransaction, Changelog, Sequencer
from headrace_engine.tasks import TaskGroup


class Operator(Protocol):
    """Executes one stage of a pipeline, or several adjacent ones."""

    async def process(self, changelog: Changelog, transaction: BatchTransaction) -> Changelog:
        """Return the output for one batch, and add all other effects to the transaction.

        Every batch comes to every operator, even with no rows left. Batches may come at the same
        time, so an operator that needs them in order has a `Sequencer`.
        """


async def run_operators(
    operators: Sequence[Operator], changelog: Changelog, transaction: BatchTransaction
) -> Changelog:
    """Pass one batch through operators in turn."""
    for operator in operators:
        changelog = await operator.process(changelog, transaction)
    return changelog


class MarkingOperator:
    """Keeps the marks of absent fields (see `null_padding.py`) right across a stage that ignores them."""

    def __init__(self, inner: Operator) -> None:
        self._inner = inner

    async def process(self, changelog: Changelog, transaction: BatchTransaction) -> Changelog:
        given = null_padding.with_marks_column(changelog.rows)
        output = await self._inner.process(Changelog(given, changelog.retractions), transaction)
        rows = null_padding.after_stage(output.rows, set(given.column_names))
        return Changelog(rows, output.retractions)


class EmitOperator:
    """Writes its input to a stream, and passes it on.

    It remembers the revisable rows that it has written. So a retraction in the stream carries the
    values of the row that it retracts, and none is written for a row that never was.
    """

    def __init__(self, stage: str | None, stream: str, state: KeyedState) -> None:
        """`stage` is None for the pipeline's own `to`, which has no counters."""
        self._id = stage
        self._stream = stream
        self._state = state
        self._revisions = Revisions(state)
        self._sequencer = Sequencer()

    async def process(self, changelog: Changelog, transaction: BatchTransaction) -> Changelog:
        rows = changelog.rows
        if self._id:
            counts = transaction.count_input(self._id, rows.num_rows)
            counts.passed += rows.num_rows
        await self._sequencer.enter(transaction.sequence, transaction.context.scope)
        hidden = [name for name in (*STORED_HIDDEN, null_padding.MARK) if name in rows.column_names]
        rows = null_padding.tidied(rows.select([*tables.visible(rows), *hidden]))
        moment = transaction.moment("", self._state.owner)
        if changelog.retractions is not None or revisable(rows) is not None:
            rows = await transaction.run_with_state(
                self._state, self._with_retractions, rows, changelog.retractions, moment
            )
        self._sequencer.leave(transaction.sequence)
        if IDENTITY in rows.column_names:
            # Two stages may send the same row to one stream, and neither's replaces the other's.
            identities = pc.binary_join_element_wise(rows[IDENTITY], moment.name[:8], "")
            rows = tables.with_column(rows, IDENTITY, identities)
        if rows.num_rows:
            transaction.events.append((self._stream, rows))
        return changelog

    def _with_retractions(self, rows: Table, retractions: Table | None, moment: Moment) -> Table:
        """Remember the rows, and put before them an event for each written row that is retracted."""
        kept = columns.wrap(null_padding.marked(rows), [null_padding.MARK])
        written = self._revisions.swap(rows, kept, retractions, moment)
        if written is None or retractions is None:
            return rows
        written = written.filter(columns.among(written[IDENTITY], retractions[IDENTITY]))
        constants = {ARRIVED: moment.now_us, REVISED: True, RETRACTED: True}
        events = (
            tables.columns_of(columns.unwrap(written))
            | {name: written[name] for name in (IDENTITY, AS_OF)}
            | {name: tables.repeat(value, written.num_rows) for name, value in constants.items()}
        )
        # They go first, as a reader may know a row and its successor by one key of its own.
        return null_padding.concat_events([pa.table(events), rows])


class ParallelOperator:
    """A `<parallel>` stage: gives every branch the whole input, and passes that input on."""

    def __init__(self, stage: str, branches: Sequence[Sequence[Operator]]) -> None:
        self._id = stage
        self._branches = branches

    async def process(self, changelog: Changelog, transaction: BatchTransaction) -> Changelog:
        counts = transaction.count_input(self._id, changelog.rows.num_rows)
        counts.passed += changelog.rows.num_rows
        # The output of the branches goes nowhere, and so do the rows that they skip.
        inner = replace(transaction, skipped=defaultdict(list))
        await _run_branches(self._branches, [changelog] * len(self._branches), inner)
        return changelog


async def _run_branches(
    branches: Sequence[Sequence[Operator]],
    inputs: Sequence[Changelog],
    transaction: BatchTransaction,
) -> list[Changelog]:
    """Run branches concurrently, and return their outputs.

    Their events and dead letters are added to the transaction in the order of the branches,
    whichever finishes first.
    """
    tasks = TaskGroup(transaction.context.scope)
    context = replace(transaction.context, scope=tasks.scope)
    forks = [
        replace(
            transaction,
            context=context,
            events=[],
            dead_rows=[],
            unfinished_stages=list(transaction.unfinished_stages),
        )
        for _ in branches
    ]
    outputs = list(inputs)

    async def run_branch(index: int) -> None:
        outputs[index] = await run_operators(branches[index], inputs[index], forks[index])

    async def start() -> None:
        for index in range(len(branches)):
            tasks.spawn(run_branch, index)

    await tasks.run(start)
    for fork in forks:
        transaction.events += fork.events
        transaction.dead_rows += fork.dead_rows
        transaction.unfinished_stages += fork.unfinished_stages
    return outputs


class GroupOperator:
    """A `<condition>` or a `<sequence>` of stages, which is a condition with a single branch.

    Each row takes one branch. At the end the rows are merged in their first order, together with
    those that the group's handler has skipped.
    """

    def __init__(self, handlers: StageHandlers, branches: Sequence[Sequence[Operator]]) -> None:
        stage = handlers.stage
        self._id = stage.id
        self._handlers = handlers
        self._branches = branches
        self._index_column = f"{tables.HIDDEN}order in {stage.id}"
        self._sequencer = Sequencer()
        self._columns = ColumnTracer()
        self._selector = _branch_selector(stage) if isinstance(stage, StageCondition) else None

    async def process(self, changelog: Changelog, transaction: BatchTransaction) -> Changelog:
        await self._sequencer.enter(transaction.sequence, transaction.context.scope)
        changelog = transaction.with_replays(self._id, changelog)
        row_count = changelog.rows.num_rows
        counts = transaction.count_input(self._id, row_count)
        indexed = changelog.rows.append_column(self._index_column, tables.indices(row_count))
        routed, unrouted = await self._route(indexed, transaction)
        counts.passed += sum(rows.num_rows for rows in routed)
        self._sequencer.leave(transaction.sequence)

        whole = Changelog(indexed, changelog.retractions)
        inputs = [whole.with_rows(rows) for rows in routed]
        outputs = await _run_branches(self._branches, inputs, transaction)

        parts = [*(output.rows for output in outputs), unrouted]
        for skipped, match_input in transaction.skipped.pop(self._id, []):
            # Where it can be, a skipped row is passed on as it came into the group.
            parts.append(indexed.take(skipped[self._index_column]) if match_input else skipped)
        rows = null_padding.concat_events(parts)
        if self._index_column in rows.column_names:
            rows = rows.sort_by(self._index_column).drop_columns(self._index_column)
        retractions = [each.retractions for each in outputs if each.retractions is not None]
        if not retractions:
            return Changelog(rows)
        return Changelog(rows, _net_retractions(tables.concat_unmarked(retractions), rows))

    async def _route(self, rows: Table, transaction: BatchTransaction) -> tuple[list[Table], Table]:
        """Return the rows for each branch, and the rows that are skipped because a test fails."""
        branch_count = len(self._branches)
        if not (self._selector and rows.num_rows):
            return [rows] * branch_count, rows.slice(0, 0)
        self._columns.note_absent({self._id: self._selector}, rows, transaction)
        good, selected, skipped = await compute(self._selector, rows, self._handlers, transaction)
        transaction.counts[self._id].streak = self._handlers.streak
        if not good.num_rows:
            return [good] * branch_count, skipped
        routed = [good.filter(pc.equal(selected["branch"], index)) for index in range(branch_count)]
        return routed, skipped


def _branch_selector(stage: StageCondition) -> Fragment:
    """Return SQL for the index of each row's branch. The last branch is `<otherwise>`."""
    cases = []
    for index, when in enumerate(stage.branches):
        cases += [when.test.tree, literal(index)]
    text = ", ".join(when.test.text for when in stage.branches)
    tree = Node("case", (*cases, literal(len(stage.branches))))
    return Fragment(columns={"branch": Expression(text, tree)}, keep=("branch",))


def _net_retractions(retractions: Table, rows: Table) -> Table | None:
    """Return one retraction for each identity that is not among the merged rows.

    Each branch retracts the revisions that took another branch. After merging, those are back.
    """
    present = set(rows[IDENTITY].to_pylist()) if IDENTITY in rows.column_names else set()
    identities = retractions[IDENTITY].to_pylist()
    indices = {name: index for index, name in enumerate(identities) if name not in present}
    return retractions.take(pa.array(list(indices.values()))) if indices else None
