"""The commands that start, inspect and control runs on a server."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from headrace.cli.left_out import left_out
from headrace.cli.options import (
    document_argument,
    optional_document_argument,
    parse_json,
    parse_values,
    reset_option,
    run_argument,
    values_option,
    wait_option,
)
from headrace.cli.output import print_absent_columns, print_fields, print_table
from headrace.cli.remote import remote
from headrace.language import UsageError, load

if TYPE_CHECKING:
    from headrace.client import Client
    from headrace.schemas.runs import AttemptList, RunSummary, Signalled
    from headrace_engine.workflow.history import AttemptEvent
    from headrace_engine.workflow.view import ActivityView, RunView

commands = click.Group()

shorten_option = click.option(
    "--shorten", multiple=True, metavar="STREAM", help="Let this stream's retention be shortened."
)
force_option = click.option(
    "--force", is_flag=True, help="Go ahead even if a pipeline's output would double."
)

_STOP_WAIT = "30s"
_ACTIVITY_COUNTS = (
    "calls",
    "failures",
    "retries",
    "reused",
    "in",
    "added",
    "out",
    "removed",
    "dead_lettered",
    "in_flight",
)


def print_run(run: RunView) -> None:
    """Print a run's state, what it is waiting for, and its error."""
    wait = run["waiting_for"]
    if wait:
        row = {**run, "for": f"{wait['kind']} {wait['name']}"}
        print_table([row], "id", "name", "state", "for")
    else:
        print_table([run], "id", "name", "state")

    error = run["error"]
    if error:
        click.echo()
        print_table([error], "activity", "attempt", "endpoint", "kind", "message", "hint")
        last = error["later"] or error
        if last.get("outcome"):
            click.echo(f"The outcome of the call is {last['outcome']}; its key is {last['key']}.")


def _print_run_in_full(run: RunView) -> None:
    print_run(run)
    parent = run["parent"]
    if parent:
        click.echo()
        print_table([{**parent, "parent": parent["run"]}], "parent", "activity", "event")
    click.echo()
    _print_activities(run["activities"])
    if run["variables"]:
        rows = [{"variable": name, "value": value} for name, value in run["variables"].items()]
        click.echo()
        print_table(rows, "variable", "value")


def _print_activities(activities: list[ActivityView]) -> None:
    """Print the activities, leaving out each count that is zero for all of them."""
    rows = [{**activity, **activity.get("rows", {})} for activity in activities]
    counts = [name for name in _ACTIVITY_COUNTS if any(row.get(name) for row in rows)]
    print_table(rows, "id", "state", *counts)

    absent = [name for activity in activities for name in activity.get("absent_columns", ())]
    print_absent_columns(dict.fromkeys(absent))
    for activity in activities:
        for line in left_out(activity):
            click.echo(line)


@commands.command()
@document_argument
@values_option
@wait_option
@click.option("--no-start", is_flag=True, help="Leave the run initialised, for `start` to start.")
@shorten_option
@force_option
@remote(print_run)
async def submit(
    client: Client,
    document: Path,
    values: tuple[str, ...],
    wait: str | None,
    no_start: bool,
    shorten: tuple[str, ...],
    force: bool,
) -> RunView:
    """Make a new run of a document."""
    network = load(document)
    return await client.submit(
        network.source,
        parse_values(values),
        start=not no_start,
        wait=wait,
        name=network.name,
        shorten=shorten,
        force=force,
    )


def _print_runs(runs: list[RunSummary]) -> None:
    print_table(runs, "id", "name", "state", "started", "ended")


@commands.command("runs")
@click.option("--name", help="Only runs of this document.")
@click.option("--state", help="Only runs in this state.")
@click.option("--parent", metavar="RUN", help="Only runs that this run has started.")
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True)
@remote(_print_runs)
async def list_runs(
    client: Client, name: str | None, state: str | None, parent: str | None, limit: int
) -> list[RunSummary]:
    """List runs, newest first."""
    runs = []
    async for run in client.runs(name, state, parent):
        runs.append(run)
        if len(runs) == limit:
            break
    return runs


