"""Messages, warnings, errors and progress. Users' text is shown as it is, never as markup."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

from rich.console import Console
from rich.text import Text
lazy from rich import progress

from fipsdask.errors import BusyError, FipsdaskError
from fipsdask.runtime.progress import watching
lazy from fipsdask.monitor.figures import Figures
lazy from fipsdask.monitor.monitor import Monitor

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
BUSY = 75  # the exit code that means "try again later"
INSTANT_SECONDS = 1.0
QUIET_SECONDS, LONGEST_QUIET_SECONDS = 10, 300  # between plain lines, early and late in a run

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


def moment(seconds: float) -> str:
    """Return a time since 1970 as the local date and time."""
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


@contextmanager
def showing_progress(monitor: Monitor) -> Iterator[None]:
    """Show a bar for each stage on a terminal, and plain lines elsewhere. Instant stages leave no trace."""
    if out.is_interactive:
        with _bars():
            yield
        return
    lines = Lines()
    monitor.listeners.append(lines.update)
    try:
        with watching(lines):
            yield
    finally:
        monitor.listeners.remove(lines.update)


@contextmanager
def _bars() -> Iterator[None]:
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    bars, tasks = progress.Progress("{task.description}", *columns, console=out), dict[str, progress.Task]()

    def show(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            bars.add_task(stage, total=total)
            tasks[stage] = bars.tasks[-1]
        elif not done:
            bars.reset(tasks[stage].id, total=total)
        task = tasks[stage]
        bars.update(task.id, completed=done, visible=done < total or (task.elapsed or 0) >= INSTANT_SECONDS)

    with bars, watching(show):
        yield


class Lines:
    """Write a line when a stage ends that took some time, and the figures when there has long been no line."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began = self._written = clock()

    def __call__(self, stage: str, done: int, total: int) -> None:
        if not done:
            self._began = self._clock()
        elif done == total and (seconds := self._clock() - self._began) >= INSTANT_SECONDS:
            self._write(f"{stage}: done in {seconds:,.1f} s")

    def update(self, figures: Figures) -> None:
        quiet = min(max(figures.elapsed / 10, QUIET_SECONDS), LONGEST_QUIET_SECONDS)
        if self._clock() - self._written >= quiet:
            facts = {name: value for name, value in figures.facts.items() if name != "elapsed"}
            self._write("; ".join([facts.pop("stage"), *(f"{name} {value}" for name, value in facts.items())]))

    def _write(self, line: str) -> None:
        self._written = self._clock()
        with suppress(OSError):  # a log on a full disk
            say(f"{moment(time.time())} {line}")
