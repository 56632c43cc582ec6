"""Takes a batch through a pipeline's operators, in parts from where it would grow too large.

An outermost operator that overdraws its `GrowthQuota` has its effects discarded, and is built anew
from the committed state. Its input is then cut into *parts*. Each part is a transaction that runs
through that operator and all later ones, and commits with a record of how far the input is done.
A later operator may cut a part again. Last, the batch itself goes on with no rows, and commits the
effects of the earlier operators together with the pipeline's position.

So the earlier operators see the batch once and whole, and their calls keep their idempotency keys.
After a crash they run again, and the parts go on from the record. The input of the parts is stored
beside it, as a new lookup table could make those operators give other rows. `cuts.py` says how a
document may change meanwhile.

Only a single row can be too large, and it then becomes a dead letter.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_broker.faults import failed
from headrace_dscl.declare import within
from headrace_dscl.elements.stages import Stage
from headrace_engine.crashes.work import key_of
from headrace_engine.growth_quota import GrowthQuota, QuotaError, SizeLimits
from headrace_engine.rows import null_padding, tables, value_sizes
from headrace_engine.rows.tables import ARRIVED, Table
from headrace_engine.stages import OF_OTHER, StatefulStage
from headrace_engine.storage.keys import PipelineKey
from headrace_engine.storage.state_tree import StateTree
from headrace_engine.streaming.cuts import cuts_in, makes_calls, needs_all_rows
from headrace_engine.streaming.planner import OffsetRange
from headrace_engine.streaming.routing import Operator
from headrace_engine.streaming.sql_operator import verdict_on
from headrace_engine.streaming.stage_handlers import StageHandlers
from headrace_engine.streaming.transaction import (
    BatchTransaction,
    Changelog,
    Part,
    Progress,
    Sequencer,
)

_FILL = 0.7
"""The share of its quota that a part is meant to use."""
_GROW_MAX = 8


class Chain(Protocol):
    """A pipeline's outermost operators."""

    operators: list[Operator]
    stages_of: dict[int, list[Stage]]
    """By an operator's index: the outermost stages that it executes."""

    def rebuild(self, index: int) -> None:
        """Replace an operator with one that knows only what has been committed."""


class _Slot:
    """What is known about one outermost operator."""

    def __init__(self, stages: Sequence[Stage], is_before_single_call: bool) -> None:
        inner = [each for stage in stages for each in within(stage, Stage)]
        self.first = stages[0] if stages else None
        self.name = stages[0].id if stages else ""
        self.stages = {stage.id: stage for stage in inner}
        self.can_cut = bool(stages) and not (makes_calls(stages) or is_before_single_call)
        """A call cannot be discarded, and one with `each="all"` needs all the rows."""
        self.can_blame = not any(map(_gives_stored_rows, inner[1:]))
        """Whether all that it adds is made of the row that it is given."""
        self.turn = Sequencer()
        """Keeps later batches from building on effects that may yet be discarded."""
        self.is_rebuilt = False
        self.rows_max: int | None = None
        """How many rows are likely to fit, once some have not."""


def _gives_stored_rows(stage: Stage) -> bool:
    if not isinstance(stage, StatefulStage):
        return False
    return bool(stage.revises_for_s()) or stage.columns_read() is not None


def progress_of(batch: StateTree) -> int:
    """Return a number that changes whenever a part of a batch commits."""
    stored = [
        (cut.tree.path, cut.tree.get(PipelineKey.PROGRESS, Progress)) for cut in cuts_in(batch)
    ]
    return key_of(repr(sorted((path, done.parts) for path, done in stored if done)))


