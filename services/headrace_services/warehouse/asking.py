"""The step of `<query>` and `<analyse>`: when to ask, and which rows of the answer to pass on."""

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from headrace_engine.keyed import columns
from headrace_engine.questions import Question
from headrace_engine.rows import jsonrows, tables
from headrace_engine.rows.tables import Table
from headrace_engine.stages import Batch, Machine, Moment, Outcome, State

_TURN, _SEEN = "turn", "seen"
_BEHIND_S = 60
"""While a backlog is worked off, an answer is due only for each so long a stretch of its arrivals."""


class Asking(Machine):
    def __init__(self, question: Question, every_s: float, state: State) -> None:
        self._question, self._every_us, self._state = question, round(every_s * 1e6), state
        cells = state.get([_TURN, _SEEN])
        self._asked_us, self._is_owed = msgspec.json.decode(cells.get(_TURN, b"[0, false]"))
        self._seen = (
            tables.unpack(cells[_SEEN])["hash"] if _SEEN in cells else pa.array([], pa.int64())
        )

    def _owes(self, batch: Batch) -> bool:
        return bool(self._is_owed or batch.rows.num_rows or batch.gone)

    def question(self, batch: Batch, moment: Moment) -> Question | None:
        pause_us = max(self._every_us, _BEHIND_S * 10**6 * moment.behind[0])
        is_due = moment.quiet_us is not None and moment.now_us - self._asked_us >= pause_us
        if self._owes(batch) and (is_due or moment.final):
            return replace(self._question, variables=dict(moment.variables))
        return None

    def step(self, batch: Batch, moment: Moment) -> Outcome:
        before = self._asked_us, self._is_owed
        if batch.answer is None:
            self._is_owed, rows = self._owes(batch), tables.table_of([], 0)
        else:
            self._asked_us, self._is_owed = moment.now_us, False
            rows = self._changed(batch.answer) if self._question.cube else batch.answer
            rows = tables.stamped(rows, moment.now_us)
        if (turn := (self._asked_us, self._is_owed)) != before:
            self._state.put(_TURN, msgspec.json.encode(turn))
        is_waiting = self._is_owed and moment.quiet_us is not None
        return Outcome(
            rows,
            wake_us=max(self._asked_us + self._every_us - moment.now_us, 0) if is_waiting else None,
        )

    def _changed(self, cells: Table) -> Table:
        # The order of adding moves a sum's last digits, which is no change.
        rounded = [
            pa.array([None if v is None else f"{v:.12g}" for v in values.to_pylist()], pa.string())
            if values.type == pa.float64()
            else values
            for values in cells.columns
        ]
        lines = jsonrows.json_lines(pa.table(rounded, cells.column_names)).splitlines()
        hashes = columns.hashes(pa.array(lines, pa.string()))
        changed = cells.filter(pc.invert(columns.among(hashes, self._seen)))
        if len(changed) or len(hashes) != len(self._seen):
            self._seen = hashes
            self._state.put(_SEEN, tables.pack(pa.table({"hash": hashes})))
        return changed
