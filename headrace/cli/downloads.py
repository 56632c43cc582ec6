"""Saving what a server sends as a file."""

import os
from collections.abc import AsyncIterable
from pathlib import Path

from headrace.language import UsageError
from headrace_engine.storage.directory import DATABASE_FILES, sync_directory


async def save(parts: AsyncIterable[bytes], file: Path, mode: int = 0o666) -> None:
    """Write the parts to a file, which appears whole and synced or else stays as it was."""
    if file.resolve().name in DATABASE_FILES:
        raise UsageError(f"{file.name} is the name of a store's own file; choose another")
    partial = file.with_name(f".headrace-{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as out:
            try:
                async for part in parts:
                    out.write(part)
                out.flush()
                os.fsync(out.fileno())
                partial.replace(file)
            finally:
                partial.unlink(missing_ok=True)
        sync_directory(file.resolve().parent)
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror or error}") from None
