"""The real command, and real endpoints, as processes."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.world import read_lines

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def outside_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs {name}, which is not ours to ship")
    return path


def needs(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(ready, limit_s=30):
    deadline = time.monotonic() + limit_s
    while not ready():
        if time.monotonic() > deadline:
            pytest.fail("waited in vain")
        time.sleep(0.005)


class Endpoint:
    """A service in a child process, with the log of the calls that it has received."""

    def __init__(self, process, log):
        self.process, self.log = process, log
        self.url = f"http://127.0.0.1:{int(process.stdout.readline())}"

    @property
    def calls(self):
        return read_lines(self.log)

    @property
    def count(self):
        return self.log.read_bytes().count(b"\n")


class Shell:
    """Runs `headrace` and other programs in a test's folder, and kills them when it is closed."""

    def __init__(self, folder):
        self.folder, self._processes = folder, []
        self.env = os.environ | {
            "XDG_STATE_HOME": str(folder / "state"),
            "HOME": str(folder),
            "PYTHONPATH": str(ROOT),
            "SSL_CERT_FILE": os.devnull,  # Or importing aiohttp parses every public authority's.
        }

    def write(self, name, content):
        (self.folder / name).write_text(content)
        return name

    def install_example(self, page, group, entry):
        """Make a package of a page's Python. `entry` is like "name = module:Class"."""
        module = entry.partition(" = ")[2].partition(":")[0]
        (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
        (self.folder / f"{module}-1.dist-info").mkdir()
        self.write(f"{module}-1.dist-info/METADATA", f"Name: {module}\nVersion: 1\n")
        self.write(f"{module}-1.dist-info/entry_points.txt", f"[{group}]\n{entry}\n")
        self.write(f"{module}.py", code)
        self.env["PYTHONPATH"] = str(self.folder)

    def spawn(self, *command, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(
            [*map(str, command)], cwd=self.folder, env=self.env, text=True, **pipes | options
        )
        self._processes.append(process)
        return process

    def start(self, *arguments, **options):
        return self.spawn(sys.executable, "-m", "headrace", *arguments, **options)

    def __call__(self, *arguments, stdin="", **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(stdin, timeout=120)
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def run(self, *arguments, status=0):
        """`headrace run`, which must end with that status. Gives the run object."""
        result = self("run", *arguments, "--json")
        assert result.returncode == status, result.stderr
        return json.loads(result.stdout)

    def endpoint(self, dies_at=None):
        log = self.folder / f"calls-{len(self._processes)}.log"
        script = Path(__file__).with_name("endpoint.py")
        return Endpoint(
            self.spawn(sys.executable, "-P", script, log, *([dies_at] if dies_at else [])), log
        )

    def rest_server(self):
        log = self.folder / "rest.log"
        script = Path(__file__).with_name("rest_server.py")
        return Endpoint(self.spawn(sys.executable, "-P", script, log), log)

    def close(self):
        for process in self._processes:
            with process:
                process.kill()