@commands.command()
@run_argument
@wait_option
@remote(_print_run_in_full)
async def status(client: Client, run: str, wait: str | None) -> RunView:
    """Show a run, its activities and its variables."""
    return await client.run(run, wait)


def _print_attempts(attempts: list[AttemptEvent]) -> None:
    print_table(attempts, "time", "activity", "turn", "attempt", "endpoint", "outcome", "message")


@commands.command()
@run_argument
@click.option("--activity", metavar="ID", help="Only this activity's calls.")
@remote(_print_attempts)
async def logs(client: Client, run: str, activity: str | None) -> list[AttemptEvent]:
    """Show a run's calls, by activity and attempt."""
    response: AttemptList = await client.request("GET", "runs", run, "attempts", activity=activity)
    return response["attempts"]


@commands.command()
@run_argument
@click.option("--physical", is_flag=True, help="Include the endpoints that would be chosen now.")
@click.option("--previous", is_flag=True, help="Print it as it was before its last change.")
@remote(print)
async def document(client: Client, run: str, physical: bool, previous: bool) -> None:
    """Print a run's document."""
    request = client.open("GET", "runs", run, "document", physical=physical, previous=previous)
    async with request as response:
        click.echo(await response.read(), nl=False)


@commands.command()
@run_argument
@force_option
@remote(print_run)
async def start(client: Client, run: str, force: bool) -> RunView:
    """Start a run that is initialised."""
    return await client.command(run, "start", force=force)


@commands.command()
@run_argument
@remote(print_run)
async def stop(client: Client, run: str) -> RunView:
    """Stop a run, once its calls in flight have finished."""
    return await client.command(run, "stop", _STOP_WAIT)


_all_option = click.option(
    "--all",
    "state",
    type=click.Choice(["failed", "stopped"]),
    help="Every run in this state; RUN then names their document.",
)


def _print_run_or_ids(response: Any) -> None:
    """Print the run that a command acted on, or with `--all` the ids of the runs."""
    if "id" in response:
        print_run(response)
    else:
        print_fields({name: ids or "none" for name, ids in response.items()})


async def _command_one_or_all(
    client: Client, command: str, run: str | None, state: str | None, force: bool = False
) -> Mapping[str, object]:
    if state:
        ids: Mapping[str, list[str]] = await client.request(
            "POST", command, name=run, state=state, force=force or None
        )
        return ids
    if not run:
        raise UsageError("name a run, or give --all failed")
    return await client.command(run, command, force=force)


@commands.command()
@click.argument("run", required=False)
@_all_option
@force_option
@remote(_print_run_or_ids)
async def resume(
    client: Client, run: str | None, state: str | None, force: bool
) -> Mapping[str, object]:
    """Resume a stopped or failed run, or many."""
    return await _command_one_or_all(client, "resume", run, state, force)


@commands.command()
@click.argument("run", required=False)
@_all_option
@remote(_print_run_or_ids)
async def cancel(client: Client, run: str | None, state: str | None) -> Mapping[str, object]:
    """End a run for good, or many."""
    return await _command_one_or_all(client, "cancel", run, state)


@commands.command()
@run_argument
@click.argument("name")
@click.argument("value", metavar="[JSON]", default="null")
@remote(print_fields)
async def signal(client: Client, run: str, name: str, value: str) -> Signalled:
    """Send a signal to a run."""
    return await client.signal(run, name, parse_json(value))


@commands.command()
@run_argument
@optional_document_argument
@values_option
@reset_option
@shorten_option
@force_option
@remote(print_run)
async def change(
    client: Client,
    run: str,
    document: Path | None,
    values: tuple[str, ...],
    reset: tuple[str, ...],
    shorten: tuple[str, ...],
    force: bool,
) -> RunView:
    """Give a stopped or failed run a new document or new values."""
    source = load(document).source if document else None
    return await client.change(
        run, source, parse_values(values), reset=reset, shorten=shorten, force=force
    )
