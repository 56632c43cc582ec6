"""How the cells of CSV become values: dialects, types that drift, and quotes."""

import csv
import json
from collections import defaultdict

import pytest

from headrace_engine.rows.json_parsing import FIELDS_MAX
from support.reading import read
from support.shell import outside_data
from support.world import World, document
from test_file_formats import COPY, ingested, refusal


def test_bad_csv_records_spoil_no_others(world):
    good = "".join(f"{i},x\n" for i in range(40))
    rows, dead = ingested(
        world, f'n,s\n1,"open\n{good}oops,x\n1,2,3\n5,5" disk\n'.encode() + b"6,\xff\n", "in.csv"
    )
    assert (len(rows), rows[-1]) == (42, {"n": 5, "s": '5" disk'})
    assert [letter["reason"][:19] for letter in dead] == [
        "line 2: a quote is ",
        "line 44: it has 3 c",
        "line 46: not UTF-8 ",
    ]


@pytest.mark.parametrize("size", [30, 45, 64])
def test_a_quoted_line_break_survives_any_cut(world, set_batch_bytes, size):
    set_batch_bytes(size)
    rows, dead = ingested(world, "n,s\n0,z\n" + '1,"a\n,""b\n"\n' * 20, "in.csv")
    assert (rows[1:], dead) == ([{"n": 1, "s": 'a\n,"b\n'}] * 20, [])


@pytest.mark.parametrize(
    "content",
    [
        "n;v\n1\u00a0000;1\u00a0041,75\n750;2\n",
        "n;v\n1.000;1.041,75\n750;2\n",
        'n,v\n"1,000","1,041.75"\n750,2\n',
    ],
)
def test_marks_between_thousands(world, content):
    assert ingested(world, content, "in.csv")[0] == [{"n": 1000, "v": 1041.75}, {"n": 750, "v": 2}]


@pytest.mark.parametrize(
    "days",
    [
        ["1/3/2026", "14/3/2026"],
        ["3/1/2026", "03/14/2026"],
        ["01.03.2026", "14.03.2026"],
        ["2026/3/1", "2026/03/14"],
    ],
)
def test_dates_in_any_order_that_the_file_makes_plain(world, days):
    rows, _ = ingested(world, "day,at\n" + "".join(f"{day},{day} 8:10\n" for day in days), "in.csv")
    assert rows == [{"day": day, "at": f"{day}T08:10:00Z"} for day in ("2026-03-01", "2026-03-14")]


@pytest.mark.parametrize(
    ("content", "attribute", "row"),
    [
        ("day\n01/02/2026\n", 'dates="day-first"', {"day": "2026-02-01"}),
        ("day\n01/02/2026\n", 'dates="month-first"', {"day": "2026-01-02"}),
        ("a;b\n1,234;x\n", 'decimal=","', {"a": 1.234, "b": "x"}),
        ("a;b\n1.234;x\n", 'decimal=","', {"a": 1234, "b": "x"}),
        ("a;b\n1,234;x\n", 'decimal="."', {"a": 1234, "b": "x"}),
        ("id,v\n1,20,5\n2,21,5\n", 'unnamed="last"', {"id": 1, "v": 20, "column_3": 5}),
        ("a,b\nx,1,2\ny,3,4\n", 'unnamed="first"', {"column_1": "x", "a": 1, "b": 2}),
    ],
)
def test_what_is_ambiguous_gets_a_message_with_the_attribute_that_settles_it(
    tmp_path, content, attribute, row
):
    assert attribute in refusal(World(tmp_path), content)
    assert ingested(World(tmp_path), content, "in.csv", attributes=attribute)[0][0] == row


def test_the_order_of_dates_may_show_only_far_into_a_file(world):
    rows, _ = ingested(world, "day\n" + "01/02/2026\n" * 300_000 + "13/02/2026\n", "in.csv")
    assert (rows[0], rows[-1]) == ({"day": "2026-02-01"}, {"day": "2026-02-13"})


@pytest.mark.parametrize(
    ("content", "attributes"),
    [
        ('"a b","c.d"\n"1",7,8\n"2",7,8\n', ""),
        ("# by us, today\n# and more\na b,c.d\n7,8\na b,c.d\n", ""),
        ("sep=;\na b;c.d\n7;8\n", ""),
        ("made,by,us\na b:c.d\n7:8\n", 'skip="1" separator=":"'),
    ],
)
def test_headers_as_r_excel_and_people_write_them(world, content, attributes):
    assert ingested(world, content, "in.csv", attributes=attributes)[0][0].items() >= {
        ("a b", 7),
        ("c.d", 8),
    }


SPELLINGS = [
    "1 Mar 2026 13:05",
    "March 1, 2026 1:05 PM",
    "2026-03-01 01:05:00 PM",
    "2026-03-01 14:05:00 +0100",
]


@pytest.mark.parametrize("text", SPELLINGS)
def test_times_in_words_and_with_offsets(world, text):
    assert ingested(world, f'at\n"{text}"\n', "in.csv")[0] == [{"at": "2026-03-01T13:05:00Z"}]


