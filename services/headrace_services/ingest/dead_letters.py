"""The dead letter of a record that could not be decoded."""

import base64
from collections.abc import Iterable, Iterator
from typing import NotRequired, TypedDict

from headrace_engine.log.batches import EncodedBatch
from headrace_engine.log.dead_letters import dead_letters
from headrace_services.formats.records import Reject

_BATCH_BYTES = 2**21
_LETTER_BYTES = 256
"""About what a letter takes besides its record and its header."""


class DeadLetter(TypedDict):
    """A row of the stream `dead_letters`, with all that is needed to publish its record again."""

    id: str
    stream: str
    reason: str
    record: str
    header: NotRequired[str]
    """For CSV, the lines that must stand above the record."""
    record_base64: NotRequired[str]
    """The record's exact bytes, if they are not UTF-8."""
    run: NotRequired[str]


def dead_letter_for(reject: Reject, letter_id: str, stream: str, position: str) -> DeadLetter:
    """Make a dead letter whose reason begins with `position`, such as "line 7"."""
    text = reject.original.decode(errors="replace")
    reason = f"{position}: {reject.reason}"
    letter = DeadLetter(id=letter_id, stream=stream, reason=reason, record=text)
    if reject.header:
        letter["header"] = reject.header
    if text.encode() != reject.original:
        letter["record_base64"] = base64.b64encode(reject.original).decode()
    return letter


def encoded_letters(letters: Iterable[DeadLetter], arrived_us: int) -> Iterator[EncodedBatch]:
    """Encode letters as batches that are ready to append. A full one is kept only compressed."""
    waiting = []
    size_bytes = 0
    for letter in letters:
        waiting.append(letter)
        size_bytes += _LETTER_BYTES + len(letter["record"]) + len(letter.get("header", ""))
        if size_bytes >= _BATCH_BYTES:
            yield EncodedBatch.of(dead_letters(waiting, arrived_us)).narrowed(frozenset())
            waiting = []
            size_bytes = 0
    if waiting:
        yield EncodedBatch.of(dead_letters(waiting, arrived_us))
