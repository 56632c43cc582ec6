"""Hiding the operator's secrets in whatever comes back from a service."""

import base64
import html
import re
from collections.abc import Iterable, Iterator

MARK = b"[secret]"
CHARS_MIN = 4
_WHOLE_WORD_BELOW, _ANY_CASE_FROM = 8, 16
_SECRET_NAME = re.compile(
    r"(x-)?auth|sig|.*(authorization|cookie|token|secret|password|passwd|credentials?|signature|key)"
)
_OTHER_KEY = re.compile(r".*(partition|sort|routing|cache|idempotency|primary|foreign|public)-?key")


def names_a_secret(name: str) -> bool:
    """Whether a header, a variable or a query parameter of that name holds one, even written out."""
    name = name.lower().replace("_", "-")
    return bool(_SECRET_NAME.fullmatch(name)) and not _OTHER_KEY.fullmatch(name)


def _spellings(char: str) -> bytes:
    """A character as itself, or as JSON, a URL or XML may write it. No two of these match the same text."""
    if char.isascii() and char.isalnum():
        return char.encode()
    utf16 = char.encode("utf-16-be").hex()
    escapes = [
        "".join(rf"\\{{1,4}}u{utf16[at : at + 4]}" for at in range(0, len(utf16), 4)),
        "".join(f"%(?:25)?{byte:02x}" for byte in char.encode()),
        f"&#0{{0,4}}{ord(char)};|&#x0{{0,4}}{ord(char):x};",
    ]
    named = {"'": "&apos;", " ": "+"}.get(char) or html.escape(char)
    itself = (r"\\{0,3}" if char in '/"\\' else "") + re.escape(char)
    others = f"{re.escape(named)}|" * (named != char)
    return f"(?:(?i:{'|'.join(escapes)})|{others}{itself})".encode()


def _forms(secret: str) -> Iterator[tuple[str, bytes]]:
    """Each text that gives the secret away, and a pattern for its spellings."""
    spelt = b"".join(map(_spellings, secret))
    if len(secret) < _WHOLE_WORD_BELOW:
        yield secret, rb"(?<![A-Za-z0-9])%b(?![A-Za-z0-9])" % spelt
        return
    yield secret, b"(?i:%b)" % spelt if len(secret) >= _ANY_CASE_FROM else spelt
    # Base64 has three spellings, by where the secret starts. Their ends depend on its neighbours.
    for offset in range(3):
        data = bytes(offset) + secret.encode()
        inner = base64.b64encode(data).decode()[(offset * 4 + 2) // 3 : len(data) * 4 // 3]
        yield inner, b"".join(rb"(?:[-+_]|\\?/)" if c in "+/" else c.encode() for c in inner)


class Secrets:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = {value for value in values if len(value) >= CHARS_MIN}
        self._patterns = [
            (max(re.findall("[a-z0-9]*", text.lower()), key=len).encode(), re.compile(pattern))
            for value in sorted(self.values, key=len, reverse=True)
            for text, pattern in _forms(value)
        ]

    def hide(self, data: bytes) -> bytes:
        folded = data.lower() if self._patterns else b""
        for letters, pattern in self._patterns:
            if letters in folded:  # Every spelling has them, and looking for them is far quicker.
                data = pattern.sub(MARK, data)
        return data

    def hide_text(self, text: str) -> str:
        return self.hide(text.encode(errors="replace")).decode(errors="replace")
