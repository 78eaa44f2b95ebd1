"""End the program on Ctrl-C, or on the SIGTERM of a batch system, with an exit code and no traceback.

The signal becomes an exception, so that the workers are stopped and the scratch folder is removed on the way out.
This module imports nothing slow, since it must be in force while the other libraries load.
"""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
lazy from multiprocessing import resource_tracker

PATIENCE_SECONDS = 10  # after which another signal ends the program without tidying up
RETRY_SECONDS = 0.05


class _Request:
    """The first request to stop. While it is held, it is only noted."""

    code = 0  # of the exit, once there is a request
    since = 0.0
    is_held = False

    def receive(self, number: int, _frame: object) -> None:
        if not self.code:
            self.code, self.since = 128 + number, time.monotonic()
            logging.disable()  # Dask logs each thing that is cut short, with its traceback
            self.obey()
        elif time.monotonic() - self.since > PATIENCE_SECONDS:
            os._exit(self.code)

    def obey(self) -> None:
        if self.code and not self.is_held:
            raise SystemExit(self.code)

    def repeat(self, lost: sys.UnraisableHookArgs) -> None:
        """Python drops an exception that is raised in a finalizer, so the signal must come again."""
        if not self.code:
            sys.__unraisablehook__(lost)
        elif lost.exc_type is SystemExit:
            number, self.code = self.code - 128, 0
            threading.Timer(RETRY_SECONDS, os.kill, (os.getpid(), number)).start()


_request = _Request()


@contextmanager
def stoppable() -> Iterator[None]:
    """Run a whole program, which exits with 130 on Ctrl-C and with 143 on SIGTERM."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as a shell leaves it for a job in the background
            signal.signal(number, _request.receive)
    sys.unraisablehook = _request.repeat
    try:
        yield
    finally:
        _request.is_held = True
        if _request.code:  # a library may have turned the exit into another error, such as a failed import
            raise SystemExit(_request.code)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off a request to stop until the block ends, for work that cannot be tidied up halfway."""
    was_held, had_come, _request.is_held = _request.is_held, bool(_request.code), True
    try:
        yield
    finally:
        _request.is_held = was_held
        if not had_come:
            _request.obey()


@contextmanager
def sheltering_children() -> Iterator[None]:
    """Keep Ctrl-C from the threads and processes that start within, and from all that these start.

    A terminal sends it to every process of the job. This one alone should get it, and stop the others in order.
    """
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # which unblocks signals when it first starts
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
