"""Runs a stateful stage, such as a window or a join, on each batch.

The stage's own logic is its `Machine` (`stages.py`): a deterministic step over keyed state. The
operator does everything around that step:

1. It computes the machine's `inputs` from the rows, under the stage's handlers.
2. It fetches whatever else the step needs: the new rows of a side input, a lookup table, or the
   answer to a query.
3. It runs the step on a worker thread, or on several if the stage is partitioned. A small step that
   reads no stored state runs on the event loop.
4. It adds the step's `Outcome` to the transaction, and applies the machine's `outputs` to its rows.

Batches go through the first three one at a time, in order.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial

import msgspec
from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault
from headrace_broker.kit import decimal_tags
from headrace_engine.questions import ABSENT, Question
from headrace_engine.rows import null_padding, tables
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.tables import Column, Table
from headrace_engine.stages import (
    OF_OTHER,
    Batch,
    Fragment,
    Machine,
    Moment,
    Outcome,
    StatefulStage,
)
from headrace_engine.storage.keys import PipelineKey, StateKey
from headrace_engine.streaming import plug_in_values
from headrace_engine.streaming.keyed_state import KeyedState
from headrace_engine.streaming.partitions import Partitions, partition_count
from headrace_engine.streaming.sql_operator import (
    ColumnTracer,
    compute,
    compute_events,
    verdict_on,
    with_tagged_objects,
)
from headrace_engine.streaming.stage_handlers import StageHandlers, StageTask, Verdict
from headrace_engine.streaming.state_backend.key_aliases import KeyAliases
from headrace_engine.streaming.state_backend.key_migration import open_aliases
from headrace_engine.streaming.state_backend.state_table import StateTooLargeError
from headrace_engine.streaming.transaction import (
    BatchTransaction,
    Changelog,
    ChildRuns,
    Sequencer,
)
from headrace_engine.workflow.context import Attempt
from headrace_engine.workflow.lookup_tables import TableError, read_table

_ASK_AGAIN_US = 5_000_000
"""The shortest timer of a stage whose table or query has just failed."""
INLINE_ROWS = 64
"""For up to this many rows, a handover to a worker thread costs more than a step in memory."""
_INPUT_INDEX = tables.HIDDEN + "place in the batch"
"""A row's index in the stage's input, by which skipped rows are put back in order."""


class StatefulOperator:
    """Feeds batches to the machine of one stateful stage."""

    def __init__(
        self, stage: StatefulStage, handlers: StageHandlers, state: KeyedState, partitions: int
    ) -> None:
        """`partitions` is what the pipeline's stream declares."""
        self.stage = stage
        self.state = state
        self.partitions: Partitions | None = None
        """Set with the machine, if the stage has several partitions."""
        self._declared_partitions = partitions
        self._handlers = handlers
        self._side_handlers = StageHandlers(replace(stage, id=stage.id + OF_OTHER))
        self._machine: Machine | None = None
        self._aliases: KeyAliases | None = None
        """Set with the machine, if its state has keys of format 1 that are not canonical."""
        self._table: Table | None = None
        """The lookup table that the machine was last given."""
        self._sequencer = Sequencer()
        self._columns = ColumnTracer()

    async def machine(self, transaction: BatchTransaction) -> Machine:
        """Return the stage's machine. The first batch makes it, as that may change the state."""
        if not self._machine:
            await self._sequencer.enter(transaction.sequence, transaction.context.scope)
        if not self._machine:  # An earlier batch may have made it meanwhile.
            stage = self.stage
            state = self.state
            count = 1
            if stage.splits:
                declared = self._declared_partitions
                count = await transaction.run_with_state(state, partition_count, state, declared)
            machine = await transaction.run_with_state(state, stage.machine, state)
            if count > 1:
                engine = transaction.context.run.engine
                self.partitions = Partitions(engine, stage, machine, state, count)
            if "k0" in machine.inputs.columns:
                holders = self.partitions.states if self.partitions else [state]
                self._aliases = await open_aliases(stage, machine, state, holders, transaction)
                if self._aliases and len(self._aliases.rivals):  # Its state may have changed.
                    machine = await transaction.run_with_state(state, stage.machine, state)
            self._machine = machine
        return self._machine

    async def pass_if_ignored(
        self, inputs: Mapping[str, Column], rows: Table, transaction: BatchTransaction
    ) -> bool:
        """Return whether the machine ignores these inputs. If so, the batch has passed this stage."""
        machine = await self.machine(transaction)
        sequence = transaction.sequence
        await self._sequencer.enter(sequence, transaction.context.scope)
        if not self.stage.takes_tags:
            inputs = {name: decimal_tags.untagged(values) for name, values in inputs.items()}
        if not machine.ignores(inputs):
            return False
        stage = self.stage.id
        self._columns.note_absent({stage: machine.inputs}, rows, transaction)
        self._handlers.record_success()
        transaction.count_input(stage, rows.num_rows).passed += rows.num_rows
        self._sequencer.leave(sequence)
        return True

    async def process(
        self, changelog: Changelog, transaction: BatchTransaction, inputs: Table | None = None
    ) -> Changelog:
        """`inputs` are the machine's inputs, if an `ObserverOperator` has computed them already."""
        stage = self.stage.id
        machine = await self.machine(transaction)
        await self._sequencer.enter(transaction.sequence, transaction.context.scope)
        changelog = transaction.with_replays(stage, changelog)
        rows = changelog.rows
        counts = transaction.count_input(stage, rows.num_rows)

        if inputs is None:
            if self._handlers.levels:  # Only a handler can skip rows.
                rows = rows.append_column(_INPUT_INDEX, tables.indices(rows.num_rows))
            indexed = Changelog(rows, changelog.retractions)
            batch, skipped = await self._prepare(
                machine.inputs, indexed, self._handlers, transaction, machine.tagged_inputs
            )
        else:
            self._columns.note_absent({stage: machine.inputs}, rows, transaction)
            self._handlers.record_success()
            batch = Batch(rows, inputs, changelog.retractions)
            skipped = rows.slice(0, 0)
        counts.streak = self._handlers.streak

        moment = transaction.moment(stage, self.state.owner)
        verdict = await self._fetch_side_data(machine, batch, moment, transaction)
        if verdict:
            skipped = null_padding.concat_events(
                [skipped, self._apply_verdict(batch.rows, verdict, transaction)]
            )
            batch = Batch(batch.rows.slice(0, 0), batch.inputs.slice(0, 0), batch.gone)
        outcome = await self._step(machine, batch, moment, transaction)
        self._sequencer.leave(transaction.sequence)

        if outcome.wake_us is not None:
            transaction.timers_us.append(max(outcome.wake_us, _ASK_AGAIN_US if verdict else 0))
        if outcome.more:
            transaction.unfinished_stages.append(stage)
        if outcome.refused:
            refused = await _refuse(outcome.refused, batch.rows, self._handlers, transaction)
            skipped = null_padding.concat_events([skipped, refused])
        if batch.other and outcome.refused_other:
            await _refuse(outcome.refused_other, batch.other.rows, self._side_handlers, transaction)
        self._add_effects(outcome, transaction)
        accepted = tables.without(batch.rows, outcome.refused)
        return await self._output(machine, changelog, accepted, skipped, outcome, transaction)

    async def _prepare(
        self,
        inputs: Fragment,
        changelog: Changelog,
        handlers: StageHandlers,
        transaction: BatchTransaction,
        tagged: Collection[str] = (),
    ) -> tuple[Batch, Table]:
        """Return a batch of the rows whose inputs can be computed, and the rows that are skipped."""
        rows = changelog.rows
        if not rows.num_rows:
            return Batch(rows, rows, changelog.retractions), rows
        self._columns.note_absent({handlers.stage.id: inputs}, rows, transaction)
        computed = await compute(inputs, rows, handlers, transaction)
        good, _, skipped = computed
        result = await with_tagged_objects(inputs, tagged, computed, transaction)
        return Batch(good, result, changelog.with_rows(good).retractions), skipped

    async def _step(
        self, machine: Machine, batch: Batch, moment: Moment, transaction: BatchTransaction
    ) -> Outcome:
        if self._aliases:
            batch = await transaction.run_with_state(self.state, self._aliases.apply, batch)
        if self.stage.takes_tags:
            return await self._run_step(machine, batch, moment, transaction)
        work = transaction.context.run.engine.work
        untagged = await work(plug_in_values.untagged, batch)
        outcome = await self._run_step(machine, untagged, moment, transaction)
        return await work(plug_in_values.restored, outcome, batch.rows)

    async def _run_step(
        self, machine: Machine, batch: Batch, moment: Moment, transaction: BatchTransaction
    ) -> Outcome:
        try:
            if self.partitions:
                return await self.partitions.step(batch, moment, transaction)
            is_small = 0 < batch.inputs.num_rows <= INLINE_ROWS and not batch.gone
            inline = is_small and machine.is_in_memory(batch.inputs)
            return await transaction.run_with_state(
                self.state, machine.step, batch, moment, inline=inline
            )
        except SqlError as error:
            hint = "cast the column in a <derive> before it"
            raise FailedError(Fault("error", str(error), hint, activity=self.stage.id)) from None
        except StateTooLargeError as error:
            hint = "resume with more --memory, or keep fewer rows for one key"
            raise FailedError(Fault("error", str(error), hint, activity=self.stage.id)) from None

    def _add_effects(self, outcome: Outcome, transaction: BatchTransaction) -> None:
        counts = transaction.counts[self.stage.id]
        counts.too_old += outcome.too_old
        counts.from_future += outcome.from_future
        for stream, events in outcome.emitted.items():
            transaction.events.append((stream, events))
            counts.emitted += events.num_rows
        if outcome.children:
            transaction.child_runs.append(ChildRuns(self.stage.id, outcome.children))
            counts.emitted += len(outcome.children)

    async def _output(
        self,
        machine: Machine,
        given: Changelog,
        accepted: Table,
        skipped: Table,
        outcome: Outcome,
        transaction: BatchTransaction,
    ) -> Changelog:
        """Return what the stage passes on, and count it. `accepted` are the rows that the step took."""
        counts = transaction.counts[self.stage.id]
        rows = outcome.rows
        if rows is None:
            counts.passed += accepted.num_rows
            if accepted.num_rows + skipped.num_rows == given.rows.num_rows:
                return given  # No row is lost, and these are in order already.
            return given.with_rows(_merge_skipped(accepted, skipped))

        if outcome.are_same:
            carried_over = min(accepted.num_rows, rows.num_rows)
            base = given
        else:
            carried_over = 0
            base = Changelog(rows, outcome.gone)
        counts.removed += accepted.num_rows - carried_over
        counts.added += rows.num_rows - carried_over
        if machine.outputs and rows.num_rows:
            computed = await compute_events(machine.outputs, rows, self._handlers, transaction)
            rows = computed.result
            if not outcome.are_same:
                rows = null_padding.with_implied_fields(rows)
            skipped = null_padding.concat_events([skipped, computed.skipped])
        counts.passed += rows.num_rows
        return base.with_rows(_merge_skipped(rows, skipped))

    # Side inputs, lookup tables and queries.

    async def _fetch_side_data(
        self, machine: Machine, batch: Batch, moment: Moment, transaction: BatchTransaction
    ) -> Verdict | None:
        """Add to a batch the rows of its side input or lookup table, and the answer to its query.

        Return the handlers' verdict if a table that the stage needs cannot be read.
        """
        stage = self.stage
        if stage.id in transaction.side_inputs:
            start, stop, _ = transaction.plan.side_ranges[stage.id]
            if start != stop:
                self.state.put(StateKey.OTHER_OFFSET, b"%d" % stop)
                side_input = Changelog.of(transaction.side_inputs[stage.id])
                batch.other = await self._side_batch(machine, side_input, transaction)
        elif stage.streams_read() and batch.rows.num_rows:
            table = await self._read_handled(partial(self._read_table, transaction), transaction)
            if isinstance(table, Verdict):
                return table
            if table is not self._table:
                self._table = table
                batch.other = await self._side_batch(machine, Changelog(table), transaction)
                batch.other.is_table = True
        question = None
        if stage.queries_warehouse:
            shown = batch if stage.takes_tags else plug_in_values.untagged(batch)
            question = machine.question(shown, moment)
        if question:
            ask = partial(self._ask, question, transaction)
            answer = await self._read_handled(ask, transaction)
            if isinstance(answer, Verdict):
                return answer
            batch.answer = answer
        return None

    async def _side_batch(
        self, machine: Machine, changelog: Changelog, transaction: BatchTransaction
    ) -> Batch:
        inputs = machine.other_inputs
        batch, _ = await self._prepare(inputs, changelog, self._side_handlers, transaction)
        return batch

    async def _read_handled(
        self, read: Callable[[], Awaitable[Table]], transaction: BatchTransaction
    ) -> Table | Verdict:
        """Read under the stage's handlers, which treat a table as a service.

        A verdict is stored with the batch, so that later stages get the same rows after a crash.
        """
        stage = self.stage.id
        context = transaction.context
        if stored := context.tree.get(PipelineKey.NO_TABLE + stage, Verdict):
            return stored

        async def try_read(attempt: Attempt) -> Table | Fault:
            try:
                return await read()
            except TableError as error:
                fault = context.locate(error.fault, stage, attempt)
                if error.may_be_misnamed and not context.run.engine.inputs.is_live:
                    # The stage default waits only for a service, and a job on files must end.
                    fault = replace(fault, service=None)
                raise FailedError(fault) from None
            except FailedError as error:
                # The query is at fault. Returning its fault keeps it from the handlers.
                return replace(error.fault, activity=stage)

        key = PipelineKey.READING_TABLE + stage
        task = StageTask(key, try_read, lambda _, attempt: try_read(attempt))
        result = await self._handlers.run(task, context)
        if isinstance(result, Fault):
            raise FailedError(result)
        if isinstance(result, Verdict):
            if result.how not in ("skip", "dead-letter"):
                raise FailedError(result.fault)  # No handler was written, and no row is at fault.
            context.tree.set(PipelineKey.NO_TABLE + stage, result)
        return result

    def _apply_verdict(self, rows: Table, verdict: Verdict, transaction: BatchTransaction) -> Table:
        """Skip the rows or make dead letters of them. Return those to pass on unchanged."""
        if verdict.how == "skip":
            return self._handlers.skip(rows, verdict, transaction)
        reason = str(verdict.fault.later or verdict.fault)
        transaction.dead_letter(self.stage.id, rows, [reason] * rows.num_rows)
        return rows.slice(0, 0)

    async def _read_table(self, transaction: BatchTransaction) -> Table:
        context = transaction.context
        name = self.stage.streams_read()[0]
        if name in context.network.views:
            return await context.environment.warehouse().view(name, context)
        declaration = context.network.streams.get(name)
        return await read_table(context.run.engine, name, declaration, context)

    async def _ask(self, question: Question, transaction: BatchTransaction) -> Table:
        """Query the warehouse. The answer is stored with the batch, to be the same after a crash."""
        context = transaction.context
        key = PipelineKey.ANSWER + self.stage.id
        stored = context.tree.get(key, bytes)
        if stored is not None:
            return tables.unpack(stored)
        rows = await context.environment.warehouse().rows(question, context)
        if absent := (rows.schema.metadata or {}).get(ABSENT):
            transaction.counts[self.stage.id].absent = msgspec.json.decode(absent)
        rows = rows.replace_schema_metadata()
        context.tree.set(key, tables.pack(rows))
        return rows


async def _refuse(
    refused: dict[int, str], rows: Table, handlers: StageHandlers, transaction: BatchTransaction
) -> Table:
    """Make dead letters of the rows that a machine has refused, unless a handler skips them.

    Return the rows to pass on unchanged.
    """
    indices = sorted(refused)
    rows = rows.take(indices)
    reasons = [refused[index] for index in indices]
    if handlers.levels:
        verdict = await verdict_on(reasons[0].removeprefix("rejected: "), handlers, transaction)
        if verdict.how == "skip":
            return handlers.skip(rows, verdict, transaction)
    transaction.dead_letter(handlers.stage.id, rows, reasons)
    return rows.slice(0, 0)


def _merge_skipped(rows: Table, skipped: Table) -> Table:
    """Put skipped rows back among the others, in the order of the stage's input."""
    merged = null_padding.concat_events([rows, skipped])
    if _INPUT_INDEX not in merged.column_names:
        return merged
    if skipped.num_rows:
        merged = merged.sort_by(_INPUT_INDEX)
    return merged.drop_columns(_INPUT_INDEX)