def test_a_year_of_air_quality_as_a_european_spreadsheet_saved_it(world):
    content = outside_data("airquality/AirQualityUCI.csv").read_bytes()
    header, *records = csv.reader(content.decode().splitlines(), delimiter=";")
    days = defaultdict(list)
    for record in filter(any, records):
        numbers = [float(cell.replace(",", ".")) for cell in record[2:15]]
        days["-".join(reversed(record[0].split("/")))].append(numbers)
    names = header[2:15]
    world.feed("in", content, "air.csv")
    means = "".join(f'<aggregate name="{name}">avg(`{name}`)</aggregate>' for name in names)
    world.run(
        document(
            f'<pipeline from="in" to="out"><emit to="all"/><window time="Date" size="1d">{means}</window></pipeline>',
            more='<streams><stream name="in" missing="-200"/></streams>',
        )
    )
    events = world.rows("all")
    assert (len(events), world.rows("dead_letters")) == (9357, [])
    assert {type(event[name]) for event in events for name in names} == {int, float, type(None)}
    assert [row["window_start"][:10] for row in world.rows("out")] == list(days)
    for row, numbers in zip(world.rows("out"), days.values(), strict=True):
        known = ([n for n in column if n != -200] for column in zip(*numbers, strict=True))
        assert [row[name] for name in names] == pytest.approx(
            [sum(ns) / len(ns) if ns else None for ns in known]
        )


def test_declared_marks_for_missing(world):
    assert ingested(world, "a;b\n-200;1\n1,5;-200,0\n", "in.csv", attributes='missing="-200"')[
        0
    ] == [{"b": 1}, {"a": 1.5}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,2\n3,4\n", "no header"),
        ("name,note\nann,hi, there\nbob,yes, no\n", "quote cells"),
        ("a,b\n1,2,3,4\n2,3,4,5\n3,4,5,6\n", "names all 4 columns"),
    ],
)
def test_a_layout_that_is_in_doubt_stops_the_run(world, content, message):
    assert message in refusal(world, content, "in.csv")


def column(cells, **declared):
    """Return the values that some cells of one column become."""
    content = "i;v\n" + "".join(f"{i};{cell}\n" for i, cell in enumerate(cells))
    found = read(content, **declared)
    assert found.rejects == []
    return [row.get("v") for row in found.rows]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["9", "10", "warm"], [9, 10, "warm"]),
        (["warm", "cold", "9.5", "hot"], ["warm", "cold", 9.5, "hot"]),
        (["<0.5", "<0.5", "0.7", "NA", "12.25"], ["<0.5", "<0.5", 0.7, None, 12.25]),
        (["true", "false", "maybe", "true", "3"], [True, False, "maybe", True, 3]),
        (["1 Mar 2026", "2026-03-02", "soon"], ["2026-03-01", "2026-03-02", "soon"]),
        (["0.5", "1.5", str(2**53 + 1)], [0.5, 1.5, 2**53 + 1]),
        (["\u22125,25", "3", "1e\u22122"], [-5.25, 3, 0.01]),
        (["10001", "02134", "94110"], ["10001", "02134", "94110"]),
        (["9", "10", "E5", "ERR7", "11"], [9, 10, "E5", "ERR7", 11]),
        (["9", "10", "007", "100"], [9, 10, "007", 100]),
        (["10", "007", "12"], [10, "007", 12]),
        (["10", "11", "007", "12", "008"], [10, 11, "007", 12, "008"]),
        (["10", "11", "E5", "12", "E7"], [10, 11, "E5", 12, "E7"]),
        (["1", str(2**64 - 1), "2.5"], [1, 2**64 - 1, 2.5]),
        (["+4712345678", "+12125550123"], ["+4712345678", "+12125550123"]),
        (["A12", "345", "B7"], ["A12", "345", "B7"]),
        (["1.10", "1.2.3", "1.1", "2.0.1"], ["1.10", "1.2.3", "1.1", "2.0.1"]),
    ],
)
def test_each_cell_is_what_it_is_unless_the_column_holds_identifiers(cells, values):
    assert column(cells) == values


@pytest.mark.parametrize(
    ("first", "later", "values"),
    [
        ("20", "warm", [20, "warm"]),
        ("warm", "20", ["warm", 20]),
        ("warm", "none", ["warm", "none"]),
        ("20", "007", [20, "007"]),
        ("007", "20", ["007", 20]),
        ("02134", "10001", ["02134", "10001"]),
        ("2026-03-01", "2026-03-01 08:00", ["2026-03-01", "2026-03-01T08:00:00Z"]),
    ],
)
def test_a_type_that_drifts_between_bodies_loses_no_event(first, later, values):
    before = read(f"i,v\n1,{first}\n")
    after = read(f"i,v\n2,{later}\n", fields=before.fields)
    assert [row["v"] for row in before.rows + after.rows] == values


