"""A process imports pandas only if the user's code may need it."""

import pytest

from support.server import Server
from support.world import document, read_lines

COPY = document('<pipeline from="in" to="out"><derive name="y">x * 2</derive></pipeline>')
PLUG_IN = """from headrace_services.mining.simple import Scale
import pandas
"""


@pytest.fixture
def is_pandas_imported(shell):
    """A function that says whether any process of the shell has imported pandas."""
    shell.env["PYTHONPATH"] += f":{shell.folder}"
    mark = shell.folder / "imported"
    hook = f"""import sys
def note(event, details):
    if event == "import" and details[0] == "pandas.core.frame":
        open({str(mark)!r}, "w").close()
sys.addaudithook(note)
"""
    shell.write("sitecustomize.py", hook)
    return mark.exists


def run(shell, text):
    files = "--input", f"in={shell.write('in.jsonl', '{"x": 1}\n')}", "--output", "out=out.jsonl"
    shell.run(shell.write("d.xml", text), *files)
    return read_lines(shell.folder / "out.jsonl")


def test_a_job_a_server_and_its_worker_do_without_pandas(shell, is_pandas_imported):
    assert run(shell, COPY) == [{"x": 1, "y": 2}]
    Server(shell).start()
    assert shell("publish", "in", "in.jsonl").returncode == 0
    assert "42" in shell("query", 'SELECT x * 42 FROM "in"').stdout
    assert not is_pandas_imported()


def test_a_plug_in_may_import_pandas(shell, is_pandas_imported):
    (shell.folder / "own-1.dist-info").mkdir()
    shell.write("own-1.dist-info/METADATA", "Name: own\nVersion: 1\n")
    shell.write("own-1.dist-info/entry_points.txt", "[headrace.models]\nown = own:Scale\n")
    shell.write("own.py", PLUG_IN)
    mined = document('<pipeline from="in" to="out"><mine using="own" of="x"/></pipeline>')
    assert [row["x"] for row in run(shell, mined)] == [1]
    assert is_pandas_imported()
