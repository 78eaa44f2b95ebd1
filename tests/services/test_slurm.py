"""Runs on a real Slurm. Its head and its three nodes are network namespaces on a bridge, with no way out."""

import os
import sys
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from tests.clusters import FIPSDASK, Host, assert_same_as_local, require, until, write_problem, write_run

CONFIGURATION = """
ClusterName=test
SlurmctldHost=head(192.0.2.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=node[2-4] NodeAddr=192.0.2.[2-4] CPUs=1 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES State=UP
"""
SLURM = 'kind = "slurm"\nmemory = "1GB"\ndashboard = false\n'
CLUSTER = 'kind = "slurm"\nworkers = 2\nmemory = "1GB"\nhost = "192.0.2.1"\n'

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

# Spare jobs are given up after seconds here, rather than minutes.
GROWING_AND_SHRINKING = """
import subprocess, sys, time
import fipsdask
from fipsdask.runtime.clusters import batch
from tests.clusters import until

def nodes():
    return sorted(subprocess.check_output(["squeue", "--noheader", "--format=%N"], text=True).split("\\n")[:-1])

batch.IDLE_SECONDS = 4
with fipsdask.Run(sys.argv[1]) as run:
    client = run.client
    for _ in range(2):
        naps = client.map(time.sleep, [1] * 1000, pure=False)
        until(lambda: len(client.nthreads()) == 3)
        assert nodes() == ["node2", "node3", "node4"]
        client.cancel(naps)
        until(lambda: len(client.nthreads()) == len(nodes()) == 1)
    run.publish()
"""

SPREADING = """
import sys
import fipsdask
from distributed import get_task_stream

with fipsdask.Run(sys.argv[1]) as run:
    run.client.wait_for_workers(3, timeout=60)
    with get_task_stream(run.client) as tasks:
        run.solve()
    print("solved on", *sorted({task["worker"].rpartition(":")[0] for task in tasks.data}))
    run.publish()
"""

# The first worker does one task of the solve, and is still in the next when its time is up.
OUT_OF_TIME = """
import itertools, sys, time
from concurrent.futures import ThreadPoolExecutor
import fipsdask

def stall(dask_worker):
    count = itertools.count()

    class Stalling(ThreadPoolExecutor):
        def submit(self, *call, **options):
            return super().submit(time.sleep, 600) if next(count) else super().submit(*call, **options)

    dask_worker.executors["default"] = Stalling(1)

with fipsdask.Run(sys.argv[1]) as run:
    run.ingest()
    run.client.run(stall)
    run.publish()
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Give the head. Each node has room for one job."""
    require("munged", "slurmctld", "slurmd", "sbatch")
    pytest.importorskip("cryptography")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    environment = {"SLURM_CONF": folder / "slurm.conf", "DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT": "1s"}
    with Host(**environment) as head, ExitStack() as nodes:
        head.run("sh", "-ec", "hostname head; ip link add eth0 up type bridge; ip address add 192.0.2.1/24 dev eth0")
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        head.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists)
        head.start("slurmctld", "-D")
        for number in (2, 3, 4):
            node = nodes.enter_context(Host(**environment))
            head.run("ip", *f"link add to{number} up master eth0 type veth peer name eth0 netns {node.pid}".split())
            node.run("sh", "-ec", f"ip address add 192.0.2.{number}/24 dev eth0; ip link set eth0 up")
            node.run("hostname", f"node{number}")
            node.start("slurmd", "-D")
        until(lambda: head.run("sinfo", "--noheader", "--format=%D %t", code=None).strip() == "3 idle")
        yield head
        head.run("scancel", "--partition=main")
        until(lambda: not head.run("squeue", "--noheader"))


def write_tall_problem(folder):
    """Store a problem of several blocks of rows, and return its posterior means and stds by the textbook."""
    rng = np.random.default_rng(0)
    H, y = rng.normal(size=(60_000, 200)), rng.normal(size=60_000)
    state = fd.Space({"flux": pd.RangeIndex(H.shape[1], name="cell")})
    rows, unit = fd.Space({"y": pd.RangeIndex(len(y), name="row")}), fd.Independent()
    prior = fd.Vector(np.zeros(H.shape[1]), state)
    fd.Problem(prior, unit, fd.Vector(y, rows), unit, fd.Operator(H, rows, state)).to_zarr(folder / "problem.zarr")
    covariance = np.linalg.inv(np.eye(H.shape[1]) + H.T @ H)
    return np.column_stack([covariance @ (H.T @ y), np.sqrt(covariance.diagonal())])


def assert_right(output, expected):
    found = pd.read_csv(output / "cells.csv")[["posterior_mean", "posterior_std"]]
    np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_a_run_spreads_over_the_nodes(slurm, tmp_path):
    expected = write_tall_problem(tmp_path)
    file = write_run(tmp_path, "result", SLURM + 'workers = 3\ninterface = "eth0"')
    printed = slurm.run(sys.executable, "-c", SPREADING, file)
    assert "solved on tls://192.0.2.2 tls://192.0.2.3 tls://192.0.2.4" in printed
    assert_right(tmp_path / "result", expected)
    until(lambda: not slurm.run("squeue", "--noheader"), 20)


def test_idle_jobs_are_released_and_work_brings_them_back(slurm, tmp_path):
    mean, file = write_problem(tmp_path), write_run(tmp_path, "result", SLURM + 'workers = 3\nhost = "192.0.2.1"')
    slurm.run(sys.executable, "-c", GROWING_AND_SHRINKING, file)
    assert_same_as_local(tmp_path / "result", mean)
    until(lambda: not slurm.run("squeue", "--noheader"), 20)


def test_runs_outlast_their_walltime(slurm, tmp_path):
    """Two runs wait side by side. One's worker retires; the other's starts too late for that, and Slurm ends it."""
    expected = write_tall_problem(tmp_path)
    keys = SLURM + 'workers = 1\nhost = "192.0.2.1"\nwalltime = "1min"\n'
    setups = {"retired": "true", "killed": f"mkdir {tmp_path}/first && sleep 40"}
    files = [write_run(tmp_path, name, keys + f'setup = "{setup}"') for name, setup in setups.items()]
    runs = [slurm.start(sys.executable, "-c", OUT_OF_TIME, file) for file in files]
    assert [run.wait(180) for run in runs] == [0, 0]
    for name in setups:
        first, *later = sorted(tmp_path.glob(f"{name}/.fipsdask/jobs/*.log"), key=lambda log: int(log.stem))
        assert later
        assert ("worker-lifetime-reached" in first.read_text()) == (name == "retired")
        assert name == "retired" or "JobState=TIMEOUT" in slurm.run("scontrol", "show", "job", first.stem)
        assert_right(tmp_path / name, expected)
    until(lambda: not slurm.run("squeue", "--noheader"), 20)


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