@pytest.mark.parametrize("size", [2**20, 2**12])
@pytest.mark.parametrize("place", [0, 1501, 2999])
@pytest.mark.parametrize("lowest", [0, 10, 100, 10_000])
def test_one_code_makes_no_text_of_numbers(set_batch_bytes, size, place, lowest):
    set_batch_bytes(size)
    values = [lowest + n % 20 for n in range(3000)]
    values[place] = "00007" if lowest == 10_000 else "007"
    assert column(values) == values


@pytest.mark.parametrize("step", [10, 50])
def test_zip_codes_are_text(step):
    codes = [f"{n if n % step == 1 else 10_000 + n:05}" for n in range(3000)]
    assert column(codes) == codes


def test_numbers_among_words_are_not_ordered_as_text(world):
    world.feed("in", "i,v\n1,9\n2,warm\n3,100\n4,cold\n5,hot\n", "in.csv")
    world.run(document('<pipeline from="in" to="out"><filter where="v > 10"/></pipeline>'))
    assert world.rows("out") == [{"i": 3, "v": 100}]


def test_a_declared_decimal_is_exact_with_a_decimal_comma(world):
    content = "i;v\n1;12.345.678.901.234.567,89\n2;\u22120,10\n3;warm\n"
    _, (letter,) = ingested(world, content, "in.csv", '<field name="v" type="decimal"/>')
    lines = (world.folder / "out.jsonl").read_text().splitlines()
    assert lines == ['{"i":1,"v":12345678901234567.89}', '{"i":2,"v":-0.1}']
    assert letter["record"] == "3;warm"


def test_learned_columns_stay_bounded_and_never_block_a_new_one():
    fields = read("a,b\n1,2\n").fields
    crowded = {f"old{n}": fields["a"] for n in range(FIELDS_MAX)}
    found = read("x,y\n1,2\n", fields=crowded)
    assert found.rows == [{"x": 1, "y": 2}]
    assert (len(found.fields), found.fields["y"]) == (FIELDS_MAX, fields["a"])


@pytest.mark.parametrize("odd_line", ["", "1,2,3,4,5\n"], ids=["by Arrow", "by record"])
@pytest.mark.parametrize(
    ("content", "values"),
    [
        ('"n","v"\n1,"1.10"\n2,"1.1"\n3,"7"\n4,"true"\n', ["1.10", "1.1", "7", "true"]),
        ('n,v\n1,"1.10"\n2,1.10\n3,"007"\n4,7\n', ["1.10", 1.1, "007", 7]),
        ('"n","v"\n"1","1.10"\n"2","2.5"\n', [1.1, 2.5]),
        ('"n","v"\n"1","1.10"\n"2","1.1"\n', ["1.10", "1.1"]),
        ('n,v\n1,"1,041.75"\n2,3\n', [1041.75, 3]),
        ('"n","v"\n1,"2026-03-01 08:00"\n2,"NAN"\n', ["2026-03-01T08:00:00Z", None]),
        ('n,v\n1,"a,""5"",b"\n2,"x"\n', ['a,"5",b', "x"]),
    ],
)
def test_quotes_make_text_where_numbers_are_bare(content, values, odd_line):
    assert [row.get("v") for row in read(content + odd_line).rows] == values


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_our_own_output_reads_back_as_it_was_written(world, suffix):
    texts = ["1.10", "1.1", "007", "true", "", "NA", "=1+1", "'=1", "1,234", " 5", "-5", 'a"\nb']
    mixed = [7, "7", 2.5, "warm", True, "=x"] * 2
    rows = [{"n": n, "s": text, "m": mixed[n]} for n, text in enumerate(texts)]
    world.feed("in", rows)
    written = world.folder / f"written.{suffix}"
    world.run(document(COPY), outputs=[f"out={written}"])
    assert json.dumps(read(written.read_bytes()).rows) == json.dumps(rows)


@pytest.mark.parametrize("usual", [7, 2.5, True, None])
def test_odd_values_in_our_own_output_read_back(world, usual):
    odd = ["n/a", "", " ", "NA", "--", "-", "null", 2**64 - 1, -(10**25) - 1, 'a,"",b']
    rows = [{"n": n} | {f"v{i}": usual for i in range(len(odd))} for n in range(400)]
    rows[300] |= {f"v{i}": value for i, value in enumerate(odd)}
    world.feed("in", rows)
    written = world.folder / "written.csv"
    world.run(document(COPY), outputs=[f"out={written}"])
    assert read(written.read_bytes()).rows == rows


@pytest.mark.parametrize("odd_line", ["", "1,2,3\n"], ids=["by Arrow", "by record"])
def test_a_mark_for_missing_is_null_if_it_is_bare_or_declared(odd_line):
    found = read('"n","v"\n1,7\n2,NA\n3,"NA"\n4,"?"\n5,\n6,""\n' + odd_line, missing=("?",))
    assert [row.get("v") for row in found.rows] == [7, None, "NA", None, None, ""]
