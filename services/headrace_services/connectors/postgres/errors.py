"""Classifies PostgreSQL's errors: those that a row caused, and those that any row would meet.

The codes are listed under "PostgreSQL Error Codes" in its manual. The first two characters of a
code are its class.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import asyncpg

_SERVER_CLASSES = {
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
_STATEMENT_CLASSES = {
    "0A",  # Not supported
    "3F",  # No such schema
    "42",  # Syntax, missing objects and privileges
}
_ROW_CHECK_FUNCTIONS = ("exec_stmt_raise", "ExecWithCheckOptions")
"""The server's functions that report a trigger's RAISE and a breach of row-level security."""


class RowError(Exception):
    """Some of the rows can never be written. The message becomes the dead letter's reason."""


def is_transient(error: asyncpg.PostgresError) -> bool:
    """Return whether the error is due to the server's state, so that a retry may succeed."""
    return error.sqlstate[:2] in _SERVER_CLASSES


def is_row_error(error: asyncpg.PostgresError) -> bool:
    """Return whether the values of some row caused the error."""
    if error.sqlstate[:2] in _STATEMENT_CLASSES:
        return error.server_source_function in _ROW_CHECK_FUNCTIONS
    return not is_transient(error)


@asynccontextmanager
async def savepoint(db: Any) -> AsyncIterator[None]:
    """Roll the block back if it fails.

    asyncpg's nested transaction would leave its savepoint open after a rollback, and each open
    savepoint holds a lock.
    """
    await db.execute("SAVEPOINT part")
    try:
        yield
    except RowError, asyncpg.PostgresError:
        if not db.is_closed():
            await db.execute("ROLLBACK TO part; RELEASE part")
        raise
    await db.execute("RELEASE part")
