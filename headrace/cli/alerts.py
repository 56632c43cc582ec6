"""The commands for alerts, silences and channels."""

import getpass
from typing import TYPE_CHECKING, Any

import click
import msgspec

from headrace.cli.output import print_fields, print_table
from headrace.cli.remote import remote

if TYPE_CHECKING:
    from headrace.client import Client
    from headrace.schemas.alerts import (
        Acknowledged,
        Alert,
        AlertList,
        Channel,
        ChannelList,
        Notice,
        NoticeList,
        Resolved,
        TestNotice,
    )
    from headrace.schemas.common import Row
    from headrace.schemas.silences import NewSilence, SilenceList
    from headrace.schemas.streams import Discarded, StreamList
    from headrace_services.alerting.muting import ListedSilence

commands = click.Group()

_ID_CHARS = 8
"""How much of an alert's id a table shows. Commands accept such a prefix for the whole id."""

_alert_argument = click.argument("alert", metavar="ID|NAME")
_channel_argument = click.argument("channel")
_limit_option = click.option("--limit", type=click.IntRange(1), default=100, show_default=True)
_by_option = click.option(
    "--by", default=getpass.getuser, help="Who is doing this. By default, your user name."
)
_note_option = click.option("--note", default="", help="A note for the history of alerts.")


class _ListByDefault(click.Group):
    """A group that runs its `list` command when no command is named."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names):
            args = ["list", *args]
        return super().parse_args(ctx, args)


@commands.group(cls=_ListByDefault)
def alerts() -> None:
    """List, acknowledge and silence alerts, and manage their channels."""


def _alert_state(alert: Alert) -> str:
    states = []
    if alert["acknowledged"]:
        states.append(f"acknowledged {alert['acknowledged']['by']}")
    if alert["muted_by"]:
        states.append(f"muted by {alert['muted_by']}")
    return ", ".join(states) or "firing"


def _print_alerts(response: AlertList) -> None:
    rows = [
        {**alert, "id": alert["id"][:_ID_CHARS], "state": _alert_state(alert)}
        for alert in response["alerts"]
    ]
    print_table(rows, "id", "time", "state", "severity", "name", "key", "message")
    not_shown = response["count"] - len(rows)
    if not_shown:
        click.echo(f"and {not_shown:,} more")


@alerts.command("list")
@click.option("--name", help="Only alerts of this name.")
@_limit_option
@remote(_print_alerts)
async def list_alerts(client: Client, name: str | None, limit: int) -> AlertList:
    """List the alerts that are firing, newest first."""
    response: AlertList = await client.request("GET", "alerts", name=name, limit=limit)
    return response


@alerts.command()
@_alert_argument
@_by_option
@_note_option
@click.option("--undo", is_flag=True, help="Take the acknowledgement back.")
@remote(print_fields)
async def ack(client: Client, alert: str, by: str, note: str, undo: bool) -> Acknowledged | None:
    """Acknowledge an alert, which ends its reminders."""
    path = "alerts", alert, "acknowledge"
    if undo:
        await client.request("DELETE", *path)
        return None
    body = msgspec.json.encode({"by": by, "note": note})
    response: Acknowledged = await client.request("POST", *path, body=body)
    return response


@alerts.command()
@_alert_argument
@remote(print_fields)
async def resolve(client: Client, alert: str) -> Resolved:
    """Resolve an alert whose run has ended."""
    response: Resolved = await client.request("POST", "alerts", alert, "resolve")
    return response


def _print_history(entries: list[Row]) -> None:
    rows = [entry | {"alert": (entry["alert"] or "")[:_ID_CHARS]} for entry in entries]
    print_table(rows, "time", "what", "alert", "name", "key", "channel", "by", "note")


@alerts.command()
@click.argument("alert", metavar="[ID|NAME]", default="")
@_limit_option
@remote(_print_history)
async def history(client: Client, alert: str, limit: int) -> list[Row]:
    """Show what has lately happened to alerts."""
    response: StreamList = await client.request("GET", "streams")
    if not any(stream["name"] == "alert_history" for stream in response["streams"]):
        return []
    sql = (
        "FROM alert_history WHERE $alert IN ('', name) OR starts_with(alert, $alert) "
        "ORDER BY time DESC LIMIT $most"
    )
    newest_first = await client.query(sql, alert=alert, most=limit)
    return newest_first[::-1]


def _print_silences(silences: list[ListedSilence]) -> None:
    print_table(silences, "id", "match", "active", "from", "until", "schedule", "by", "note")


def _print_new_silence(silence: NewSilence) -> None:
    _print_silences([silence])
    click.echo(f"It matches {silence['alerts']:,} that are firing.")


def _parse_match(terms: tuple[str, ...], null_labels: tuple[str, ...]) -> dict[str, str | None]:
    """Return the labels that a silence matches. A term with no `=` is the alert's name."""
    labels: dict[str, str | None] = {}
    for term in terms:
        label, equals, value = term.partition("=")
        if equals:
            labels[label] = value
        else:
            labels["name"] = term
    labels |= dict.fromkeys(null_labels)
    if len(labels) < len(terms) + len(null_labels):
        raise click.UsageError("give one name at most, and each label once, as LABEL=VALUE")
    return labels


