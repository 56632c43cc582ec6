"""`headrace cluster`."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import click
import msgspec

from headrace.cli.output import print_table
from headrace.language import UsageError

commands = click.Group()
_PATH = click.Path(path_type=Path, resolve_path=True)
_address = click.option(
    "--address", default="auto", show_default=True, envvar="RAY_ADDRESS", help="Ray's."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print the answer as JSON.")


def _on_ray(address: str, act: Callable[[ModuleType], Any]) -> Any:
    if not find_spec("ray"):
        raise UsageError("this needs: pip install 'headrace[ray]'")
    from headrace.cluster import placing

    with placing.connected(address):
        return act(placing)


def _show(nodes: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print(msgspec.json.encode({"nodes": nodes}).decode())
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
    type=_PATH,
    help="All machines share it, unless there is --segments.",
)
@click.option("--segments", metavar="DIR|URL", help="A shared folder, or s3://bucket/folder.")
@click.option(
    "--config", metavar="FILE", type=_PATH, help="A headrace.toml that all machines have."
)
@click.option("--nodes", type=click.IntRange(1, 100), default=3, show_default=True)
@click.option(
    "--port",
    type=click.IntRange(1, 65_000),
    default=7411,
    show_default=True,
    help="The first node's.",
)
@click.option(
    "--cpus", type=click.FloatRange(0), default=1, show_default=True, help="What each asks Ray for."
)
@_address
@_json
@click.argument("more", metavar="[-- OPTIONS OF SERVE]", nargs=-1)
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
    more: tuple[str, ...],
) -> None:
    """Start them, and wait until they answer."""
    if not (token := os.environ.get("HEADRACE_TOKEN")):
        raise UsageError("set HEADRACE_TOKEN; it becomes the admin token of every node")
    options = ["--data", str(data), *["--config", str(config)] * bool(config), *more]
    env = {"HEADRACE_STORE": store, "HEADRACE_TOKEN": token}
    if segments:
        env["HEADRACE_SEGMENTS"] = segments if "://" in segments else str(Path(segments).resolve())
    _show(_on_ray(address, lambda placing: placing.up(nodes, port, cpus, options, env)), as_json)


@cluster.command()
@_address
@_json
def status(address: str, as_json: bool) -> None:
    """Show where each is, and which one leads."""
    _show(_on_ray(address, lambda placing: placing.status()), as_json)


@cluster.command()
@_address
def down(address: str) -> None:
    """End them, once calls under way have finished. The store stays."""
    print(
        f"Ended: {', '.join(_on_ray(address, lambda placing: placing.down())) or 'there was none'}"
    )
