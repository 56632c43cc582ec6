"""Text in a declared encoding, and files in formats that are not read."""

import bz2
import gzip
import io
import lzma
import sqlite3
import zipfile

import pytest

from headrace_services.formats.records import InputError
from support.reading import read
from test_file_formats import ingested, refusal

ROWS = [{"größe": n, "s": "é€" * n} for n in range(1, 9)]
TEXTS = {
    "in.csv": "größe,s\r\n" + "".join(f"{n},{'é€' * n}\r\n" for n in range(1, 9)),
    "in.jsonl": "".join(f'{{"größe": {n}, "s": "{"é€" * n}"}}\n' for n in range(1, 9)),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    ("encoding", "codec", "mark"),
    [
        ("cp1252", "cp1252", ""),
        ("utf-16", "utf-16-le", "\ufeff"),
        ("utf-16", "utf-16-be", "\ufeff"),
    ],
)
def test_an_encoding_is_read_wherever_the_file_is_cut_and_resumed(
    set_batch_bytes, name, encoding, codec, mark
):
    content = (mark + TEXTS[name]).encode(codec)
    for size in (2**20, 37):
        set_batch_bytes(size)
        assert read(content, name, resumes=True, encoding=encoding).rows == ROWS
    packed = gzip.compress(content)
    assert read(packed, f"{name}.gz", resumes=True, encoding=encoding).rows == ROWS


def test_a_document_declares_the_encoding(world):
    content = '[\n{"s": "é"}]'.encode("utf-16")
    assert ingested(world, content, "in.json", attributes='encoding="UTF-16"') == ([{"s": "é"}], [])


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"a,b\n1,\x81\n", "cp1252", r"byte 6 \(0x81\) is not cp1252 text"),
        ("a,b\n1,2\n".encode("utf-16")[:-1], "utf-16", "is not utf-16 text"),
    ],
)
def test_bytes_that_do_not_fit_the_codec_are_named(content, encoding, message):
    with pytest.raises(InputError, match=message):
        read(content, encoding=encoding)


@pytest.mark.parametrize("codec", ["cp1252", "utf-16"])
def test_text_that_is_not_utf_8_gets_the_attribute_named(world, codec):
    assert "encoding=" in refusal(world, TEXTS["in.csv"].encode(codec), "in.csv")


def zipped(*names):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return packed.getvalue()


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("CREATE TABLE t(a)")
    content = connection.serialize()
    connection.close()
    return content


FOREIGN = {
    "Influx line protocol": 'air,site=a\\ b t=1.5,s="x y" 1772370300000000000\nair t=2i\n',
    "Prometheus": '# TYPE up gauge\nup{job="a",x="b"} 1\nup{job="b",x="b"} 0\n',
    "logfmt": 'level=info msg="a, b" n=1\nlevel=warn msg=c\n',
    "syslog": "Mar  1 08:00:00 gate sshd[7]: hello, you\n<34>1 2026-03-01T08:00:00Z a b - - - c\n",
    "access log": '10.0.0.1 - - [01/Mar/2026:08:00:00 +0000] "GET / HTTP/1.1" 200 5\n',
    "XML": "<rows>\n  <row a='1'/>\n</rows>\n",
    "HTML": "<!DOCTYPE html>\n<p>a,b</p>\n",
    "YAML": "- a: 1\n  b: 2\n",
    "xlsx": zipped("[Content_Types].xml", "xl/workbook.xml"),
    "zip archive": zipped("in.csv"),
    "SQLite": database(),
    "bzip2": bz2.compress(b"a,b\n1,2\n"),
    "xz": lzma.compress(b"a,b\n1,2\n"),
    "Avro": b"Obj\x01\x04\x14avro.codec",
    "PDF": b"%PDF-1.7\n",
}


@pytest.mark.parametrize("name", FOREIGN)
@pytest.mark.parametrize("file", ["in", "in.csv"])
def test_a_foreign_format_is_refused_by_name(name, file):
    with pytest.raises(InputError, match=f"{name}.* does not read; "):
        read(FOREIGN[name], file)


@pytest.mark.parametrize(
    "content",
    [
        "ORC,n\nx,1\n",
        "PAR1,PAR2\n1,2\n",
        "<DATE>\t<NOTE>\n1\t<b>x</b>\n",
        "<DATE>,<OPEN>\n1,2\n",
        "line\nlevel=info n=1\n",
        "Station: Roof\nHeight: 12 m\nt,v\n1,2\n",
        "Sensor 1\nRoom 2\n",
        "x=1 mm,y=2 mm\n1,2\n",
    ],
)
def test_csv_that_resembles_another_format_is_read(content):
    assert len(read(content).rows) == 1
