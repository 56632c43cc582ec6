"""Ray reaches out by default, so it only ever starts in a network with nothing but loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.shell import needs


@pytest.mark.long
def test_nodes_on_ray_give_the_examples_results_and_are_replaced():
    needs(
        shutil.which("postgres") and shutil.which("minio"),
        "postgres and minio; see scripts/install_servers.sh",
    )
    can_unshare = shutil.which("unshare") and subprocess.call(["unshare", "-n", "true"]) == 0
    needs(can_unshare and shutil.which("ip"), "ip, and the right to make a network namespace")
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PYTHONPATH": str(Path(__file__).parents[1]),
        }
        inside = "sh", "-c", 'ip link set lo up && exec "$@"', "sh"
        scenario = sys.executable, "-P", Path(__file__).with_name("on_ray.py")
        result = subprocess.run(
            ["unshare", "-n", *inside, *scenario],
            env=env,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
    assert (result.returncode, result.stdout.splitlines()[-1:]) == (0, ["done"]), (
        result.stdout + result.stderr
    )
