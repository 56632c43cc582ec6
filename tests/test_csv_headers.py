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
    "all renamed": (FIRST + "x,y\n3,4\n", [*ROWS, {"x": 3, "y": 4}]),
    "all renamed, with a time": (
        "ts,k,v\n2026-03-01,a,1\nwann,wer,wert\n2026-03-02,b,2\n",
        [{"ts": "2026-03-01", "k": "a", "v": 1}, {"wann": "2026-03-02", "wer": "b", "wert": 2}],
    ),
    "common names": (
        "k,v\na,1\ndevice,reading\nb,2\n",
        [{"k": "a", "v": 1}, {"device": "b", "reading": 2}],
    ),
    "common names in phrases": (
        "k,v\na,1\nSensor ID,Wind (m/s)\nb,2\n",
        [{"k": "a", "v": 1}, {"Sensor ID": "b", "Wind (m/s)": 2}],
    ),
    "renamed and reordered": (
        "k,v\na,1\nwert,wer\n" + "2,b\n" * 3,
        [{"k": "a", "v": 1}] + [{"wert": 2, "wer": "b"}] * 3,
    ),
    "time renamed": (
        "ts,v\n2026-03-01,1\nDate,level\n2026-03-02,2\n",
        [{"ts": "2026-03-01", "v": 1}, {"Date": "2026-03-02", "level": 2}],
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
    "a title as wide": ("Station,Roof\ndate,v\n2026-03-01,1\n", [{"date": "2026-03-01", "v": 1}]),
    "types": ("i,temp\nint,float\n1,20\n2,21\n", ROWS),
}
RECORDS = {
    "words": (FIRST + "none yet,warm\n3,22\n", {"i": "none yet", "temp": "warm"}),
    "first": ("name,temp\nbob,warm\nal,20\n", {"name": "bob", "temp": "warm"}),
    "a state like a name": (
        "site,cm\nOslo,3\nCentral Station,no reading\nMoss,4\n",
        {"site": "Central Station", "cm": "no reading"},
    ),
    "a name and a state": (
        "what,v\nwind,3\npressure,invalid value\nrain,4\n",
        {"what": "pressure", "v": "invalid value"},
    ),
    "like a unit": ("name,mark\nbob,A\nal,5\n", {"name": "bob", "mark": "A"}),
    "a name": ("name,temp\nal,20\nname,warm\ncy,21\n", {"name": "name", "temp": "warm"}),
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
def test_a_record_of_words_is_not_taken_for_a_header_or_for_units(case):
    content, row = RECORDS[case]
    found = read(content)
    assert row in found.rows
    assert {tuple(row) for row in found.rows} == {tuple(row)}


@pytest.mark.parametrize("before", ["", "Bodo,3.5,7\nAlta,2,3\n"])
@pytest.mark.parametrize("gap", ["", "\n", ",,\n"])
@pytest.mark.parametrize("words", ["offline,calm", "temporary,calm", "wind,calm"])
def test_words_after_a_gap_are_a_record(set_batch_bytes, before, gap, words):
    for size in (2**20, 16):
        set_batch_bytes(size)
        found = read(f"station,temp,wind\n{before}{gap}Tromso,{words}\nMoss,4,5\n")
        temp, wind = words.split(",")
        assert found.rows[before.count("\n") :] == [
            {"station": "Tromso", "temp": temp, "wind": wind},
            {"station": "Moss", "temp": 4, "wind": 5},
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


@pytest.mark.parametrize("words", ["Bo (US),absent (ill)", "Main product,market price"])
def test_phrases_that_only_resemble_names_make_no_header(words):
    with pytest.raises(InputError, match="may be a header with new names"):
        read(f"k,v\na,1\n{words}\nb,2\n")


def test_one_word_among_numbers_is_a_record_that_the_summary_quotes():
    found = read("k,v\nal,1\nbob,absent\ncy,2\n")
    assert found.rows[1:] == [{"k": "bob", "v": "absent"}, {"k": "cy", "v": 2}]
    assert found.remarks == [
        'taken for a record, and not for a header with new names: "bob absent"'
    ]


def test_a_torn_record_above_a_header_and_a_footer_are_set_aside():
    found = read(FIRST + "3\ni,temp\n4,23\n5,6,7\nEnd of file\n")
    assert found.rows == [*ROWS, {"i": 4, "temp": 23}]
    assert found.rejects == [(4, b"3"), (7, b"5,6,7"), (8, b"End of file")]


def test_a_row_of_totals_is_set_aside():
    found = read(FIRST + "Total,41\n")
    assert (found.rows, found.rejects) == (ROWS, [(4, b"Total,41")])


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