@alerts.command()
@click.argument("match", metavar="[NAME] [LABEL=VALUE]...", nargs=-1, required=True)
@click.option(
    "--for", "duration", metavar="DURATION", required=True, help="How long it lasts, each time."
)
@click.option(
    "--null", "nulls", metavar="LABEL", multiple=True, help="Only where this label has no value."
)
@click.option("--starts", metavar="TIME", help="When it begins. By default, now.")
@click.option("--schedule", metavar="CRON", help="When it begins again.")
@click.option("--timezone", default="UTC", show_default=True, help="The schedule's time zone.")
@_by_option
@_note_option
@remote(_print_new_silence)
async def silence(
    client: Client, match: tuple[str, ...], duration: str, nulls: tuple[str, ...], **more: Any
) -> NewSilence:
    """Hold back the alerts that match.

    A label is severity, document, run or a column. In a value, * is any text, and ** is a star.
    """
    body = msgspec.json.encode({"match": _parse_match(match, nulls), "for": duration, **more})
    created: NewSilence = await client.request("POST", "silences", body=body)
    return created


@alerts.command()
@remote(_print_silences)
async def silences(client: Client) -> list[ListedSilence]:
    """List the silences."""
    response: SilenceList = await client.request("GET", "silences")
    return response["silences"]


@alerts.command()
@click.argument("silence_id", metavar="ID")
@remote(print_fields)
async def unsilence(client: Client, silence_id: str) -> None:
    """End a silence."""
    await client.request("DELETE", "silences", silence_id)


def _print_channels(channels: list[Channel]) -> None:
    print_table(channels, "name", "kind", "state", "sent", "undelivered", "oldest", "reason")


@alerts.command()
@remote(_print_channels)
async def channels(client: Client) -> list[Channel]:
    """List the channels, and how delivery to each is going."""
    response: ChannelList = await client.request("GET", "channels")
    return response["channels"]


def _print_notices(notices: list[Notice]) -> None:
    print_table(notices, "queued", "state", "name", "key", "message")


@alerts.command()
@_channel_argument
@_limit_option
@remote(_print_notices)
async def undelivered(client: Client, channel: str, limit: int) -> list[Notice]:
    """List the notices that wait to be delivered to a channel."""
    response: NoticeList = await client.request("GET", "channels", channel, "notices", limit=limit)
    return response["notices"]


@alerts.command()
@_channel_argument
@remote(print_fields)
async def discard(client: Client, channel: str) -> Discarded:
    """Discard the notices that wait to be delivered to a channel."""
    response: Discarded = await client.request("DELETE", "channels", channel, "notices")
    return response


@alerts.command()
@_channel_argument
@remote(print_fields)
async def test(client: Client, channel: str) -> TestNotice:
    """Send a channel a test notice. `channels` shows whether it was delivered."""
    response: TestNotice = await client.request("POST", "channels", channel, "test")
    return response
