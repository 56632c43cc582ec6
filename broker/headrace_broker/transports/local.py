"""Services in this process. They see and give the same JSON values as they would over HTTP."""

import asyncio
import inspect
import math
import sysconfig
import threading
import traceback
from collections.abc import Callable
from typing import Any

import msgspec

from headrace_broker.calls import Endpoint, Request
from headrace_broker.faults import FailedError, NeverSentError, applied, failed, rejected
from headrace_broker.kit import frames
from headrace_broker.kit.service import CURRENT, Rejected, Service, Unavailable
from headrace_broker.signatures import Offer, Signature, no_such

LOCAL = "local://"
THREADS_MAX = 256
_THREADS_EVER_MAX = 2048
"""With those that were abandoned at their timeouts."""
_LIBRARIES = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")
_PLAIN = (int, bool, type(None))


class _Function:
    """A callable, and what its signature says."""

    def __init__(self, function: Callable[..., Any], is_unbound: bool = False) -> None:
        self.function = function
        self.is_async = inspect.iscoroutinefunction(function)
        declared = list(inspect.signature(function).parameters.values())[is_unbound:]
        named = [p for p in declared if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        scope = getattr(function, "__globals__", {})
        self.frames = {p.name: kind for p in named if (kind := frames.wanted(p.annotation, scope))}
        self.signature = Signature(
            tuple(p.name for p in named if p.default is p.empty),
            tuple(p.name for p in named if p.default is not p.empty),
            any(p.kind is p.VAR_KEYWORD for p in declared),
            "rows" in self.frames,
        )
        self._all = {p.name for p in named}

    async def arguments(self, request: Request) -> dict[str, Any]:
        """The parameters, as copies that the function is free to change."""
        given = {
            name: _copy(value) if type(value) in (list, dict) else value
            for name, value in request.parameters.items()
            if name in self._all or self.signature.takes_any or name not in request.columns
        }
        if request.rows:
            given["rows"] = (
                request.rows.table
                if self.signature.arrow
                else msgspec.json.decode(await request.rows.json())
            )
        name = request.operation or "the factory"
        if given.keys() != self._all and (error := self.signature.mismatch(name, given)):
            raise rejected(error)
        return given

    def run(self, arguments: dict[str, Any]) -> Any:
        for name, library in self.frames.items():
            if name in arguments:
                arguments[name] = frames.convert(arguments[name], library)
        return self.function(**arguments)


class _Instance:
    def __init__(self, target: Any) -> None:
        self.target = target
        self.turn = asyncio.Lock()


class LocalEndpoint(Endpoint):
    takes_whole_batches = True
    offer: Offer

    def __init__(self, address: str, service: Service) -> None:
        self.address, self._service = address, service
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
        self._threads: Any = None
        self._running: set[int] = set()

    async def send(self, request: Request, handle: str) -> Any:
        CURRENT.set((request.key, request.attempt, request.trace))
        try:
            if handle:
                return await self._on_instance(request, handle)
            if request.verb == "create":
                return await self._create(request)
            if request.verb != "invoke" or request.operation not in self._operations:
                raise rejected(no_such("operation", request.operation, self._operations))
            return await self._call(self._operations[request.operation], request)
        except (FailedError, NeverSentError):
            raise
        except Rejected as error:
            raise failed("rejected", str(error) or "the service refused the input") from None
        except Unavailable as error:
            raise failed("unavailable", str(error) or "the service is not available") from None
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # A function raises CancelledError of its own when it awaits a task that was cancelled.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            places = traceback.extract_tb(error.__traceback__)
            theirs = [
                p
                for p in places
                if p.filename != __file__ and not p.filename.startswith(_LIBRARIES)
            ]
            place = ([p for p in theirs if p.filename.endswith(".py")] or places)[-1]
            hint = f"raised at {place.filename}:{place.lineno}"
            raise failed("error", f"{type(error).__name__}: {error}", hint) from error

    async def _call(self, function: _Function, request: Request) -> Any:
        result = await self._run(function, request)
        if type(result) in _PLAIN:
            return result
        try:
            if (table := frames.as_table(result)) is not None:
                return table if request.rows else _copy(table.to_pylist())
            return _copy(result)
        except Exception as error:
            raise applied(failed("error", f"{type(error).__name__}: {error}")) from error

    async def _run(self, function: _Function, request: Request) -> Any:
        arguments = await function.arguments(request)
        if function.is_async:
            return await function.run(arguments)
        # anyio's threads are daemons: a function that never returns cannot hold up the exit.
        from anyio import CapacityLimiter, to_thread

        def run() -> Any:
            self._running.add(thread := threading.get_ident())
            try:
                return function.run(arguments)
            finally:
                self._running.remove(thread)

        if len(self._running) >= _THREADS_EVER_MAX:
            raise Unavailable(
                f"{_THREADS_EVER_MAX:,} of its calls are still running, long timed out"
            )
        self._threads = self._threads or CapacityLimiter(
            math.inf
        )  # The broker keeps to the capacity.
        result = await to_thread.run_sync(run, abandon_on_cancel=True, limiter=self._threads)
        return await result if inspect.isawaitable(result) else result

    async def _create(self, request: Request) -> str:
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
        instance, name = self._instances[handle], request.operation
        public = [known for known in dir(instance.target) if not known.startswith("_")]
        async with instance.turn:
            member = getattr(instance.target, name) if name in public else None
            if request.verb == "invoke" and callable(member):
                return await self._call(_Function(member), request)
            if request.verb == "query" and name in public and not callable(member):
                return _copy(member)
        what = "operation" if request.verb == "invoke" else "data element"
        raise rejected(no_such(what, name, public))


def _methods(cls: type) -> dict[str, Signature]:
    return {
        name: _Function(method, inspect.isfunction(inspect.getattr_static(cls, name))).signature
        if inspect.isfunction(method) or inspect.ismethod(method)
        else Signature(takes_any=True)
        for name, method in inspect.getmembers(cls, callable)
        if not name.startswith("_")
    }


def _numpy_to_python(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"the result holds a {type(value).__name__}, which is not JSON")


_encoder = msgspec.json.Encoder(enc_hook=_numpy_to_python, decimal_format="number")


def _copy(value: Any) -> Any:
    return msgspec.json.decode(_encoder.encode(value))
