"""What a worker must have, checked on the worker.

This module travels by value and imports nothing of ours, so that it also runs where fipsdask is another version or
is absent. Dask sends a function or a plugin that way, but not an argument, which is why the check is a method.
"""

import asyncio
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

import cloudpickle
import dask
from distributed import Worker, WorkerPlugin


@dataclass(frozen=True)
class Needs:
    version: str
    readable: Sequence[str] = ()
    writable: Sequence[str] = ()
    thread_bytes: float = 0  # the least memory for each thread

    def fault(self, dask_worker: Worker) -> str | None:
        """Return what a worker lacks, worded to follow its name."""
        if found := version_fault(self.version):
            return found
        for path in (*self.writable, *self.readable):
            if not os.access(path, os.R_OK):
                return (
                    f"cannot see {path}. Put it on a file system that every worker has at that path, and may read. "
                    "If they share none, give s3:// URLs for 'output', for any 'workdir', and for the inputs."
                )
        for path in self.writable:
            if not os.access(path, os.W_OK):
                return f"cannot write to {path}. Run the workers as the same user, with that file system writable."
        memory, threads = dask_worker.memory_manager.memory_limit, dask_worker.state.nthreads
        if memory and memory / threads < self.thread_bytes:
            return (
                f"has {memory / threads / 1e9:.2g} GB for each thread, which is less than the plan counts on. "
                "Give the workers' own 'memory' and 'threads' under [cluster]."
            )
        return None


def version_fault(version: str) -> str | None:
    try:
        found = metadata.version("fipsdask")
    except metadata.PackageNotFoundError:
        return f"has no fipsdask. Install version {version} there."
    return None if found == version else f"has fipsdask {found}, but this is {version}. Install the same version there."


class Gate(WorkerPlugin):
    """Give each worker the run's scratch folder, or report under `topic` what it lacks."""

    def __init__(self, needs: Needs, scratch: str, topic: str, hold_seconds: float) -> None:
        self.needs, self.scratch, self.topic, self.hold_seconds = needs, scratch, topic, hold_seconds
        self.settings: dask.config.set | None = None

    async def setup(self, worker: Worker) -> None:
        if (found := self.needs.fault(worker)) is None:
            from fipsdask.runtime.clusters.tls import isolate_tls_errors  # only now is it known to be there

            isolate_tls_errors()
            self.settings = dask.config.set({"temporary-directory": self.scratch})
            return
        await worker.scheduler.log_event(topic=self.topic, msg=[worker.address, found])
        # A worker that joins takes no task until this returns, by when the run has stopped. It is not closed,
        # since it may serve others.
        await asyncio.sleep(self.hold_seconds)

    def teardown(self, worker: Worker) -> None:
        if self.settings is not None and dask.config.get("temporary-directory", None) == self.scratch:
            self.settings.__exit__(None, None, None)


cloudpickle.register_pickle_by_value(sys.modules[__name__])
