"""The commands for services and their endpoints."""

from typing import TYPE_CHECKING, Any

import click

from headrace.cli.output import print_fields, print_table
from headrace.cli.remote import remote
from headrace.language import UsageError

if TYPE_CHECKING:
    from headrace.client import Client

commands = click.Group()


def _labels(_: object, __: object, given: tuple[str, ...]) -> dict[str, str]:
    pairs = [text.partition("=") for text in given]
    if not all(name and value for name, _, value in pairs):
        raise UsageError("--label takes NAME=VALUE")
    return {name: value for name, _, value in pairs}


label_option = click.option(
    "--label",
    "labels",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_labels,
    help="For a document to choose by.",
)
capacity_option = click.option(
    "--capacity", type=click.IntRange(1), help="The most calls at a time. 256, if left out."
)
_wait = click.option(
    "--wait",
    "limit",
    metavar="DURATION",
    default="30s",
    show_default=True,
    help="How long to wait for its calls to end.",
)


@commands.command()
@click.argument("service")
@click.argument("url")
@click.option("--id", "name", help="The endpoint's id. It follows from the URL, if left out.")
@click.option(
    "--ttl", metavar="DURATION", help="It lives this long, unless it is registered again."
)
@click.option("--health", metavar="URL|PATH", help="What to probe.")
@label_option
@capacity_option
@click.option("--remove", is_flag=True, help="Remove it, and wait for its calls to end.")
@_wait
@remote(print_fields)
async def register(
    client: "Client",
    service: str,
    url: str,
    name: str | None,
    remove: bool,
    limit: str,
    **more: Any,
) -> Any:
    """Register an endpoint of a service."""
    from headrace.client import endpoint_id

    name = name or endpoint_id(url)
    if remove:
        return await client.request("DELETE", "services", service, "endpoints", name, wait=limit)
    return await client.register(service, name, url, **more)


@commands.command()
@click.argument("service")
@click.argument("name", metavar="ID")
@click.option("--undo", is_flag=True, help="Let it have calls again.")
@_wait
@remote(print_fields)
async def drain(client: "Client", service: str, name: str, undo: bool, limit: str) -> Any:
    """Give an endpoint no new calls, and wait for those under way to end."""
    path = "services", service, "endpoints", name, "drain"
    return await (
        client.request("DELETE", *path) if undo else client.request("PUT", *path, wait=limit)
    )


def _survey(answer: dict[str, Any]) -> None:
    rows = [
        row
        | {
            "busy": f"{row['in_flight']}/{row['capacity'] or '∞'}",
            "latency": row["latency_s"] and f"{row['latency_s'] * 1000:.1f}ms",
            "labels": " ".join(map("=".join, row["labels"].items())),
        }
        for row in answer["endpoints"]
    ]
    counts = "busy", "load", "latency", "calls", "failures"
    print_table(rows, "service", "id", "url", "labels", "state", *counts, "reason")
    offered: dict[str, dict[str, None]] = {}
    for row in rows:
        factory = [f"createService{row['factory']}"] if row["factory"] else []
        offered.setdefault(row["service"], {}).update(
            dict.fromkeys((row["operations"] or []) + factory)
        )
    if services := answer["services"]:
        click.echo()
        print_table(
            [s | {"service": s["name"], "operations": ", ".join(offered.get(s["name"], ()))} for s in services],
            "service", "endpoints", "queued", "operations", *["note"] * any(s["note"] for s in services),
        )  # fmt: skip


@commands.command()
@click.argument("service", required=False)
@remote(_survey)
async def services(client: "Client", service: str | None) -> Any:
    """Show each endpoint, and why it is or is not being chosen."""
    answer = await client.request("GET", "services", name=service)
    if service and not answer["services"]:
        raise UsageError(f"the service {service!r} has no endpoint, and no call waits for it")
    return answer