class BatchRunner:
    """Runs a pipeline's operators on each batch, and cuts it into parts where it must."""

    def __init__(
        self,
        chain: Chain,
        limits: SizeLimits,
        await_earlier: Callable[[BatchTransaction], Awaitable[int]],
        commit_part: Callable[[BatchTransaction], Awaitable[None]],
    ) -> None:
        """`await_earlier` returns the committed processing time, once all earlier batches are on disk."""
        self._chain = chain
        self._limits = limits
        self._await_earlier = await_earlier
        self._commit_part = commit_part
        stages = [chain.stages_of.get(index, []) for index in range(len(chain.operators))]
        last_single_call = max(
            (index for index, each in enumerate(stages) if needs_all_rows(each)), default=-1
        )
        self._slots = [_Slot(each, index < last_single_call) for index, each in enumerate(stages)]

    async def run(
        self, changelog: Changelog, transaction: BatchTransaction, start: int = 0
    ) -> None:
        """Pass a batch or a part through the operators from the index `start` on."""
        if transaction.context.tree.children:
            self._check_stored_cuts(transaction.context.tree, start)
        held: list[Sequencer] = []
        for index in range(start, len(self._slots)):
            slot = self._slots[index]
            if not slot.can_cut:
                changelog = await self._process_whole(index, changelog, transaction)
                continue
            await slot.turn.enter(transaction.sequence, transaction.context.scope)
            output = await self._try_uncut(index, changelog, transaction)
            if output is None:
                await self._run_parts(index, changelog, transaction)
                rest = Changelog(changelog.rows.slice(0, 0))
                output = await self._process_whole(index, rest, transaction)
            changelog = output
            if transaction.is_cut:
                held.append(slot.turn)  # The parts have opened the sequencers of later operators.
            elif not transaction.part:
                slot.turn.leave(transaction.sequence)
        if not transaction.part:
            for turn in held:
                turn.leave(transaction.sequence)

    def _check_stored_cuts(self, tree: StateTree, start: int) -> None:
        known = {slot.name for slot in self._slots[start:] if slot.can_cut}
        for key in tree.children:
            stage = key.removeprefix(PipelineKey.PARTS)
            if stage != key and stage not in known:
                raise failed(
                    "error",
                    f"a batch is partly committed from {stage} on, and that stage has moved or gone",
                    "apply the earlier document until the batch is done, and then this one",
                )

    async def _try_uncut(
        self, index: int, changelog: Changelog, transaction: BatchTransaction
    ) -> Changelog | None:
        """Return an operator's output, or None if it must take its input in parts."""
        slot = self._slots[index]
        tree = transaction.context.tree
        if tree.children:
            if PipelineKey.PARTS + slot.name in tree.children:
                return None
            if self._has_passed(index, tree):
                return await self._process_whole(index, changelog, transaction)
        count = _input_count(slot, changelog, transaction)
        if not count:
            return await self._process_whole(index, changelog, transaction)
        if slot.rows_max and count > slot.rows_max:
            return None
        try:
            return await self._process_if_it_fits(index, changelog, transaction, count)
        except QuotaError:
            return None

    def _has_passed(self, index: int, tree: StateTree) -> bool:
        """Whether an earlier execution has stored calls or parts beyond an operator."""
        return any(
            stage in tree.children or PipelineKey.PARTS + stage in tree.children
            for slot in self._slots[index + 1 :]
            for stage in slot.stages
        )

    # One operator.

    async def _process_whole(
        self, index: int, changelog: Changelog, transaction: BatchTransaction
    ) -> Changelog:
        try:
            return await self._process(index, changelog, transaction, self._limits.whole_bytes)
        except QuotaError:
            raise self._limits.failure(self._slots[index].name) from None

    async def _process_if_it_fits(
        self, index: int, changelog: Changelog, transaction: BatchTransaction, count: int
    ) -> Changelog:
        """Process `count` rows. If they grow too large, leave no effects and raise `QuotaError`."""
        slot = self._slots[index]
        limits = self._limits
        bytes_max = limits.row_bytes - value_sizes.table_bytes(changelog.rows)
        if count > 1:
            bytes_max = min(bytes_max, limits.growth_bytes)
        elif not slot.can_blame:
            return await self._process_whole(index, changelog, transaction)
        try:
            output = await self._process(index, changelog, transaction, bytes_max)
        except QuotaError as error:
            fitting = count * _FILL * limits.growth_bytes / error.needed_bytes
            slot.rows_max = max(int(min(fitting, count * _FILL)), 1)
            await self._roll_back(index, transaction)
            raise
        if slot.rows_max:
            fitting = count * _FILL * limits.growth_bytes / (transaction.quota.used_bytes or 1)
            slot.rows_max = max(int(min(fitting, max(count * _GROW_MAX, slot.rows_max))), 1)
        return output

    async def _process(
        self, index: int, changelog: Changelog, transaction: BatchTransaction, bytes_max: int
    ) -> Changelog:
        slot = self._slots[index]
        transaction.quota = GrowthQuota(bytes_max)
        if not slot.can_cut:
            return await self._chain.operators[index].process(changelog, transaction)
        attempt = transaction.fork()
        if slot.is_rebuilt:
            # Its own sequencers count from 0 again, and `slot.turn` keeps the batches in order.
            attempt.pipeline = replace(attempt.pipeline, first_batch=attempt.plan.number)
        output = await self._chain.operators[index].process(changelog, attempt)
        transaction.join(attempt)
        return output

    async def _roll_back(self, index: int, transaction: BatchTransaction) -> None:
        slot = self._slots[index]
        for stage in slot.stages:
            transaction.context.tree.drop(PipelineKey.ANSWER + stage)
            for name in stage, stage + OF_OTHER:
                if counts := transaction.counts.pop(name, None):
                    transaction.context.run.tracker.in_flight[name] -= counts.entered
        with transaction.pipeline.cutting():
            await self._await_earlier(transaction)
        self._chain.rebuild(index)
        slot.is_rebuilt = True

    # The parts.

    async def _run_parts(self, index: int, changelog: Changelog, whole: BatchTransaction) -> None:
        """Commit all of an operator's input in parts, and leave none of it in the transaction."""
        slot = self._slots[index]
        context = whole.context
        with whole.pipeline.cutting():
            since_us = await self._await_earlier(whole)
            tree = context.tree.child(PipelineKey.PARTS + slot.name)
            if stored := tree.get(PipelineKey.PART_INPUT, bytes):
                rows = await context.run.engine.work(tables.unpack, stored)
            else:
                rows = changelog.rows
                tree.set(PipelineKey.PART_INPUT, await context.run.engine.work(tables.pack, rows))
            rest = _Rest(slot, Changelog(rows, changelog.retractions), whole, tree, since_us)
            while rest:
                context.scope.check()
                await self._run_part(index, rest)
        rest.finish()

    async def _run_part(self, index: int, rest: _Rest) -> None:
        slot = self._slots[index]
        changelog, part = rest.next_part()
        try:
            if PipelineKey.REFUSED in part.context.tree.values:
                output = await self._refuse(index, changelog, part)
            elif self._has_passed(index, part.context.tree):
                output = await self._process_whole(index, changelog, part)
            else:
                count = _input_count(slot, changelog, part)
                try:
                    output = await self._process_if_it_fits(index, changelog, part, count)
                except QuotaError:
                    if count > 1:
                        rest.discard_part()
                        return
                    output = await self._refuse(index, changelog, part)
            await self.run(output, part, index + 1)
            await self._commit_part(part)
            assert part.part
            rest.note_committed(part.part)
        finally:
            for stage, counts in part.counts.items():
                part.context.run.tracker.in_flight[stage] -= counts.entered

    async def _refuse(self, index: int, given: Changelog, part: BatchTransaction) -> Changelog:
        """Make a dead letter of a part's only row, unless a handler skips it. Return the output."""
        slot = self._slots[index]
        assert slot.first
        part.context.tree.set(PipelineKey.REFUSED, True)
        limit = f"{self._limits.row_bytes >> 20:,} MiB, the limit on a row that --memory sets"
        reason = f"the row and what is made of it would have over {limit}"
        stage = slot.name
        rows = given.rows
        no_rows = rows.slice(0, 0)
        for target, _ in part.plan.replays:
            stage = target
            rows = part.with_replays(target, given).rows
        part.plan = replace(part.plan, replays=[])
        for target in slot.stages.keys() & part.side_inputs.keys():
            if events := part.side_inputs[target]:
                stage = target + OF_OTHER
                rows = events
                part.side_inputs = {**part.side_inputs, target: events.slice(0, 0)}

        skipped = no_rows
        if stage in slot.stages:
            part.count_input(stage, 1)
        if stage == slot.name and slot.first.handlers:
            verdict = await verdict_on(reason, StageHandlers(slot.first), part)
            if verdict.how == "skip":
                skipped = rows
                part.counts[stage].passed += 1
        if not skipped:
            part.dead_letter(stage, rows, [f"rejected: {reason}"])
        nothing = Changelog(no_rows, given.with_rows(skipped).retractions)
        output = await self._process_whole(index, nothing, part)
        return Changelog(null_padding.concat_events([output.rows, skipped]), output.retractions)


