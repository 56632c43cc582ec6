"""The declared part of a stream's schema, which overrules what is inferred from its records."""

from msgspec import Struct

from headrace_dscl.elements.document import Stream
from headrace_dscl.shapes import Shape
from headrace_dscl.values import TYPES


class Declared(Struct, frozen=True, omit_defaults=True):
    """What the `<stream>` elements of documents have said about how to read a stream's records.

    The fields from `missing` on are that element's attributes. Empty means not declared.
    """

    types: dict[str, str] = {}
    """By field: the name of its type, as a document spells it."""
    formats: dict[str, str] = {}
    """By field: how its times are written."""
    missing: tuple[str, ...] = ()
    separator: str = ""
    decimal: str = ""
    dates: str = ""
    unnamed: str = ""
    skip: int | None = None
    encoding: str = ""
    timezone: str = ""

    def updated(self, stream: Stream | None) -> Declared:
        """Return this with a further declaration applied. What that leaves out stays as it was."""
        if stream is None:
            return self
        formats = self.formats | {field.name: field.format for field in stream.fields}
        return Declared(
            types=self.types | {field.name: field.type for field in stream.fields},
            formats={name: time_format for name, time_format in formats.items() if time_format},
            missing=stream.missing or self.missing,
            separator=stream.separator or self.separator,
            decimal=stream.decimal or self.decimal,
            dates=stream.dates or self.dates,
            unnamed=stream.unnamed or self.unnamed,
            skip=self.skip if stream.skip is None else stream.skip,
            encoding=stream.encoding or self.encoding,
            timezone=stream.timezone or self.timezone,
        )

    @property
    def shapes(self) -> dict[str, Shape]:
        """The declared fields, each with its type."""
        return {name: TYPES[kind] for name, kind in self.types.items()}

    @property
    def columns(self) -> list[str]:
        """The declared fields that are no paths. Every record has these, if only as NULL."""
        return [name for name in self.types if "." not in name]
