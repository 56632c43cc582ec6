"""The command line. Each command imports what it needs, so that a quick one starts quickly."""

import gc
import os
import sys
from pathlib import Path
from typing import Any

import click

from headrace.cli import (
    admin,
    alerts,
    cluster,
    documents,
    queries,
    recovery,
    runs,
    services,
    streams,
)
from headrace.cli.store import commands as store_commands
from headrace.cli.store import data_option, database_of, segments_option, store_option
from headrace.language import VOCABULARY, UsageError, load, named_apart, paths_in
from headrace_dscl.declare import SPAN
from headrace_dscl.errors import DocumentError

_PATH = click.Path(path_type=Path)
_document = click.argument("document", metavar="DOC", type=_PATH)
_config = click.option(
    "--config", metavar="FILE", type=_PATH, help="headrace.toml, if left out and there is one."
)
_tls_cert = click.option(
    "--tls-cert", metavar="FILE", type=_PATH, help="A certificate chain, in PEM."
)
_tls_key = click.option("--tls-key", metavar="FILE", type=_PATH, help="Its key.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="headrace")
def commands() -> None:
    """Durable workflows over event streams and over services that come and go."""


@commands.command()
@_document
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="STREAM=FILE",
    help="JSON Lines, JSON, CSV or Parquet, plain or gzipped; - is standard input.",
)
@click.option(
    "--output",
    "outputs",
    multiple=True,
    metavar="STREAM=FILE",
    help="The same formats, by the file's ending; - is standard output.",
)
@click.option(
    "--service",
    "services",
    multiple=True,
    metavar="NAME=URL|MODULE:ATTR",
    help="An endpoint of a service. Repeat the name for several.",
)
@click.option("--set", "values", multiple=True, metavar="NAME=VALUE", help="A variable's value.")
@click.option(
    "--signal", "signals", multiple=True, metavar="NAME=JSON", help="A signal for a <wait>."
)
@click.option(
    "--mock",
    "mocks",
    multiple=True,
    metavar="SERVICE.OPERATION=JSON",
    help="An operation that always gives that answer.",
)
@click.option(
    "--arrival",
    "arrivals",
    multiple=True,
    metavar="STREAM=COLUMN",
    help="Replay an input as if each event had arrived at the time in that column.",
)
@click.option("--virtual-time", is_flag=True, help="Skip over waits and delays.")
@click.option("--dead-letters", metavar="FILE", help="Write the dead letters here.")
@click.option(
    "--data", metavar="DIR", type=_PATH, help="Keep the state here. Run again with it to resume."
)
@click.option(
    "--reuse",
    metavar="DIR",
    type=_PATH,
    help="An earlier run's --data: reuse each result whose inputs are unchanged.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the run object on standard output.")
@_config
def run(
    document: Path,
    config: Path | None,
    dead_letters: str | None,
    data: Path | None,
    reuse: Path | None,
    as_json: bool,
    virtual_time: bool,
    **pairs: tuple[str, ...],
) -> None:
    """Run a document to its end.

    Exit status: 0 finished, 1 failed or stopped, 2 bad document or usage, 3 finished with dead
    letters or incidents.
    """
    from headrace.config import chosen, read
    from headrace.job import command, options

    stdout = command.claim_stdout()
    plan = options.plan(load(document), dead_letters, read(chosen(config)), **pairs)
    plan.reuse = reuse
    sys.exit(command.run(plan, data, as_json, stdout, virtual_time=virtual_time))


@commands.command()
@click.argument("paths", metavar="DOC|DIR...", type=_PATH, nargs=-1, required=True)
@_config
def check(paths: tuple[Path, ...], config: Path | None) -> None:
    """Report everything that is wrong with documents, and with the names that they take from headrace.toml."""
    named, sound, networks = None, True, []
    if config or Path("headrace.toml").exists():
        from headrace.config import chosen, read

        named = read(chosen(config))
    for path in paths_in(paths):
        try:
            networks.append(network := load(path))
            if problems := named and named.problems(network):
                raise DocumentError(str(path), problems)
            print(f"{path}: ok")
        except (DocumentError, UsageError) as error:
            print(error, file=sys.stderr)
            sound = False
    if any(path.is_dir() for path in paths):
        named_apart(networks)
    sys.exit(0 if sound else 2)


