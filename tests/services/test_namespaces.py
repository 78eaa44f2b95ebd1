"""Runs on a scheduler whose workers are in network namespaces of their own, over TLS."""

import sys
from contextlib import ExitStack, contextmanager

import pytest

from fipsdask.runtime.clusters.batch import temporary_tls
from tests.clusters import FIPSDASK, Host, assert_same_as_local, require, until, write_problem, write_run

DASK = (sys.executable, "-m", "dask")
ADDRESS = "tls://192.0.2.1:8786"
CLUSTER = 'workers = 2\nmemory = "1GB"\ntls_ca = "{0}"\ntls_cert = "{1}"\ntls_key = "{2}"\n'

# TLS that trusts the scheduler, and shows it no certificate.
ANONYMOUS = f"""
import asyncio, ssl, sys
from distributed.core import rpc

async def main():
    context = ssl.create_default_context(cafile=sys.argv[1])
    context.check_hostname = False
    if sys.argv[2:]:
        context.load_cert_chain(*sys.argv[2:])
    async with rpc("{ADDRESS}", connection_args=dict(ssl_context=context), timeout=2) as scheduler:
        print((await scheduler.identity())["type"])

asyncio.run(main())
"""


def files_of(security):
    return security.tls_ca_file, security.tls_client_cert, security.tls_client_key


class Network:
    """A head with the scheduler and a bridge, to which each worker's host has a link."""

    def __init__(self, stack, folder):
        self.folder, self.count = folder, 1
        self.files = files_of(stack.enter_context(temporary_tls(folder)))
        self.options = ["--protocol=tls", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        self.options += [
            f"--tls-{name}={path}" for name, path in zip(("ca-file", "cert", "key"), self.files, strict=True)
        ]
        self.head = stack.enter_context(Host(DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT="3s"))
        self.head.run("sh", "-ec", "ip link add hub up type bridge; ip address add 192.0.2.1/24 dev hub")
        self.head.start(*DASK, "scheduler", "--host=192.0.2.1", "--port=8786", *self.options)

    @contextmanager
    def worker(self, *prefix, **environment):
        self.count += 1
        address, log = f"192.0.2.{self.count}", self.folder / f"{self.count}.log"
        with Host(**environment) as host:
            link = f"link add to{self.count} up master hub type veth peer name eth0 netns {host.pid}"
            self.head.run("ip", *link.split())
            host.run("sh", "-ec", f"ip address add {address}/24 dev eth0; ip link set eth0 up")
            command = [*DASK, "worker", ADDRESS, f"--host={address}", "--nthreads=1", "--memory-limit=1GB"]
            log.touch()
            host.start(*prefix, "sh", "-c", 'exec "$@" 2>"$0"', log, *command, "--no-nanny", *self.options)
            until(lambda: "Registered to" in log.read_text())
            yield address

    def run(self, folder, code=0, files=None):
        file = write_run(folder, "result", CLUSTER.format(*files or self.files))
        return self.head.run(*FIPSDASK, "run", file, "--address", ADDRESS, code=code)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    require("mount")
    pytest.importorskip("cryptography")
    with ExitStack() as stack:
        made = Network(stack, tmp_path_factory.mktemp("network"))
        stack.enter_context(made.worker())
        yield made


def test_a_run_has_the_local_answer(network, tmp_path):
    mean = write_problem(tmp_path)
    with network.worker():
        network.run(tmp_path)
    assert "PRIVATE KEY" not in (tmp_path / "result/report.html").read_text()
    assert_same_as_local(tmp_path / "result", mean)


def test_a_client_without_the_certificate_is_refused(network, tmp_path):
    ca, cert, key = network.files
    assert "Scheduler" in network.head.run(sys.executable, "-c", ANONYMOUS, ca, cert, key)
    assert "CommClosedError" in network.head.run(sys.executable, "-c", ANONYMOUS, ca, code=1)
    write_problem(tmp_path)
    with temporary_tls(tmp_path) as other:
        printed = network.run(tmp_path, code=1, files=(ca, *files_of(other)[1:]))
    assert f"Error: Cannot connect to the scheduler at {ADDRESS}" in printed


def test_a_worker_without_the_store_is_reported(network, tmp_path):
    write_problem(tmp_path)
    hiding = ("unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none "$0"; exec "$@"', tmp_path / "problem.zarr")
    with network.worker(*hiding) as address:
        printed = network.run(tmp_path, code=1)
    assert f"Error: The worker tls://{address}:" in printed
    assert f"cannot see {tmp_path}/problem.zarr" in printed
    assert not (tmp_path / "result/.fipsdask/checkpoints").exists()


def test_a_worker_of_another_version_is_reported(network, tmp_path):
    write_problem(tmp_path)
    for name, text in {"fipsdask-0.0.1.dist-info/METADATA": "Version: 0.0.1", "fipsdask/__init__.py": ""}.items():
        (path := tmp_path / "old" / name).parent.mkdir(parents=True)
        path.write_text(text)
    with network.worker("env", f"--chdir={tmp_path}/old"):
        assert "has fipsdask 0.0.1, but this is" in network.run(tmp_path, code=1)
