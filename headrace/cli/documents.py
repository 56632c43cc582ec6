"""The commands for documents that are applied."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from headrace.cli.helpers import fields, remote, table
from headrace.cli.runs import reset_option, settings_of, values_option
from headrace.language import UsageError, load, named_apart, paths_in

if TYPE_CHECKING:
    from headrace.client import Client

commands = click.Group()


def _listed(answer: Any) -> list[dict[str, Any]]:
    return answer if isinstance(answer, list) else [answer]


def _applied(answer: Any) -> None:
    for place, one in enumerate(_listed(answer)):
        click.echo("\n" * bool(place), nl=False)
        shown = {
            "document": one["document"],
            "action": one["action"] + " (dry run)" * one["dry_run"],
        }
        fields(
            shown
            | {name: one.get(name) for name in ("run", "next_turn", "added", "removed", "lost")}
        )
        for note in one.get("notes", ()):
            click.echo(f"note: {note}")


def _is_refused(answer: Any) -> bool:
    return any(one["action"] == "refused" for one in _listed(answer))


@commands.command()
@click.argument(
    "paths", metavar="DOC|DIR...", type=click.Path(path_type=Path), nargs=-1, required=True
)
@values_option
@reset_option
@click.option("--prune", is_flag=True, help="Forget every other document, and stop its runs.")
@click.option("--dry-run", is_flag=True, help="Only say what would happen.")
@remote(_applied, has_failed=_is_refused)
async def apply(
    client: "Client",
    paths: tuple[Path, ...],
    values: tuple[str, ...],
    reset: tuple[str, ...],
    prune: bool,
    dry_run: bool,
) -> Any:
    """Start or schedule documents, or change their runs. All are tried before any is applied."""
    networks = named_apart([load(path) for path in paths_in(paths)])
    is_one = len(paths) == 1 and paths[0].is_file() and not prune
    if values and not is_one:
        raise UsageError("--set is for one document at a time")
    given = settings_of(values)

    async def each(dry_run: bool) -> list[dict[str, Any]]:
        done: list[dict[str, Any]] = []
        try:
            for n in networks:
                done.append(
                    await client.apply(n.name, n.source, given, reset=reset, dry_run=dry_run)
                )
        finally:
            if len(done) < len(networks) and not dry_run:
                _applied(done)  # It is at odds with one of these, or the server has gone.
        return done

    if is_one:
        return (await each(dry_run))[0]
    answers = await each(True)
    dry_run = dry_run or _is_refused(answers)
    known = (await client.request("GET", "documents"))["documents"] if prune else []
    gone = [one["name"] for one in known if one["name"] not in {n.name for n in networks}]
    answers = answers if dry_run else await each(False)
    for name in () if dry_run else gone:
        await _forget(client, name)
    return answers + [
        {"document": name, "action": "forgotten", "dry_run": dry_run} for name in gone
    ]


async def _forget(client: "Client", name: str) -> dict[str, Any]:
    """Its runs are stopped first, so that a command that is cut short can be given again."""
    await client.request("GET", "documents", name)
    stopped = await client.request("POST", "stop", name=name)
    await client.request("DELETE", "documents", name)
    return {"forgotten": name, **stopped}


@commands.command()
@click.argument("name")
@remote(fields)
async def forget(client: "Client", name: str) -> Any:
    """Forget a document and its schedule, and stop its runs."""
    return await _forget(client, name)


@commands.command()
@remote(lambda found: table(found, "name", "run", "next_turn"))
async def documents(client: "Client") -> Any:
    """List the documents that have been applied."""
    return (await client.request("GET", "documents"))["documents"]