@commands.command()
@_document
def graph(document: Path) -> None:
    """Print a document's activity network, for Mermaid."""
    from headrace_dscl.graph import mermaid

    print(mermaid(load(document)), end="")


@commands.command()
def schema() -> None:
    """Print an XML Schema of the language, for editors."""
    from headrace_dscl.xsd import xsd

    print(xsd(VOCABULARY), end="")


@commands.command()
@click.option(
    "--serve", "is_live", is_flag=True, help="Keep it going, with the console open on it."
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    help="With --serve. Any free one, if left out.",
)
def demo(is_live: bool, port: int) -> None:
    """Run a pipeline over two endpoints, and kill one. It needs no file and no network."""
    if is_live:
        from headrace.demo import live

        sys.exit(live.show(port))
    from headrace.demo.show import show

    sys.exit(show())


@commands.command()
@click.argument("file", type=_PATH)
@click.option(
    "--output",
    "target",
    metavar="DOC",
    type=_PATH,
    help="Where to write it. It is named after the file, if left out.",
)
def init(file: Path, target: Path | None) -> None:
    """Write a first document for a file of events."""
    from headrace import starter

    print(starter.init(file, target))


@commands.command()
@data_option
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=7411, show_default=True)
@_config
@_tls_cert
@_tls_key
@click.option(
    "--retain-runs",
    metavar="DURATION",
    type=SPAN.parse,
    default="30d",
    show_default=True,
    help="How long a run is kept after it has ended.",
)
@click.option(
    "--reserve",
    metavar="MIB",
    type=click.IntRange(0),
    default=256,
    show_default=True,
    help="Disk space that publishing leaves free.",
)
@store_option
@segments_option
@click.option("--url", help="Where the store's other nodes reach it, if not where it listens.")
def serve(
    data: Path,
    host: str,
    port: int,
    config: Path | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    retain_runs: float,
    reserve: int,
    store: str | None,
    segments: str | None,
    url: str | None,
) -> None:
    """Serve the HTTP API, and keep runs going."""
    from headrace import daemon
    from headrace.api import serve as server
    from headrace.config import chosen
    from headrace.node.node import Settings

    settings = Settings(chosen(config), retain_runs, reserve * 2**20)
    door = server.Door(host, port, daemon.tls_context(tls_cert, tls_key))
    if not (database := database_of(store, segments, data)):
        sys.exit(server.serve(data, door, settings))
    from headrace.cluster.member import join

    sys.exit(server.as_process(join(database, data, door, url, settings)))


@commands.command()
@click.argument("target", metavar="MODULE:ATTR")
@click.option("--name", help="The logical service. The one in the code, if left out.")
@click.option("--id", help="The endpoint's id. It follows from the URL, if left out.")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Any free one, if left out.")
@click.option("--url", help="Where Headrace reaches it, if that is not where it listens.")
@services.label_option
@services.capacity_option
@click.option(
    "--ttl",
    "ttl_s",
    metavar="DURATION",
    type=SPAN.parse,
    default="10s",
    show_default=True,
    help="Its lease.",
)
@click.option("--plain", is_flag=True, help="Have Headrace use plain HTTP, and no WebSocket.")
@_tls_cert
@_tls_key
def host(target: str, tls_cert: Path | None, tls_key: Path | None, **options: Any) -> None:
    """Serve a Python service, and keep it registered with HEADRACE_URL."""
    from headrace import daemon
    from headrace import host as hosting
    from headrace.modules import load_service

    tls = daemon.tls_context(tls_cert, tls_key)
    hosting.host(load_service(target), hosting.Options(**options), tls)


for _group in (
    runs.commands,
    documents.commands,
    recovery.commands,
    streams.commands,
    queries.commands,
    services.commands,
    alerts.commands,
    admin.commands,
    store_commands,
    cluster.commands,
):
    commands.commands.update(_group.commands)


def main() -> None:
    # Start-up makes many objects and no garbage, and a busy run makes few cycles.
    gc.set_threshold(20_000, 10, 10)
    # Arrow's own allocator holds on to about 70 MiB more in a busy pipeline, and is no faster.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    try:
        commands(prog_name="headrace")
    except (DocumentError, UsageError) as error:
        print(error if isinstance(error, DocumentError) else f"headrace: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # The process is about to end, so a last search for cycles is wasted.
