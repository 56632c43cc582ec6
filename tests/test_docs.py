"""The manual's examples work as they are written."""

import re
import shlex
import sys
from itertools import takewhile
from pathlib import Path

import click
import pytest

from headrace import config
from headrace.cli.main import main
from support.shell import ROOT
from support.world import compiled, read_lines

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "text", [text for page in PAGES for text in blocks(page, "xml")], ids=lambda text: text[:20]
)
def test_each_document_is_sound(text):
    assert len(compiled(text).steps) > 1


@pytest.mark.parametrize("service", ["README.md", "docs/services.md"])
def test_the_first_document_runs(shell, service):
    readme = ROOT / "README.md"
    shell.write("hourly.xml", blocks(readme, "xml")[0])
    shell.write("units.py", blocks(ROOT / service, "python")[0])
    shell.write("readings.csv", blocks(readme, "csv")[0])
    for line in blocks(readme, "sh")[1].replace("\\\n", "").splitlines():
        assert shell(*shlex.split(line)[1:]).returncode == 0
    assert [row["mean"] for row in read_lines(shell.folder / "hours.jsonl")] == pytest.approx(
        [17.5, 5]
    )
    assert [alert["state"] for alert in read_lines(shell.folder / "alerts.jsonl")] == ["firing"]


def test_the_tutorial_prints_what_it_says(server, shell):
    shell.env["PATH"] = f"{Path(sys.executable).parent}:{shell.env['PATH']}"
    text, printed, checked = (ROOT / "docs/tutorial.md").read_text(), "", 0
    for before, language, block in re.findall(
        r"((?:[^\n]+\n)+)\n```(\w+)\n(.*?)(?=```)", text, re.DOTALL
    ):
        if language == "sh":
            printed, errors = (process := shell.spawn("sh", "-ec", block)).communicate()
            assert process.returncode == 0, errors
        elif language == "text":
            assert block.strip() in printed
            checked += 1
        else:
            shell.write(before.split("`")[1], block)
    assert checked == 3


@pytest.mark.parametrize(
    "text",
    [text for page in PAGES for text in blocks(page, "toml") if "[project" not in text],
    ids=lambda text: text[:20],
)
def test_each_configuration_is_sound(tmp_path, text):
    (path := tmp_path / "headrace.toml").write_text(text)
    assert config.read(path).path == path


def test_each_command_that_is_shown_exists_with_its_options():
    shown = [
        line.partition("#")[0].split()[1:]
        for page in PAGES
        for block in blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
        if line.startswith("headrace ")
    ]
    assert len(shown) > 30
    for words in shown:
        command = main.commands
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0) if words else "list"]
        given = {
            word.partition("=")[0]
            for word in takewhile("--".__ne__, words)
            if word.startswith("--")
        }
        assert given <= {name for option in command.params for name in option.opts}


def test_links_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_every_table_has_a_retention_rule():
    *before_each, _ = (
        (ROOT / "engine/headrace_engine/store/schema.sql").read_text().split("CREATE TABLE")
    )
    assert len(before_each) > 5
    assert all("-- Retention: " in text for text in before_each)
