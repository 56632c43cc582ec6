"""Many calls of one function, each with a single row, in one request.

A stage that looks for the rows at fault in a batch would otherwise pay a round trip, a commit and a
change of thread for each attempt. The function sees no difference: it is called with one row at a time,
in order, under that row's own idempotency key.

The request is for the reserved operation `OPERATION`, which a host of an older release rejects. It has
the rows, and the parameters `plan` and `parameters`. The reply has a `RowResult` for each of the
first rows. Those that it leaves out have not succeeded.
"""

import math
import time
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from headrace_broker.faults import Fault
from headrace_broker.kit.encoding import decode_arguments, encode_result
from headrace_broker.kit.service import CURRENT

OPERATION = ".each-row"


class Plan(Struct, frozen=True):
    """How to call the function with the rows."""

    operation: str
    keys: list[str]
    """The idempotency key for each row."""
    retries: int
    """How often to repeat, at once, a call that ends in `error`."""
    time_s: float
    """No call begins after this long."""


class RowResult(Struct):
    """The attempts with one row."""

    faults: list[Fault]
    has_succeeded: bool = False
    reply: Any = None


class RowCalls:
    """Follows a plan. Iterating gives each call's arguments, and the caller reports how it ends."""

    def __init__(self, plan: Plan, arguments: dict[str, Any], trace: str) -> None:
        self._plan = plan
        self._arguments = arguments
        self._trace = trace
        self._current = RowResult([])
        self._deadline = time.monotonic() + plan.time_s
        self.results: list[RowResult] = []

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for key, row in zip(self._plan.keys, self._arguments["rows"], strict=True):
            encoded = encode_result(self._arguments | {"rows": [row]})
            result = self._current = RowResult([])
            while not self._is_final(result):
                is_outage = result.faults and result.faults[-1].kind != "error"
                if is_outage or time.monotonic() > self._deadline:
                    return
                CURRENT.set((key, len(result.faults) + 1, self._trace))
                yield decode_arguments(encoded)  # The function is free to change its copy.
            self.results.append(result)

    def _is_final(self, result: RowResult) -> bool:
        if result.has_succeeded or not result.faults:
            return result.has_succeeded
        latest = result.faults[-1]
        if latest.kind == "rejected" or latest.outcome:
            return True
        return latest.kind == "error" and len(result.faults) > self._plan.retries

    def stop(self) -> None:
        """Begin no further call. Any thread may call this."""
        self._deadline = -math.inf

    def succeeded(self, reply: Any) -> None:
        self._current.has_succeeded = True
        self._current.reply = reply

    def failed(self, fault: Fault) -> None:
        self._current.faults.append(fault)
