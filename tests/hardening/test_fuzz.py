"""Our own parsers, on seeded mutations of sound input. Each gives a result or its own kind of error, quickly.

`ROUNDS=100000 pytest tests/hardening/test_fuzz.py` goes on for longer.
"""

import os
import random
import re
import time
from contextlib import suppress

import pytest

from headrace import config
from headrace.language import VOCABULARY, UsageError
from headrace_broker.faults import FailedError
from headrace_broker.transports import templates
from headrace_dscl import messages
from headrace_dscl.durations import parse_duration
from headrace_dscl.errors import DocumentError, InvalidError
from headrace_dscl.expressions import Expression
from headrace_dscl.expressions.evaluate import NeedsDuckDbError
from headrace_dscl.graph import chart
from headrace_dscl.network import Network
from headrace_engine.rows import jsonrows, projection
from headrace_services.formats.byte_source import MemorySource
from headrace_services.formats.declared import Declared
from headrace_services.formats.reading import reader_for
from headrace_services.formats.records import InputError
from support.shell import EXAMPLES, ROOT

ROUNDS = int(os.environ.get("ROUNDS", 800))
MANUAL = "".join(page.read_text() for page in sorted((ROOT / "docs").rglob("*.md")))
ODD = [
    *(c.encode() for c in "\"'`\\,;\t\n\r ()[]{}.:-+*/%$=<>&0é\0\ufeff\u0663\u2028😀"), b"\xff", b"\r\n", b"\\u0000", b"\\ud800",
    b"-1", b"1e999", b"9223372036854775808", b"9" * 400, b"null", b"NaN", b"0000-00-00", b"9999-12-31", b"",
]  # fmt: skip
EXPRESSIONS = b"""a + 1 * (b - 2) // 3 % 4 ** 2
case when a between 1 and 2 then 'x' || t else null end
o.f[1] in (1, 2) and not t ilike 'a%' or $v is distinct from `a`
cast(t as int) + try_cast(a as double) + '1'::bigint
extract(year from timestamp '2026-03-01 08:00' at time zone 'UTC' + interval 5 minutes)
{a: [1, 2.5], b: t[2:4]}.a[-1]
coalesce(round(b, 1), abs(-a), length(upper(t)), len(range(3)))""".splitlines()
TABLES = [
    b'#datatype,long,string\n#default,1,\n,"a","b"\n,m,s\n,1,"1.10"\n\nNext export\nb,a\nwarm,2\n3,true\n',
    b'id,when,amount,note\n1,2026-03-01 08:00,1.5,"a, b"\n2,2026-03-02 09:00,NA,"two\nlines"\n3,2026-03-03 10:00,7,\n',
    b"Report\n\nDate;Time;Value;Ok\n13/03/2004;18.00.00;1.234,5;TRUE\n14/03/2004;19.00.00;-200;false\n;;;\n",
    b"a\tb\tc\n007\t1 Mar 2026\t12%\n008\t2 Mar 2026\t9%\n",
]
RECORDS = [
    b'{"a": 1, "t": "x", "o": {"f": [1, 2]}}\n{"a": 1.5, "t": null, "o": {"g": true}}\n{"a": 9007199254740993, "l": [[]]}\n',
    b'[\n{"a": 1, "l": [{"x": 1}]},\n{"a": 2, "l": [{"x": "y"}]}\n]',
]


def mutated(rng, seeds):
    """Whole words are moved about too, or little would get past the first check."""
    parts, other = (re.findall(rb"<[^<>]*/>|\w+|\W", rng.choice(seeds)) for _ in range(2))
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(parts) + 1)
        like = [
            p for p in other if parts[at : at + 1] and p[:1].isalnum() == parts[at][:1].isalnum()
        ]
        new = rng.choice(
            [
                [rng.choice(ODD)],
                rng.sample(like, bool(like)),
                parts[at : at + rng.randint(1, 9)] * 2,
            ]
        )
        parts[at : at + rng.randint(0, 1)] = new
    return b"".join(parts)


def document(data, folder):
    with suppress(DocumentError):
        return chart(Network(data, "d.xml", VOCABULARY))


def expression(data, folder):
    values = {"a": 2, "b": 1.5, "t": "12", "o": {"f": [1]}, "$v": None}
    with suppress(InvalidError, FailedError):
        parsed = Expression(data.decode(errors="replace"))
        with suppress(NeedsDuckDbError):
            return [parsed.evaluate(values.get)]
        names = [*parsed.named("name"), *("$" + name for name in parsed.named("variable"))]
        return [projection.evaluate(parsed, {name: values.get(name) for name in names})]


def events(suffix):
    def read(data, folder):
        with suppress(InputError):
            reader, fields, made = reader_for(MemorySource(data, suffix), Declared()), {}, []
            for chunk in reader.chunks(0):
                decoded = reader.decode(chunk.content, fields, 0)
                made += [jsonrows.padded_records(table) for table in decoded.tables]
                fields = decoded.fields
            return made

    return read


def settings(data, folder):
    (path := folder / "headrace.toml").write_bytes(data)
    with suppress(UsageError):
        return config.read(path)


def small(data, folder):
    text = data.decode(errors="replace")
    with suppress(InvalidError, FailedError):
        return (
            messages.fill(text, {"a": {"b": 1}}),
            templates.fill(text, {"a": 1}),
            parse_duration(text),
        )


TARGETS = {
    "documents": (document, [path.read_bytes() for path in sorted(EXAMPLES.rglob("*.xml"))]),
    "expressions": (expression, EXPRESSIONS),
    "csv": (events(".csv"), TABLES),
    "json": (events(""), RECORDS),
    "settings": (
        settings,
        [block.encode() for block in re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)],
    ),
    "durations and templates": (
        small,
        [b"1h30m", b"PT1.5S", b"250ms 2 d", b"{a.b} {{a}} ${a} {a}"],
    ),
}


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_answers_or_explains(tmp_path, name):
    (parse, seeds), rng, taken, faults = TARGETS[name], random.Random(name), 0, {}
    for _ in range(ROUNDS):
        data, began = mutated(rng, seeds), time.thread_time()
        try:
            taken += parse(data, tmp_path) is not None
        except Exception as error:
            faults.setdefault(f"{type(error).__name__}: {str(error)[:40]}", data)
        if time.thread_time() - began > 5:
            faults["it hangs"] = data
    assert faults == {}
    assert 0 < taken < ROUNDS
