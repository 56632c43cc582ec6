"""The stages that keep state: from a batch to a machine's step, and back."""

from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault
from headrace_engine.questions import ABSENT, Question
from headrace_engine.rows import tables
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.tables import Table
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
from headrace_engine.streaming.guards import Guards, Task, Verdict
from headrace_engine.streaming.keyed_state import StageState
from headrace_engine.streaming.partitions import Partitions, count_for
from headrace_engine.streaming.sql_operator import compute, judge, note_absent
from headrace_engine.streaming.transaction import BatchTransaction, Flow, Sequencer
from headrace_engine.workflow.context import Attempt
from headrace_engine.workflow.lookup_tables import TableError, read_table

_ASK_AGAIN_US = 5_000_000
_PLACE = tables.HIDDEN + "place in the batch"


class Stateful:
    def __init__(
        self, stage: StatefulStage, guards: Guards, state: StageState, partitions: int
    ) -> None:
        self.stage, self._guards, self.state, self._declared = stage, guards, state, partitions
        self.partitions: Partitions | None = None
        self._other_guards = Guards(
            replace(stage, id=stage.id + OF_OTHER), (), frozenset(), 0, guards.execute
        )
        self._machine: Machine | None = None
        self._table: Table | None = None
        self._sequencer = Sequencer()

    async def machine(self, work: BatchTransaction) -> Machine:
        if not self._machine:
            await self._sequencer.enter(work.number, work.context.scope)
        if not self._machine:
            stage, state = self.stage, self.state
            count = await state.work(work, count_for, state, self._declared) if stage.splits else 1
            self._machine = machine = await state.work(work, stage.machine, state)
            if count > 1:
                self.partitions = Partitions(work.context.run.engine, stage, machine, state, count)
        return self._machine

    async def process(
        self, flow: Flow, work: BatchTransaction, inputs: Table | None = None
    ) -> Flow:
        """`inputs` are the machine's, if they have been computed already."""
        stage, machine = self.stage, await self.machine(work)
        await self._sequencer.enter(work.number, work.context.scope)
        flow = work.with_replays(stage.id, flow)
        counts = work.enter(stage.id, flow.rows.num_rows)
        if inputs is not None:
            note_absent(stage.id, machine.inputs, tables.visible(flow.rows), work)
            self._guards.succeeded()
            if flow.gone is None and machine.ignores(inputs):
                counts.passed += inputs.num_rows
                self._sequencer.leave(work.number)
                return flow
            batch, skipped = Batch(flow.rows, inputs, flow.gone), flow.rows.slice(0, 0)
        else:
            placed = flow.rows
            if self._guards.levels:  # Rows that a handler passes on must find their way back.
                placed = placed.append_column(_PLACE, tables.places(placed.num_rows))
            given = Flow(placed, flow.gone)
            batch, skipped = await _prepared(machine.inputs, given, self._guards, work)
        counts.streak = self._guards.streak
        moment = work.moment(stage.id, self.state.owner)
        verdict = await self._supply(machine, batch, moment, work)
        if verdict:
            skipped = tables.concat([skipped, self._set_aside(batch.rows, verdict, work)])
            batch = Batch(batch.rows.slice(0, 0), batch.inputs.slice(0, 0), batch.gone)
        try:
            if self.partitions:
                outcome = await self.partitions.step(batch, moment, work)
            else:
                outcome = await self.state.work(work, machine.step, batch, moment)
        except SqlError as error:
            hint = "cast the column in a <derive> before it"
            raise FailedError(Fault("error", str(error), hint, activity=stage.id)) from None
        self._sequencer.leave(work.number)

        if outcome.wake_us is not None:
            work.wakes_us.append(max(outcome.wake_us, _ASK_AGAIN_US if verdict else 0))
        work.unfinished += [stage.id] * outcome.more
        counts.too_old += outcome.too_old
        counts.from_future += outcome.from_future
        rows = tables.without(batch.rows, outcome.refused)
        if outcome.refused:
            skipped = tables.concat(
                [skipped, await _refuse(outcome.refused, batch.rows, self._guards, work)]
            )
        if batch.other and outcome.refused_other:
            await _refuse(outcome.refused_other, batch.other.rows, self._other_guards, work)
        for stream, events in outcome.emitted.items():
            work.events.append((stream, events))
            counts.emitted += events.num_rows
        if outcome.children:
            start = work.context.environment.supervisor.start_children
            work.on_commit.append(partial(start, work.context.run, stage.id, outcome.children))
            counts.emitted += len(outcome.children)
        if outcome.rows is None:
            counts.passed += rows.num_rows
            # With nothing lost, the rows given are the same ones in their own order.
            whole = rows.num_rows + skipped.num_rows == flow.rows.num_rows
            return flow if whole else flow.then(_rejoined(rows, skipped))
        same = min(rows.num_rows, outcome.rows.num_rows) * outcome.are_same
        counts.removed += rows.num_rows - same
        counts.added += outcome.rows.num_rows - same
        return await self._finished(flow, outcome, skipped, work)

    async def _supply(
        self, machine: Machine, batch: Batch, moment: Moment, work: BatchTransaction
    ) -> Verdict | None:
        """Add to a batch its other stream's rows, its table, or the answer to its question.

        Gives the handlers' verdict if a table that it needs cannot be read.
        """
        stage = self.stage
        if stage.id in work.others:
            start, stop, _ = work.cut.others[stage.id]
            if start != stop:
                self.state.put(StateKey.OTHER_OFFSET, b"%d" % stop)
                batch.other = await self._as_other(machine, work.others[stage.id], work)
        elif stage.streams_read() and batch.rows.num_rows:
            table = await self._guarded(partial(self._read_table, work), work)
            if isinstance(table, Verdict):
                return table
            if table is not self._table:
                self._table = table
                batch.other = await self._as_other(machine, Flow(table), work)
                batch.other.is_table = True
        if stage.asks and (question := machine.question(batch, moment)):
            answer = await self._guarded(partial(self._ask, question, work), work)
            if isinstance(answer, Verdict):
                return answer
            batch.answer = answer
        return None

    async def _guarded(
        self, read: Callable[[], Awaitable[Table]], work: BatchTransaction
    ) -> Table | Verdict:
        """Read under the stage's handlers, which treat a table as a service.

        A verdict is kept with the batch, so that later stages get the same after a crash.
        """
        stage, context = self.stage, work.context
        if kept := context.tree.get(PipelineKey.NO_TABLE + stage.id, Verdict):
            return kept

        async def attempt(attempt: Attempt) -> Table | Fault:
            try:
                return await read()
            except TableError as error:
                fault = context.locate(error.fault, stage.id, attempt)
                if error.may_be_misnamed and not context.run.engine.inputs.is_live:
                    # The stage default waits only for a service, and a job on files must end.
                    fault = replace(fault, service=None)
                raise FailedError(fault) from None
            except FailedError as error:
                return replace(error.fault, activity=stage.id)  # The query is at fault.

        task = Task(PipelineKey.READING_TABLE + stage.id, attempt, lambda _, again: attempt(again))
        result = await self._guards.run(task, context)
        if isinstance(result, Fault):
            raise FailedError(result)
        if isinstance(result, Verdict):
            if result.how not in ("skip", "dead-letter"):
                raise FailedError(result.fault)  # No handler was written, and no row is at fault.
            context.tree.set(PipelineKey.NO_TABLE + stage.id, result)
        return result

    def _set_aside(self, rows: Table, verdict: Verdict, work: BatchTransaction) -> Table:
        """Make dead letters of rows, or give those that a handler passes on instead."""
        if verdict.how == "skip":
            return self._guards.skip(rows, verdict, work)
        reason = str(verdict.fault.later or verdict.fault)
        work.dead_letter(self.stage.id, rows, [reason] * rows.num_rows)
        return rows.slice(0, 0)

    async def _read_table(self, work: BatchTransaction) -> Table:
        run = work.context.run
        name = self.stage.streams_read()[0]
        if name in run.network.views:
            return await work.context.environment.warehouse().view(name, work.context)
        return await read_table(run.engine, name, run.network.streams.get(name), work.context)

    async def _as_other(self, machine: Machine, flow: Flow, work: BatchTransaction) -> Batch:
        batch, _ = await _prepared(machine.other_inputs, flow, self._other_guards, work)
        return batch

    async def _ask(self, question: Question, work: BatchTransaction) -> Table:
        """The answer is kept with the batch, so that later stages get the same after a crash."""
        tree, key = work.context.tree, PipelineKey.ANSWER + self.stage.id
        if (kept := tree.get(key, bytes)) is not None:
            return tables.unpack(kept)
        warehouse = work.context.environment.warehouse()
        rows = await warehouse.rows(question, work.context)
        if absent := (rows.schema.metadata or {}).get(ABSENT):
            work.counts[self.stage.id].absent = msgspec.json.decode(absent)
        tree.set(key, tables.pack(rows := rows.replace_schema_metadata()))
        return rows

    async def _finished(
        self, given: Flow, outcome: Outcome, skipped: Table, work: BatchTransaction
    ) -> Flow:
        assert self._machine
        made, result = given if outcome.are_same else Flow(outcome.rows, outcome.gone), outcome.rows
        if self._machine.outputs and result.num_rows:
            _, result, unfinished = await compute(self._machine.outputs, result, self._guards, work)
            skipped = tables.concat([skipped, unfinished])
        work.counts[self.stage.id].passed += result.num_rows
        return made.then(_rejoined(result, skipped))


