"""Small jobs side by side. Alone, each leaves the workers idle while its client plans, and the reverse."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from threading import Event

from fipsdask.linalg.arrays import cut
from fipsdask.runtime.graphs import one_blas_thread
from fipsdask.runtime.progress import watching


class _Stopped(BaseException):
    """Ends a lane as an interrupt would, which reaches only the main thread."""


def in_lanes[T](function: Callable[[T, int], None], items: Sequence[T], lanes: int) -> None:
    """Call function(item, lane) for each item. A lane is a thread, which takes a run of neighbours in their order.

    After an error or an interrupt, the other lanes stop when their next task ends, and then it is raised.
    """
    stopped = Event()

    def check(*_: object) -> None:
        if stopped.is_set():
            raise _Stopped

    def drive(lane: int, own: slice) -> None:
        try:
            with suppress(_Stopped), watching(check):
                for item in items[own]:
                    check()
                    function(item, lane)
        except BaseException:
            stopped.set()
            raise

    if min(lanes, len(items)) < 2:
        drive(0, slice(None))
        return
    # Stages that overlap would otherwise restore each other's count of threads.
    with one_blas_thread(), ThreadPoolExecutor(lanes) as pool:
        try:
            runs = enumerate(cut(len(items), -(-len(items) // lanes)))
            for future in [pool.submit(copy_context().run, drive, lane, own) for lane, own in runs]:
                future.result()
        finally:
            stopped.set()
