"""Row-wise SQL: the operator for filters and projections, and the helpers that other operators use.

A query fails as a whole if it fails on any row. So it is first tried on the whole batch, which is
the usual and the fast case. Only if that fails are the rows at fault found, and handed to the
stage's handlers. A stage whose expressions may run away, or make large values, is computed by itself,
in the sandbox.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault, Kind
from headrace_dscl.expressions import cost, paths
from headrace_engine.growth_quota import GrowthQuota, QuotaError
from headrace_engine.rows import (
    computed_objects,
    footprint,
    null_padding,
    predicates,
    projection,
    sandboxed,
    tables,
    value_sizes,
)
from headrace_engine.rows.duck import SqlError
from headrace_engine.rows.predicates import Kernel
from headrace_engine.rows.projection import Projected
from headrace_engine.rows.tables import Column, Table
from headrace_engine.stages import Fragment
from headrace_engine.streaming.stage_handlers import StageHandlers, StageTask, Verdict
from headrace_engine.streaming.transaction import BatchTransaction, Changelog, Sequencer
from headrace_engine.workflow.context import FIRST, Attempt

_HINT = "mend the data, or guard the expression with try_cast or case"
_INPUT_INDEX = tables.HIDDEN + "place"
"""A row's index in the stage's input, by which skipped rows are put back in order."""
_ROW = tables.HIDDEN + "row computed from"
_FEW_ROWS = 2**15


class PartialResult(NamedTuple):
    """The result of a fragment on the rows that it can be computed on."""

    good: Table
    """Those rows."""
    result: Table
    bad: Table
    """The other rows."""
    reasons: dict[int, str]
    """Why each of the other rows fails, by its index in the input."""


class Computed(NamedTuple):
    """The result of a fragment, after the stage's handlers have dealt with the rows that fail."""

    good: Table
    """The rows that it could be computed on."""
    result: Table
    skipped: Table
    """The failed rows that the stage must pass on unchanged."""


def apply_where_possible(
    fragment: Fragment, rows: Table, variables: Mapping[str, Any]
) -> PartialResult:
    """Apply a fragment to all rows that it does not fail on."""
    result, reasons = projection.apply_where_possible(fragment, rows, variables)
    return _partial_result(rows, [result], reasons)


def _partial_result(rows: Table, pieces: Sequence[Table], reasons: dict[int, str]) -> PartialResult:
    result = null_padding.concat_events(pieces) if pieces else rows.slice(0, 0)
    if not reasons:
        return PartialResult(rows, result, rows.slice(0, 0), reasons)
    is_bad = tables.index_mask(rows, reasons)
    return PartialResult(rows.filter(pc.invert(is_bad)), result, rows.filter(is_bad), reasons)


