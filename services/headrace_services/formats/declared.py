"""What documents have said of how a stream's records are to be read."""

from msgspec import Struct

from headrace_dscl.elements.document import Stream
from headrace_dscl.shapes import Shape
from headrace_dscl.values import TYPES


class Declared(Struct, frozen=True, omit_defaults=True):
    types: dict[str, str] = {}
    formats: dict[str, str] = {}
    missing: tuple[str, ...] = ()
    separator: str = ""
    decimal: str = ""
    dates: str = ""
    unnamed: str = ""
    skip: int | None = None

    def updated(self, stream: Stream | None) -> "Declared":
        """What a declaration leaves out stays as it was."""
        if stream is None:
            return self
        formats = self.formats | {field.name: field.format for field in stream.fields}
        return Declared(
            self.types | {field.name: field.type for field in stream.fields},
            {name: form for name, form in formats.items() if form},
            stream.missing or self.missing,
            stream.separator or self.separator,
            stream.decimal or self.decimal,
            stream.dates or self.dates,
            stream.unnamed or self.unnamed,
            self.skip if stream.skip is None else stream.skip,
        )

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: TYPES[kind] for name, kind in self.types.items()}