def _input_count(slot: _Slot, changelog: Changelog, transaction: BatchTransaction) -> int:
    """Return how many rows an operator is to take, with those of side inputs and replays."""
    count: int = changelog.rows.num_rows
    for stage, events in transaction.side_inputs.items():
        if stage in slot.stages:
            count += events.num_rows
    for stage, _ in transaction.plan.replays:
        if stage in slot.stages:
            count += 1
    return count


class _Rest:
    """What is left of an operator's input: side inputs, rows and replays, in that order.

    A part has only one of these. How far a side input is done is in its stage's own state.
    """

    def __init__(
        self,
        slot: _Slot,
        changelog: Changelog,
        whole: BatchTransaction,
        tree: StateTree,
        since_us: int,
    ) -> None:
        self._slot = slot
        self._changelog = changelog
        self._whole = whole
        self._tree = tree
        self._since_us = since_us
        self._progress = tree.get(PipelineKey.PROGRESS, Progress) or Progress()
        self._replays = [each for each in whole.plan.replays if each[0] in slot.stages]
        self._side_inputs = dict(whole.side_inputs)
        self._side_ranges = dict(whole.plan.side_ranges)
        self._sides_after_part = self._side_inputs, self._side_ranges

    def __bool__(self) -> bool:
        return (
            bool(self._unread_side())
            or self._progress.rows < self._changelog.rows.num_rows
            or self._progress.replays < len(self._replays)
        )

    def _unread_side(self) -> str | None:
        unread = (stage for stage, events in self._side_inputs.items() if events.num_rows)
        return next((stage for stage in unread if stage in self._slot.stages), None)

    @property
    def _key(self) -> str:
        return f"{PipelineKey.PART}{self._progress.parts}"

    def next_part(self) -> tuple[Changelog, BatchTransaction]:
        """Return the next part's rows and transaction. Its size is stored, as calls depend on it."""
        whole = self._whole
        done = self._progress
        tree = self._tree.child(self._key)
        size = tree.get(PipelineKey.PART_SIZE, int) or self._slot.rows_max or 1
        tree.set(PipelineKey.PART_SIZE, size)

        all_rows = self._changelog.rows
        rows = all_rows.slice(0, 0)
        replays = []
        side = self._unread_side()
        if not side and done.rows < all_rows.num_rows:
            rows = all_rows.slice(done.rows, size)
        elif not side:
            replays = self._replays[done.replays : done.replays + size]
        after = Progress(done.parts + 1, done.rows + rows.num_rows, done.replays + len(replays))
        side_inputs, side_ranges = self._sides_of_part(side, size)

        plan = replace(
            whole.plan,
            now_us=self._time_us(all_rows.slice(after.rows)),
            final=False,
            behind=True,
            replays=replays,
            side_ranges=side_ranges,
        )
        if done.parts:
            plan = replace(plan, quiet_us=0, clock_step_us=0)
        part = BatchTransaction(
            plan,
            replace(whole.context, tree=tree),
            whole.variables,
            whole.pipeline,
            side_inputs,
            part=Part(self._tree, self._key, after),
        )
        return Changelog(rows, None if done.parts else self._changelog.retractions), part

    def _sides_of_part(
        self, side: str | None, size: int
    ) -> tuple[dict[str, Table], dict[str, OffsetRange]]:
        """Give a part `size` rows of the side input `side`, and all those of other operators."""
        inputs = dict(self._side_inputs)
        ranges = dict(self._side_ranges)
        inputs_after = dict(inputs)
        ranges_after = dict(ranges)
        for stage, events in self._side_inputs.items():
            start, stop, behind = ranges[stage]
            count = events.num_rows
            if stage in self._slot.stages:
                count = min(size, count) if stage == side else 0
            if count < events.num_rows:
                (name,) = self._slot.stages[stage].streams_read()
                cut = self._whole.context.run.engine.log[name].offset_after(start, count)
                inputs[stage] = events.slice(0, count)
                ranges[stage] = OffsetRange(start, cut, behind=True)
            inputs_after[stage] = events.slice(count)
            ranges_after[stage] = OffsetRange(ranges[stage].stop, stop, behind)
        self._sides_after_part = inputs_after, ranges_after
        return inputs, ranges

    def _time_us(self, later_rows: Table) -> int:
        """Return a processing time at which none of the later rows is late."""
        now_us = self._whole.plan.now_us
        first_us = pc.min(later_rows[ARRIVED]).as_py() if later_rows.num_rows else None
        return min(now_us, max(first_us or now_us, self._since_us))

    def discard_part(self) -> None:
        self._tree.drop(self._key)

    def note_committed(self, part: Part) -> None:
        self._progress = part.progress
        self._side_inputs, self._side_ranges = self._sides_after_part

    def finish(self) -> None:
        """Take what the parts have had out of the transaction that they were cut from."""
        whole = self._whole
        whole.is_cut = True
        whole.side_inputs = self._side_inputs
        whole.plan = replace(
            whole.plan,
            quiet_us=0,
            clock_step_us=0,
            replays=[each for each in whole.plan.replays if each[0] not in self._slot.stages],
            side_ranges=self._side_ranges,
        )
