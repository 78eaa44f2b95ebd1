"""What fipsdask uses of other libraries beyond their documented interfaces, for want of a public one.

A failure here means that a library has changed. Each test's name says which of our modules must follow it.
"""

import logging
import signal
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from dask.base import unpack_collections
from distributed import Client, Event, LocalCluster, get_worker, span
from distributed.dashboard.core import BokehApplication
from distributed.dashboard.scheduler import template_variables

from fipsdask.model.operators.lazy import with_watched_sources
from fipsdask.monitor import performance
from fipsdask.readers import netcdf
from fipsdask.runtime import graphs, progress


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    worker = {"threads_per_worker": 2, "memory_limit": 10**9, "processes": False}
    cluster = LocalCluster(n_workers=1, protocol="tcp", **worker, **options)
    with cluster, Client(cluster, set_as_default=False) as connected:
        yield connected


def test_netcdf_takes_the_lock_that_xarray_reads_under(tmp_path):
    xr.Dataset({"x": [1]}).to_netcdf(tmp_path / "x.nc", engine="netcdf4")
    with xr.backends.NetCDF4DataStore.open(tmp_path / "x.nc") as store:
        assert store.lock is netcdf.NETCDF4_PYTHON_LOCK


def test_lazy_finds_a_zarr_array_in_dasks_layers(tmp_path):
    array = da.from_zarr(zarr.create_array(tmp_path / "H.zarr", data=np.eye(2)))
    watched = with_watched_sources(array)
    assert watched is not array, "Dask no longer keeps a source in a layer named 'original-...'."
    np.testing.assert_array_equal(watched, np.eye(2))


def test_persisting_unpacks_nested_arrays():
    arrays, repack = unpack_collections({"a": [da.ones(1)]}, da.zeros(1))
    assert len(arrays) == 2
    assert repack([1, 0]) == ({"a": [1]}, 0)


def test_graphs_hear_of_each_task_through_a_bare_callback():
    heard = []
    with progress.watching(lambda stage, done, total: heard.append(done)):
        assert graphs.map_tasks("negate", np.negative, [1, 2]) == [-1, -2]
    assert heard == [0, 1, 2]


def test_tally_finds_a_tasks_span_and_attempt(client):
    def about():
        task = get_worker().state.tasks[get_worker().get_current_task()]
        return task.key, task.span_id, type(task.run_id)

    with span("stage") as identifier:
        assert client.submit(about, key="about").result() == ("about", identifier, int)


def test_probe_finds_a_workers_memory_and_threads(client):
    found = client.run(lambda dask_worker: (dask_worker.memory_manager.memory_limit, dask_worker.state.nthreads))
    assert list(found.values()) == [(10**9, 2)]


def test_supervision_finds_the_clients_pending_tasks(client):
    future = client.submit(lambda event: event.wait(30), event := Event(client=client))
    assert client.futures[future.key].status == "pending"
    event.set()
    assert future.result()


def test_batch_finds_a_joined_worker_by_name(client):
    assert set(client.cluster.workers) == set(client.cluster.scheduler.aliases)


def test_monitor_asks_the_scheduler_for_each_workers_memory(client):
    [worker] = client.sync(client.scheduler.identity, n_workers=-1)["workers"].values()
    assert worker["metrics"]["memory"] > 0


def test_performance_draws_dasks_report_without_the_log(client, tmp_path, monkeypatch):
    monkeypatch.setattr(performance, "LEAST_SECONDS", 0)
    recording = performance.start(client, tmp_path / "report.html")
    logging.getLogger("distributed.scheduler").warning("a-private-word")
    assert "a-private-word" in str(client.get_scheduler_logs())
    recording.save()
    page = recording.path.read_text()
    assert "Scheduler Logs" in page
    assert "a-private-word" not in page


def test_page_joins_the_dashboards_list_of_pages(client):
    scheduler = client.cluster.scheduler
    assert template_variables(scheduler)["pages"] is template_variables(scheduler)["pages"]
    assert isinstance(scheduler.http_application.applications, list)
    assert hasattr(BokehApplication({"/page": print}, scheduler), "app_paths")


def test_scratch_is_closed_at_exit_while_pools_of_threads_still_take_work():
    code = (
        "import threading; from concurrent.futures import ThreadPoolExecutor\n"
        "threading._register_atexit(lambda: ThreadPoolExecutor().submit(print, 'in time').result())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "in time\n"


def test_jobs_keeps_dask_jobqueue_from_handling_ctrl_c():
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.SIG_DFL); before = signal.signal\n"
        "import fipsdask.runtime.clusters.jobs\n"
        "print(int(signal.getsignal(signal.SIGINT)), signal.signal is before)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [f"{signal.SIG_DFL:d}", "True"]
