"""The entry point, which assembles the commands of each topic into `headrace`."""

import gc
import sys

import click

from headrace.cli import (
    alerts,
    allocator,
    cluster,
    documents,
    local,
    queries,
    recovery,
    runs,
    server,
    services,
    start_up,
    store,
    streams,
)
from headrace.language import UsageError
from headrace_dscl.errors import DocumentError

_SECTIONS = {
    "Work with no server": [local.commands],
    "Run a server": [server.commands, cluster.commands],
    "Documents": [documents.commands],
    "Runs": [runs.commands],
    "Diagnosis and recovery": [recovery.commands],
    "Streams and queries": [streams.commands, queries.commands],
    "Services": [services.commands],
    "Alerts": [alerts.commands],
    "Backups": [store.commands],
}
"""The headings of `headrace --help`, each with the groups whose commands it lists."""

_MAY_USE_PANDAS = ("run", "host", "cluster")
"""The commands that import a user's services, or Ray."""

_SUMMARY_CHARS_MAX = 200  # Click would cut a summary at the end of the line; this wraps it instead.


class _SectionedGroup(click.Group):
    """A group whose help lists the commands by topic, in the order of their definitions."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for heading, groups in _SECTIONS.items():
            rows = [
                (name.ljust(width), command.get_short_help_str(_SUMMARY_CHARS_MAX))
                for group in groups
                for name, command in group.commands.items()
            ]
            with formatter.section(heading):
                formatter.write_dl(rows)


@click.group(
    cls=_SectionedGroup,
    commands={
        name: command
        for groups in _SECTIONS.values()
        for group in groups
        for name, command in group.commands.items()
    },
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="headrace")
@click.pass_context
def commands(ctx: click.Context) -> None:
    """Durable workflows over event streams and over services that come and go.

    A command that calls a server finds it at HEADRACE_URL, or else on port 7411 of this machine.
    """
    if ctx.invoked_subcommand not in _MAY_USE_PANDAS:
        start_up.hide_pandas()


def main() -> None:
    # Start-up makes many objects and no garbage, and a busy run makes few cycles.
    gc.set_threshold(20_000, 10, 10)
    allocator.configure()
    try:
        commands(prog_name="headrace")
    except DocumentError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except UsageError as error:
        print(f"headrace: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # The process is about to end, so a last search for cycles is wasted.
