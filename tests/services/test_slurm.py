"""Runs on a real Slurm of one node, in a network namespace of its own."""

import os
import sys

import pytest

from tests.clusters import FIPSDASK, Host, assert_same_as_local, require, until, write_problem, write_run

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=node NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000
PartitionName=main Nodes=node Default=YES State=UP
"""
CLUSTER = 'kind = "slurm"\nworkers = 2\nmemory = "1GB"\nhost = "127.0.0.1"\n'

# Off the main thread, as in a flow. Both workers go before the solve: one as at the end of its lifetime, one killed.
LOSING_WORKERS = """
import stat, subprocess, sys, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import dask, fipsdask

def main():
    with fipsdask.Run(sys.argv[1]) as run:
        client = run.client
        client.wait_for_workers(2, timeout=60)
        retiring, lost = client.nthreads()
        assert all(address.startswith("tls://") for address in (client.scheduler.address, retiring, lost))
        assert client.cluster.scheduler.http_server.address == "127.0.0.1"
        key = Path(client.security.tls_client_key)
        assert [stat.S_IMODE(path.stat().st_mode) for path in (key, key.parent)] == [0o600, 0o700]
        jobs = client.run(lambda: __import__("os").environ["SLURM_JOB_ID"])
        client.run(lambda dask_worker: dask_worker.loop.add_callback(dask_worker.close_gracefully), workers=[retiring])
        subprocess.run(["scancel", "--signal=KILL", jobs[lost]], check=True)
        while {retiring, lost} & set(client.nthreads()):
            time.sleep(0.1)
        run.publish()
        assert run.plan.resources.workers == 2
        assert client.submit(dask.config.get, "temporary-directory").result() == dask.config.get("temporary-directory")

ThreadPoolExecutor().submit(main).result()
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    require("munged", "slurmctld", "slurmd", "sbatch")
    pytest.importorskip("cryptography")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    with Host(SLURM_CONF=folder / "slurm.conf", DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT="1s") as host:
        host.run("hostname", "node")
        host.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or Slurm cannot resolve any address
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        host.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists)
        host.start("slurmctld", "-D")
        host.start("slurmd", "-D")
        until(lambda: host.run("sinfo", "--noheader", "--format=%t", code=None).strip() == "idle")
        yield host
        host.run("scancel", "--partition=main")
        until(lambda: not host.run("squeue", "--noheader"))


def test_a_run_that_loses_its_workers_has_the_local_answer(slurm, tmp_path):
    (folder := tmp_path / "it's $(a) 100% folder").mkdir()
    mean, file = write_problem(folder), write_run(folder, "result", CLUSTER)
    printed = slurm.run(sys.executable, "-c", LOSING_WORKERS, file)
    assert "Waiting for a worker from Slurm's queue, for at most 1:00:00" in printed
    until(lambda: not slurm.run("squeue", "--noheader"), 20)
    assert len(list(folder.glob("result/.fipsdask/jobs/*.log"))) >= 3
    assert not [path for path in folder.rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()]
    assert_same_as_local(folder / "result", mean)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('queue = "absent"', "invalid partition specified: absent"),
        ('setup = ["echo no such module", "exit 1"]', ".log, ends:\n    no such module"),
        ('directives = "--hold"\nwait = "3s"', "No worker came from Slurm's queue in 0:00:03"),
    ],
    ids=["refused", "dying", "held"],
)
def test_jobs_that_give_no_worker_end_the_run(slurm, tmp_path, keys, message):
    write_problem(tmp_path)
    printed = slurm.run(*FIPSDASK, "run", write_run(tmp_path, "result", CLUSTER + keys), code=1)
    assert message in printed
    assert "Traceback" not in printed
    until(lambda: not slurm.run("squeue", "--noheader"), 20)
