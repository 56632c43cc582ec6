"""Decodes a group of writes piece by piece, into batches of events and of dead letters.

A rejected record is several Python objects until its dead letter is encoded. Only one piece is in
that state at a time, so the memory that bad input takes, and the time for which it holds a worker
thread or the GIL, do not grow with its size.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Literal

from msgspec import Struct, field

from headrace_dscl.shapes import Shape
from headrace_engine.log.batches import EncodedBatch
from headrace_services.formats import cloudevents
from headrace_services.formats.arrow import Arrow
from headrace_services.formats.byte_source import MemorySource
from headrace_services.formats.cloudevents import Attributes
from headrace_services.formats.declared import Declared
from headrace_services.formats.dialect import CsvDialect
from headrace_services.formats.jsonlines import JsonLines
from headrace_services.formats.reading import read_csv_body
from headrace_services.formats.records import Content, Fields, InputError, Reader, Reject
from headrace_services.ingest.dead_letters import DeadLetter, encoded_letters
from headrace_services.ingest.decoding import DecodeHints, decode, encoded

BODY_REJECTS_MAX = 5_000_000
BODY_LETTER_BYTES_MAX = 256 * 2**20
_REJECTS_AHEAD_MAX = 2**12
_KEPT_BYTES_MAX = 64 * 2**20
"""A larger write is kept only in its stored form, as no cache would hold its tables."""

type BodyFormat = Literal["lines", "csv", "arrow"]
type LetterMaker = Callable[[Reject, Reader], DeadLetter]


class StreamSchema(Struct):
    """A stream's schema: what documents have declared, and what its CSV has shown so far.

    It is stored, and is replaced rather than changed, as worker threads read it.
    """

    fields: dict[str, Shape] = {}
    declared: Declared = Declared()
    dialect: CsvDialect = field(default_factory=CsvDialect, name="habits")
    """The dialect of the stream's earlier CSV, for a body that is too small to show its own."""


class Records(Struct, frozen=True):
    """Undecoded records, and how to decode them."""

    content: Content
    size_bytes: int
    reader: Reader | BodyFormat
    """The reader that has cut this chunk, or the format of a whole body."""
    attributes: Attributes | None = None
    """If the records are the data of a CloudEvent, its attributes, which every row gets."""
    can_be_refused: bool = False
    """Whether a publisher has them, and can mend them. A source would only send them again."""


class GroupDecoder:
    """The decoding of some writes as one. Its methods may run on a worker thread, one at a time."""

    reader: Reader
    """It is chosen in the first step."""

    def __init__(
        self,
        parts: list[Records],
        letter_makers: Sequence[LetterMaker],
        schema: StreamSchema,
        arrived_us: int,
        hints: DecodeHints,
    ) -> None:
        """Each part has its letter maker. Only JSON Lines may come in several parts."""
        self._parts = parts
        self._letter_makers = letter_makers
        self.schema = schema
        """The schema that it decodes with. It may commit only while that is the stream's."""
        self._arrived_us = arrived_us
        self._hints = hints
        self.fields: Fields = schema.fields
        self.batches: list[EncodedBatch] = []
        self.letters: list[EncodedBatch] = []
        self.line_counts = [0] * len(parts)
        """How many lines or records each write has."""
        self.rejected = [0] * len(parts)
        self._pieces: Iterator[Content] | None = None
        self._next_piece: Content | None = None
        self._lines = 0
        self._rejects: list[Reject] = []
        """Those of the last piece, until they have their dead letters."""
        self._rejects_line = 0
        """The line at which that piece starts."""

    @property
    def is_done(self) -> bool:
        return self._pieces is not None and self._next_piece is None and not self._rejects

    def speculate(self) -> GroupDecoder | None:
        """Decode ahead of the group's turn, up to the first piece that has rejects.

        Return None if that fails, or has too many rejects to keep. The cause of a failure may be a
        schema that is out of date. Any other cause recurs in the group's turn.
        """
        try:
            while not (self.is_done or self._rejects):
                self._decode_piece()
        except Exception:
            return None
        return self if len(self._rejects) <= _REJECTS_AHEAD_MAX else None

    def step(self) -> None:
        """Finish one piece. It must be the group's turn, as a letter has its line in the source."""
        if not self._rejects:
            self._decode_piece()
        if self._rejects:
            self._encode_letters()

    def _open(self) -> Iterator[Content]:
        """Choose the reader, and return the pieces."""
        first = self._parts[0]
        declared = self.schema.declared
        content = first.content
        if first.reader == "lines":
            self.reader = JsonLines(MemorySource(b"", ""), declared)
            content = b"".join(part.content for part in self._parts)
        elif first.reader == "csv":
            self.reader, content = read_csv_body(content, declared, self.schema.dialect)
        elif first.reader == "arrow":
            self.reader = Arrow(declared, first.size_bytes // max(content.num_rows, 1))
        else:
            self.reader = first.reader
        if len(self._parts) > 1:
            self.line_counts = [part.content.count(b"\n") for part in self._parts]
        return self.reader.pieces(content) if content else iter(())

    def _decode_piece(self) -> None:
        if self._pieces is None:
            self._pieces = self._open()
            self._next_piece = next(self._pieces, None)
        piece = self._next_piece
        if piece is None:
            return
        if attributes := self._parts[0].attributes:
            decoded = self.reader.decode(piece, self.fields, self._arrived_us)
            cloudevents.add_attributes(decoded, attributes, self.schema.declared)
            batches = encoded(decoded.tables, self._hints)
        else:
            decoded, batches = decode(
                self.reader, piece, self.fields, self._arrived_us, self._hints
            )
        if self._parts[0].size_bytes > _KEPT_BYTES_MAX:
            batches = [batch.narrowed(frozenset()) for batch in batches]
        self.batches += batches
        self.fields = decoded.fields
        self._rejects = decoded.rejects
        self._rejects_line = self._lines
        self._lines += decoded.lines
        if len(self._parts) == 1:
            self.line_counts = [self._lines]
        self._next_piece = next(self._pieces, None)

    def _encode_letters(self) -> None:
        can_be_refused = len(self._parts) == 1 and self._parts[0].can_be_refused
        size_bytes = sum(len(batch.data) for batch in self.letters)
        for batch in encoded_letters(self._made_letters(), self._arrived_us):
            self.letters.append(batch)
            size_bytes += len(batch.data)
            is_over = self.rejected[0] > BODY_REJECTS_MAX or size_bytes > BODY_LETTER_BYTES_MAX
            if can_be_refused and is_over:
                raise InputError(
                    f"it would make over {BODY_REJECTS_MAX:,} dead letters, or over "
                    f"{BODY_LETTER_BYTES_MAX >> 20} MiB of them, so none of it is stored; "
                    f"one reason is: {self._rejects[0].reason}"
                )
        self._rejects = []

    def _made_letters(self) -> Iterator[DeadLetter]:
        """Yield the letter of each reject, and count it for its write."""
        first_lines = [0, *accumulate(self.line_counts[:-1])]
        for line_in_piece, original, reason, header in self._rejects:
            line = self._rejects_line + line_in_piece
            index = bisect_right(first_lines, line) - 1
            self.rejected[index] += 1
            within_write = Reject(line - first_lines[index], original, reason, header)
            yield self._letter_makers[index](within_write, self.reader)
