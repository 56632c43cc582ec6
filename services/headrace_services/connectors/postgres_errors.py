"""Tells PostgreSQL's errors that a row has caused from those that would meet any row.

The codes are those of "PostgreSQL Error Codes" in its manual. A code's first two characters are its class.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import asyncpg

_OF_THE_SERVER = {
    "08",  # Connection
    "25",  # Transaction state, as on a standby
    "28",  # Authorisation
    "40",  # Deadlock and serialisation
    "53",  # Resources, such as the disk
    "55",  # Locks, and objects that are not ready
    "57",  # Operator intervention, and timeouts
    "58",  # I/O
    "72",  # Snapshot too old
    "F0",  # Configuration
    "HV",  # Foreign data wrapper
    "XX",  # Internal
}
_OF_THE_STATEMENT = {
    "0A",  # Not supported
    "3F",  # No such schema
    "42",  # Syntax, missing objects and privileges
}
_JUDGES_OF_A_ROW = ("exec_stmt_raise", "ExecWithCheckOptions")
"""The server's functions that report a trigger's RAISE and a breach of row-level security."""


class RowError(Exception):
    """Some of the rows being written can never be. Its message is the dead letter's reason."""


def is_transient(error: asyncpg.PostgresError) -> bool:
    """Whether it tells of the server's state, so that the same statement may succeed later."""
    return error.sqlstate[:2] in _OF_THE_SERVER


def blames_a_row(error: asyncpg.PostgresError) -> bool:
    if error.sqlstate[:2] in _OF_THE_STATEMENT:
        return error.server_source_function in _JUDGES_OF_A_ROW
    return not is_transient(error)


@asynccontextmanager
async def savepoint(db: Any) -> AsyncIterator[None]:
    """Undo the block if it fails. asyncpg's own would stay open then, and each holds a lock."""
    await db.execute("SAVEPOINT part")
    try:
        yield
    except (RowError, asyncpg.PostgresError):
        if not db.is_closed():
            await db.execute("ROLLBACK TO part; RELEASE part")
        raise
    await db.execute("RELEASE part")
