"""The content codings of request bodies (RFC 9110, section 8.4).

aiohttp's own unpacking is off: it passes on a body whose coding it does not know, and takes gzip
that was cut short for the whole.
"""

import io
from collections.abc import Iterable, Sequence

import pyarrow as pa
from aiohttp import web

from headrace.node.errors import RequestError

CODECS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "gzip", "br": "brotli", "zstd": "zstd"}
"""Arrow's codec for each coding. Its `gzip` also reads the zlib format, which HTTP calls `deflate`."""
_STACKED_MAX = 2
_PART_BYTES = 2**16


class CodingError(Exception):
    """A body's Content-Encoding is one that the server does not unpack."""


def parse(header_values: Iterable[str]) -> list[str]:
    """Return the codings that Content-Encoding headers name, in the order in which they were applied."""
    names = [name.strip().lower() for value in header_values for name in value.split(",")]
    codings = [name for name in names if name not in ("", "identity")]
    for coding in codings:
        if coding not in CODECS:
            raise CodingError(
                f"the Content-Encoding {coding!r} is unknown; use one of {', '.join(CODECS)}, or none"
            )
    if len(codings) > _STACKED_MAX:
        raise CodingError(f"Content-Encoding may name {_STACKED_MAX} codings at most")
    return codings


def unpack(body: bytes, codings: Sequence[str], bytes_max: int) -> bytes:
    """Undo the codings. It stops as soon as the result is over `bytes_max`."""
    for coding in reversed(codings):
        unpacked = io.BytesIO()
        try:
            with pa.CompressedInputStream(pa.BufferReader(body), CODECS[coding]) as stream:
                while part := stream.read(_PART_BYTES):
                    unpacked.write(part)
                    if unpacked.tell() > bytes_max:
                        raise web.HTTPRequestEntityTooLarge(bytes_max)
        except OSError as error:
            raise RequestError(f"the body is not sound {coding}: {error}") from None
        body = unpacked.getvalue()
    return body
