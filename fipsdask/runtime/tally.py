"""Let a task on a worker say how many rows it has read, long before it ends."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from threading import local

import distributed

TOPIC = "fipsdask-rows"  # of events that hold a span, a task, and all that the task has read
QUIET_SECONDS = 0.25  # between a task's events


_thread = local()  # a task may count several runs of rows


def counted[Item](items: Iterable[Item], height: Callable[[Item], int]) -> Iterator[Item]:
    """Yield items, and count the rows of each once it has been used. Outside a worker nothing is counted."""
    try:
        worker = distributed.get_worker()
        task = worker.state.tasks[worker.get_current_task()]
    except ValueError, AttributeError, KeyError:  # no worker, no task in this thread, or one that was cancelled
        yield from items
        return
    if getattr(_thread, "attempt", None) != (attempt := (task.key, task.run_id)):
        _thread.attempt, _thread.rows = attempt, 0

    def tell() -> float:
        with suppress(Exception):  # the worker may be closing
            worker.log_event(TOPIC, [task.span_id, str(task.key), _thread.rows])
        return time.monotonic()

    told = time.monotonic()
    for item in items:
        rows = int(height(item))
        yield item
        _thread.rows += rows
        if time.monotonic() - told >= QUIET_SECONDS:
            told = tell()
    tell()