async def _evaluate(
    fragment: Fragment, rows: Table, transaction: BatchTransaction, quota: GrowthQuota
) -> PartialResult:
    """Apply a fragment, in the sandbox unless it is cheap, and charge for what it adds."""
    engine = transaction.context.run.engine
    variables = transaction.variables
    limits = transaction.size_limits
    estimate = footprint.cost_of_one(fragment)
    if transaction.scales.is_cheap(estimate, rows, limits):
        outcome = await engine.work(apply_where_possible, fragment, rows, variables)
        if estimate and estimate.peak:
            quota.charge(value_sizes.growth(rows, outcome.result))
        return outcome
    first_rows = rows.num_rows
    if peak_bytes := transaction.scales.peak_bytes(estimate, rows):
        first_rows = max(first_rows * sandboxed.PIECE_BYTES // peak_bytes, 1)
    elif transaction.part:
        first_rows = 1  # The results may be what has made the batch too large.
    pieces, reasons = await sandboxed.apply_where_possible(
        engine.sandbox, transaction.context.scope, fragment, rows, variables, quota, first_rows
    )
    return await engine.work(_partial_result, rows, pieces, reasons)


async def compute(
    fragment: Fragment,
    rows: Table,
    handlers: StageHandlers,
    transaction: BatchTransaction,
) -> Computed:
    """Apply one fragment under a stage's handlers. A row that fails is skipped or a dead letter."""
    stage = handlers.stage.id
    no_rows = rows.slice(0, 0)
    try:
        good, result, bad, reasons = await _evaluate(fragment, rows, transaction, transaction.quota)
    except SqlError as error:
        raise FailedError(Fault("error", str(error), activity=stage)) from None
    if not reasons:
        if rows.num_rows:
            handlers.record_success()
        return Computed(rows, result, no_rows)

    verdict = await verdict_on(next(iter(reasons.values())), handlers, transaction)
    handlers.record_batch(reasons, rows.num_rows, verdict)
    if verdict.how == "skip":
        return Computed(good, result, handlers.skip(bad, verdict, transaction))
    transaction.dead_letter(stage, bad, [f"rejected: {reason}" for reason in reasons.values()])
    return Computed(good, result, no_rows)


async def compute_events(
    fragment: Fragment, rows: Table, handlers: StageHandlers, transaction: BatchTransaction
) -> Computed:
    """Compute the events that a stateful stage passes on, from the rows that its step has given.

    Less input would not make those rows fewer, and no row of the input is to blame for their size.
    """
    limits = transaction.size_limits
    uncut = replace(transaction, quota=GrowthQuota(limits.whole_bytes))
    try:
        return await _compute_marked(fragment, rows, handlers, uncut)
    except QuotaError:
        raise limits.failure(handlers.stage.id) from None


async def _compute_marked(
    fragment: Fragment, rows: Table, handlers: StageHandlers, transaction: BatchTransaction
) -> Computed:
    """Like `compute`, for a result that is passed on: its marks (see `null_padding.py`) are right."""
    engine = transaction.context.run.engine
    marked = _with_marks_after([fragment], rows)
    indexed = tables.with_column(marked, _ROW, tables.indices(rows.num_rows))
    good, result, skipped = await compute(fragment, indexed, handlers, transaction)
    if names := computed_objects.doubtful_columns([fragment], rows, result):
        sources = rows.take(result[_ROW])
        tagged = await _with_tags(fragment, names, sources, transaction)
        if tagged:
            result = await engine.work(computed_objects.with_marks, result, tagged)
    if null_padding.MARK in result.column_names:
        result = await engine.work_on(result.get_total_buffer_size(), null_padding.settled, result)
    as_they_came = rows.take(skipped[_ROW]) if skipped.num_rows else rows.slice(0, 0)
    return Computed(good.drop_columns(_ROW), result.drop_columns(_ROW), as_they_came)


async def with_tagged_objects(
    fragment: Fragment, names: Collection[str], computed: Computed, transaction: BatchTransaction
) -> Table:
    """Return a fragment's result with tags (see `object_tags.py`) in the objects of some columns."""
    good, result, _ = computed
    names = [name for name in names if result and null_padding.has_null_member(result[name])]
    tagged = await _with_tags(fragment, names, good, transaction) if names else None
    if not tagged:
        return result
    engine = transaction.context.run.engine
    return await engine.work(computed_objects.with_tags, fragment, result, tagged)


async def _with_tags(
    fragment: Fragment,
    names: Collection[str],
    rows: Table,
    transaction: BatchTransaction,
) -> Table | None:
    """Compute some columns again with tags, or return None if the tags make a row fail."""
    engine = transaction.context.run.engine
    tagging, rows = await engine.work(computed_objects.tagging, fragment, names, rows)
    variables = computed_objects.tagged_variables(tagging, transaction.variables)
    with suppress(SqlError):
        with_tags = replace(transaction, variables=variables)
        outcome = await _evaluate(tagging, rows, with_tags, GrowthQuota())
        return None if outcome.reasons else outcome.result
    return None


async def verdict_on(
    reason: str, handlers: StageHandlers, transaction: BatchTransaction, kind: Kind = "rejected"
) -> Verdict:
    """Return what the handlers decide about rows that fail for this reason.

    SQL fails the same way every time, so a retry does not run it again.
    """
    stage = handlers.stage.id
    fault = Fault(kind, reason, _HINT) if kind == "rejected" else Fault(kind, reason, waiver="rows")
    fault = transaction.context.locate(fault, stage, FIRST)

    async def fail(attempt: Attempt) -> NoReturn:
        raise FailedError(replace(fault, attempt=attempt.number))

    task = StageTask(stage, fail, lambda _, attempt: fail(attempt))
    verdict: Verdict = await handlers.run(task, transaction.context)
    return verdict


class ColumnTracer:
    """Records which columns stages use that their rows lack. It looks again only at a new schema."""

    def __init__(self) -> None:
        self._traced: tuple[list[str], Any] | None = None
        """The stages and the schema of the last trace."""
        self._absent: dict[str, list[str]] = {}

    def note_absent(
        self, fragments: Mapping[str, Fragment], rows: Table, transaction: BatchTransaction
    ) -> None:
        """`fragments` are by stage, and each takes the output of the one before."""
        asked = list(fragments), rows.schema
        if asked != self._traced:
            self._traced = asked
            self._absent = {}
            names = tables.visible(rows)
            for stage, fragment in fragments.items():
                self._absent[stage], names = projection.trace_columns(fragment, names)
        for stage, absent in self._absent.items():
            transaction.counts[stage].absent = absent


def _apply_filters(kernels: Sequence[Kernel], rows: Table) -> Projected:
    removed = []
    for kernel in kernels:
        kept = _selected(rows, kernel(rows))
        removed.append(rows.num_rows - kept.num_rows)
        rows = kept
    return Projected(rows, removed)


def _selected(rows: Table, mask: Column) -> Table:
    """Return the rows for which a mask is true. If that is all, they keep their shared buffers."""
    if sum(chunk.true_count for chunk in mask.chunks) == rows.num_rows:
        return rows
    kept = rows.filter(mask)
    # Each chunk has a fixed cost in all that follows, which outweighs copying a few rows.
    return kept.combine_chunks() if kept.num_rows <= _FEW_ROWS else kept


def _with_marks_after(fragments: Sequence[Fragment], rows: Table) -> Table:
    """Give rows the marks (see `null_padding.py`) that will be right once the fragments are applied."""
    assignments: list[null_padding.Sources] = []
    for fragment in fragments:
        columns = fragment.columns
        assignments.append({name: paths.parts_of(e.tree) or None for name, e in columns.items()})
        assignments.append({name: (name,) for name in fragment.keep or ()})
    return null_padding.assigned(rows, list(filter(None, assignments)))


class _NotTogetherError(Exception):
    """The stages must run one by one, to find the own nulls of the objects that they compute."""


def _apply_all(
    kernels: Sequence[Kernel], rest: Sequence[Fragment], rows: Table, variables: Mapping[str, Any]
) -> Projected:
    """Apply some filters by their kernels, and then the other fragments."""
    filtered = _apply_filters(kernels, rows)
    if not filtered.rows.num_rows:
        return Projected(filtered.rows, filtered.removed + [0] * len(rest))
    result = projection.apply(rest, _with_marks_after(rest, filtered.rows), variables)
    if computed_objects.doubtful_columns(rest, rows, result.rows):
        raise _NotTogetherError
    return Projected(null_padding.settled(result.rows), filtered.removed + result.removed)


class SqlOperator:
    """Adjacent SQL stages. They run as one query, and one by one only to find which has failed.

    Simple filters at the start need no query. Unless all together are cheap, they run one by one.
    """

    def __init__(self) -> None:
        self._stages: list[tuple[Fragment, StageHandlers]] = []
        self._sequencer = Sequencer()
        self._columns = ColumnTracer()
        self._schema: Any = None
        self._kernels: list[Kernel] = []
        """For rows of that schema: a kernel for each of the simple filters at the start."""

    def add(self, fragment: Fragment, handlers: StageHandlers) -> None:
        self._stages.append((fragment, handlers))

    @cached_property
    def _cost(self) -> cost.Cost | None:
        return footprint.cost_of(fragment for fragment, _ in self._stages)

    async def process(self, changelog: Changelog, transaction: BatchTransaction) -> Changelog:
        await self._sequencer.enter(transaction.sequence, transaction.context.scope)
        rows = changelog.rows
        if transaction.plan.replays:
            # A replayed dead letter may enter at any of the stages.
            for fragment, handlers in self._stages:
                rows = transaction.with_replays(handlers.stage.id, Changelog(rows)).rows
                rows = await self._run_alone(fragment, handlers, rows, transaction)
        elif rows.num_rows:
            fragments = {handlers.stage.id: fragment for fragment, handlers in self._stages}
            self._columns.note_absent(fragments, rows, transaction)
            rows = await self._run_all(rows, transaction)
        self._sequencer.leave(transaction.sequence)
        return changelog.with_rows(rows)

    async def _run_all(self, rows: Table, transaction: BatchTransaction) -> Table:
        if transaction.scales.is_cheap(self._cost, rows, transaction.size_limits):
            with suppress(SqlError, _NotTogetherError):
                return await self._run_fused(rows, transaction)
        for fragment, handlers in self._stages:
            rows = await self._run_alone(fragment, handlers, rows, transaction)
        return rows

    def _leading_kernels(self, schema: Any, variables: Mapping[str, Any]) -> list[Kernel]:
        if self._schema is None or schema != self._schema:
            self._schema = schema
            self._kernels = []
            for fragment, _ in self._stages:
                if not fragment.where or fragment != Fragment(where=fragment.where):
                    break
                kernel = predicates.kernel_for(fragment.where.tree, schema, variables)
                if not kernel:
                    break
                self._kernels.append(kernel)
        return self._kernels

    async def _run_fused(self, rows: Table, transaction: BatchTransaction) -> Table:
        engine = transaction.context.run.engine
        variables = transaction.variables
        kernels = self._leading_kernels(rows.schema, variables)
        rest = [fragment for fragment, _ in self._stages[len(kernels) :]]
        if rest:
            result = await engine.work(_apply_all, kernels, rest, rows, variables)
            if self._cost and self._cost.peak:
                transaction.quota.charge(value_sizes.growth(rows, result.rows))
        else:
            size_bytes = rows.get_total_buffer_size()
            result = await engine.work_on(size_bytes, _apply_filters, kernels, rows)
        remaining = rows.num_rows
        for (_, handlers), removed in zip(self._stages, result.removed, strict=True):
            counts = transaction.count_input(handlers.stage.id, remaining)
            if remaining:
                handlers.record_success()
            remaining -= removed
            counts.removed += removed
            counts.passed += remaining
        return result.rows

    async def _run_alone(
        self,
        fragment: Fragment,
        handlers: StageHandlers,
        rows: Table,
        transaction: BatchTransaction,
    ) -> Table:
        counts = transaction.count_input(handlers.stage.id, rows.num_rows)
        if not rows.num_rows:
            return rows
        indexed = rows.append_column(_INPUT_INDEX, tables.indices(rows.num_rows))
        good, result, skipped = await _compute_marked(fragment, indexed, handlers, transaction)
        counts.removed += good.num_rows - result.num_rows
        counts.passed += result.num_rows
        counts.streak = handlers.streak
        if skipped.num_rows:
            result = null_padding.concat_events([result, skipped]).sort_by(_INPUT_INDEX)
        return result.drop_columns(_INPUT_INDEX)