async def _prepared(
    inputs: Fragment, flow: Flow, guards: Guards, work: BatchTransaction
) -> tuple[Batch, Table]:
    """The batch of the rows whose inputs can be computed, and the rows that a handler passes on."""
    rows = computed = skipped = flow.rows
    if rows.num_rows:
        note_absent(guards.stage.id, inputs, tables.visible(rows), work)
        rows, computed, skipped = await compute(inputs, rows, guards, work)
    return Batch(rows, computed, flow.then(rows).gone), skipped


async def _refuse(
    refused: dict[int, str], rows: Table, guards: Guards, work: BatchTransaction
) -> Table:
    """Set aside the rows that a machine has no place for. Gives those that a handler passes on instead."""
    rows, reasons = rows.take(sorted(refused)), [refused[place] for place in sorted(refused)]
    if (
        guards.levels
        and (verdict := await judge(reasons[0].removeprefix("rejected: "), guards, work)).how
        == "skip"
    ):
        return guards.skip(rows, verdict, work)
    work.dead_letter(guards.stage.id, rows, reasons)
    return rows.slice(0, 0)


def _rejoined(rows: Table, skipped: Table) -> Table:
    both = tables.concat([rows, skipped])
    if _PLACE not in both.column_names:
        return both
    return (both.sort_by(_PLACE) if skipped else both).drop_columns(_PLACE)
