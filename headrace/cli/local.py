"""The commands that write, check and run a document on this machine, with no server."""

import sys
from pathlib import Path

import click

from headrace.cli import start_up
from headrace.cli.document_files import document_paths, unique_by_name
from headrace.cli.options import (
    PATH,
    config_option,
    document_argument,
    documents_argument,
    memory_option,
    mock_option,
    values_option,
)
from headrace.language import VOCABULARY, UsageError, load
from headrace_dscl.errors import DocumentError

commands = click.Group()


@commands.command()
@click.argument("file", type=PATH)
@click.option(
    "--output",
    "target",
    metavar="DOC",
    type=PATH,
    help="Where to write the document. By default, it is named after the file.",
)
def init(file: Path, target: Path | None) -> None:
    """Write a first document for a file of events."""
    from headrace.cli import first_document

    print(first_document.write(file, target))


@commands.command()
@documents_argument
@config_option
def check(paths: tuple[Path, ...], config: Path | None) -> None:
    """Report everything that is wrong with documents.

    It also checks the names that they take from headrace.toml.
    """
    configuration = None
    if config or Path("headrace.toml").exists():
        from headrace.config import chosen, read

        configuration = read(chosen(config))

    networks = []
    has_problems = False
    for path in document_paths(paths):
        try:
            network = load(path)
            networks.append(network)
            problems = configuration.problems(network) if configuration else []
            if problems:
                raise DocumentError(str(path), problems)
            print(f"{path}: ok")
        except (DocumentError, UsageError) as error:
            print(error, file=sys.stderr)
            has_problems = True
    if any(path.is_dir() for path in paths):
        unique_by_name(networks)
    sys.exit(2 if has_problems else 0)


@commands.command()
@document_argument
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
@values_option
@click.option(
    "--signal", "signals", multiple=True, metavar="NAME=JSON", help="A signal for a <wait>."
)
@mock_option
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
    "--data", metavar="DIR", type=PATH, help="Keep the state here. Run again with it to resume."
)
@click.option(
    "--reuse",
    metavar="DIR",
    type=PATH,
    help="An earlier run's --data: reuse each result whose inputs are unchanged.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the run object on standard output.")
@memory_option
@config_option
def run(
    document: Path,
    config: Path | None,
    dead_letters: str | None,
    data: Path | None,
    reuse: Path | None,
    as_json: bool,
    virtual_time: bool,
    memory: int | None,
    **pairs: tuple[str, ...],
) -> None:
    """Run a document to its end.

    Exit status: 0 finished, 1 failed or stopped, 2 bad document or usage, 3 finished with dead
    letters or incidents.
    """
    from headrace.cli.job import command, options
    from headrace.config import chosen, read

    if all("://" in provider for provider in pairs["services"]):
        start_up.hide_pandas()
    stdout = command.claim_stdout()
    plan = options.plan(load(document), dead_letters, read(chosen(config)), **pairs)
    plan.reuse = reuse
    plan.memory_bytes = memory and memory * 2**20
    sys.exit(command.run(plan, data, as_json, stdout, virtual_time=virtual_time))


@commands.command()
@document_argument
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
    "--serve",
    "is_live",
    is_flag=True,
    help="Keep the demo going on a server, and open the console.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    help="The port for --serve. By default, any free port.",
)
def demo(is_live: bool, port: int) -> None:
    """Run a pipeline over two endpoints, and kill one. It needs no file and no network."""
    if is_live:
        from headrace.cli.demo import live

        sys.exit(live.show(port))
    from headrace.cli.demo.show import show

    sys.exit(show())
