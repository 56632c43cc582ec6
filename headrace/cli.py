"""The command line. Each command imports what it needs, so that a quick one starts quickly."""

import gc
import os
import sys
from pathlib import Path

import click

from headrace.language import VOCABULARY, UsageError, load
from headrace_dscl.errors import DocumentError

_PATH = click.Path(path_type=Path)
_document = click.argument("document", metavar="DOC", type=_PATH)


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
@click.option("--dead-letters", metavar="FILE", help="Write the dead letters here.")
@click.option(
    "--data", metavar="DIR", type=_PATH, help="Keep the state here. Run again with it to resume."
)
@click.option("--json", "as_json", is_flag=True, help="Print the run object on standard output.")
def run(
    document: Path,
    dead_letters: str | None,
    data: Path | None,
    as_json: bool,
    **pairs: tuple[str, ...],
) -> None:
    """Run a document to its end.

    Exit status: 0 finished, 1 failed or stopped, 2 bad document or usage, 3 finished with dead letters.
    """
    from headrace.job import command, options

    stdout = command.claim_stdout()
    plan = options.plan(load(document), dead_letters, **pairs)
    sys.exit(command.run(plan, data, as_json, stdout))


@commands.command()
@click.argument("documents", metavar="DOC...", type=_PATH, nargs=-1, required=True)
def check(documents: tuple[Path, ...]) -> None:
    """Report everything that is wrong with documents."""
    sound = True
    for path in documents:
        try:
            load(path)
            print(f"{path}: ok")
        except (DocumentError, UsageError) as error:
            print(error, file=sys.stderr)
            sound = False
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
def demo() -> None:
    """Run a pipeline over two endpoints, and kill one. It needs no file and no network."""
    from headrace.demo.show import show

    sys.exit(show())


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
