"""What `headrace init` does: write a first document that fits a file of events."""

import re
import shlex
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import pyarrow.compute as pc

from headrace.language import UsageError
from headrace_engine.rows import tables
from headrace_engine.rows.tables import Table
from headrace_services.formats.byte_source import ByteSource
from headrace_services.formats.declared import Declared
from headrace_services.formats.reading import reader_for
from headrace_services.formats.records import InputError
from headrace_services.formats.times import read_times

_KEY_VALUES_MAX = 1000
_MEANS_MAX = 5
_TIMES_SAMPLED = 100
_DOCUMENT = """<dscl name="{name}">
  <composition>
    <pipeline from="events" to="results">{stages}
    </pipeline>
  </composition>
</dscl>
"""


def write(file: Path, target: Path | None) -> str:
    """Write the document, and return a message that says how to run it."""
    name = re.sub(r"\W+", "-", file.name.partition(".")[0]).strip("-") or "events"
    target = target or Path(f"{name}.xml")
    stages = "".join(f"\n      {line}" for line in _stages(_read_sample(file)))
    try:
        with target.open("x", encoding="utf-8") as out:
            out.write(_DOCUMENT.format(name=name, stages=stages))
    except OSError as error:
        raise UsageError(
            f"cannot write {target}: {error.strerror}; name another with --output"
        ) from None
    command = ["headrace", "run", str(target)]
    command += ["--input", f"events={file}", "--output", "results=results.jsonl"]
    return f"Wrote {target}. Run it with:\n  {shlex.join(command)}"


def _read_sample(file: Path) -> Table:
    """Return the records of the file's first chunk."""
    try:
        reader = reader_for(ByteSource(str(file)), Declared())
        chunk = next(reader.chunks(0), None)
        parts = reader.decode(chunk.content, {}, 0).tables if chunk else []
    except InputError as error:
        raise UsageError(f"cannot read {file}: {error}") from None
    if not parts:
        raise UsageError(f"{file} has no record to learn from")
    return tables.concat_unmarked(parts)


def _stages(sample: Table) -> list[str]:
    """Return the lines of the pipeline: a window if a column holds times, and else a <select>."""
    kinds = {
        name: tables.shape_of(sample[name].type).kind
        for name in tables.visible(sample)
        if _can_be_named(name)
    }
    if not kinds:
        return []
    times = [name for name, kind in kinds.items() if _holds_times(sample, name, kind)]
    if not times:
        return [f"<select columns={quoteattr(' '.join(map(_quoted, kinds)))}/>"]

    # The key is a text column of few values, whose name the window does not use for its own output.
    values_max = min(_KEY_VALUES_MAX, sample.num_rows // 2)
    keys = [
        name
        for name, kind in kinds.items()
        if kind == "text"
        and name not in (*times, "n", "revision")
        and pc.count_distinct(sample[name]).as_py() <= values_max
    ]
    numbers = [
        name
        for name, kind in kinds.items()
        if kind in ("integer", "double") and name.lower() != "id"
    ]
    size = "1d" if kinds[times[0]] == "date" else "1h"
    by = f" by={quoteattr(_quoted(keys[0]))}" if keys else ""
    means = [
        f"  <aggregate name={quoteattr('mean_' + name)}>avg({escape(_quoted(name))})</aggregate>"
        for name in numbers[:_MEANS_MAX]
    ]
    return [
        f'<window time={quoteattr(times[0])} size="{size}"{by}>',
        '  <aggregate name="n">count(*)</aggregate>',
        *means,
        "</window>",
    ]


def _can_be_named(column: str) -> bool:
    """Return whether a document can refer to the column."""
    return bool(column) and column.isprintable() and column == column.strip() and "`" not in column


def _holds_times(sample: Table, column: str, kind: str) -> bool:
    if kind == "text":
        return not read_times(sample[column][:_TIMES_SAMPLED], "time").null_count
    return kind in ("time", "date")


def _quoted(column: str) -> str:
    """Return a column's name as an expression writes it, in backticks if it needs them."""
    if column.isidentifier() and column.lower() not in ("null", "true", "false", "not"):
        return column
    return f"`{column}`"
