"""The dead letter of a record that could not be decoded."""

import base64
from typing import NotRequired, TypedDict

from headrace_services.formats.records import Reject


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
