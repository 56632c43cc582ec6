"""`headrace init`: a first document that fits a file."""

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

_KEYS_MAX, _MEANS_MAX = 1000, 5
_DOCUMENT = """<dscl name="{name}">
  <composition>
    <pipeline from="events" to="results">{stages}
    </pipeline>
  </composition>
</dscl>
"""


def init(file: Path, target: Path | None) -> str:
    """Write the document, and say how to run it."""
    name = re.sub(r"\W+", "-", file.name.partition(".")[0]).strip("-") or "events"
    target = target or Path(f"{name}.xml")
    try:
        reader = reader_for(ByteSource(str(file)), Declared())
        chunk = next(reader.chunks(0), None)
        parts = reader.decode(chunk.content, {}, 0).tables if chunk else []
    except InputError as error:
        raise UsageError(f"cannot read {file}: {error}") from None
    if not parts:
        raise UsageError(f"{file} has no record to learn from")
    stages = "".join(f"\n      {line}" for line in _stages(tables.concat(parts)))
    try:
        with target.open("x", encoding="utf-8") as out:
            out.write(_DOCUMENT.format(name=name, stages=stages))
    except OSError as error:
        raise UsageError(
            f"cannot write {target}: {error.strerror}; name another with --output"
        ) from None
    command = [
        "headrace",
        "run",
        str(target),
        "--input",
        f"events={file}",
        "--output",
        "results=results.jsonl",
    ]
    return f"Wrote {target}. Run it with:\n  {shlex.join(command)}"


def _stages(sample: Table) -> list[str]:
    """A window by the hour where there is a time, keyed by a column of few values."""
    kinds = {
        name: tables.shape_of(sample[name].type).kind
        for name in tables.visible(sample)
        if name.isprintable() and name == name.strip() != "" and "`" not in name
    }
    times = [
        name
        for name, kind in kinds.items()
        if kind in ("time", "date")
        or (kind == "text" and not read_times(sample[name][:100], "time").null_count)
    ]
    if not times:
        return [f"<select columns={quoteattr(' '.join(map(_spelt, kinds)))}/>"] if kinds else []
    few = min(_KEYS_MAX, sample.num_rows // 2)
    keys = [
        name
        for name, kind in kinds.items()
        if kind == "text"
        and name not in times
        and name not in ("n", "revision")
        and pc.count_distinct(sample[name]).as_py() <= few
    ]
    numbers = [
        name
        for name, kind in kinds.items()
        if kind in ("integer", "double") and name.lower() != "id"
    ]
    by = f" by={quoteattr(_spelt(keys[0]))}" if keys else ""
    return [
        f'<window time={quoteattr(times[0])} size="{"1d" if kinds[times[0]] == "date" else "1h"}"{by}>',
        '  <aggregate name="n">count(*)</aggregate>',
        *(
            f"  <aggregate name={quoteattr('mean_' + name)}>avg({escape(_spelt(name))})</aggregate>"
            for name in numbers[:_MEANS_MAX]
        ),
        "</window>",
    ]


def _spelt(name: str) -> str:
    return (
        name
        if name.isidentifier() and name.lower() not in ("null", "true", "false", "not")
        else f"`{name}`"
    )
