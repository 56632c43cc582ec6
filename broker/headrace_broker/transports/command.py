"""The transport that runs a program for each call.

The operator names the program, and no shell is involved, so a parameter is only ever an argument.
The parameters also go to standard input as JSON, and standard output is the result.
"""

import asyncio
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE
from typing import Any

from headrace_broker.calls import REPLY_BYTES_MAX, Endpoint, Request
from headrace_broker.config import Command
from headrace_broker.faults import MESSAGE_CHARS_MAX, applied, failed, too_long, unanswered
from headrace_broker.kit.encoding import decode_reply
from headrace_broker.processes import Processes, signal_group
from headrace_broker.replies import Replies
from headrace_broker.secrets import Secrets
from headrace_broker.signatures import Offer, Signature
from headrace_broker.transports import templates
from headrace_dscl.errors import InvalidError

_ERRORS_KEPT_BYTES = 2**16
_PART_BYTES = 2**18
_STRAGGLERS_S = 0.5


class CommandEndpoint(Endpoint):
    """A service whose operations are commands."""

    capacity: int | None = 16
    may_only_acknowledge = True
    offer: Offer

    def __init__(
        self,
        service: str,
        commands: Mapping[str, Command],
        processes: Callable[[], Processes],
        replies: Replies,
        folder: Path,
        env: Mapping[str, str],
        secrets: Secrets,
    ) -> None:
        for name, known in commands.items():
            if templates.names(known.command[0]):
                raise InvalidError(
                    f"the operation {name!r} must start with a program",
                    "name it outright, and keep parameters to its arguments",
                )
        self.address = f"command://{service}"
        self._commands = commands
        self._processes = processes
        self._replies = replies
        self._folder = folder
        self._env = env
        self._secrets = secrets
        slots = {
            name: dict.fromkeys(slot for word in known.command for slot in templates.names(word))
            for name, known in commands.items()
        }
        self.offer = Offer(
            {name: Signature(tuple(slots[name]), takes_any=True) for name in commands}
        )

    async def send(self, request: Request, handle: str) -> Any:
        templates.validate(request, handle, self.offer)
        known = self._commands[request.operation]
        given = await request.json()
        words = _arguments(known.command, request.parameters)
        env = {
            **self._env,
            "HEADRACE_IDEMPOTENCY_KEY": request.key,
            "HEADRACE_ATTEMPT": str(request.attempt),
        }
        try:
            async with self._processes().run(
                words, self._folder, env, stdin=PIPE, stdout=PIPE, stderr=PIPE
            ) as process:
                output, errors = await _communicate(process, given, self._replies)
                status = await process.wait()
        except OSError as error:
            hint = "look at its path and permissions, and at the size of its arguments"
            raise failed("error", f"cannot run {words[0]}: {error.strerror}", hint) from None
        if status:
            detail = self._secrets.hide(errors or output).decode(errors="replace").strip()
            how = f"exit status {status}" if status > 0 else f"{signal.strsignal(-status)}"
            message = f"{words[0]} ended with {how}: {detail[100 - MESSAGE_CHARS_MAX :]}"
            failure = failed("error", message.removesuffix(": "), status=status)
            # A process that a signal has ended had no chance to say how far it had come.
            raise failure if status > 0 else unanswered(failure)
        try:
            result = _result(output, known, request)
            return self._secrets.hide_in(result) if self._secrets.may_be_in(output) else result
        except (ValueError, RecursionError) as error:
            expected = "UTF-8" if isinstance(error, UnicodeError) else "JSON"
            message = f"the output is not {expected} ({error})"
            start = self._secrets.hide(output)[:200].decode(errors="replace")
            raise applied(failed("error", f"{message}: {start}")) from None


def _result(output: bytes, command: Command, request: Request) -> Any:
    """Decode a command's output. In a pipeline, even text output is read as JSON if it is JSON."""
    text = output.decode("utf-8-sig")
    if command.output == "json" or request.rows or request.columns:
        try:
            return decode_reply(text) if text.strip() else None
        except ValueError:
            if command.output == "json" or text.lstrip().startswith(("{", "[")):
                raise
    return text.removesuffix("\n")


def _arguments(command: list[str], values: Mapping[str, Any]) -> list[str]:
    """Fill in a command's placeholders, refusing text that the program would take for an option."""
    words = [templates.fill(template, values) for template in command]
    for index, (word, template) in enumerate(zip(words, command, strict=True)):
        if "\0" in word:
            raise failed("rejected", f"{template} holds a NUL, which no argument can")
        is_text = any(isinstance(values[name], str) for name in templates.names(template))
        looks_like_option = word.startswith("-") and not template.startswith("-")
        if is_text and looks_like_option and "--" not in command[:index]:
            raise failed(
                "rejected",
                f"{template} is {word[:50]!r}, which {words[0]} would take for an option",
                'put "--" before it in the command, or write it like "--name={name}"',
            )
    return words


async def _communicate(
    process: asyncio.subprocess.Process, given: bytes, replies: Replies
) -> tuple[bytes, bytes]:
    """Write a process's input. Return all of its standard output and the end of its errors."""
    assert process.stdin and process.stdout

    async def last_errors() -> bytes:
        assert process.stderr
        kept = b""
        while part := await process.stderr.read(_ERRORS_KEPT_BYTES):
            kept = kept[-_ERRORS_KEPT_BYTES:] + part
        return kept

    # A command need not read its input, and uvloop refuses a write once the pipe has closed.
    with suppress(RuntimeError, ConnectionError):
        process.stdin.write(given)
        process.stdin.close()

    async def end_stragglers() -> None:
        """Kill what the command has left in the background, which would keep its output open."""
        await process.wait()
        await asyncio.sleep(_STRAGGLERS_S)
        signal_group(process.pid, signal.SIGKILL)

    errors = asyncio.create_task(last_errors())
    ending = asyncio.create_task(end_stragglers())
    try:
        output = await replies.read(partial(process.stdout.read, _PART_BYTES))
        if output is not None:
            return output, await errors
    finally:
        errors.cancel()
        ending.cancel()
    raise unanswered(too_long(REPLY_BYTES_MAX))
