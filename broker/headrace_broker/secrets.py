"""Hiding the operator's secrets in whatever comes back from a service."""

import base64
import html
import re
from collections.abc import Iterable, Iterator

MARK = b"[secret]"
CHARS_MIN = 4
_WHOLE_WORD_BELOW = 8
SECRET_NAME = re.compile("auth|key|token|secret|passw|cookie|sig|credential", re.IGNORECASE)
"""A header or query parameter with such a name holds a secret, even if it is written out."""


def _spellings(char: str) -> bytes:
    """A character as itself, or as JSON, a URL or XML may write it."""
    if char.isascii() and char.isalnum():
        return char.encode()
    utf16 = char.encode("utf-16-be").hex()
    texts = [
        re.escape(html.escape(char)),
        "&apos;" if char == "'" else r"\+" if char == " " else re.escape(char),
        rf"\\*{re.escape(char)}",
        "".join(rf"\\+u{utf16[at : at + 4]}" for at in range(0, len(utf16), 4)),
        "".join(f"%(?:25)?{byte:02x}" for byte in char.encode()),
        f"&#0*{ord(char)};|&#x0*{ord(char):x};",
    ]
    return f"(?:{'|'.join(texts)})".encode()


def _patterns(secret: str) -> Iterator[bytes]:
    spelt = b"".join(map(_spellings, secret))
    if len(secret) < _WHOLE_WORD_BELOW:
        yield rb"(?<![a-z0-9])" + spelt + rb"(?![a-z0-9])"
        return
    yield spelt
    # Base64 has three spellings, by where the secret starts. Their ends depend on its neighbours.
    for offset in range(3):
        data = bytes(offset) + secret.encode()
        inner = base64.b64encode(data).decode()[(offset * 4 + 2) // 3 : len(data) * 4 // 3]
        yield b"".join(rb"(?:[-+_]|\\?/)" if c in "+/" else c.encode() for c in inner)


class Secrets:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = {value for value in values if len(value) >= CHARS_MIN}
        ordered = sorted(self.values, key=len, reverse=True)
        patterns = [pattern for value in ordered for pattern in _patterns(value)]
        self._pattern = re.compile(b"|".join(patterns), re.IGNORECASE) if patterns else None

    def hide(self, data: bytes) -> bytes:
        return self._pattern.sub(MARK, data) if self._pattern else data

    def hide_text(self, text: str) -> str:
        return self.hide(text.encode(errors="replace")).decode(errors="replace")
