"""Holds an input that must be read to its end before any of it can be used."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile, gettempdir

from headrace_services.formats.records import InputError, reason_of

_IN_MEMORY_BYTES_MAX = 16 * 2**20


@contextmanager
def spooled(parts: Iterable[bytes | bytearray]) -> Iterator[SpooledTemporaryFile[bytes]]:
    """Yield a file with all the parts. A large one is on disk, with no name that could outlive it."""
    with SpooledTemporaryFile(_IN_MEMORY_BYTES_MAX) as file:
        try:
            for part in parts:
                file.write(part)
            file.seek(0)
        except OSError as error:
            raise InputError(
                f"it cannot be unpacked into {gettempdir()}: {reason_of(error)}; "
                "set TMPDIR to a folder that has room"
            ) from None
        yield file
