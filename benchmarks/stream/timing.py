"""Timing one command, and watching its memory. Linux only."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

SMALL = 1000


def sample(pid: int, peaks: dict[int, int]) -> None:
    """Record the peak resident size, in kB, of a process and of its descendants."""
    with contextlib.suppress(OSError, IndexError):
        peaks[pid] = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            sample(int(child), peaks)


def run(command: list[str], source: Path, out: Path, limit_s: float) -> tuple[float, int, dict]:
    """Return wall seconds, the largest summed peak RSS in MiB, and the command's own JSON line."""
    log, errors, peak, done = out.with_suffix(".out"), out.with_suffix(".err"), 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.05):
            sample(process.pid, peaks := {})
            peak = max(peak, sum(peaks.values()))
            if time.perf_counter() - start > limit_s:
                os.killpg(process.pid, signal.SIGKILL)
                return

    with log.open("w") as stdout, errors.open("w") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(
            [*command, source, out], stdout=stdout, stderr=stderr, start_new_session=True
        )
        threading.Thread(target=watch, daemon=True).start()
        code = process.wait()
        wall = time.perf_counter() - start
        done.set()
    with contextlib.suppress(ProcessLookupError):  # a JVM lingers briefly after its Python
        os.killpg(process.pid, signal.SIGKILL)
    if code:
        sys.exit(f"exit {code} after {wall:.1f} s\n{errors.read_text()[-3000:]}")
    lines = [line for line in log.read_text().splitlines() if line.startswith("{")]
    return wall, peak // 1024, json.loads(lines[-1]) if lines else {}
