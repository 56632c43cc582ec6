"""The commands for documents and runs."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from headrace.cli.helpers import fields, remote, table
from headrace.language import UsageError, load
from headrace.left_out import left_out
from headrace.text import Typed

if TYPE_CHECKING:
    from headrace.client import Client

commands = click.Group()
_document = click.argument("document", metavar="DOC", type=click.Path(path_type=Path))
run_argument = click.argument("run")
wait_option = click.option(
    "--wait", metavar="DURATION", help="Wait until the run is at rest, at most this long."
)
values_option = click.option(
    "--set", "values", multiple=True, metavar="NAME=VALUE", help="A variable's value."
)
reset_option = click.option(
    "--reset", multiple=True, metavar="ID", help="Let the change discard this activity's state."
)


def settings_of(values: tuple[str, ...]) -> dict[str, str]:
    for text in values:
        if "=" not in text:
            raise UsageError(f"--set takes NAME=VALUE, not {text!r}")
    return {name: Typed(value) for name, _, value in (text.partition("=") for text in values)}


def brief(run: dict[str, Any]) -> None:
    wait = run["waiting_for"]
    table(
        [run | {"for": wait and f"{wait['kind']} {wait['name']}"}],
        "id",
        "name",
        "state",
        *(["for"] if wait else []),
    )
    if error := run["error"]:
        click.echo()
        table([error], "activity", "attempt", "endpoint", "kind", "message", "hint")
        if (last := error["later"] or error).get("outcome"):
            click.echo(f"The outcome of the call is {last['outcome']}; its key is {last['key']}.")


def _whole(run: dict[str, Any]) -> None:
    brief(run)
    if run["parent"]:
        click.echo()
        table([run["parent"] | {"parent": run["parent"]["run"]}], "parent", "activity", "event")
    activities = [activity | activity.get("rows", {}) for activity in run["activities"]]
    counts = [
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
    ]
    click.echo()
    table(
        activities,
        "id",
        "state",
        *(name for name in counts if any(a.get(name) for a in activities)),
    )
    _absent(dict.fromkeys(name for a in activities for name in a.get("absent_columns", ())))
    for activity in activities:
        for line in left_out(activity):
            click.echo(line)
    if run["variables"]:
        click.echo()
        table(
            [{"variable": name, "value": value} for name, value in run["variables"].items()],
            "variable",
            "value",
        )


@commands.command()
@_document
@values_option
@wait_option
@click.option("--no-start", is_flag=True, help="Leave it initialised.")
@remote(brief)
async def submit(
    client: "Client", document: Path, values: tuple[str, ...], wait: str | None, no_start: bool
) -> Any:
    """Make a new run of a document."""
    network = load(document)
    return await client.submit(
        network.source, settings_of(values), start=not no_start, wait=wait, name=network.name
    )


@commands.command()
@run_argument
@click.argument("document", metavar="[DOC]", type=click.Path(path_type=Path), required=False)
@values_option
@reset_option
@remote(brief)
async def change(
    client: "Client",
    run: str,
    document: Path | None,
    values: tuple[str, ...],
    reset: tuple[str, ...],
) -> Any:
    """Give a stopped or failed run a new document or new values."""
    return await client.change(
        run, load(document).source if document else None, settings_of(values), reset=reset
    )


def _tried(answer: dict[str, Any]) -> None:
    table(answer["alerts"], "time", "state", "name", "key", "message")
    click.echo()
    table(answer["rules"], "name", "fired", "resolved")
    click.echo()
    counts = {
        key: [f"{n:,} {name}" for name, n in answer[key].items()] for key in ("events", "starts")
    }
    fields(counts | {key: answer[key] for key in ("dead_letters", "first_dead_letter", "error")})
    _absent(answer["absent_columns"])


def _absent(columns: Iterable[str]) -> None:
    for name in columns:
        click.echo(f"No row has had a column {name!r}, so it is NULL.")


@commands.command("try")
@_document
@values_option
@click.option("--since", metavar="DURATION", help="Only the events that are at most this old.")
@click.option(
    "--mock",
    "mocks",
    multiple=True,
    metavar="SERVICE.OPERATION=JSON",
    help="An operation's answer.",
)
@click.option(
    "--limit", type=click.IntRange(0), default=100, show_default=True, help="Alerts to list."
)
@remote(_tried)
async def trial(
    client: "Client", document: Path, values: tuple[str, ...], mocks: tuple[str, ...], **query: Any
) -> Any:
    """Show the alerts that a document would have raised. Nothing is sent, started or stored."""
    settings_of(values)
    network = load(document)
    return await client.request(
        "POST", "trials", body=network.source, name=network.name, set=values, mock=mocks, **query
    )


def _simple(name: str, purpose: str) -> None:
    @commands.command(name, help=purpose)
    @run_argument
    @remote(brief)
    async def command(client: "Client", run: str) -> Any:
        return await client.command(run, name, "30s" if name == "stop" else None)


_simple("start", "Start a run that is initialised.")
_simple("stop", "Stop a run, once its calls under way have finished.")


def _for_many(name: str, purpose: str) -> None:
    @commands.command(name, help=purpose)
    @click.argument("run", required=False)
    @click.option(
        "--all",
        "state",
        type=click.Choice(["failed", "stopped"]),
        help="Every run in this state; RUN then names their document.",
    )
    @remote(
        lambda answer: (
            brief(answer) if "id" in answer else fields({k: v or "none" for k, v in answer.items()})
        )
    )
    async def command(client: "Client", run: str | None, state: str | None) -> Any:
        if state:
            return await client.request("POST", name, name=run, state=state)
        if not run:
            raise UsageError("name a run, or give --all failed")
        return await client.command(run, name)


_for_many("resume", "Resume a stopped or failed run, or many.")
_for_many("cancel", "End a run for good, or many.")


@commands.command()
@run_argument
@click.argument("name")
@click.argument("value", metavar="[JSON]", default="null")
@remote(fields)
async def signal(client: "Client", run: str, name: str, value: str) -> Any:
    """Send a signal to a run."""
    return await client.signal(run, name, json_value(value))


def json_value(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        raise UsageError(f"{text!r} is not JSON; text goes in double quotes") from None


@commands.command()
@click.option("--name", help="Only runs of this document.")
@click.option("--state", help="Only runs in this state.")
@click.option("--parent", metavar="RUN", help="Only runs that this one has started.")
@click.option("--limit", type=click.IntRange(1), default=50, show_default=True)
@remote(lambda found: table(found, "id", "name", "state", "started", "ended"))
async def runs(
    client: "Client", name: str | None, state: str | None, parent: str | None, limit: int
) -> Any:
    """List runs, newest first."""
    found = []
    async for run in client.runs(name, state, parent):
        found.append(run)
        if len(found) == limit:
            break
    return found


@commands.command()
@run_argument
@wait_option
@remote(_whole)
async def status(client: "Client", run: str, wait: str | None) -> Any:
    """Show a run, its activities and its variables."""
    return await client.run(run, wait)


@commands.command()
@run_argument
@click.option("--physical", is_flag=True, help="With the endpoints that would be chosen now.")
@click.option("--previous", is_flag=True, help="As it was before its last change.")
@remote(print)
async def document(client: "Client", run: str, **query: bool) -> Any:
    """Print a run's document."""
    async with client.open("GET", "runs", run, "document", **dict[str, Any](query)) as response:
        click.echo(await response.read(), nl=False)


@commands.command()
@run_argument
@click.option("--activity", metavar="ID", help="Only this activity's.")
@remote(
    lambda found: table(
        found, "time", "activity", "turn", "attempt", "endpoint", "outcome", "message"
    )
)
async def logs(client: "Client", run: str, activity: str | None) -> Any:
    """Show a run's calls, by activity and attempt."""
    return (await client.request("GET", "runs", run, "attempts", activity=activity))["attempts"]
