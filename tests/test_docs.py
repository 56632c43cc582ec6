"""The manual's examples work as they are written, and its links lead somewhere."""

import re
import shlex
import sys
from collections import Counter
from itertools import takewhile
from pathlib import Path

import click
import pytest

from headrace import config
from headrace.cli.main import commands
from support.shell import ROOT
from support.world import compiled, read_lines

MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "text", [text for page in PAGES for text in blocks(page, "xml")], ids=lambda text: text[:20]
)
def test_each_document_is_sound(text):
    assert len(compiled(text).steps) > 1


@pytest.mark.parametrize("service", ["README.md", "docs/how-to/host-a-service.md"])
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
    text = (ROOT / "docs/tutorial.md").read_text()
    printed = ""
    checked = 0
    for before, language, block in re.findall(
        r"((?:[^\n]+\n)+)\n```(\w+)\n(.*?)(?=```)", text, re.DOTALL
    ):
        if language == "sh":
            process = shell.spawn("sh", "-ec", block)
            printed, errors = process.communicate()
            assert process.returncode == 0, errors
        elif language == "text":
            assert block.strip() in printed
            checked += 1
        else:
            # The paragraph before a file's content names the file in its first backticks.
            shell.write(before.split("`")[1], block)
    assert checked == 3


@pytest.mark.parametrize(
    "text",
    [text for page in PAGES for text in blocks(page, "toml") if "[project" not in text],
    ids=lambda text: text[:20],
)
def test_each_configuration_is_sound(tmp_path, text):
    path = tmp_path / "headrace.toml"
    path.write_text(text)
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
        command = commands
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0) if words else "list"]
        given = {
            word.partition("=")[0]
            for word in takewhile("--".__ne__, words)
            if word.startswith("--")
        }
        assert given <= {name for option in command.params for name in option.opts}


def prose(page):
    """Return a page's text without its code blocks."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    found = set()
    repeats = Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        found.add(f"{slug}-{repeats[slug]}" if repeats[slug] else slug)
        repeats[slug] += 1
    return found


def relative_links(page):
    """Yield the file and the anchor of each link that stays inside the repository."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            yield target.resolve(), anchor


def broken_links(page):
    return [
        (target, anchor)
        for target, anchor in relative_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_no_link_or_anchor_is_broken(page):
    assert broken_links(page) == []


def test_a_missing_page_and_a_missing_anchor_count_as_broken(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# It's `here`\n\n[a](#its-here) [b](page.md#gone) [c](gone.md)\n")
    broken = [(target.name, anchor) for target, anchor in broken_links(page)]
    assert broken == [("page.md", "gone"), ("gone.md", "")]


def test_the_index_links_to_every_page():
    index = ROOT / "docs/README.md"
    linked = {target for target, _ in relative_links(index)}
    assert {page.resolve() for page in MANUAL if page != index} <= linked


def test_every_table_has_a_retention_rule():
    *before_each, _ = (
        (ROOT / "engine/headrace_engine/storage/schema.sql").read_text().split("CREATE TABLE")
    )
    assert len(before_each) > 5
    assert all("-- Retention: " in text for text in before_each)
