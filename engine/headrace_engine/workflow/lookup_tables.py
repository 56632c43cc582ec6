"""Reads the lookup tables that the operator has declared. Like a service, a table can be down."""

import asyncio
from functools import partial
from typing import Any

from msgspec.structs import replace

from headrace_broker.computing import MarkingExecutor
from headrace_broker.faults import FailedError, Kind, failed
from headrace_dscl.elements.document import Stream
from headrace_engine.crashes.guard import IsolatedError
from headrace_engine.crashes.work import NamedWork
from headrace_engine.engine import Engine
from headrace_engine.workflow.ports import Requester

_SLOW_S = 2.0


class TableError(FailedError):
    """A table cannot be read. Its fault names the table as the service."""

    def __init__(
        self, table: str, kind: Kind, message: str, hint: str, may_be_misnamed: bool = False
    ) -> None:
        """`may_be_misnamed`: the table is absent or invalid, and this process has never read it."""
        super().__init__(replace(failed(kind, message, hint).fault, service=table))
        self.may_be_misnamed = may_be_misnamed


async def read_table(
    engine: Engine, name: str, declaration: Stream | None, requester: Requester | None
) -> Any:
    """Return a table's rows, or raise `TableError`. A slow read shows as a wait of the requester."""
    work = NamedWork({"table": name}, f"loading the table {name}")
    read = partial(_read, engine, name, declaration, requester)
    try:
        return await engine.crash_guard.watch(work, read)
    except IsolatedError as error:
        raise TableError(name, "unavailable", str(error), "mend the table") from None


async def _read(
    engine: Engine, name: str, declaration: Stream | None, requester: Requester | None
) -> Any:
    """The read has a thread of its own, as a database that hangs would block one of the engine's."""
    thread = MarkingExecutor(1, "table")
    reading = asyncio.get_running_loop().run_in_executor(
        thread, engine.tables[name], declaration, engine.memory.limit_bytes
    )
    thread.shutdown(wait=False)
    if requester is None:
        return await reading
    try:
        done, _ = await asyncio.wait([reading], timeout=_SLOW_S)
        if done:
            return reading.result()
        with requester.waiting("service", name, f"the table {name!r} is being read"):
            return await requester.scope.wait(reading)
    finally:
        reading.cancel()
