"""Hiding the operator's secrets in whatever comes back from a service.

Messages and logs lose every occurrence. A result is data, so a secret that could be there by
chance, as a word or a number could, is hidden only where the result presents it as a credential.
"""

import base64
import html
import re
from collections.abc import Iterable, Iterator
from typing import Any

MARK = b"[secret]"
_MARK_TEXT = MARK.decode()
CHARS_MIN = 4
_WHOLE_WORD_BELOW = 8
"""A shorter secret is hidden only where it is a whole word."""
_ANY_CASE_FROM = 16
"""A secret this long is hidden in any letter case."""
_SECRET_NAME = re.compile(
    r"(x-)?auth|sig|.*(authorization|cookie|token|secret|password|passwd|credentials?|signature|key)"
)
_OTHER_KEY = re.compile(r".*(partition|sort|routing|cache|idempotency|primary|foreign|public)-?key")
_ORDINARY = re.compile(r"[0-9]{1,11}|(?=.{1,15}$)(?:(?:[A-Z]?[a-z]+|[A-Z]+)(?:[-_.]|$))+")
"""A short number, or a word or a few, such as `guest` or `read-only`."""
_CREDENTIAL_NAMES = (
    "authorization|auth|cookie|token|secret|password|passwd|pass|pwd|credentials?|signature"
    "|(?:api|access|secret|private)[-_]?key"
)
_WORD_START = rb"(?:(?<![A-Za-z0-9])|(?<=%[0-9A-Fa-f]{2})|(?<=\\[nrt]))"
_WORD_END = rb"(?![A-Za-z0-9])"


def names_a_secret(name: str) -> bool:
    """Whether the name of a header, a variable or a query parameter marks its value as a secret."""
    name = name.lower().replace("_", "-")
    return bool(_SECRET_NAME.fullmatch(name)) and not _OTHER_KEY.fullmatch(name)


def _spellings(char: str) -> bytes:
    """Return a pattern for a character as itself, or as JSON, a URL or XML may escape it.

    No two of its alternatives match the same text.
    """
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
    others = f"{re.escape(named)}|" if named != char else ""
    return f"(?:(?i:{'|'.join(escapes)})|{others}{itself})".encode()


def _forms(secret: str, is_in_data: bool) -> Iterator[tuple[str, bytes]]:
    """Yield each text that gives the secret away, with a pattern for its spellings."""
    spelt = b"".join(map(_spellings, secret))
    if len(secret) >= _ANY_CASE_FROM:
        yield secret, b"(?i:%b)" % spelt
    elif not is_in_data and len(secret) >= _WHOLE_WORD_BELOW:
        yield secret, spelt
    elif not (is_in_data and _ORDINARY.fullmatch(secret)):
        yield secret, _WORD_START + spelt + _WORD_END
    if len(secret) < _WHOLE_WORD_BELOW:
        return
    # Base64 has three spellings, by where the secret starts. Their ends depend on its neighbours.
    for offset in range(3):
        data = bytes(offset) + secret.encode()
        inner = base64.b64encode(data).decode()[(offset * 4 + 2) // 3 : len(data) * 4 // 3]
        yield inner, b"".join(rb"(?:[-+_]|\\?/)" if c in "+/" else c.encode() for c in inner)


class _Patterns:
    """The compiled patterns of some secrets, longest first.

    Each is paired with a run of letters that all its matches contain.
    """

    def __init__(self, secrets: Iterable[str], is_in_data: bool) -> None:
        self.all = [
            (_letters(text), re.compile(pattern))
            for secret in sorted(secrets, key=len, reverse=True)
            for text, pattern in _forms(secret, is_in_data)
        ]

    def hide(self, data: bytes) -> bytes:
        folded = data.lower() if self.all else b""
        for letters, pattern in self.all:
            if letters in folded:  # Looking for them is far quicker than matching.
                data = pattern.sub(MARK, data)
        return data


def _letters(text: str) -> bytes:
    """Return the longest run of ASCII letters and digits in a text, in lower case."""
    return max(re.findall(b"[a-z0-9]*", text.encode().lower()), key=len, default=b"")


class Secrets:
    """A set of secrets to redact: with `hide_text` in messages, with `hide_in` in results."""

    def __init__(self, values: Iterable[str] = (), names: Iterable[str] = ()) -> None:
        """`names` are those of the headers, variables and query parameters that carry them."""
        self.values = {value for value in values if len(value) >= CHARS_MIN}
        self.names = set(names)
        self._in_messages = _Patterns(self.values, is_in_data=False)
        self._in_data = _Patterns(self.values, is_in_data=True)
        self._ordinary = {value for value in self.values if _ORDINARY.fullmatch(value)}
        own = (re.escape(name.replace("_", "-")).replace(r"\-", "[-_]") for name in self.names)
        # A name may end a longer one, as in db_password or accessToken, but not a word, as in bypass.
        name = rf"(?:(?<![A-Za-z])|(?=[A-Z][a-z]))(?i:{'|'.join([*own, _CREDENTIAL_NAMES])})"
        self._credential_name = re.compile(rf"{name}$")
        assigned = rf"""{name}\\?["']?(?:\s?[:=>]\s?|%3[ADad])\[?\\?["']?"""
        lead = rf"{assigned}|\b(?:Bearer|Basic) |://[^\s/:@]*:"
        ordinary = "|".join(map(re.escape, sorted(self._ordinary, key=len, reverse=True)))
        self._as_credential = re.compile(rf"({lead})(?:{ordinary})(?![A-Za-z0-9])")

    def hide(self, data: bytes) -> bytes:
        """Replace the secrets in a message or a log with `MARK`."""
        return self._in_messages.hide(data)

    def hide_text(self, text: str) -> str:
        return self.hide(text.encode(errors="replace")).decode(errors="replace")

    def may_be_in(self, data: bytes) -> bool:
        """Test an encoded result quickly. If this is false, `hide_in` would change nothing."""
        folded = data.lower() if self.values else b""
        return any(letters in folded for letters, _ in self._in_messages.all)

    def hide_in(self, value: Any, name: str = "") -> Any:
        """Return a JSON value without the secrets that it echoes. `name` is that of its field."""
        if isinstance(value, str):
            return self._hide_in_text(value, name)
        if isinstance(value, dict):
            # Headers are also listed as {"name": …, "value": …}.
            label = str(value.get("name", value.get("key", "")))
            return {
                self.hide_in(field): self.hide_in(item, label if field == "value" else field)
                for field, item in value.items()
            }
        if isinstance(value, list):
            if len(value) == 2 and isinstance(value[0], str):  # And as [name, value].
                label = value[0] if self._credential_name.search(value[0]) else name
                return [self.hide_in(value[0], name), self.hide_in(value[1], label)]
            return [self.hide_in(item, name) for item in value]
        if type(value) is int and str(value) in self.values:
            is_echo = str(value) not in self._ordinary or self._credential_name.search(name)
            return _MARK_TEXT if is_echo else value
        return value

    def _hide_in_text(self, text: str, name: str) -> str:
        data = text.encode(errors="replace")
        if not self.may_be_in(data):
            return text
        if self._credential_name.search(name):
            return self.hide_text(text)
        text = self._in_data.hide(data).decode()
        return self._as_credential.sub(rf"\1{_MARK_TEXT}", text) if self._ordinary else text
