"""The cap on a query worker's memory. DuckDB's own limit leaves some of its allocations out."""

import os
import resource
import sys
import threading
import time

_POLL_S = 0.02
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


def cap(bytes_max: int) -> None:
    """Hold this process to that much memory: by the kernel if it agrees, or else by a watchdog."""
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (bytes_max, bytes_max))
    except ValueError:
        # macOS refuses the limit, and so does any system on which the hard limit is lower.
        threading.Thread(target=_exit_beyond, args=[bytes_max], daemon=True).start()


def _exit_beyond(bytes_max: int) -> None:
    while resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT_BYTES <= bytes_max:
        time.sleep(_POLL_S)
    os._exit(1)
