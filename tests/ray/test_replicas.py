"""Ray reports usage and probes outside addresses, so it runs in a network namespace with only loopback."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from infermux.server.ray import build

# With process ids of its own too, so that nothing which Ray starts can outlive the test.
_ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
# Without the second, Ray finds its own address by routing to a public name server.
_LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def output_of(program, model):
    with tempfile.TemporaryDirectory() as folder:  # Short, because Ray's sockets lie in it.
        # Ray asks the clouds' metadata services where it runs, unless this file is in the home folder.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        done = subprocess.run(
            [*_ISOLATED, sys.executable, Path(__file__).with_name(program), model, folder],
            env=os.environ | _LOCAL | {"HOME": folder},
            capture_output=True,
            text=True,
            timeout=400,
            check=False,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_requests_outlive_a_replica(checkpoint):
    output = output_of("replicas.py", checkpoint)
    assert "A wrong key was refused." in output
    assert "Any replica went on from a response." in output
    assert "Two replicas answered, and then one." in output


def test_each_model_stays_on_its_replica(checkpoint):
    assert "A third model took the place of another." in output_of("multiplexed.py", checkpoint)


@pytest.mark.parametrize(
    ("arguments", "gpus"),
    [
        ({}, 0),
        ({"device": "cuda"}, 1),
        ({"device": "gpu", "gpus": "0.5"}, 0.5),
        ({"device": "cuda:1"}, 0),
        ({"targets": [{"device": "cuda"}, {"device": "cpu"}]}, 0),
        ({"transcriber": {"device": "cuda:0"}}, 1),
    ],
    ids=str,
)
def test_a_replica_reserves_its_gpu(arguments, gpus):
    assert build({"model": "a/b"} | arguments)._bound_deployment.ray_actor_options["num_gpus"] == gpus
