"""The commands for services and their endpoints."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec
from msgspec.structs import asdict

from headrace.cli.options import tls_cert_option, tls_key_option
from headrace.cli.output import print_fields, print_table
from headrace.cli.remote import remote
from headrace.language import UsageError
from headrace_dscl.declare import SPAN

if TYPE_CHECKING:
    from headrace.client import Client
    from headrace.schemas.services import Drained, Registered
    from headrace_broker.survey import EndpointReport

commands = click.Group()


def _parse_labels(_context: object, _option: object, given: tuple[str, ...]) -> dict[str, str]:
    labels = {}
    for text in given:
        name, _, value = text.partition("=")
        if not (name and value):
            raise UsageError("--label takes NAME=VALUE")
        labels[name] = value
    return labels


_label_option = click.option(
    "--label",
    "labels",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_labels,
    help="A label by which a document can select the endpoint.",
)
_capacity_option = click.option(
    "--capacity", type=click.IntRange(1), help="The most calls at a time. By default, 256."
)
_wait_option = click.option(
    "--wait",
    "wait_limit",
    metavar="DURATION",
    default="30s",
    show_default=True,
    help="How long to wait for the endpoint's calls to end.",
)


@commands.command()
@click.argument("target", metavar="MODULE:ATTR")
@click.option("--name", help="The logical service. By default, the name in the code.")
@click.option("--id", help="The endpoint's id. By default, it is made from the URL.")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, any free port.")
@click.option("--url", help="Where Headrace reaches the host, if that is not where it listens.")
@_label_option
@_capacity_option
@click.option(
    "--ttl",
    "ttl_s",
    metavar="DURATION",
    type=SPAN.parse,
    default="10s",
    show_default=True,
    help="How long each registration lasts.",
)
@click.option("--plain", is_flag=True, help="Have Headrace use plain HTTP, and no WebSocket.")
@tls_cert_option
@tls_key_option
def host(target: str, tls_cert: Path | None, tls_key: Path | None, **options: Any) -> None:
    """Serve a Python service, and keep it registered with HEADRACE_URL."""
    from headrace import daemon
    from headrace.cli import service_host
    from headrace.cli.service_import import load_service

    tls = daemon.tls_context(tls_cert, tls_key)
    service_host.serve(load_service(target), service_host.HostOptions(**options), tls)


@commands.command()
@click.argument("service")
@click.argument("url")
@click.option("--id", "endpoint", help="The endpoint's id. By default, it is made from the URL.")
@click.option(
    "--ttl",
    metavar="DURATION",
    help="Remove the endpoint after this long, unless it is registered again.",
)
@click.option("--health", metavar="URL|PATH", help="Where to probe the endpoint's health.")
@_label_option
@_capacity_option
@click.option("--remove", is_flag=True, help="Remove the endpoint, and wait for its calls to end.")
@_wait_option
@remote(print_fields)
async def register(
    client: Client,
    service: str,
    url: str,
    endpoint: str | None,
    remove: bool,
    wait_limit: str,
    **registration: Any,
) -> Registered | None:
    """Register an endpoint of a service."""
    from headrace.client import endpoint_id

    endpoint = endpoint or endpoint_id(url)
    if remove:
        await client.request("DELETE", "services", service, "endpoints", endpoint, wait=wait_limit)
        return None
    return await client.register(service, endpoint, url, **registration)


@commands.command()
@click.argument("service")
@click.argument("endpoint", metavar="ID")
@click.option("--undo", is_flag=True, help="Let the endpoint have calls again.")
@_wait_option
@remote(print_fields)
async def drain(
    client: Client, service: str, endpoint: str, undo: bool, wait_limit: str
) -> Drained | None:
    """Give an endpoint no new calls, and wait for its calls in flight to end."""
    path = "services", service, "endpoints", endpoint, "drain"
    if undo:
        await client.request("DELETE", *path)
        return None
    drained: Drained = await client.request("PUT", *path, wait=wait_limit)
    return drained


def _endpoint_row(endpoint: EndpointReport) -> dict[str, object]:
    latency_s = endpoint.latency_s
    return {
        **asdict(endpoint),
        "busy": f"{endpoint.in_flight}/{endpoint.capacity or '∞'}",
        "latency": f"{latency_s * 1000:.1f}ms" if latency_s else latency_s,
        "labels": " ".join(f"{name}={value}" for name, value in endpoint.labels.items()),
    }


def _operations(service: str, endpoints: list[EndpointReport]) -> str:
    """Return the operations that any endpoint of the service offers, as text."""
    names: list[str] = []
    for endpoint in endpoints:
        if endpoint.service == service:
            names += endpoint.operations or []
            if endpoint.factory:
                names.append(f"createService{endpoint.factory}")
    return ", ".join(dict.fromkeys(names))


def _print_services(response: dict[str, Any]) -> None:
    from headrace.schemas.services import ServiceList

    listing = msgspec.convert(response, ServiceList)
    endpoints = listing["endpoints"]
    load = "busy", "load", "latency", "calls", "failures"
    print_table(
        map(_endpoint_row, endpoints), "service", "id", "url", "labels", "state", *load, "reason"
    )

    services = listing["services"]
    if not services:
        return
    rows = [
        {
            **asdict(service),
            "service": service.name,
            "operations": _operations(service.name, endpoints),
        }
        for service in services
    ]
    columns = ["service", "endpoints", "queued", "operations"]
    if any(service.note for service in services):
        columns.append("note")
    click.echo()
    print_table(rows, *columns)


@commands.command("services")
@click.argument("service", required=False)
@remote(_print_services)
async def list_services(client: Client, service: str | None) -> dict[str, Any]:
    """Show each endpoint, and why it is or is not being chosen."""
    response: dict[str, Any] = await client.request("GET", "services", name=service)
    if service and not response["services"]:
        raise UsageError(f"the service {service!r} has no endpoint, and no call waits for it")
    return response
