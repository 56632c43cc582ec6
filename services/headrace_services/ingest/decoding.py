"""Turns a chunk of records into batches for the log, with no more work than the stream needs.

No choice that is made here changes what an event reads as.
"""

from msgspec import Struct

from headrace_engine.log.batches import EncodedBatch, Wanted
from headrace_engine.rows.tables import Table
from headrace_services.formats.jsonlines import JsonLines
from headrace_services.formats.records import Content, Decoded, Fields, Reader

SKIM_FROM_BYTES = 2**18
# Skimming is worth it if at most this share of the fields is wanted. It saves less on a server, whose
# compaction parses all fields later.
_SHARE_MAX = 0.25
_SHARE_MAX_IF_COMPACTED = 0.1


class DecodeHints(Struct, frozen=True):
    """What the stream's writer knows about the work that is worth doing."""

    wanted: Wanted
    """The fields that the stream's readers use."""
    will_compact: bool
    is_disk_behind: bool
    """Whether earlier batches wait for the disk. Only then does compression save time."""


def decode(
    reader: Reader, content: Content, fields: Fields, arrived: int, hints: DecodeHints
) -> tuple[Decoded, list[EncodedBatch]]:
    """Decode one of a reader's pieces, and encode its events as batches that are ready to append."""
    if isinstance(reader, JsonLines) and hints.wanted and len(content.text) >= SKIM_FROM_BYTES:
        share_max = _SHARE_MAX_IF_COMPACTED if hints.will_compact else _SHARE_MAX
        if found := reader.skim(content, fields, arrived, hints.wanted, share_max):
            decoded, skimmed = found
            return decoded, [EncodedBatch.of_json(skimmed, compress=hints.is_disk_behind)]
    decoded = reader.decode(content, fields, arrived)
    batches = [_narrowed(batch, hints.wanted) for batch in encoded(decoded.tables, hints)]
    decoded.tables.clear()  # This frees the columns that are not wanted.
    return decoded, batches


def _narrowed(batch: EncodedBatch, wanted: Wanted) -> EncodedBatch:
    return batch.narrowed(wanted) if wanted and len(batch.data) >= SKIM_FROM_BYTES else batch


def encoded(parts: list[Table], hints: DecodeHints) -> list[EncodedBatch]:
    """Encode tables of events as batches that are ready to append."""
    return [EncodedBatch.of(table, compress=hints.is_disk_behind) for table in parts]
