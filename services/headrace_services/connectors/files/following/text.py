"""Reads the lines of a followed file in the encoding that its stream declares."""

from headrace_services.connectors.files.following.content import LogContent
from headrace_services.formats.byte_source import RECORD_BYTES_MAX
from headrace_services.formats.text_encoding import codec_for

_HEAD_BYTES = 2**16


class LogText:
    """The lines of a file's content. Sizes and offsets count the file's own bytes."""

    def __init__(self, content: LogContent, encoding: str, prefix: bytes = b"") -> None:
        """`prefix` is what was carried over from the previous generation."""
        self._content = content
        self._codec = codec_for(encoding, prefix or (content.read(0, 4) if encoding else b""))
        self._line_feed = "\n".encode(self._codec)

    def to_utf_8(self, original: bytes) -> bytes:
        """Convert bytes in order to look at them. Those that do not fit are left to the reader."""
        if self._codec == "utf-8":
            return original
        return original.decode(self._codec, "replace").encode(errors="replace")

    def as_prefix(self, text: bytes) -> bytes:
        """Convert UTF-8 to what a file in this encoding would begin with."""
        if self._codec == "utf-8":
            return text
        mark = "\ufeff" if len(self._line_feed) > 1 else ""
        return (mark + text.decode()).encode(self._codec)

    def head(self) -> bytes:
        """Return the start of the content, as UTF-8."""
        return self.to_utf_8(self._content.read(0, _HEAD_BYTES))

    def head_size(self) -> int:
        """Return the size of the whole lines at the start of the content."""
        size = len(self._content.read(0, _HEAD_BYTES))
        return size - len(self.last_line(size))

    def first_line(self) -> tuple[bytes, bool]:
        """Return the first line as UTF-8 with its line break, and whether it is as long as it gets."""
        start = self._content.read(0, _HEAD_BYTES)
        line, line_break, _ = self.to_utf_8(start).partition(b"\n")
        return line + line_break, bool(line_break) or len(start) == _HEAD_BYTES

    def last_line(self, stop: int) -> bytes:
        """Return the file's own bytes between the last line break before `stop`, and `stop`."""
        count = 2**12
        unit = len(self._line_feed)
        while True:
            count = min(count, stop)
            start = stop - count
            tail = self._content.read(start, count)
            found = tail.rfind(self._line_feed)
            while found >= 0 and (start + found) % unit:  # It is parts of two characters.
                found = tail.rfind(self._line_feed, 0, found + unit - 1)
            if found >= 0:
                return tail[found + unit :]
            if count >= min(stop, RECORD_BYTES_MAX):
                return tail.rpartition("\r".encode(self._codec))[2]
            count *= 16

    def is_line_end(self, position: int) -> bool:
        """Return whether a line break, or the end of the content, is at a position."""
        return self.to_utf_8(self._content.read(position, len(self._line_feed))) in b"\r\n"
