"""A cluster on this machine. A scheduler runs any code sent to it, so every port is bound to loopback."""

import logging
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
lazy from multiprocessing import forkserver

import dask
from dask.system import CPU_COUNT
from distributed import Client, Nanny, Scheduler, SpecCluster
from distributed.system import MEMORY_LIMIT

from fipsdask import limits
from fipsdask.errors import ClusterError
from fipsdask.runtime.resources import Resources, in_bytes
from fipsdask.runtime.signals import sheltering_children, uninterrupted

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
DASHBOARD_PORT = 8787
WORKERS_SHARE = 0.8  # of the machine's memory; the rest is for the client and the scheduler
LEAST_DEFAULT_MEMORY = 1e9
BARE_WORKER_BYTES = 100_000_000  # that a worker and its nanny take before they do anything
# Only on Linux is it safe to fork a process that has loaded the numerical libraries.
START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"


def local_resources(workers: int | None, memory: float | None, threads: int) -> Resources:
    """Fill in what is not given: a thread for each core as far as the memory goes, and an equal share of it."""
    available = WORKERS_SHARE * MEMORY_LIMIT
    if workers is None:
        workers = max(min(CPU_COUNT // threads, int(available // (memory or LEAST_DEFAULT_MEMORY))), 1)
    return Resources(workers, threads, memory or available // workers)


def warm_up(modules: Sequence[str]) -> None:
    """Start importing `modules` in the process that workers will be forked from, and return at once.

    The workers then share one import, which runs while the caller reads and checks its inputs.
    """
    if START_METHOD == "forkserver":
        multiprocessing.set_forkserver_preload(list(modules))
        with uninterrupted(), sheltering_children():
            _start_forkserver()


def _aws_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("AWS_")}


def _start_forkserver() -> None:
    """It keeps its environment for later runs, so it gets no AWS settings. Each worker gets those of its run."""
    # BLAS and malloc read these when they load, which is now before a nanny could set them.
    environment = dask.config.get("distributed.nanny.pre-spawn-environ")
    os.environ.update({name: str(value) for name, value in environment.items() if value is not None})
    settings = _aws_settings()
    try:
        for name in settings:
            del os.environ[name]
        forkserver.ensure_running()
    finally:
        os.environ.update(settings)


def dashboard_options(dashboard: bool, address: str | None) -> dict[str, Any]:
    """Return a scheduler's options. It serves HTTP even without a dashboard, by default on every interface."""
    address = (address or f"{LOOPBACK}:{DASHBOARD_PORT}") if dashboard else f"{LOOPBACK}:0"
    return {"dashboard": dashboard, "dashboard_address": address}


@contextmanager
def serving_dashboard(options: dict[str, Any]) -> Iterator[None]:
    """Make the dashboard's link name the host that it listens on, where Dask would name the scheduler's."""
    host, link = options["dashboard_address"].rpartition(":")[0], dask.config.get("distributed.dashboard.link")
    link = link if host == "0.0.0.0" else link.replace("{host}", host)
    with dask.config.set({"distributed.dashboard.link": link}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Port \d+ is already in use")  # the scheduler takes a free one
        yield


@contextmanager
def local_cluster(
    resources: Resources, scratch: Path, dashboard: bool = True, dashboard_address: str | None = None
) -> Iterator[Client]:
    """Give the client of a new cluster. Its logs are silent, since a task's error is raised in the client."""
    what = f"The count of 'workers' under [cluster], on this machine of {in_bytes(MEMORY_LIMIT)},"
    limits.check(resources.workers, max(MEMORY_LIMIT // BARE_WORKER_BYTES, 1), what, "Give fewer, or use a queue.")
    if (total := resources.workers * resources.memory) > MEMORY_LIMIT:
        logger.warning(
            "The workers may use %s in all, but this machine has %s. Give fewer workers or less memory.",
            in_bytes(total),
            in_bytes(MEMORY_LIMIT),
        )
    scheduler = {"host": LOOPBACK, "port": 0, **dashboard_options(dashboard, dashboard_address)}
    worker = {
        "host": LOOPBACK,
        "dashboard_address": f"{LOOPBACK}:0",
        "nthreads": resources.threads,
        "memory_limit": int(resources.memory),
        "silence_logs": logging.CRITICAL,
        "env": _aws_settings(),
    }
    settings = {"distributed.worker.multiprocessing-method": START_METHOD, "temporary-directory": str(scratch)}
    with dask.config.set(settings), serving_dashboard(scheduler):
        started = ExitStack()
        try:
            with uninterrupted(), sheltering_children():
                if START_METHOD == "forkserver":
                    _start_forkserver()
                cluster = started.enter_context(_cluster(scheduler, worker, resources.workers))
                client = started.enter_context(Client(cluster))
            client.wait_for_workers(resources.workers)
            yield client
        finally:
            with uninterrupted():
                started.close()


def _cluster(scheduler: dict[str, Any], worker: dict[str, Any], count: int) -> SpecCluster:
    workers = {number: {"cls": Nanny, "options": worker} for number in range(count)}
    try:
        return SpecCluster(workers, {"cls": Scheduler, "options": scheduler}, silence_logs=logging.CRITICAL)
    except RuntimeError as error:
        if str(error).startswith("Cluster failed"):
            raise ClusterError(
                f"The scheduler could not start: {error.__cause__}. Check 'dashboard_address' under [cluster]."
            ) from error
        raise ClusterError(
            f"A worker on this machine died as it started ({error.__cause__ or error}). Run again. If it dies again, "
            "memory may be short: give fewer 'workers' under [cluster]. A script that starts a run must do so under "
            '`if __name__ == "__main__":`.'
        ) from error
