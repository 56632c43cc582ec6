"""The commands that try, apply, list and forget the documents on a server."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict

import click

from headrace.cli.document_files import document_paths, unique_by_name
from headrace.cli.options import (
    document_argument,
    documents_argument,
    mock_option,
    parse_values,
    reset_option,
    values_option,
)
from headrace.cli.output import print_absent_columns, print_fields, print_table
from headrace.cli.remote import remote
from headrace.cli.runs import force_option, shorten_option
from headrace.language import UsageError, load

if TYPE_CHECKING:
    from headrace.client import Client
    from headrace.schemas.documents import ApplyResult, DocumentList, DocumentSummary, TrialResult
    from headrace.schemas.runs import Stopped
    from headrace_dscl.network import Network

commands = click.Group()


class _Pruned(TypedDict):
    """What `apply --prune` reports for a document that it forgets."""

    document: str
    action: Literal["forgotten"]
    dry_run: bool


type _Outcome = "ApplyResult | _Pruned"
type _ApplyResponse = "_Outcome | list[_Outcome]"
"""One outcome if `apply` was given a single file, and otherwise a list."""


def _outcomes(response: _ApplyResponse) -> list[_Outcome]:
    return response if isinstance(response, list) else [response]


def _print_outcomes(response: _ApplyResponse) -> None:
    for index, outcome in enumerate(_outcomes(response)):
        if index > 0:
            click.echo()
        action: str = outcome["action"]
        if outcome["dry_run"]:
            action += " (dry run)"
        print_fields({"document": outcome["document"], "action": action})
        if outcome["action"] == "forgotten":
            continue
        details = "run", "next_turn", "added", "removed", "lost"
        print_fields({name: outcome.get(name) for name in details})
        for stream in outcome.get("shortened", ()):
            click.echo(f"shortens the retention of {stream['stream']}: {stream['events']:,} events")
        for note in outcome.get("notes", ()):
            click.echo(f"note: {note}")


def _is_refused(response: _ApplyResponse) -> bool:
    return any(outcome["action"] == "refused" for outcome in _outcomes(response))


def _refuse_rival_retentions(networks: Iterable[Network]) -> None:
    """A stream has one retention. Dry runs would miss the conflict, as each sees one document."""
    stated: dict[str, tuple[str, float]] = {}
    for network in networks:
        for name, stream in network.streams.items():
            if not stream.retain:
                continue
            document, retain_s = stated.setdefault(name, (network.name, stream.retain))
            if retain_s != stream.retain:
                raise UsageError(
                    f"{document!r} and {network.name!r} give the stream {name!r} different "
                    "retentions; make them the same, or give retain in only one"
                )


@commands.command()
@documents_argument
@values_option
@reset_option
@shorten_option
@force_option
@click.option("--prune", is_flag=True, help="Forget every other document, and stop its runs.")
@click.option("--dry-run", is_flag=True, help="Only say what would happen.")
@remote(_print_outcomes, has_failed=_is_refused)
async def apply(
    client: Client,
    paths: tuple[Path, ...],
    values: tuple[str, ...],
    reset: tuple[str, ...],
    shorten: tuple[str, ...],
    force: bool,
    prune: bool,
    dry_run: bool,
) -> _ApplyResponse:
    """Start or schedule documents, or change their runs.

    Several documents get a dry run first. If one of them is refused, none is applied.
    """
    networks = unique_by_name([load(path) for path in document_paths(paths)])
    is_single_file = len(paths) == 1 and paths[0].is_file() and not prune
    if values and not is_single_file:
        raise UsageError("--set is for one document at a time")
    _refuse_rival_retentions(networks)
    variables = parse_values(values)

    async def apply_each(dry_run: bool) -> list[_Outcome]:
        outcomes: list[_Outcome] = []
        try:
            for network in networks:
                outcome = await client.apply(
                    network.name,
                    network.source,
                    variables,
                    reset=reset,
                    shorten=shorten,
                    force=force,
                    dry_run=dry_run,
                )
                outcomes.append(outcome)
        finally:
            # A document may conflict with one that has just been applied, or the server may have
            # gone. The user must then learn which documents were applied.
            if len(outcomes) < len(networks) and not dry_run:
                _print_outcomes(outcomes)
        return outcomes

    if is_single_file:
        (outcome,) = await apply_each(dry_run)
        return outcome

    outcomes = await apply_each(dry_run=True)
    dry_run = dry_run or _is_refused(outcomes)
    pruned = []
    if prune:
        kept = {network.name for network in networks}
        applied = await _applied_documents(client)
        pruned = [document["name"] for document in applied if document["name"] not in kept]
    if not dry_run:
        outcomes = await apply_each(dry_run=False)
        for name in pruned:
            await _stop_and_forget(client, name)
    outcomes += [_Pruned(document=name, action="forgotten", dry_run=dry_run) for name in pruned]
    return outcomes


def _print_trial(result: TrialResult) -> None:
    print_table(result["alerts"], "time", "state", "name", "key", "message")
    click.echo()
    print_table(result["rules"], "name", "fired", "resolved")
    click.echo()
    print_fields(
        {
            "events": [f"{count:,} {stream}" for stream, count in result["events"].items()],
            "starts": [f"{count:,} {workflow}" for workflow, count in result["starts"].items()],
            "dead_letters": result["dead_letters"],
            "first_dead_letter": result["first_dead_letter"],
            "error": result["error"],
        }
    )
    print_absent_columns(result["absent_columns"])


@commands.command("try")
@document_argument
@values_option
@click.option("--since", metavar="DURATION", help="Only the events that are at most this old.")
@mock_option
@click.option(
    "--limit",
    type=click.IntRange(0),
    default=100,
    show_default=True,
    help="How many alerts to list.",
)
@remote(_print_trial)
async def try_document(
    client: Client,
    document: Path,
    values: tuple[str, ...],
    since: str | None,
    mocks: tuple[str, ...],
    limit: int,
) -> TrialResult:
    """Show the alerts that a document would have raised. Nothing is sent, started or stored."""
    parse_values(values)  # This reports a malformed --set before any request is made.
    network = load(document)
    result: TrialResult = await client.request(
        "POST",
        "trials",
        body=network.source,
        name=network.name,
        set=values,
        mock=mocks,
        since=since,
        limit=limit,
    )
    return result


async def _applied_documents(client: Client) -> list[DocumentSummary]:
    response: DocumentList = await client.request("GET", "documents")
    return response["documents"]


def _print_documents(documents: list[DocumentSummary]) -> None:
    print_table(documents, "name", "run", "next_turn")


@commands.command("documents")
@remote(_print_documents)
async def list_documents(client: Client) -> list[DocumentSummary]:
    """List the documents that have been applied."""
    return await _applied_documents(client)


async def _stop_and_forget(client: Client, name: str) -> Stopped:
    """Stop a document's runs, then forget it. In that order, an interrupted command can be repeated."""
    is_applied = any(one["name"] == name for one in await _applied_documents(client))
    if not is_applied:
        # It may have been submitted. An unknown name fails here, before a run is stopped.
        await client.request("DELETE", "documents", name)
    stopped: Stopped = await client.request("POST", "stop", name=name)
    if is_applied:
        await client.request("DELETE", "documents", name)
    return stopped


@commands.command()
@click.argument("name")
@remote(print_fields)
async def forget(client: Client, name: str) -> dict[str, object]:
    """Forget a document and its schedule, and stop its runs."""
    stopped = await _stop_and_forget(client, name)
    return {"forgotten": name, **stopped}
