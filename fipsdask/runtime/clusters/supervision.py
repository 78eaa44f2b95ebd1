"""Check workers before they work, and stop a run that has a faulty one or has waited too long for any."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from importlib import metadata
from pathlib import Path
from threading import Event, Thread
from uuid import uuid4

import dask
from distributed import Client, Future

from fipsdask.errors import ClusterError
from fipsdask.runtime.clusters import probe
from fipsdask.runtime.clusters.tls import isolate_tls_errors
from fipsdask.runtime.places import Store
from fipsdask.runtime.resources import Resources, current_client, promised

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
HOLD_SECONDS = 10  # for which an unfit worker is kept from tasks
QUIET_SECONDS = 1  # a shorter wait is not worth a message
MEMORY_SLACK = 0.98  # job scripts round a worker's memory


@cache
def _version() -> str:
    return metadata.version("fipsdask")


def _describe(faults: Mapping[str, str]) -> str:
    worker, fault = next(iter(faults.items()))
    return f"The worker {worker} {fault}" + (f" In all, {len(faults)} workers are unfit." if len(faults) > 1 else "")


def _check(client: Client, needs: probe.Needs) -> None:
    answers = client.run(needs.fault, on_error="return")
    # A worker that left while it was asked does no harm.
    if faults := {
        worker: answer if isinstance(answer, str) else f"cannot be checked: {answer!r}. Give it the same Python."
        for worker, answer in answers.items()
        if answer is not None and not isinstance(answer, OSError)
    }:
        raise ClusterError(_describe(faults))


def check_workers(*readable: object) -> None:
    """Refuse a current worker that has another fipsdask, or cannot see those of `readable` that are paths."""
    if (client := current_client()) is not None and client not in promised:
        _check(client, probe.Needs(_version(), [str(path) for path in readable if isinstance(path, Path)]))


@dataclass
class Waiting:
    """The time that a run has been without workers. `failure` says why none will come, if that is known."""

    source: str
    limit: timedelta
    failure: Callable[[], str | None] = lambda: None
    _since: float | None = None
    _has_spoken: bool = False

    def note(self, is_waiting: bool) -> None:
        """Say so once in each wait, and raise when it is hopeless or too long."""
        if not is_waiting:
            self._since, self._has_spoken = None, False
            return
        if failure := self.failure():
            raise ClusterError(failure)
        self._since = self._since or time.monotonic()
        if (waited := time.monotonic() - self._since) > self.limit.total_seconds():
            raise ClusterError(
                f"No worker came from {self.source} in {self.limit}. Run again, or raise 'wait' under [cluster]."
            )
        if waited >= QUIET_SECONDS and not self._has_spoken:
            self._has_spoken = True
            logger.warning("Waiting for a worker from %s, for at most %s.", self.source, self.limit)


def _has_workers(client: Client) -> bool:
    return bool(client.nthreads())


def await_worker(client: Client, waiting: Waiting) -> None:
    """Return when there is a worker, without asking for one."""
    while not _has_workers(client):
        waiting.note(True)
        time.sleep(POLL_SECONDS)


@dataclass
class _Watch:
    client: Client
    waiting: Waiting
    topic: str = field(default_factory=lambda: f"fipsdask-{uuid4().hex}")
    ended: Event = field(default_factory=Event)
    error: ClusterError | None = None

    def raise_reported(self) -> None:
        if faults := dict(message for _, message in self.client.get_events(self.topic)):
            raise ClusterError(_describe(faults))

    def __call__(self) -> None:
        while not self.ended.wait(POLL_SECONDS):
            pending = [key for key, state in self.client.futures.copy().items() if state.status == "pending"]
            try:
                if self.client.status != "running":
                    raise ClusterError("The connection to the scheduler was lost. Run again, to resume.")
                if self.error is None:
                    self.raise_reported()
                    self.waiting.note(bool(pending) and not _has_workers(self.client))
            except ClusterError as error:
                self.error = self.error or error
            except Exception:  # the scheduler did not answer; if it is gone, the next round says so
                logger.debug("The cluster could not be checked.", exc_info=True)
            if self.error is not None and pending:
                with suppress(Exception):  # a client that has closed has cancelled them itself
                    futures: list[Future] = [Future(key, self.client) for key in pending]
                    self.client.cancel(futures, reason="cluster-unfit", msg=str(self.error))


@contextmanager
def supervised(
    client: Client, resources: Resources, waiting: Waiting, scratch: Store, readable: list[Path], writable: list[Store]
) -> Iterator[None]:
    """Wait for a first worker, and check it and all that follow. Within, work is planned for `resources`.

    `scratch` is Dask's temporary folder here and on the workers. A fault cancels the client's tasks, and is raised
    as a ClusterError on leaving.
    """
    thread_bytes = MEMORY_SLACK * resources.memory / resources.threads
    folders = [str(place) for place in (scratch, *writable) if isinstance(place, Path)]
    needs = probe.Needs(_version(), [*map(str, readable)], folders, thread_bytes)
    if fault := client.run_on_scheduler(probe.version_fault, needs.version):
        raise ClusterError(f"The scheduler {fault}")
    isolate_tls_errors()
    client.run_on_scheduler(isolate_tls_errors)
    _check(client, needs)
    watch = _Watch(client, waiting)
    thread = Thread(target=watch, name="fipsdask-watch", daemon=True)
    name = f"fipsdask-{scratch.parent}"  # so that a run replaces the plugin of one that was killed
    with suppress(OSError):  # a worker left meanwhile; the others have the plugin
        client.register_plugin(probe.Gate(needs, str(scratch), watch.topic, HOLD_SECONDS), name=name)
    promised[client] = resources
    thread.start()
    try:
        with dask.config.set({"temporary-directory": str(scratch)}):
            client.submit(int, key=f"first-worker-{uuid4().hex}").result()  # which wakes an adaptive cluster
            watch.raise_reported()
            yield
    except Exception:
        if watch.error is not None:
            raise watch.error from None
        raise
    finally:
        watch.ended.set()
        thread.join()
        del promised[client]
        if client.status == "running":
            with suppress(OSError, ValueError):
                client.unregister_worker_plugin(name)
