"""The notices of one outbox that do not fit in memory. They are in keyed state, and only there.

A key is the hash of a notice's subject, and then its number in the outbox. So a subject's notices
are read in order. Reading goes round the subjects, and one with many notices holds up no other.
"""

import msgspec
import xxhash
from msgspec import Struct

from headrace_dscl import decimals
from headrace_engine.engine import Engine
from headrace_engine.storage.journal import encode
from headrace_engine.storage.keys import AlertKey, KeyedStateOwner
from headrace_engine.storage.state_tree import StateTree
from headrace_services.alerting.records import Notice

_PAGE_NOTICES_MAX = 1000
_PAGE_BYTES_MAX = 4 * 2**20
_AFTER_ALL = "~"
"""Sorts after any hexadecimal digit."""
_decode = msgspec.json.Decoder(Notice, float_hook=decimals.from_stored).decode


class BacklogSummary(Struct):
    """What is known of a backlog without reading it."""

    count: int = 0
    next_number: int = 0
    """It is above the number of each notice."""
    largest_bytes: int = 1


class Backlog:
    """Stores and takes notices, each with its key in the outbox, in the journal's open transaction."""

    def __init__(self, engine: Engine, outbox_tree: StateTree) -> None:
        self._engine = engine
        self._tree = outbox_tree.child(AlertKey.BACKLOG)
        name = xxhash.xxh3_128_hexdigest(outbox_tree.path.encode())
        self._owner = f"{KeyedStateOwner.NOTICES} {name}"
        self.summary = self._tree.get(AlertKey.BACKLOG, BacklogSummary) or BacklogSummary()
        self._cursor = ""

    def __len__(self) -> int:
        return self.summary.count

    def put(self, key: str, notice: Notice) -> None:
        data = encode(notice)
        subject = xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(notice.subject))
        self._engine.journal.changes.keyed_state[self._owner, f"{subject}/{key}"] = data
        summary = self.summary
        summary.count += 1
        summary.next_number = max(summary.next_number, int(key, 16) + 1)
        summary.largest_bytes = max(summary.largest_bytes, len(data))
        self._tree.set(AlertKey.BACKLOG, summary)

    async def take(self) -> list[tuple[str, Notice]]:
        """Remove and return the oldest notices of the next subjects. Call one at a time.

        Meanwhile, only notices that are newer than all the others may be put.
        """
        engine = self._engine
        limit = min(1 + _PAGE_BYTES_MAX // self.summary.largest_bytes, _PAGE_NOTICES_MAX)
        await engine.journal.durable()
        page = await engine.store.scan(self._owner, self._cursor, _AFTER_ALL, limit)
        if not page and self._cursor:
            page = await engine.store.scan(self._owner, "", _AFTER_ALL, limit)

        taken = [(stored_key.partition("/")[2], _decode(data)) for stored_key, data in page]
        for stored_key, _ in page:
            engine.journal.changes.keyed_state[self._owner, stored_key] = None
            self._cursor = stored_key.partition("/")[0] + _AFTER_ALL
        self.summary.count -= len(page)
        if self.summary.count:
            self._tree.set(AlertKey.BACKLOG, self.summary)
        else:
            self.summary = BacklogSummary()
            self._tree.drop(AlertKey.BACKLOG)
        return taken
