"""How a `Changes` becomes rows in PostgreSQL.

Entries and keyed state share the table `headrace.items`. An item's name is one byte for its kind,
then its owner, a separator and its key. Names are bytes because PostgreSQL's text cannot hold NUL.
"""

from typing import Any, NamedTuple

from headrace_broker.pacing import in_slices
from headrace_engine.storage import Changes, pack_attempt

ENTRY = b"e"
KEYED_STATE = b"c"
SEPARATOR = b"\xff"
"""No UTF-8 text has this byte, and it sorts after every byte that UTF-8 does have."""


class ItemName(NamedTuple):
    """The parts of an item's name."""

    kind: bytes
    """`ENTRY` or `KEYED_STATE`."""
    owner: str
    key: str

    @classmethod
    def parse(cls, name: bytes) -> ItemName:
        owner, _, key = name[1:].partition(SEPARATOR)
        return cls(name[:1], owner.decode(), key.decode())


def item_name(kind: bytes, owner: str, key: str = "") -> bytes:
    """Return an item's name. Without a key, that is the prefix of all of the owner's items."""
    return b"%b%b\xff%b" % (kind, owner.encode(), key.encode())


def item_key(name: bytes) -> str:
    """Return only the key in an item's name."""
    return name.partition(SEPARATOR)[2].decode()


async def apply(db: Any, epoch: int, changes: Changes) -> None:
    """Write the changes with one call of the procedure in postgres.sql, which checks the epoch."""
    deleted_names = []
    new_items = []
    for kind, values in (ENTRY, changes.entries), (KEYED_STATE, changes.keyed_state):
        async for (owner, key), value in in_slices(values.items()):
            name = item_name(kind, owner, key)
            if value is None:
                deleted_names.append(name)
            else:
                new_items.append((name, value))

    # One statement may not change a row twice, so only the last attempt in each slot is sent.
    latest_attempts = {(attempt.run, attempt.slot): attempt for attempt in changes.attempts}
    new_attempts = [(one.run, one.slot, pack_attempt(one)) for one in latest_attempts.values()]

    cleared_prefixes = [KEYED_STATE + prefix.encode() for prefix in changes.cleared]
    cleared_prefixes += [item_name(ENTRY, owner, prefix) for owner, prefix in changes.dropped]

    await db.execute(
        "CALL headrace.apply($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)",
        epoch,
        list(changes.documents.items()),
        list(changes.runs.values()),
        new_attempts,
        cleared_prefixes,
        [],
        deleted_names,
        new_items,
        changes.batches,
        list(changes.trimmed),
        list(changes.trimmed.values()),
    )
