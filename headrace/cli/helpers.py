"""What the commands that talk to a server share: the connection, its errors, and tables."""

import functools
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import click
import msgspec

_COLOURS = {
    **dict.fromkeys(["finished", "ok", "resolved"], "green"),
    **dict.fromkeys(["running", "waiting"], "cyan"),
    **dict.fromkeys(["stopping", "stopped", "cancelled", "gap"], "yellow"),
    **dict.fromkeys(
        ["failed", "firing", "failing", "error", "timeout", "unavailable", "rejected", "denied"],
        "red",
    ),
}


def remote(
    show: Callable[[Any], None],
    has_failed: Callable[[Any], bool] | None = None,
) -> Callable[[Callable[..., Awaitable[Any]]], Callable[..., None]]:
    """Make a command of a coroutine that takes a client. `show` prints its answer, unless `--json` is given."""

    def decorate(action: Callable[..., Awaitable[Any]]) -> Callable[..., None]:
        @click.option("--json", "as_json", is_flag=True, help="Print the answer as JSON.")
        @functools.wraps(action)
        def command(as_json: bool, **options: Any) -> None:
            if (answer := _ask(action, options)) is not None:
                print(msgspec.json.encode(answer).decode()) if as_json else show(answer)
                waited = options.get("wait") and isinstance(answer, dict)
                is_bad = waited and answer.get("state") in ("failed", "stopped", "cancelled")
                sys.exit(1 if is_bad or (has_failed and has_failed(answer)) else 0)

        return command

    return decorate


def _ask(action: Callable[..., Awaitable[Any]], options: dict[str, Any]) -> Any:
    import asyncio

    import aiohttp

    from headrace.client import ApiError, Client

    client = Client()

    async def ask() -> Any:
        async with client:
            return await action(client, **options)

    try:
        return asyncio.run(ask())
    except ApiError as error:
        hint = "; set HEADRACE_TOKEN" * (error.status == 401)
        click.echo(
            str(error) if "problems" in error.problem else f"headrace: {error}{hint}", err=True
        )
        sys.exit(2 if error.status == 400 else 1)
    except aiohttp.ClientPayloadError:
        click.echo("headrace: the answer broke off; the server's log says why", err=True)
        sys.exit(1)
    except aiohttp.ClientError as error:
        click.echo(
            f"headrace: no answer from {client.url} ({error}); start `headrace serve`, or set HEADRACE_URL",
            err=True,
        )
        sys.exit(1)


def table(rows: Sequence[Mapping[str, Any]], *columns: str) -> None:
    from headrace.text import aligned, printable

    def cell(value: Any) -> str:
        return (
            printable(value)
            if isinstance(value, str)
            else ""
            if value is None
            else msgspec.json.encode(value).decode()
        )

    header, *lines = aligned(
        [columns, *([cell(row.get(name)) for name in columns] for row in rows)], str.ljust
    )
    click.secho("  ".join(header).rstrip(), bold=True)
    for line in lines:
        click.echo(
            "  ".join(
                click.style(text, fg=_COLOURS.get(text.strip()))
                for text in [*line[:-1], line[-1].rstrip()]
            )
        )


def fields(answer: Mapping[str, Any]) -> None:
    for name, value in answer.items():
        if value not in (None, []):
            click.echo(
                f"{name}: {', '.join(map(str, value)) if isinstance(value, list) else value}"
            )
