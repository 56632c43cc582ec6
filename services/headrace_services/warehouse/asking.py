"""The step of `<query>` and `<analyse>`: when to ask, and which rows of the answer to pass on."""

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_engine.questions import Question
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import AS_OF, IDENTITY, REVISED, Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State
from headrace_engine.storage.keys import StateKey
from headrace_engine.streaming.state_backend import columns

_BEHIND_S = 60
"""While a backlog is worked off, an answer is due only for each so long a stretch of its arrivals."""


class Asking(Machine):
    def __init__(self, question: Question, every_s: float, state: State) -> None:
        self._question, self._every_us, self._state = question, round(every_s * 1e6), state
        cells = state.get([StateKey.QUERY_TURN, StateKey.QUERY_ANSWER])
        self._asked_us, self._is_owed = msgspec.json.decode(
            cells.get(StateKey.QUERY_TURN, b"[0, false]")
        )
        self._seen = (
            tables.unpack(cells[StateKey.QUERY_ANSWER]) if StateKey.QUERY_ANSWER in cells else None
        )

    def _owes(self, batch: Batch) -> bool:
        return bool(self._is_owed or batch.rows.num_rows or batch.gone)

    def _waited_us(self, moment: Moment) -> int:
        """Since it last asked. If the system clock has been set back, that counts as waiting."""
        return int(abs(moment.now_us - self._asked_us))

    def question(self, batch: Batch, moment: Moment) -> Question | None:
        pause_us = max(self._every_us, _BEHIND_S * 10**6 * moment.behind[0])
        is_due = moment.quiet_us is not None and self._waited_us(moment) >= pause_us
        if self._owes(batch) and (is_due or moment.final):
            return replace(self._question, variables=dict(moment.variables))
        return None

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        before = self._asked_us, self._is_owed
        outcome = Outcome(tables.table_of([], 0))
        if batch.answer is None:
            self._is_owed = self._owes(batch)
            if self._is_owed and moment.quiet_us is not None:
                outcome.wake_us = max(self._every_us - self._waited_us(moment), 0)
        else:
            self._asked_us, self._is_owed = moment.now_us, False
            if self._question.cube:
                outcome = self._changed(batch.answer, moment)
            else:
                outcome.rows = tables.stamped(batch.answer, moment.now_us)
        if (turn := (self._asked_us, self._is_owed)) != before:
            self._state.put(StateKey.QUERY_TURN, msgspec.json.encode(turn))
        return outcome

    def _changed(self, cells: Table, moment: Moment) -> Outcome:
        """A cell is a row that is revised when it changes, and retracted when it is no more."""
        count, levels = (
            len(cells),
            {*map(str.lower, self._question.by)} - {self._question.pivot.lower()},
        )
        # The order of adding moves a sum's last digits, which is no change.
        rounded = [
            pa.array([None if v is None else f"{v:.12g}" for v in values.to_pylist()], pa.string())
            if values.type == pa.float64()
            else values
            for values in cells.columns
        ]
        lines = jsonrows.json_lines(pa.table(rounded, cells.column_names)).splitlines()
        keys = columns.key_text(cells.columns[: len(levels)], count)
        marks = {IDENTITY: columns.joined(moment.name[:8], keys), AS_OF: tables.repeat(0, count)}
        seen, now = (
            self._seen,
            pa.table(marks | {"hash": columns.hashes(pa.array(lines, pa.string()))}),
        )
        marks[REVISED] = tables.repeat(seen is not None, count)
        outcome = Outcome(tables.stamped(pa.table(tables.columns_of(cells) | marks), moment.now_us))
        if seen is not None:
            outcome.rows = outcome.rows.filter(pc.invert(columns.among(now["hash"], seen["hash"])))
            lost = seen.filter(pc.invert(columns.among(seen[IDENTITY], now[IDENTITY])))
            outcome.gone = lost.drop_columns("hash") if lost else None
        if outcome.rows or outcome.gone:
            self._seen = now
            self._state.put(StateKey.QUERY_ANSWER, tables.pack(now))
        return outcome
