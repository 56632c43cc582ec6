"""Recognises the formats that Headrace does not read, so that they are refused by name.

Nearly any text can be read as CSV of one column. So a text format is recognised only if its first line
fits, which a header does not, and nearly all of its other lines too.
"""

import re
from typing import NamedTuple

from headrace_services.formats.records import InputError

_SAMPLE_BYTES = 2**16
_SAMPLE_LINES = 200
_CONVERT = "convert it to JSON Lines, CSV or Parquet"
_SAVE_SHEET = "save the sheet as CSV"
_UNPACK = "unpack it, and give the file inside"
_DECOMPRESS = "decompress it, or pipe it in; only gzip is read as it is"
_LOG_JSON = "have its writer log JSON Lines, or convert it to that"

_BINARY_FORMATS = (
    ("an Excel workbook (xlsx)", rb"PK\x03\x04.*?(xl/|\[Content_Types\]\.xml.*?xl/)", _SAVE_SHEET),
    ("an OpenDocument spreadsheet (ods)", rb"PK\x03\x04.*?opendocument\.spreadsheet", _SAVE_SHEET),
    ("an Excel workbook (xls) or another Office file", rb"\xd0\xcf\x11\xe0", _SAVE_SHEET),
    ("a zip archive", rb"PK\x03\x04", _UNPACK),
    ("a tar archive", rb".{257}ustar(\0| +\0)", _UNPACK),
    ("a 7z archive", rb"7z\xbc\xaf", _UNPACK),
    ("compressed with zstd", rb"\x28\xb5\x2f\xfd", _DECOMPRESS),
    ("compressed with bzip2", rb"BZh[1-9]1AY&SY", _DECOMPRESS),
    ("compressed with xz", rb"\xfd7zXZ\0", _DECOMPRESS),
    ("compressed with lz4", rb"\x04\x22\x4d\x18", _DECOMPRESS),
    ("Avro", rb"Obj\x01", _CONVERT),
    ("ORC", rb"ORC.{0,15}[\0-\x08]", _CONVERT),
    ("an Arrow or Feather file", rb"ARROW1\0\0", f"{_CONVERT}, or publish it as Arrow over HTTP"),
    ("an SQLite database", rb"SQLite format 3\0", "export a table as CSV"),
    ("a DuckDB database", rb".{8}DUCK.\0", "export a table as Parquet"),
    ("HDF5 or NetCDF", rb"\x89HDF|CDF[\x01\x02\x05]", _CONVERT),
    ("a PDF document", rb"%PDF-[0-9]", "export the data as CSV from where it was made"),
    ("an image", rb"\x89PNG|\xff\xd8\xff[\xdb\xe0-\xef]", "give a file of records"),
)
"""Each format's name, a pattern for its first bytes, and what to do."""


class _TextFormat(NamedTuple):
    name: str
    advice: str
    start: str = ""
    """A pattern for the start of the text."""
    line: str = ""
    """A pattern for the start of each line but blank ones and comments."""
    share_min: float = 0.8
    """The share of lines that must fit. A log may have some odd ones."""


_INFLUX_NAME = r"(?:[^\s,=\\]|\\.)++"
_INFLUX_FIELD = rf'{_INFLUX_NAME}=(?:"(?:[^"\\]|\\.)*+"|[-+0-9.eE]++[iu]?|(?i:true|false|t|f))'
_TEXT_FORMATS = (
    _TextFormat(
        "HTML", "save its table as CSV", start=r"(?i)<(!doctype html|html[\s>]|table[\s>]+<)"
    ),
    _TextFormat(
        "XML",
        _CONVERT,
        start=r"(?s)<\?xml|<!--|<!DOCTYPE|<\w[^<>]*>[ \r\n]\s*<.*(</|/>)|<\w[^<>]*><\w",
    ),
    _TextFormat(
        "Influx line protocol",
        "export it as CSV, as `influx query --raw` does, or have Telegraf write JSON",
        line=rf"{_INFLUX_NAME}(,{_INFLUX_NAME}={_INFLUX_NAME})* "
        rf"{_INFLUX_FIELD}(,{_INFLUX_FIELD})*( -?[0-9]+)?\s*$",
    ),
    _TextFormat(
        "Prometheus text",
        _CONVERT,
        start=r'(?s).*?(# (HELP|TYPE) |\{\w+=")|[a-z]+_\w+ [0-9.]+\s+[a-z]+_\w+ ',
        line=r"[A-Za-z_:][\w:]*(\{.*\})? +([-+0-9.eE]+|NaN|[+-]?Inf)( [0-9.-]+)?\s*$",
    ),
    _TextFormat(
        "Graphite plaintext", _CONVERT, line=r"[A-Za-z][\w-]*\.\S+ [-0-9.e]+ [0-9]{10}\s*$"
    ),
    _TextFormat("StatsD text", _CONVERT, line=r"[\w.-]+:[-+0-9.]+\|(c|g|ms|h|s|d)\b"),
    _TextFormat("logfmt", _LOG_JSON, line=r'[\w.@-]+=("(\\.|[^"\\])*+"|[^\s"]*+) +[\w.@-]+='),
    _TextFormat(
        "syslog",
        _LOG_JSON,
        line=r"<[0-9]{1,3}>\S|([A-Z][a-z]{2} [ 0-9]?[0-9] [0-9:.]{8,}|[0-9-]{10}T[0-9:.+Z-]+) \S+ \S+: ",
    ),
    _TextFormat(
        "a web server's access log",
        _LOG_JSON,
        line=r"\S+( \S+){2,3} \[[0-9]{2}/[A-Z][a-z]{2}/[0-9]{4}:",
    ),
    _TextFormat("a W3C access log", _LOG_JSON, start=r"(#.*\n)*#Fields: date time "),
    _TextFormat(
        "an SQL dump", "export a table as CSV", start=r"(--.*\n|\s)*+(CREATE TABLE|INSERT INTO) "
    ),
    _TextFormat(
        "YAML",
        "convert it to JSON",
        start=r"(?s).*\n.",
        line=r"---\s*$|\.\.\.\s*$|- |-\s*$| +\S|[\w.-]+:( |\s*$)",
        share_min=1.0,
    ),
)


def refuse_foreign_bytes(head: bytes) -> None:
    """Raise `InputError` if an input's first bytes are those of a binary format that is not read."""
    for name, pattern, advice in _BINARY_FORMATS:
        if re.match(pattern, head[:_SAMPLE_BYTES], re.DOTALL):
            raise _refusal(name, advice)


def refuse_foreign_text(head: bytes) -> None:
    """Raise `InputError` if an input's first lines are those of a text format that is not read."""
    sample = head[:_SAMPLE_BYTES]
    if len(head) > _SAMPLE_BYTES:
        sample = sample.rpartition(b"\n")[0]
    text = sample.decode(errors="replace").lstrip("\ufeff\r\n")
    lines = [line for line in text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES] if line.strip()]
    lines = [line for line in lines if not line.startswith("#")]
    for known in _TEXT_FORMATS:
        if (not known.line or _lines_fit(lines, known)) and re.match(known.start, text):
            raise _refusal(known.name, known.advice)


def _lines_fit(lines: list[str], known: _TextFormat) -> bool:
    if not lines or lines[0][0].isspace() or not re.match(known.line, lines[0]):
        return False
    fitting = sum(bool(re.match(known.line, line)) for line in lines)
    return fitting >= known.share_min * len(lines)


def _refusal(name: str, advice: str) -> InputError:
    return InputError(f"it is {name}, which Headrace does not read; {advice}")
