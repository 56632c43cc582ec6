"""The transport to Python services in this process.

Arguments and results are copied through JSON, so a function sees and returns the same values as it
would over HTTP. A coroutine function runs on the event loop, and any other on a thread
(`function_threads.py`).
"""

import asyncio
import inspect
import sysconfig
import traceback
from collections.abc import Awaitable, Callable
from decimal import Decimal
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from headrace_broker.calls import Endpoint, Request
from headrace_broker.faults import FailedError, Fault, NeverSentError, applied, failed, rejected
from headrace_broker.kit import frames, row_calls
from headrace_broker.kit.encoding import decode_arguments, decode_result, encode_result
from headrace_broker.kit.service import CURRENT, Rejected, Service, Unavailable
from headrace_broker.signatures import Offer, Signature, no_such
from headrace_broker.transports import function_threads

LOCAL = "local://"
THREADS_MAX = 256
_LIBRARIES = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")
_OWN_FILES = __file__, function_threads.__file__
_FUNCTION_ERRORS = Exception, SystemExit, asyncio.CancelledError
_PLAIN = (int, bool, type(None))


class _Function:
    """A service's function, with the signature and the frame types read from its declaration."""

    def __init__(self, function: Callable[..., Any], is_unbound: bool = False) -> None:
        self.function = function
        self.is_async = inspect.iscoroutinefunction(function)
        declared = list(inspect.signature(function).parameters.values())
        if is_unbound:
            declared = declared[1:]  # Without `self`.
        named = [p for p in declared if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        scope = getattr(function, "__globals__", {})
        self.frames = {p.name: kind for p in named if (kind := frames.wanted(p.annotation, scope))}
        self.signature = Signature(
            tuple(p.name for p in named if p.default is p.empty),
            tuple(p.name for p in named if p.default is not p.empty),
            any(p.kind is p.VAR_KEYWORD for p in declared),
            "rows" in self.frames,
        )
        self._parameter_names = {p.name for p in named}

    async def arguments(self, request: Request) -> dict[str, Any]:
        """Return a request's parameters as copies that the function is free to change."""
        given = {
            name: decode_arguments(encode_result(value))
            if type(value) in (list, dict, Decimal)
            else value
            for name, value in request.parameters.items()
            if name in self._parameter_names
            or self.signature.takes_any
            or name not in request.columns
        }
        for name in self.signature.required:
            if name in request.columns:
                given.setdefault(name, None)
        if request.rows:
            given["rows"] = (
                request.rows.table
                if self.signature.arrow
                else decode_arguments(await request.rows.json())
            )
        name = request.operation or "the factory"
        if given.keys() != self._parameter_names and (
            error := self.signature.mismatch(name, given)
        ):
            raise rejected(error)
        return given

    def run(self, arguments: dict[str, Any]) -> Any:
        for name, library in self.frames.items():
            if name in arguments:
                arguments[name] = frames.convert(arguments[name], library)
        return self.function(**arguments)


class _Instance:
    """An object that a service's factory has made. Its lock lets in one call at a time."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.lock = asyncio.Lock()


class LocalEndpoint(Endpoint):
    """Calls the functions of a `Service`, and holds its instances."""

    takes_whole_batches = True
    offer: Offer

    def __init__(
        self,
        address: str,
        service: Service,
        report: Callable[[str, FailedError], Fault] = lambda _, error: error.fault,
    ) -> None:
        """`report` gets each failure that a reply will list, and returns it as the caller may see it."""
        self.address = address
        self._report = report
        self._service = service
        self._operations = {
            name: _Function(function) for name, function in service.operations.items()
        }
        maker = service.make_instance
        self.offer = Offer(
            {name: function.signature for name, function in self._operations.items()},
            _Function(maker).signature if maker else None,
            _methods(maker) if isinstance(maker, type) else None,
        )
        if maker or not all(function.is_async for function in self._operations.values()):
            self.capacity = THREADS_MAX
        self._instances: dict[str, _Instance] = {}
        self._threads = function_threads.FunctionThreads(
            interrupts_abandoned=address.startswith(LOCAL)
        )

    async def send(self, request: Request, handle: str) -> Any:
        CURRENT.set((request.key, request.attempt, request.trace))
        try:
            if handle:
                return await self._on_instance(request, handle)
            if request.verb == "create":
                return await self._create(request)
            if request.operation == row_calls.OPERATION:
                return await self._call_for_each_row(request)
            if request.verb != "invoke" or request.operation not in self._operations:
                raise rejected(no_such("operation", request.operation, self._operations))
            return await self._call(self._operations[request.operation], request)
        except FailedError, NeverSentError:
            raise
        except _FUNCTION_ERRORS as error:
            if _is_cancelling() and not isinstance(error, Rejected | Unavailable):
                raise
            raise _as_failure(error)  # noqa: B904

    async def _call_for_each_row(self, request: Request) -> Any:
        """Answer the request that `kit/row_calls.py` describes."""
        plan = msgspec.convert(request.parameters["plan"], row_calls.Plan)
        function = self._operations.get(plan.operation)
        if function is None:
            raise rejected(no_such("operation", plan.operation, self._operations))
        parameters = request.parameters["parameters"]
        if not request.rows:  # A host has them among the parameters.
            parameters = {"rows": request.parameters["rows"]} | parameters
        arguments = await function.arguments(replace(request, parameters=parameters))
        calls = row_calls.RowCalls(plan, arguments, request.trace)

        def fail(error: BaseException) -> None:
            calls.failed(self._report(plan.operation, _as_failure(error)))

        def call_each() -> None:
            for each in calls:
                try:
                    result = function.run(each)
                    if inspect.isawaitable(result):
                        result = asyncio.run_coroutine_threadsafe(_awaited(result), loop).result()
                    calls.succeeded(_as_json(result))
                except _FUNCTION_ERRORS as error:
                    fail(error)

        loop = asyncio.get_running_loop()
        if function.is_async:
            for each in calls:
                await asyncio.sleep(0)  # A function that never waits must not hold the event loop.
                try:
                    calls.succeeded(_as_json(await function.run(each)))
                except _FUNCTION_ERRORS as error:
                    if _is_cancelling():
                        raise
                    fail(error)
        else:
            try:
                await self._threads.run(plan.operation, call_each)
            finally:
                calls.stop()
        return [
            asdict(result) | {"faults": msgspec.to_builtins(result.faults)}
            for result in calls.results
        ]

    async def _call(self, function: _Function, request: Request) -> Any:
        """Run a function, and return its result as a JSON value or, for a batch, as a table."""
        result = await self._run(function, request)
        if type(result) in _PLAIN:
            return result
        try:
            if (table := frames.as_table(result)) is not None:
                return table if request.rows else _copy(frames.as_rows(table))
            return _copy(result)
        except Exception as error:
            raise applied(failed("error", f"{type(error).__name__}: {error}")) from error

    async def _run(self, function: _Function, request: Request) -> Any:
        arguments = await function.arguments(request)
        if function.is_async:
            return await function.run(arguments)
        result = await self._threads.run(request.operation, partial(function.run, arguments))
        return await result if inspect.isawaitable(result) else result

    async def _create(self, request: Request) -> str:
        """Make an instance and return its handle. A repeat of the request finds the same one."""
        if self._service.make_instance is None:
            raise failed(
                "rejected",
                f"{self._service.name!r} makes no instances",
                "mark a class with @service.factory",
            )
        handle = f"{self.address}/{request.key}"
        if handle not in self._instances:
            self._instances[handle] = _Instance(
                await self._run(_Function(self._service.make_instance), request)
            )
        return handle

    async def _on_instance(self, request: Request, handle: str) -> Any:
        if request.verb == "destroy":
            self._instances.pop(handle, None)
            return None
        if handle not in self._instances:
            raise NeverSentError("the instance is gone")
        instance = self._instances[handle]
        name = request.operation
        public = [known for known in dir(instance.target) if not known.startswith("_")]
        async with instance.lock:
            attribute = getattr(instance.target, name) if name in public else None
            if request.verb == "invoke" and callable(attribute):
                return await self._call(_Function(attribute), request)
            if request.verb == "query" and name in public and not callable(attribute):
                return _copy(attribute)
        what = "operation" if request.verb == "invoke" else "data element"
        raise rejected(no_such(what, name, public))


def _is_cancelling() -> bool:
    """A function raises CancelledError of its own when it awaits a task that was cancelled."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _as_failure(error: BaseException) -> FailedError:
    """Return the failure that a function's exception stands for."""
    if isinstance(error, FailedError):
        return error
    if isinstance(error, Rejected):
        return failed("rejected", str(error) or "the service refused the input")
    if isinstance(error, Unavailable):
        return failed("unavailable", str(error) or "the service is not available")
    hint = f"raised at {_where_raised(error)}"
    failure = failed("error", f"{type(error).__name__}: {error}", hint)
    failure.__cause__ = error
    return failure


def _as_json(result: Any) -> Any:
    """Return a copy of a function's result as a JSON value, in which a frame is an array of rows."""
    try:
        table = frames.as_table(result)
        return _copy(result if table is None else frames.as_rows(table))
    except Exception as error:
        raise applied(failed("error", f"{type(error).__name__}: {error}")) from error


def _where_raised(error: BaseException) -> str:
    """Return the file and line of the innermost frame, preferring the service's own code."""
    frames_and_lines = traceback.walk_tb(error.__traceback__)
    stack = [(frame.f_code.co_filename, line) for frame, line in frames_and_lines]
    own = [
        (file, line)
        for file, line in stack
        if file not in _OWN_FILES and file.endswith(".py") and not file.startswith(_LIBRARIES)
    ]
    file, line = (own or stack)[-1]
    return f"{file}:{line}"


def _methods(cls: type) -> dict[str, Signature]:
    """Return the signatures of a class's public methods."""
    signatures = {}
    for name, method in inspect.getmembers(cls, callable):
        if name.startswith("_"):
            continue
        if inspect.isfunction(method) or inspect.ismethod(method):
            is_unbound = inspect.isfunction(inspect.getattr_static(cls, name))
            signatures[name] = _Function(method, is_unbound).signature
        else:
            signatures[name] = Signature(takes_any=True)
    return signatures


def _copy(value: Any) -> Any:
    return decode_result(encode_result(value))
