"""The main module of a worker of the sandbox (`sandbox.py`), which runs one job at a time.

It replies with the job's result or its exception. If it passes a limit it ends, with no reply.
"""

import signal
import sys
from collections.abc import Callable

from headrace_broker.hiding import Hidden
from headrace_broker.memory.failures import is_lack_of_memory
from headrace_dscl.expressions import Expression
from headrace_engine.confinement import Confinement
from headrace_engine.rows import projection
from headrace_engine.sandbox import Done


def _serve(confinement: Confinement) -> None:
    pipe = confinement.pipe
    while True:
        time_s, allowance_bytes = pipe.recv()
        confinement.limit_memory(allowance_bytes)
        pipe.send(_outcome(pipe.recv(), time_s))


def _outcome(job: Callable[[], object], time_s: float) -> Done[object] | Exception:
    signal.setitimer(signal.ITIMER_PROF, time_s)
    try:
        value = job()
        left_s, _ = signal.getitimer(signal.ITIMER_PROF)
        return Done(value, 1 - left_s / time_s)
    except Exception as error:
        if is_lack_of_memory(error):
            raise
        return error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main(pipe_fd: str, folder: str) -> None:
    Hidden("pandas").install()
    projection.evaluate(Expression("1 + 1"), {})  # No job should pay for opening DuckDB.
    confinement = Confinement(pipe_fd, folder)
    try:
        confinement.report_ready()
        _serve(confinement)
    except EOFError, ConnectionError, MemoryError:
        confinement.exit()
    except Exception as error:
        if is_lack_of_memory(error):
            confinement.exit()
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
