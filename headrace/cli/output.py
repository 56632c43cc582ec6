"""Printing responses as tables, as fields and as JSON."""

from collections.abc import Iterable, Mapping
from typing import Any

import click
import msgspec

from headrace.text import aligned, printable

_COLOURS = {
    **dict.fromkeys(["finished", "ok", "resolved"], "green"),
    **dict.fromkeys(["running", "waiting"], "cyan"),
    **dict.fromkeys(["stopping", "stopped", "cancelled", "gap"], "yellow"),
    **dict.fromkeys(
        ["failed", "firing", "failing", "error", "timeout", "unavailable", "rejected", "denied"],
        "red",
    ),
}


def print_table(rows: Iterable[Mapping[str, Any]], *columns: str) -> None:
    """Print the named columns of the rows, under a header. A cell that is a state is coloured."""
    cells = [[_cell_text(row.get(name)) for name in columns] for row in rows]
    header, *lines = aligned([columns, *cells], str.ljust)
    click.secho("  ".join(header).rstrip(), bold=True)
    for line in lines:
        line[-1] = line[-1].rstrip()
        click.echo("  ".join(click.style(text, fg=_COLOURS.get(text.strip())) for text in line))


def _cell_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return printable(value)
    return msgspec.json.encode(value).decode()


def print_fields(response: Mapping[str, Any]) -> None:
    """Print a `name: value` line for each field that is neither null nor an empty list."""
    for name, value in response.items():
        if value in (None, []):
            continue
        text = ", ".join(map(str, value)) if isinstance(value, list) else value
        click.echo(f"{name}: {text}")


def print_json(response: object) -> None:
    print(msgspec.json.encode(response).decode())


def print_absent_columns(columns: Iterable[str]) -> None:
    for name in columns:
        click.echo(f"No row has had a column {name!r}, so it is NULL.")
