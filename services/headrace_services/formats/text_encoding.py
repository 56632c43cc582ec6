"""Converts text from the codec that a stream declares to UTF-8, which is all that readers know."""

import codecs

from headrace_services.formats.records import InputError

NOT_UTF_8 = 'not UTF-8 text; give its <stream> encoding="…", such as "cp1252" or "utf-16"'
_BIG_ENDIAN_MARKS = {"utf-16": codecs.BOM_UTF16_BE, "utf-32": codecs.BOM_UTF32_BE}


def is_utf_8(encoding: str) -> bool:
    """Return whether a declared encoding, which may be empty, needs no conversion."""
    return encoding in ("", "utf-8", "utf-8-sig")


def codec_for(encoding: str, start: bytes) -> str:
    """Return a codec that works from any line of a text. UTF-16 has its byte order at the `start`."""
    if encoding not in _BIG_ENDIAN_MARKS:
        return "utf-8" if is_utf_8(encoding) else encoding
    return f"{encoding}-be" if start.startswith(_BIG_ENDIAN_MARKS[encoding]) else f"{encoding}-le"


def to_utf_8(data: bytes, encoding: str) -> bytes:
    """Convert a whole text. Raises `InputError` if it does not fit the codec."""
    if is_utf_8(encoding):
        return data
    try:
        "a".encode(encoding)
    except LookupError, ValueError:
        raise InputError(f"no text encoding is named {encoding!r}") from None
    return Transcoder(codecs.lookup(encoding).name, data).convert(data, is_last=True)


def message_as_utf_8(message: bytes, encoding: str) -> bytes:
    """Convert a broker's message. One that does not fit stays as it is, for its dead letter."""
    try:
        return to_utf_8(message, encoding)
    except InputError:
        return message


class Transcoder:
    """Converts one text piece by piece, and keeps count of its original bytes."""

    def __init__(self, encoding: str, start: bytes) -> None:
        """`start` is the text's first bytes."""
        self._encoding = encoding
        self._codec = codec_for(encoding, start)
        self._decoder = codecs.getincrementaldecoder(self._codec)()
        self._offset = 0

    def restart(self, offset: int) -> None:
        """Go on from the start of a line at that offset in the original."""
        self._decoder.reset()
        self._offset = offset

    def convert(self, data: bytes, is_last: bool = False) -> bytes:
        """Convert the next bytes, without a byte-order mark. Raises `InputError`."""
        is_first = self._offset == 0
        self._offset += len(data)
        try:
            text = self._decoder.decode(data, is_last)
        except UnicodeDecodeError as error:
            at = self._offset - len(error.object) + error.start
            raise InputError(
                f"byte {at:,} (0x{error.object[error.start]:02X}) is not {self._encoding} text; "
                'mend it, or give its <stream> another encoding="…"'
            ) from None
        except UnicodeError as error:
            raise InputError(f"it is not {self._encoding} text: {error}") from None
        if is_first:
            text = text.removeprefix("\ufeff")
        return text.encode(errors="surrogatepass")

    def offset_of(self, rest: bytes | bytearray) -> int:
        """Return where `rest`, the end of what has been converted, begins in the original."""
        undecoded, _ = self._decoder.getstate()
        original = rest.decode(errors="surrogatepass").encode(self._codec)
        return self._offset - len(undecoded) - len(original)
