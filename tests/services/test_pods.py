"""The commands and environments of the manifest's pods, as processes that share a bucket and no disk."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from fipsdask.runtime.clusters.batch import temporary_tls
from tests.buckets import free_ports
from tests.clusters import require, write_problem

FOLDER = Path(__file__).parents[2] / "cluster"
SPEC = yaml.safe_load((FOLDER / "daskjob.yaml").read_text())["spec"]
KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


@contextmanager
def started(pod, disk, places, *options):
    """Run a pod's container with an empty disk of its own. `places` has what stands for its mounts and addresses."""

    def here(text):
        for there, place in places.items():
            text = text.replace(there, str(place))
        return text

    (container,) = pod["spec"]["containers"]
    environment = {name: value for name, value in os.environ.items() if name not in KEYS or "envFrom" in container}
    environment |= {variable["name"]: here(variable["value"]) for variable in container.get("env", [])}
    command = [sys.executable, "-m", *map(here, container["args"]), *options]
    apart = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none "$0"; cd "$0"; exec "$@"', disk]
    with subprocess.Popen([*apart, *command], env=environment | {"TMPDIR": str(disk)}) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_the_pods_commands_give_the_right_answer(s3, tmp_path):
    require("mount")
    mean = write_problem(tmp_path)
    s3.put(f"{tmp_path}/problem.zarr", "stores/pods/problem.zarr", recursive=True)
    run = (FOLDER / "run.toml").read_text().replace("s3://inversions", "s3://stores/pods")
    (tmp_path / "run.toml").write_text(run + '[aggregates.cells]\nby = "cell"\n')
    (disk := tmp_path / "disk").mkdir()
    port, dashboard = free_ports(2)
    with ExitStack() as stack:
        tls = stack.enter_context(temporary_tls(tmp_path))
        places = {"8786": port, "8787": dashboard, "fipsdask-scheduler": "127.0.0.1", "/config": tmp_path}
        places |= {"/tls/tls.crt": tls.tls_client_cert, "/tls/tls.key": tls.tls_client_key}
        pods = SPEC["cluster"]["spec"]
        stack.enter_context(started(pods["scheduler"], disk, places, "--host=127.0.0.1"))
        for name in ("first", "second"):
            stack.enter_context(started(pods["worker"], disk, places | {"$(DASK_WORKER_NAME)": name}))
        assert stack.enter_context(started(SPEC["job"], disk, places)).wait(150) == 0
    with s3.open("stores/pods/result/cells.csv") as file:
        np.testing.assert_allclose(pd.read_csv(file)["posterior_mean"], mean, rtol=1e-10)
