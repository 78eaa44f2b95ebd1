"""Choosing a cluster, its job scripts, and the checks on its workers."""

import json
import os
import shlex
import subprocess
import time
from importlib import metadata
from pathlib import Path

import dask
import pytest
from distributed import Client, LocalCluster, Worker

import fipsdask as fd
from fipsdask.pipeline.job import prepare
from fipsdask.pipeline.placement import batch_of, client_of, resources_of
from fipsdask.runtime import graphs
from fipsdask.runtime.clusters import supervision
from fipsdask.runtime.clusters.batch import job_options, temporary_tls
from fipsdask.runtime.clusters.local import local_cluster
from fipsdask.runtime.clusters.remote import connected, security_from
from fipsdask.runtime.resources import Resources
from fipsdask.study.settings.loading import load
from tests.clusters import write_problem, write_run

SIZE = 'workers = 8\nmemory = "2GB"\n'
SLURM = f'kind = "slurm"\n{SIZE}'


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.delenv("DASK_SCHEDULER_ADDRESS", raising=False)
    monkeypatch.setattr(supervision, "POLL_SECONDS", 0.02)
    return lambda text, *placement: load(write_run(tmp_path, "result", text), *placement)


@pytest.fixture
def cluster():
    """A scheduler in this process, with no worker yet."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    options |= {"n_workers": 0, "threads_per_worker": 1, "memory_limit": "2GB"}
    with LocalCluster(processes=False, protocol="tcp", **options) as started:
        yield started


@pytest.fixture
def joined(cluster, settings, tmp_path):
    def client(text=SIZE):
        (scratch := tmp_path / "scratch").mkdir(exist_ok=True)
        given = settings(text, None, cluster.scheduler_address)
        return client_of(given, resources_of(given.cluster), scratch)

    return client


def test_the_command_line_comes_before_the_environment_and_that_before_the_file(settings, monkeypatch):
    assert settings(SLURM).cluster.kind == "slurm"
    assert settings('address = "file:1"').cluster.kind == "existing"
    monkeypatch.setenv("DASK_SCHEDULER_ADDRESS", "tcp://environment:1")
    assert settings(SLURM).cluster.kind == "existing"
    assert settings('address = "file:1"').cluster.address == "tcp://environment:1"
    assert settings(SLURM, None, "tls://[::1]:1").cluster.address == "tls://[::1]:1"
    assert settings(SLURM, "PBS").cluster.kind == "pbs"
    assert (settings(SLURM, "local").cluster.workers, settings(SIZE, "local").cluster.workers) == (None, 8)


@pytest.mark.parametrize(
    ("text", "placement", "message"),
    [
        ('queue = "short"', (), 'needs kind = "slurm"'),
        ("", ("slurm",), "need 'workers' and 'memory'"),
        ("", ("existing",), "needs an 'address'"),
        ("", ("sge",), "not 'sge'"),
        ("", (None, "http://node:8787"), "--address must be"),
        ("", ("local", "node:1"), "one of the two"),
        ('address = "node"', (), "host and port"),
        ('tls_ca = "ca.pem"', (), "lacks 'tls_cert'"),
        (SLURM + "min_workers = 9", (), "more than workers"),
        (SLURM + r'queue = "a\n#SBATCH --uid=0"', (), "one word"),
        (SLURM + 'account = "a --uid=0"', (), "one word"),
        (SLURM + r'directives = ["--qos=a\nid"]', (), "one line"),
        ('tls_key = """-----BEGIN PRIVATE KEY-----\nSECRET"""', (), "Put that in a file"),
    ],
)
def test_faulty_sections_are_refused(settings, text, placement, message):
    with pytest.raises(fd.InputError, match=message) as caught:
        settings(text, *placement)
    assert "SECRET" not in str(caught.value)


def test_a_plan_needs_no_batch_system_and_a_run_says_what_it_lacks(settings, tmp_path, monkeypatch):
    write_problem(tmp_path)
    monkeypatch.setenv("PATH", "")
    given = settings(SLURM)
    assert prepare(given).plan.resources == Resources(8, 1, 2e9)
    assert not given.output.exists()
    monkeypatch.setattr("fipsdask.runtime.clusters.batch.find_spec", lambda name: None)
    with pytest.raises(fd.ClusterError, match=r"pip install '\.\[cluster\]'"), fd.Run(given) as run:
        run.solve()


@pytest.mark.parametrize(
    ("kind", "directives"),
    [
        ("pbs", ["-N fipsdask", "-q short", "-A ghg", "-l select=1:ncpus=2:mem=1908MB", "-l walltime=25:00:00"]),
        ("slurm", ["-J fipsdask", "-p short", "-A ghg", "-n 1", "--cpus-per-task=2", "--mem=2G", "-t 25:00:00"]),
    ],
)
def test_job_scripts_keep_paths_as_text(tmp_path, kind, directives):
    jobs = pytest.importorskip("fipsdask.runtime.clusters.jobs", reason="needs the extra 'cluster'")
    (folder := tmp_path / "it's $(touch x) %j\n#PBS -q other").mkdir()
    (python := tmp_path / "my python").write_text('#!/bin/sh\nprintf "%s\\0" "$@"')
    python.chmod(0o700)
    keys = f'threads = 2\nqueue = "short"\naccount = "ghg"\nwalltime = "25h"\npython = {json.dumps(str(python))}'
    file = write_run(folder, "result", f'{SLURM}{keys}\ndirectives = "-V"')
    given = load(file, kind)
    batch = batch_of(given, resources_of(given.cluster))
    batch.logs.mkdir(parents=True)
    options = job_options(batch, security_from(file, file, file))
    script = jobs.JOBS[kind]("tls://head:1", name="w", logs=batch.logs, has_joined=None, **options).job_script()

    header = [line.split(" ", 1)[1] for line in script.partition("\nexec ")[0].splitlines()[1:] if line]
    assert header == [*directives, "-o /dev/null", "-e /dev/null", "-V"]
    subprocess.run(["/bin/sh", "-c", script], env={"PBS_JOBID": "7.head", "SLURM_JOB_ID": "7"}, cwd=folder, check=True)
    arguments = shlex.join((batch.logs / "7.log").read_text().split("\0"))
    assert shlex.join(["--tls-key", str(file)]) in arguments
    assert "--lifetime 76500s --lifetime-stagger 4500s" in arguments
    assert not (folder / "x").exists()


def test_tls_is_never_dropped_silently(tmp_path):
    pytest.importorskip("cryptography")
    with pytest.raises(fd.InputError, match="needs 'tls_ca'"), connected("tls://127.0.0.1:1"):
        pass
    with temporary_tls(tmp_path) as made:
        files = [Path(path) for path in (made.tls_ca_file, made.tls_client_cert, made.tls_client_key)]
        with pytest.raises(fd.InputError, match="not encrypted"), connected("tcp://127.0.0.1:1", files):
            pass
        with pytest.raises(fd.InputError, match="cannot be used"), connected("127.0.0.1:1", files[::-1]):
            pass
    assert not list(tmp_path.iterdir())


def test_waiting_says_so_and_ends(joined, monkeypatch, caplog):
    monkeypatch.setattr(supervision, "QUIET_SECONDS", 0)
    with pytest.raises(fd.ClusterError, match=r"No worker came from the scheduler at .* in 0:00:01"):
        joined(SIZE + 'wait = "1s"').__enter__()
    assert caplog.text.count("for at most 0:00:01") == 1


def test_work_is_planned_for_the_workers_asked_for(cluster, joined, tmp_path):
    cluster.scale(1)
    with joined("workers = 8") as client:
        assert Resources.current() == Resources(8, 1, 2e9)
        assert client.submit(dask.config.get, "temporary-directory").result() == str(tmp_path / "scratch")
    assert dask.config.get("temporary-directory", None) != str(tmp_path / "scratch")
    assert not any(name.startswith("fipsdask") for name in cluster.scheduler.worker_plugins)


def test_an_unfit_worker_that_joins_later_stops_the_run(cluster, joined, monkeypatch):
    monkeypatch.setattr(supervision, "HOLD_SECONDS", 0.3)
    cluster.scale(1)
    with pytest.raises(fd.ClusterError, match="has 1 GB for each thread"), joined():
        options = cluster.new_spec["options"] | {"memory_limit": "1GB"}
        cluster.worker_spec["small"] = {"cls": Worker, "options": options}
        cluster.scale(2)
        graphs.map_tasks("sleep", time.sleep, [0.02] * 500)


def test_solve_refuses_workers_of_another_version(cluster, tmp_path, monkeypatch):
    write_problem(tmp_path)
    cluster.scale(1)
    monkeypatch.setattr(supervision, "_version", lambda: "99")
    with Client(cluster), pytest.raises(fd.ClusterError, match=f"has fipsdask {metadata.version('fipsdask')}, but"):
        fd.solve(fd.open_problem(tmp_path / "problem.zarr"))


@pytest.mark.slow
def test_local_workers_get_the_aws_settings_of_their_own_run(tmp_path, monkeypatch):
    for profile in ("first", "second"):
        monkeypatch.setenv("AWS_PROFILE", profile)
        with local_cluster(Resources(1, 1, 1e9), tmp_path, dashboard=False) as client:
            assert list(client.run(lambda: os.environ["AWS_PROFILE"]).values()) == [profile]
