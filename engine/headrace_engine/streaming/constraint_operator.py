"""Checks a stage's constraints on each row that goes into the stage or comes out of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.tree import Node
from headrace_engine.rows import null_padding, tables
from headrace_engine.rows.tables import Table
from headrace_engine.stages import Fragment
from headrace_engine.streaming.routing import Operator
from headrace_engine.streaming.sql_operator import apply_where_possible, verdict_on
from headrace_engine.streaming.stage_handlers import StageHandlers, Verdict
from headrace_engine.streaming.transaction import BatchTransaction, Changelog, Sequencer


class ConstraintOperator:
    """Wraps a stage's operator in a check of its preconditions and a check of its postconditions."""

    def __init__(self, inner: Operator, before: StageHandlers, after: StageHandlers) -> None:
        """Each check has handlers of its own, as each counts its own consecutive failures."""
        self._inner = inner
        self._id = before.stage.id
        self._preconditions = _Check(before, "before")
        self._postconditions = _Check(after, "after")
        self._index_column = f"{tables.HIDDEN}order at {self._id}"

    async def process(self, changelog: Changelog, transaction: BatchTransaction) -> Changelog:
        changelog = transaction.with_replays(self._id, changelog)
        counts = transaction.counts[self._id]
        row_count = changelog.rows.num_rows
        indexed = changelog.rows.append_column(self._index_column, tables.indices(row_count))

        before = await self._preconditions.run(indexed, transaction)
        # The inner operator counts the rows that reach it.
        transaction.count_input(self._id, row_count - before.passed.num_rows)
        admitted = changelog.with_rows(before.passed)
        if before.skipped.num_rows:
            # Skipped rows come back below, so they must not be retracted.
            admitted = Changelog(before.passed, changelog.retractions)
        output = await self._inner.process(admitted, self._without_own_replays(transaction))

        after = await self._postconditions.run(output.rows, transaction)
        counts.passed -= output.rows.num_rows - after.passed.num_rows
        rows = null_padding.concat_events([after.passed, before.skipped, after.skipped])
        if self._index_column in rows.column_names:
            if before.skipped.num_rows or after.skipped.num_rows:
                rows = rows.sort_by(self._index_column)
            rows = rows.drop_columns(self._index_column)
        if after.has_dead_letters:
            return output.with_rows(rows)
        return Changelog(rows, output.retractions)

    def _without_own_replays(self, transaction: BatchTransaction) -> BatchTransaction:
        """Keep the inner operator from adding the stage's replayed rows a second time."""
        plan = transaction.plan
        if not plan.replays:
            return transaction
        replays = [(stage, record) for stage, record in plan.replays if stage != self._id]
        return replace(transaction, plan=replace(plan, replays=replays))


class _Checked(NamedTuple):
    """What has become of the rows at one check."""

    passed: Table
    skipped: Table
    """The rows that violate a constraint, and that the stage must pass on as they are."""
    has_dead_letters: bool = False


class _Check:
    """The constraints that must hold on one side of a stage."""

    def __init__(self, handlers: StageHandlers, when: str) -> None:
        self._handlers = handlers
        self._conditions = handlers.stage.conditions(when, "always")
        self._sequencer = Sequencer()

    async def run(self, rows: Table, transaction: BatchTransaction) -> _Checked:
        await self._sequencer.enter(transaction.sequence, transaction.context.scope)
        handlers = self._handlers
        reasons: dict[int, str] = {}
        if self._conditions and rows.num_rows:
            engine = transaction.context.run.engine
            reasons = await engine.work(self._violations, rows, transaction.variables)
        verdict: Verdict | None = None
        if reasons:
            first_reason = next(iter(reasons.values()))
            verdict = await verdict_on(first_reason, handlers, transaction, "constraint")
            handlers.record_batch(reasons, rows.num_rows, verdict)
        elif rows.num_rows:
            handlers.record_success()
        self._sequencer.leave(transaction.sequence)

        no_rows = rows.slice(0, 0)
        if not verdict or verdict.how == "proceed":
            return _Checked(rows, no_rows)
        bad = rows.take(list(reasons))
        good = tables.without(rows, reasons)
        if verdict.how == "skip":
            return _Checked(good, handlers.skip(bad, verdict, transaction))
        texts = [f"constraint: {reason}" for reason in reasons.values()]
        transaction.dead_letter(handlers.stage.id, bad, texts)
        return _Checked(good, no_rows, has_dead_letters=True)

    def _violations(self, rows: Table, variables: Mapping[str, Any]) -> dict[int, str]:
        """Return, by row index, the first condition that is not true or cannot be computed."""
        reasons: dict[int, str] = {}
        for when, test in reversed(self._conditions):
            holds = Expression(test.text, Node("and", (test.tree,)))
            fragment = Fragment(columns={"v": holds}, keep=("v",))
            _, result, _, errors = apply_where_possible(fragment, rows, variables)
            if result.num_rows:
                is_computed = pc.invert(tables.index_mask(rows, errors))
                indices = tables.indices(rows.num_rows).filter(is_computed)
                is_true = pc.fill_null(result["v"].cast("bool"), False)
                violating = indices.filter(pc.invert(is_true).combine_chunks()).to_pylist()
                reasons |= dict.fromkeys(violating, f"{when}: {test.text} is not true")
            reasons |= errors
        return dict(sorted(reasons.items()))
