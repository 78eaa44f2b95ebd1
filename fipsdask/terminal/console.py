"""Messages, warnings, errors and progress. Users' text is shown as it is, never as markup."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from fipsdask.errors import BusyError, FipsdaskError
from fipsdask.runtime.progress import watching

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
BUSY = 75  # the exit code that means "try again later"
QUIET_SECONDS = 10  # between the plain lines of one stage

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def plain(text: str, style: str = "") -> Text:
    """Return text with the characters that would steer a terminal spelled out."""
    return Text(CONTROL.sub(lambda found: repr(found[0])[1:-1], text), style)


def say(text: str) -> None:
    out.print(plain(text), soft_wrap=True)


def _complain(kind: str, style: str, message: str) -> None:
    err.print(Text(f"{kind}:", style), plain(message), soft_wrap=True)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _complain("Warning", "bold yellow", record.getMessage())


@contextmanager
def reporting() -> Iterator[None]:
    """Show logged warnings. End with an exit code, and no traceback, on an error that users can act on."""
    logger, handler = logging.getLogger("fipsdask"), _Warnings(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    except (FipsdaskError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}."
        _complain("Error", "bold red", message)
        raise SystemExit(BUSY if isinstance(error, BusyError) else 1) from None
    finally:
        logger.removeHandler(handler)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show a bar for each stage on a terminal, and plain lines elsewhere."""
    if not out.is_interactive:
        with watching(_Lines()):
            yield
        return
    from rich import progress

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    bars, tasks = progress.Progress("{task.description}", *columns, console=out), {}

    def show(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage, total=total)
        elif not done:
            bars.reset(tasks[stage], total=total)
        bars.update(tasks[stage], completed=done)

    with bars, watching(show):
        yield


class _Lines:
    """Write a line when a stage ends, and now and then during a long one."""

    started = written = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if not done:
            self.started = self.written = now
        elif done == total or now - self.written >= QUIET_SECONDS:
            self.written = now
            say(f"{stage}: {done:,}/{total:,} in {now - self.started:.1f} s")
