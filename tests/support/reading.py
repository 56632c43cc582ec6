"""Reads a real file through the readers alone, which is quick enough to try every cut of it."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from headrace_engine.rows import jsonrows
from headrace_services.formats.byte_source import ByteSource
from headrace_services.formats.declared import Declared
from headrace_services.formats.reading import reader_for


@dataclass
class Found:
    fields: dict
    rows: list = field(default_factory=list)
    rejects: list = field(default_factory=list)
    """The line, counted from 1, and the bytes of each."""
    remarks: list = field(default_factory=list)


def read(content, name="in.csv", fields=None, resumes=False, **declared):
    """If it `resumes`, each chunk is read by a new reader, as after a crash."""
    found = Found(fields or {})
    offset, state, line = 0, b"", None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        while True:
            source = ByteSource(str(path))
            try:
                reader = reader_for(source, Declared(**declared), state=state)
                line = reader.lines_before if line is None else line
                for chunk in reader.chunks(offset):
                    decoded = reader.decode(chunk.content, found.fields, 0)
                    found.fields = decoded.fields
                    found.rows += [
                        row for part in decoded.tables for row in jsonrows.padded_records(part)
                    ]
                    found.rejects += [(line + r.line + 1, r.original) for r in decoded.rejects]
                    found.remarks += chunk.left_out
                    offset, state, line = chunk.offset, chunk.state, line + decoded.lines
                    if resumes:
                        break
                else:
                    return found
            finally:
                source.close()
