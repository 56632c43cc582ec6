"""The main module of a worker of the sandbox (`sandbox.py`), which runs one job at a time.

It replies with the job's result or its exception. If it passes a limit it ends, with no reply.
"""

import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection

from headrace_broker.hiding import Hidden
from headrace_dscl.expressions import Expression
from headrace_engine.processes import confine
from headrace_engine.rows import projection
from headrace_engine.sandbox import Done


def _serve(pipe: Connection) -> None:
    while True:
        job, time_s = pipe.recv()
        pipe.send(_outcome(job, time_s))
        del job


def _outcome(job: Callable[[], object], time_s: float) -> Done[object] | Exception:
    signal.setitimer(signal.ITIMER_PROF, time_s)
    try:
        value = job()
        left_s, _ = signal.getitimer(signal.ITIMER_PROF)
        return Done(value, 1 - left_s / time_s)
    except MemoryError:
        raise
    except Exception as error:
        return error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main(pipe_fd: str, memory_bytes_max: str) -> None:
    Hidden("pandas").install()
    projection.evaluate(Expression("1 + 1"), {})  # No job should pay for opening DuckDB.
    confine(int(memory_bytes_max))
    pipe = Connection(int(pipe_fd))
    try:
        pipe.send_bytes(b"ready")
        _serve(pipe)
    except EOFError, ConnectionError, MemoryError:
        os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
