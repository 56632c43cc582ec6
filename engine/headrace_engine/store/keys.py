"""Every name under which something is stored."""

from typing import Final


class Owner:
    """The owners of entries, apart from runs, which are their own."""

    STREAM_HEADS: Final = "streams"
    SEGMENTS: Final = "segments"
    SEGMENT_GARBAGE: Final = "segment garbage"
    LOST_EVENTS: Final = "lost events"


class Catalogue:
    """In a stream's branch of `Owner.SEGMENTS`, beside an entry for each file."""

    FORGOTTEN_SCHEMAS: Final = "forgotten schemas"


PATH_SEPARATOR: Final = "\x1f"
"""Between the names in an entry's key. Names in documents are printable, so none holds this."""
