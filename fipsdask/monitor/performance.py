"""Dask's performance report, without the two parts that could hold a secret: the calling code and the log."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from distributed import Client, Scheduler

from fipsdask.runtime.files import write_whole
from fipsdask.runtime.places import Store

LEAST_SECONDS = 30.0  # of a run that gets a report, since drawing one takes a second or two
MOST_SECONDS = 60.0  # that drawing may take


@dataclass(frozen=True)
class Recording:
    client: Client
    path: Store
    began: float
    since: tuple[float, int]  # the scheduler's clock, and the count of its system monitor

    def save(self) -> None:
        if time.monotonic() - self.began < LEAST_SECONDS:
            return

        # Being local, this is sent whole, so the scheduler needs no fipsdask.
        async def draw(since: tuple[float, int], dask_scheduler: Scheduler) -> str:
            class WithoutLog:
                def __getattr__(self, name: str) -> object:
                    return (lambda **_: []) if name == "get_logs" else getattr(dask_scheduler, name)

            scheduler: Any = WithoutLog()
            return await Scheduler.performance_report(scheduler, *since, code="fipsdask run", mode="inline")

        write_whole(self.path, ask(self.client, MOST_SECONDS, self.client.run_on_scheduler, draw, self.since))


def ask(client: Client, seconds: float, method: Callable[..., Any], *arguments: Any) -> Any:
    """Call a method of the client with a time limit. On the client's own loop its methods return coroutines."""

    async def call() -> Any:
        return await method(*arguments)

    return client.sync(call, callback_timeout=seconds)


def start(client: Client, path: Store) -> Recording:
    """Begin to record, and remove the report of the run before, which would pass for this one's."""
    path.unlink(missing_ok=True)

    def begin(dask_scheduler: Scheduler) -> tuple[float, int]:
        dask_scheduler.get_task_stream(count=0)  # tasks are recorded only once someone has asked
        return time.time(), dask_scheduler.monitor.count

    return Recording(client, path, time.monotonic(), client.run_on_scheduler(begin))
