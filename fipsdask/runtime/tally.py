"""Let a task on a worker say how many rows it has read, or how far it is from converging, long before it ends."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from threading import local

import distributed
from distributed.worker_state_machine import TaskState

from fipsdask.runtime import progress

TOPIC = "fipsdask-rows"  # of events that hold a span, a task, and all that the task has read
CONVERGENCE = "fipsdask-convergence"  # of events that hold a span, and words
QUIET_SECONDS = 0.25  # between a task's events


_thread = local()  # a task may count several runs of rows


def _running() -> tuple[distributed.Worker, TaskState] | None:
    try:
        worker = distributed.get_worker()
        return worker, worker.state.tasks[worker.get_current_task()]
    except ValueError, AttributeError, KeyError:  # no worker, no task in this thread, or one that was cancelled
        return None


def report_convergence(words: str) -> None:
    """Say how far an iteration is from converging, wherever it runs. A task is heard a few times a second."""
    if (running := _running()) is None:
        progress.report_convergence(words)
    elif words and time.monotonic() >= getattr(_thread, "quiet_until", 0.0):
        _thread.quiet_until = time.monotonic() + QUIET_SECONDS
        with suppress(Exception):  # the worker may be closing
            running[0].log_event(CONVERGENCE, [running[1].span_id, words])


def counted[Item](items: Iterable[Item], height: Callable[[Item], int]) -> Iterator[Item]:
    """Yield items, and count the rows of each once it has been used. Outside a worker nothing is counted."""
    if (running := _running()) is None:
        yield from items
        return
    worker, task = running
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
