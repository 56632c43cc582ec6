"""What the commands that call a server share: the connection, its errors and the exit status."""

import functools
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import click

from headrace.cli.options import json_option
from headrace.cli.output import print_json

_UNSUCCESSFUL_STATES = ("failed", "stopped", "cancelled")


def remote[T](
    show: Callable[[T], None], has_failed: Callable[[T], bool] | None = None
) -> Callable[[Callable[..., Awaitable[T | None]]], Callable[..., None]]:
    """Make a command of a coroutine function that takes a `Client` and the command's options.

    The command gains the option `--json`. Without that option, `show` prints what the coroutine
    returns, unless that is None. The exit status is 1 if `has_failed` is true of the response, or
    if the command waited for a run with `--wait` and the run has failed, stopped or been cancelled.
    """

    def decorate(action: Callable[..., Awaitable[T | None]]) -> Callable[..., None]:
        @json_option
        @functools.wraps(action)
        def command(as_json: bool, **options: Any) -> None:
            response = _call_server(action, options)
            if response is None:
                return
            if as_json:
                print_json(response)
            else:
                show(response)
            if options.get("wait") and _is_unsuccessful_run(response):
                sys.exit(1)
            if has_failed and has_failed(response):
                sys.exit(1)

        return command

    return decorate


def _is_unsuccessful_run(response: object) -> bool:
    return isinstance(response, dict) and response.get("state") in _UNSUCCESSFUL_STATES


def _call_server[T](action: Callable[..., Awaitable[T]], options: dict[str, Any]) -> T:
    """Run the action with a connected client. If a request fails, say why and exit."""
    import asyncio

    import aiohttp

    from headrace.client import ApiError, Client

    client = Client()

    async def connect_and_call() -> T:
        async with client:
            return await action(client, **options)

    status = 1
    try:
        return asyncio.run(connect_and_call())
    except ApiError as error:
        if error.code == "invalid_document":
            message = str(error)  # Each of its lines already starts with a file and a position.
        elif error.status == 401:
            message = f"headrace: {error}; set HEADRACE_TOKEN"
        else:
            message = f"headrace: {error}"
        if error.status == 400:
            status = 2
    except aiohttp.ClientPayloadError:
        message = "headrace: the answer broke off; the server's log says why"
    except aiohttp.ClientError as error:
        message = (
            f"headrace: no answer from {client.url} ({error}); "
            "start `headrace serve`, or set HEADRACE_URL"
        )
    click.echo(message, err=True)
    sys.exit(status)
