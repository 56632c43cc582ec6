"""The commands for alerts, silences and channels."""

import getpass
from typing import TYPE_CHECKING, Any

import click
import msgspec

from headrace.cli.output import print_fields, print_table
from headrace.cli.remote import remote

if TYPE_CHECKING:
    from headrace.client import Client

commands = click.Group()
_alert = click.argument("alert", metavar="ID|NAME")
_channel = click.argument("channel")
_limit = click.option("--limit", type=click.IntRange(1), default=100, show_default=True)
_by = click.option("--by", default=getpass.getuser, help="Who says so. You, if left out.")
_note = click.option("--note", default="", help="For the history.")
_ID_CHARS = 8


def _print_history(lines: list[Any]) -> None:
    print_table(
        [line | {"alert": (line["alert"] or "")[:_ID_CHARS]} for line in lines],
        *"time what alert name key channel by note".split(),  # noqa: SIM905
    )


def _print_channels(found: list[Any]) -> None:
    print_table(found, "name", "kind", "state", "sent", "undelivered", "oldest", "reason")


def _print_notices(found: list[Any]) -> None:
    print_table(found, "queued", "state", "name", "key", "message")


class _Listing(click.Group):
    """With no command named, it lists."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_bare = not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names)
        return super().parse_args(ctx, ["list", *args] if is_bare else args)


@commands.group(cls=_Listing)
def alerts() -> None:
    """List, acknowledge and silence alerts, and see to their channels."""


def _firing(answer: dict[str, Any]) -> None:
    def status(alert: dict[str, Any]) -> str:
        said, muted = alert["acknowledged"], alert["muted_by"]
        words = [said and f"acknowledged {said['by']}", muted and f"muted by {muted}"]
        return ", ".join(filter(None, words)) or "firing"

    rows = [a | {"id": a["id"][:_ID_CHARS], "state": status(a)} for a in answer["alerts"]]
    print_table(rows, "id", "time", "state", "severity", "name", "key", "message")
    if more := answer["count"] - len(rows):
        click.echo(f"and {more:,} more")


@alerts.command("list")
@click.option("--name", help="Only alerts of this name.")
@_limit
@remote(_firing)
async def listing(client: "Client", **query: Any) -> Any:
    """List the alerts that are firing, newest first."""
    return await client.request("GET", "alerts", **query)


@alerts.command()
@_alert
@_by
@_note
@click.option("--undo", is_flag=True, help="Take it back.")
@remote(print_fields)
async def ack(client: "Client", alert: str, undo: bool, **said: str) -> Any:
    """Acknowledge an alert, which ends its reminders."""
    method, body = ("DELETE", None) if undo else ("POST", msgspec.json.encode(said))
    return await client.request(method, "alerts", alert, "acknowledge", body=body)


@alerts.command()
@_alert
@remote(print_fields)
async def resolve(client: "Client", alert: str) -> Any:
    """Resolve an alert whose run has ended."""
    return await client.request("POST", "alerts", alert, "resolve")


@alerts.command()
@click.argument("alert", metavar="[ID|NAME]", default="")
@_limit
@remote(_print_history)
async def history(client: "Client", alert: str, limit: int) -> Any:
    """Show what has lately happened to alerts."""
    known = await client.request("GET", "streams")
    if not any(stream["name"] == "alert_history" for stream in known["streams"]):
        return []
    sql = "FROM alert_history WHERE $a IN ('', name) OR starts_with(alert, $a) ORDER BY time DESC LIMIT $n"
    return (await client.query(sql, a=alert, n=limit))[::-1]


def _silenced(made: dict[str, Any]) -> None:
    _silences([made])
    click.echo(f"It matches {made['alerts']:,} that are firing.")


def _silences(found: list[dict[str, Any]]) -> None:
    print_table(found, "id", "match", "active", "from", "until", "schedule", "by", "note")


@alerts.command()
@click.argument("match", metavar="[NAME] [LABEL=VALUE]...", nargs=-1, required=True)
@click.option("--for", "lasts", metavar="DURATION", required=True, help="How long, each time.")
@click.option("--null", "nulls", metavar="LABEL", multiple=True, help="Only where it has no value.")
@click.option("--starts", metavar="TIME", help="Now, if left out.")
@click.option("--schedule", metavar="CRON", help="When it begins again.")
@click.option("--timezone", default="UTC", show_default=True, help="The schedule's.")
@_by
@_note
@remote(_silenced)
async def silence(
    client: "Client", match: tuple[str, ...], lasts: str, nulls: tuple[str, ...], **more: Any
) -> Any:
    """Hold back the alerts that match. A label is severity, document, run or a column; * is any text, and ** a star."""
    pairs = dict(text.partition("=")[::2] if "=" in text else ("name", text) for text in match)
    labels = pairs | dict.fromkeys(nulls)
    if len(labels) < len(match) + len(nulls):
        raise click.UsageError("give one name at most, and each label once, as LABEL=VALUE")
    body = msgspec.json.encode({"match": labels, "for": lasts} | more)
    return await client.request("POST", "silences", body=body)


@alerts.command()
@remote(_silences)
async def silences(client: "Client") -> Any:
    """List the silences."""
    return (await client.request("GET", "silences"))["silences"]


@alerts.command()
@click.argument("name", metavar="ID")
@remote(print_fields)
async def unsilence(client: "Client", name: str) -> Any:
    """End a silence."""
    return await client.request("DELETE", "silences", name)


@alerts.command()
@remote(_print_channels)
async def channels(client: "Client") -> Any:
    """List the channels, and how delivery to each is going."""
    return (await client.request("GET", "channels"))["channels"]


@alerts.command()
@_channel
@_limit
@remote(_print_notices)
async def undelivered(client: "Client", channel: str, limit: int) -> Any:
    """List what a channel has yet to take."""
    return (await client.request("GET", "channels", channel, "notices", limit=limit))["notices"]


@alerts.command()
@_channel
@remote(print_fields)
async def discard(client: "Client", channel: str) -> Any:
    """Give up on what a channel has yet to take."""
    return await client.request("DELETE", "channels", channel, "notices")


@alerts.command()
@_channel
@remote(print_fields)
async def test(client: "Client", channel: str) -> Any:
    """Send a channel a notice. `channels` shows how that went."""
    return await client.request("POST", "channels", channel, "test")
