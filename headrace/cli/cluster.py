"""The commands that keep the nodes of a shared store running on Ray."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from headrace.cli.options import json_option
from headrace.cli.output import print_json, print_table
from headrace.language import UsageError

commands = click.Group()
_ABSOLUTE_PATH = click.Path(path_type=Path, resolve_path=True)
_address_option = click.option(
    "--address", default="auto", show_default=True, envvar="RAY_ADDRESS", help="Ray's address."
)


def _on_ray(address: str, act: Callable[[ModuleType], Any]) -> Any:
    """Connect to Ray, and call `act` with the module that places nodes on Ray."""
    if not find_spec("ray"):
        raise UsageError("this needs: pip install 'headrace[ray]'")
    from headrace.cluster import placing

    with placing.connected(address):
        return act(placing)


def _print_nodes(nodes: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json({"nodes": nodes})
    else:
        print_table(nodes, "name", "state", "url", "machine", "reason")


@commands.group()
def cluster() -> None:
    """Keep the nodes of a PostgreSQL store going on Ray."""


@cluster.command()
@click.option("--store", required=True, metavar="URL", envvar="HEADRACE_STORE", show_envvar=True)
@click.option(
    "--data",
    required=True,
    metavar="DIR",
    type=_ABSOLUTE_PATH,
    help="A directory that all machines share, unless --segments is given.",
)
@click.option("--segments", metavar="DIR|URL", help="A shared folder, or s3://bucket/folder.")
@click.option(
    "--config", metavar="FILE", type=_ABSOLUTE_PATH, help="A headrace.toml that all machines have."
)
@click.option("--nodes", type=click.IntRange(1, 100), default=3, show_default=True)
@click.option(
    "--port",
    type=click.IntRange(1, 65_000),
    default=7411,
    show_default=True,
    help="The first node's port.",
)
@click.option(
    "--cpus",
    type=click.FloatRange(0),
    default=1,
    show_default=True,
    help="The CPUs that each node asks Ray for.",
)
@_address_option
@json_option
@click.argument("serve_options", metavar="[-- OPTIONS OF SERVE]", nargs=-1)
def up(
    store: str,
    data: Path,
    segments: str | None,
    config: Path | None,
    nodes: int,
    port: int,
    cpus: float,
    address: str,
    as_json: bool,
    serve_options: tuple[str, ...],
) -> None:
    """Start the nodes, and wait until they answer."""
    token = os.environ.get("HEADRACE_TOKEN")
    if not token:
        raise UsageError("set HEADRACE_TOKEN; it becomes the admin token of every node")
    options = ["--data", str(data)]
    if config:
        options += ["--config", str(config)]
    options += serve_options
    env = {"HEADRACE_STORE": store, "HEADRACE_TOKEN": token}
    if segments:
        env["HEADRACE_SEGMENTS"] = segments if "://" in segments else str(Path(segments).resolve())
    _print_nodes(
        _on_ray(address, lambda placing: placing.up(nodes, port, cpus, options, env)), as_json
    )


@cluster.command()
@_address_option
@json_option
def status(address: str, as_json: bool) -> None:
    """Show where each node is, and which one leads."""
    _print_nodes(_on_ray(address, lambda placing: placing.status()), as_json)


@cluster.command()
@_address_option
def down(address: str) -> None:
    """End the nodes, once their calls in flight have finished. The store stays."""
    ended = _on_ray(address, lambda placing: placing.down())
    print(f"Ended: {', '.join(ended) or 'there was none'}")
