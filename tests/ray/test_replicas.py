"""Ray reports usage and probes outside addresses, so it runs in a network namespace with only loopback."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

# With process ids of its own too, so that nothing which Ray starts can outlive the test.
_ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


def test_requests_outlive_a_replica(checkpoint):
    with tempfile.TemporaryDirectory() as folder:  # Short, because Ray's sockets lie in it.
        done = subprocess.run(
            [*_ISOLATED, sys.executable, Path(__file__).with_name("replicas.py"), checkpoint, folder],
            env=os.environ | {"RAY_USAGE_STATS_ENABLED": "0"},
            capture_output=True,
            text=True,
            timeout=400,
            check=False,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "A wrong key was refused." in done.stdout
    assert "Two replicas answered, and then one." in done.stdout
