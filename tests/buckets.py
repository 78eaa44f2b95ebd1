"""A real S3 server, SeaweedFS, on loopback with made-up keys, and workers that share no disk."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest
from distributed import Client, LocalCluster

KEY, SECRET = "MADEUPKEYNAME1234567", "madeUpSecretForTheseTestsOnly0123456789"


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def s3_server(folder):
    """Start the server, point the AWS variables at it alone, and give a connection of the tests' own."""
    s3fs = pytest.importorskip("s3fs", reason="needs the extra 's3'")
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's program weed on PATH")
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = ports | dict.fromkeys(["ip", "ip.bind", "s3.ip.bind"], "127.0.0.1")
    options |= {"dir": folder, "s3.config": "s3.json", "s3.port.iceberg": 0, "master.telemetry": "false"}
    options |= {"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock", "volume.minFreeSpace": 0}
    options |= {"master.volumeSizeLimitMB": 64, "volume.max": 256}
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(folder / "absent"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "absent"),
    }
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            for name, value in variables.items():
                patch.setenv(name, value)
            connection = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
            deadline = time.monotonic() + 90
            while not is_ready(connection):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.3)
            yield connection
        finally:
            server.kill()
            server.wait()


def is_ready(s3):
    with suppress(Exception):
        with suppress(FileExistsError):
            s3.call_s3("create_bucket", Bucket="stores")
        s3.pipe("stores/ready", b"yes")
        return True
    return False


def upload(s3, folder, url):
    files = (file for file in folder.rglob("*") if file.is_file())
    s3.pipe({f"{url}/{file.relative_to(folder)}": file.read_bytes() for file in files})


def versions(s3, url):
    return {name.removeprefix(url[5:] + "/"): about["ETag"] for name, about in s3.find(url, detail=True).items()}


def assert_tidy(s3, output):
    names = versions(s3, output)
    assert not [name for name in names if re.search("scratch|drafts|marks|lock$", name)]
    assert len({name.split("/")[1] for name in names if name.startswith("posterior.zarr/data-")}) == 1


def assert_no_keys(*outputs):
    for output in outputs:
        for key in (KEY, SECRET):
            assert (key if isinstance(output, str) else key.encode()) not in output


@contextmanager
def worker_apart(address, disk, memory="1GB", **environment):
    """Run a worker to which the folder `disk` is an empty disk of its own, which ends with it. It is its TMPDIR too."""
    script = 'mount -t tmpfs none "$0"; exec "$@"'
    options = ["--host=127.0.0.1", "--nthreads=1", f"--memory-limit={memory}", "--no-nanny", "--no-dashboard"]
    worker = [sys.executable, "-m", "dask", "worker", address, "--dashboard-address=127.0.0.1:0", *options]
    variables = os.environ | {"TMPDIR": str(disk), "OPENBLAS_NUM_THREADS": "1"} | environment
    with subprocess.Popen(["unshare", "--mount", "sh", "-ec", script, disk, *worker], env=variables) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def cluster_apart(disk, count=2, **options):
    """Give a client whose workers see nothing of what it, or any other of them, has in the folder `disk`."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("needs root, to make mount namespaces")
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    deadline = time.monotonic() + 90
    with ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(n_workers=0, host="127.0.0.1", **quiet))
        client = stack.enter_context(Client(cluster))
        for _ in range(count):
            stack.enter_context(worker_apart(cluster.scheduler_address, disk, **options))
        while len(client.nthreads()) < count:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        yield client
