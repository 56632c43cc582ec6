"""The machine of `<query>` and `<analyse>`.

The stage's input rows only trigger a query, and are not passed on. On a live stream the query runs
at most once in each `every`. On a finite input it runs once, at the end. A `<query>` emits its whole
answer each time. An `<analyse>` compares the cube's cells with its last answer, and emits only the
changes, as revisions and retractions.
"""

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_engine.questions import Question
from headrace_engine.rows import columns, jsonrows, tables
from headrace_engine.rows.tables import AS_OF, IDENTITY, REVISED, Column, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateKey
from headrace_services.warehouse.fence import resolve

_BACKLOG_EVERY_US = 60 * 10**6
"""While a backlog is worked off, the query runs only once for each so long a stretch of arrivals."""


class _Schedule(msgspec.Struct, array_like=True, frozen=True):
    """What decides when the query runs next."""

    asked_us: int
    """When it last ran."""
    is_stale: bool
    """Whether input has come since."""


class QueryMachine(Machine):
    """Has the engine run one query after new input, and emits the answer."""

    def __init__(self, question: Question, every_s: float, state: State) -> None:
        self._question = question
        self._every_us = round(every_s * 1e6)
        self._state = state
        stored = state.get([StateKey.QUERY_TURN, StateKey.QUERY_ANSWER])
        self._schedule = _Schedule(0, False)
        if StateKey.QUERY_TURN in stored:
            self._schedule = msgspec.json.decode(stored[StateKey.QUERY_TURN], type=_Schedule)
        self._emitted: Table | None = None
        """For a cube: the identity of each cell in the last answer, and a hash of its values."""
        if StateKey.QUERY_ANSWER in stored:
            self._emitted = tables.unpack(stored[StateKey.QUERY_ANSWER])

    def _is_stale(self, batch: Batch) -> bool:
        return bool(self._schedule.is_stale or batch.rows.num_rows or batch.gone)

    def _waited_us(self, moment: Moment) -> int:
        """Return the time since the query last ran. A system clock set back counts as waiting."""
        return abs(moment.now_us - self._schedule.asked_us)

    def question(self, batch: Batch, moment: Moment) -> Question | None:
        pause_us = self._every_us
        if moment.behind[0]:
            pause_us = max(pause_us, _BACKLOG_EVERY_US)
        is_due = moment.quiet_us is not None and self._waited_us(moment) >= pause_us
        if self._is_stale(batch) and (is_due or moment.final):
            return replace(self._question, variables=dict(moment.variables))
        return None

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        outcome = Outcome(tables.table_of([], 0))
        if batch.answer is None:
            schedule = _Schedule(self._schedule.asked_us, self._is_stale(batch))
            if schedule.is_stale and moment.quiet_us is not None:
                outcome.wake_us = max(self._every_us - self._waited_us(moment), 0)
        else:
            schedule = _Schedule(moment.now_us, is_stale=False)
            if self._question.cube:
                outcome = self._changed_cells(batch.answer, moment)
            else:
                outcome.rows = tables.stamped(batch.answer, moment.now_us)
        if schedule != self._schedule:
            self._schedule = schedule
            self._state.put(StateKey.QUERY_TURN, msgspec.json.encode(schedule))
        return outcome

    def _identities(self, levels: list[Column], count: int, prefix: str) -> Column:
        """Return each cell's identity. One that format 1 emitted keeps the spelling that it has."""
        canonical = columns.joined(prefix, columns.key_text(levels, count))
        if self._emitted is None:
            return canonical
        spelt = columns.joined(prefix, columns.key_spelling(levels, count))
        return pc.if_else(columns.among(spelt, self._emitted[IDENTITY]), spelt, canonical)

    def _changed_cells(self, cells: Table, moment: Moment) -> Outcome:
        """Emit the cells that are new or have changed, and retract those that no longer exist."""
        count = len(cells)
        asked = [name for name in self._question.by if name != self._question.pivot]
        levels = {resolve(name, cells.column_names) for name in asked} - {None}
        identities = self._identities(cells.columns[: len(levels)], count, moment.name[:8])
        hidden = {IDENTITY: identities, AS_OF: tables.repeat(0, count)}
        before = self._emitted
        now = pa.table(hidden | {"hash": _row_hashes(cells)})
        hidden[REVISED] = tables.repeat(before is not None, count)
        rows = tables.stamped(pa.table(tables.columns_of(cells) | hidden), moment.now_us)
        outcome = Outcome(rows)
        if before is not None:
            has_known_values = columns.among(now["hash"], before["hash"])
            has_known_identity = columns.among(now[IDENTITY], before[IDENTITY])
            outcome.rows = rows.filter(pc.invert(pc.and_(has_known_values, has_known_identity)))
            gone = before.filter(pc.invert(columns.among(before[IDENTITY], now[IDENTITY])))
            outcome.gone = gone.drop_columns("hash") if gone else None
        if outcome.rows or outcome.gone:
            self._emitted = now
            self._state.put(StateKey.QUERY_ANSWER, tables.pack(now))
        return outcome


def _row_hashes(cells: Table) -> Column:
    """Hash each row. Floats are rounded first, as the order of adding moves a sum's last digits."""
    rounded = []
    for values in cells.columns:
        if values.type == pa.float64():
            texts = [None if value is None else f"{value:.12g}" for value in values.to_pylist()]
            values = pa.array(texts, pa.string())
        rounded.append(values)
    lines = jsonrows.padded_lines(pa.table(rounded, cells.column_names)).splitlines()
    return columns.hashes(pa.array(lines, pa.string()))
