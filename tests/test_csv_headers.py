"""Headers that change in mid-file, and the lines around a header that are not records."""

import gzip

import pytest

from headrace_services.formats.records import InputError
from support.reading import read
from support.world import document
from test_file_formats import COPY

INFLUX = """\
#group,false,false,false,true
#datatype,string,long,double,string
#default,_result,,,
,result,table,_value,rev
,,0,1.5,1.10

#group,false,false,false
#datatype,string,long,string
#default,mean,,
,result,table,_value
,,1,12
"""
TOA5 = '"TOA5","Roof","CR1000X","1"\n"RECORD","{}"\n"RN","Deg C"\n"","Avg"\n{},9.5\n'
FIRST = "i,temp\n1,20\n2,21\n"
ROWS = [{"i": 1, "temp": 20}, {"i": 2, "temp": 21}]
CHANGES = {
    "reordered": (FIRST + "temp,i\n22,3\n", [*ROWS, {"temp": 22, "i": 3}]),
    "wider": (FIRST + "i,hum,temp\n" + "3,5,22\n" * 4, ROWS + [{"i": 3, "hum": 5, "temp": 22}] * 4),
    "narrower": (FIRST + "temp\n22\n23\n", [*ROWS, {"temp": 22}, {"temp": 23}]),
    "renamed": (FIRST + "i,celsius\n3,22\n", [*ROWS, {"i": 3, "celsius": 22}]),
    "another table": (FIRST + "a,b,c\n3,x,5\n", [*ROWS, {"a": 3, "b": "x", "c": 5}]),
    "the same title": (f"Export\n{FIRST}\nExport\nx,y\n3,4\n", [*ROWS, {"x": 3, "y": 4}]),
    "a byte-order mark": (FIRST + "\ufeffx,y\n3,4\n", [*ROWS, {"x": 3, "y": 4}]),
    "a byte-order mark among text": (
        "a,b\nx,y\nv,w\n\ufeffc,d\nz,u\n",
        [{"a": "x", "b": "y"}, {"a": "v", "b": "w"}, {"c": "z", "d": "u"}],
    ),
    "one name in its place": (
        "k,v\na,1\nk,high\nb,2\n",
        [{"k": "a", "v": 1}, {"k": "b", "high": 2}],
    ),
    "earlier names": (
        FIRST + "a,b,c\n3,4,5\nx,temp,i\n6,7,8\n",
        [*ROWS, {"a": 3, "b": 4, "c": 5}, {"x": 6, "temp": 7, "i": 8}],
    ),
    "renamed and reordered": (
        "k,v\na,1\nwert,wer\n" + "2,b\n" * 3,
        [{"k": "a", "v": 1}] + [{"wert": 2, "wer": "b"}] * 3,
    ),
    "titles": (
        f"Export of May\nRows,2,all\n{FIRST}\n\ufeffExport of June\nRows,1,all\ntemp,i\n22,3\n",
        [*ROWS, {"temp": 22, "i": 3}],
    ),
    "all quoted": (FIRST + '\ufeff"temp","i"\r\n"22","3"\r\n', [*ROWS, {"temp": 22, "i": 3}]),
    "only text": ("a,b\nx,y\nb,a\nz,w\n", [{"a": "x", "b": "y"}, {"b": "z", "a": "w"}]),
    "years": ("k,2020\nx,1\nk,2021\ny,2\n", [{"k": "x", "2020": 1}, {"k": "y", "2021": 2}]),
    "influx": (
        INFLUX,
        [
            {"result": "_result", "table": 0, "_value": 1.5, "rev": "1.10"},
            {"result": "mean", "table": 1, "_value": "12"},
        ],
    ),
    "toa5": (
        TOA5.format("AirTC", 0) + TOA5.format("SoilTC", 1),
        [{"RECORD": 0, "AirTC": 9.5}, {"RECORD": 1, "SoilTC": 9.5}],
    ),
    "units": ("i,temp\n,°C\n1,20\n2,21\ni,v\n[-],m/s\n3,4\n", [*ROWS, {"i": 3, "v": 4}]),
    "no units": ("i,temp\n,-\n1,20\n2,21\n", ROWS),
    "types": ("i,temp\nint,float\n1,20\n2,21\n", ROWS),
}
RECORDS = {
    "known above": ("k,v\npressure,1\nb,2\npressure,high\nc,3\n", {"k": "pressure", "v": "high"}),
    "known below": ("k,v\na,1\ndevice,level\nb,2\ndevice,3", {"k": "device", "v": "level"}),
    "known in quotes": (
        'k,j,v\r\n"a,b","x y",1\r\nc,"x y",low\r\nd,e,2\r\n',
        {"k": "c", "j": "x y", "v": "low"},
    ),
    "known but for digits": ("k,v\nS01,1\nS02,kaputt\nS03,3\n", {"k": "S02", "v": "kaputt"}),
    "a word twice": ("k,v\na,1\nb,away\nc,2\nd,away\ne,3\n", {"k": "b", "v": "away"}),
    "a word among numbers": (FIRST + "low,high\n3,22\n4,high\n", {"i": "low", "temp": "high"}),
    "known without a time": (
        "ts,k,v\n2026-03-01,a,1\nlost,a,off\n2026-03-02,b,2\n",
        {"ts": "lost", "k": "a", "v": "off"},
    ),
    "missing": ("k,v\na,1\nb,n/a\nc,2\n", {"k": "b", "v": None}),
    "a bound": ("k,v\na,1\nb,<0.5\nc,2\n", {"k": "b", "v": "<0.5"}),
    "infinity": ("k,v\na,1\nb,inf\nc,2\n", {"k": "b", "v": "inf"}),
    "a spreadsheet's error": ("k,v\na,1\nb,#DIV/0!\nc,2\n", {"k": "b", "v": "#DIV/0!"}),
    "no name": ("k,v\nb,1\n10.0.0.1,down\nc,2\n", {"k": "10.0.0.1", "v": "down"}),
    "last": ("k,v\na,1\nb,away\n", {"k": "b", "v": "away"}),
    "last of its table": ("k,v\na,1\nb,away\nk,v\nc,2\n", {"k": "b", "v": "away"}),
    "first": ("name,temp\nbob,warm\nal,20\nbob,21\n", {"name": "bob", "temp": "warm"}),
    "like a unit": ("name,mark\nbob,A\nal,5\nbob,4\n", {"name": "bob", "mark": "A"}),
    "like two units": ("line,v\nA,max\nB,5\nA,4\n", {"line": "A", "v": "max"}),
    "a name": ("name,temp\nname,20\nname,warm\ncy,21\n", {"name": "name", "temp": "warm"}),
    "a name in text": ("a,b\nx,y\na,z\nv,w\n", {"a": "a", "b": "z"}),
    "in quotes": ('i,temp\n1,20\n2,"x\ntemp,i\ny"\n3,22\n', {"i": 2, "temp": "x\ntemp,i\ny"}),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_header_is_followed_wherever_the_file_is_cut_and_resumed(set_batch_bytes, case):
    content, rows = CHANGES[case]
    for size in (2**20, 1, 7, 16, 50):
        if "title" in case and size < 50:
            continue  # The first header is looked for in the first chunk.
        set_batch_bytes(size)
        found = read(content, resumes=size < 16)
        assert (found.rows, found.rejects) == (rows, []), size


@pytest.mark.parametrize("case", RECORDS)
def test_a_record_of_words_is_not_taken_for_a_header_or_for_units(set_batch_bytes, case):
    content, row = RECORDS[case]
    for size in (2**20, 1, 16):
        set_batch_bytes(size)
        found = read(content, resumes=size == 1)
        assert row in found.rows, size
        assert {tuple(row) for row in found.rows} == {tuple(row)}


@pytest.mark.parametrize("before", ["", "Bodo,3.5,7\nAlta,2,3\n"])
@pytest.mark.parametrize("gap", ["", "\n", ",,\n"])
@pytest.mark.parametrize("words", ["offline,calm", "temporary,calm", "wind,calm"])
def test_words_after_a_gap_are_a_record(set_batch_bytes, before, gap, words):
    for size in (2**20, 16):
        set_batch_bytes(size)
        found = read(f"station,temp,wind\n{before}{gap}Tromso,{words}\nTromso,4,5\n")
        temp, wind = words.split(",")
        assert found.rows[before.count("\n") :] == [
            {"station": "Tromso", "temp": temp, "wind": wind},
            {"station": "Tromso", "temp": 4, "wind": 5},
        ]


@pytest.mark.parametrize("size", [2**20, 16])
def test_words_that_may_be_new_names_are_refused_until_a_field_is_declared(set_batch_bytes, size):
    set_batch_bytes(size)
    content = "station,temp,wind\nBodo,3,7\nOrt,Grad,Knoten\nMoss,4,5\n"
    with pytest.raises(InputError, match=r"Ort,Grad,Knoten.* may be a header with new names"):
        read(content)
    as_header = read(content, types={"Grad": "int"})
    assert as_header.rows[1:] == [{"Ort": "Moss", "Grad": 4, "Knoten": 5}]
    as_record = read(content, types={"temp": "json", "wind": "json"})
    assert as_record.rows[1:] == [
        {"station": "Ort", "temp": "Grad", "wind": "Knoten"},
        {"station": "Moss", "temp": 4, "wind": 5},
    ]


AMBIGUOUS = [
    "k,v\na,1\nfoo,bar\nb,2\n",
    "k,v\na,1\n\ndevice,reading\nb,2\n",
    "k,v\na,1\nbob,offline\nb,2\n",
    "k,v\na,1\nfoo,bar\nb,2\nfoo,bar\nc,3\n",
    "k,v\na,1\nfoo,bar\nb,n/a\nc,3\n",
    "k,v\na,1\nfoo,bar\ntorn\nc,3\n",
    "k,v\na,1\nv,bar\nc,3\n",
    FIRST + "low,high\n3,22\n",
    "ts,k,v\n2026-03-01,a,1\nwann,wer,wert\n2026-03-02,b,2\n",
    "ts,k,v\n2026-03-01,a,1\nTBD,cy,pending\n2026-03-02,b,2\n",
    "ts,v\n2026-03-01,1\nDate,level\n2026-03-02,2\n",
]


@pytest.mark.parametrize("content", AMBIGUOUS)
def test_what_words_mean_settles_nothing(set_batch_bytes, content):
    for size in (2**20, 1, 16):
        set_batch_bytes(size)
        with pytest.raises(InputError, match="may be a header with new names"):
            read(content, resumes=size == 1)


def test_a_title_as_wide_as_the_table_is_refused_until_it_is_skipped():
    content = "Station,Roof\ndate,v\n2026-03-01,1\n"
    with pytest.raises(InputError, match='skip="…"'):
        read(content)
    assert read(content, skip=1).rows == [{"date": "2026-03-01", "v": 1}]


def test_a_declared_mark_for_a_missing_value_makes_a_record():
    found = read("k,v\nal,1\nbob,absent\ncy,2\n", missing=("absent",))
    assert found.rows[1:] == [{"k": "bob", "v": None}, {"k": "cy", "v": 2}]


@pytest.mark.parametrize(
    "layout", ["{gap}bob,1\n{gap}{gap}bob,away\nx,2\n", "bob,away\n{gap}bob,1\n"]
)
def test_a_cell_is_looked_for_in_the_first_mebibyte_and_the_next(layout):
    line = "x" * 1021 + ",1\n"
    found = read("k,v\nx,0\n" + layout.format(gap=line * 1023))
    assert {"k": "bob", "v": "away"} in found.rows
    with pytest.raises(InputError, match="bob,away"):
        read("k,v\nx,0\n" + layout.format(gap=line * 1024))


def test_a_torn_record_above_a_header_and_a_footer_are_set_aside():
    found = read(FIRST + "3\ni,temp\n4,23\n5,6,7\nEnd of file\n")
    assert found.rows == [*ROWS, {"i": 4, "temp": 23}]
    assert found.rejects == [(4, b"3"), (7, b"5,6,7"), (8, b"End of file")]


def test_a_row_of_totals_is_set_aside():
    found = read(FIRST + "Total,41\n")
    assert (found.rows, found.rejects) == (ROWS, [(4, b"Total,41")])


def test_totals_are_set_aside_however_many_they_are_and_after_a_blank():
    found = read("d,k,v\n2026-03-01,a,1\nSubtotal,,1\nSubtotal,,0\nTotal,,1\n,Total,1\n")
    assert found.rows == [{"d": "2026-03-01", "k": "a", "v": 1}]
    assert len(found.rejects) == 4
    assert read("d,k,v\n2026-03-01,a,1\n,Total,1\n").rejects == [(3, b",Total,1")]


def test_a_header_of_years_may_have_a_title():
    table = "country,2024,2025\nNorway,5.5,5.6\nSweden,10.5,10.6\n"
    assert read("Population by year\n" + table).rows == read(table).rows != []


def test_tables_with_different_separators_are_refused():
    with pytest.raises(InputError, match="different separators"):
        read(FIRST + "i;temp\n" + "3;22\n" * 4)


def test_a_crash_keeps_the_header_and_the_remarks(world, set_batch_bytes):
    set_batch_bytes(64)
    content = FIRST + "The second export\ntemp,i\n°C,\n" + "".join(f"7,{i}\n" for i in range(100))
    world.feed("in", gzip.compress((content + "1,2,3\n").encode()), "in.csv.gz")
    world.run_crashing(document(COPY), [4, 3, 3])
    assert world.rows("out") == ROWS + [{"temp": 7, "i": i} for i in range(100)]
    (letter,) = world.rows("dead_letters")
    assert (letter["header"], letter["reason"][:9]) == ("temp,i\n", "line 107:")
    assert world.job.file_sources[0].source_offset.left_out == (
        'above a further header, and left out: "The second export"',
        'under its header, and left out: "°C"',
    )
