"""Tell whoever watches how far each stage has come."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import RLock
from typing import Protocol, runtime_checkable

type Watcher = Callable[[str, int, int], None]
"""Called with a stage's name, its finished tasks and all its tasks: first with none finished."""

_watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("watchers", default=())
_reporting = RLock()  # since stages may run side by side


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Report the stages that run in this context to `watcher`, as well as to those who watch already."""
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


def report(stage: str, done: int, total: int) -> None:
    with _reporting:
        for watcher in _watchers.get():
            watcher(stage, done, total)


@runtime_checkable
class Follower(Protocol):
    """A watcher that also follows what happens within stages: the rows that tasks count, and convergence."""

    def expect_rows(self, stage: str, count: int) -> None: ...

    def enter_span(self, span: str) -> None: ...

    def report_convergence(self, words: str) -> None: ...


def _followers() -> list[Follower]:
    watchers: tuple[object, ...] = _watchers.get()
    return [watcher for watcher in watchers if isinstance(watcher, Follower)]


def expect_rows(stage: str, count: int) -> None:
    """Say how many rows of H a stage will read when it next runs."""
    for watcher in _followers():
        watcher.expect_rows(stage, count)


def enter_span(span: str) -> None:
    """Say which of Dask's spans holds the tasks of the stage that was last reported."""
    for watcher in _followers():
        watcher.enter_span(span)


def report_convergence(words: str) -> None:
    """Say how far iterations or chains are from converging. The text is empty once they have."""
    for watcher in _followers():
        watcher.report_convergence(words)


@dataclass(eq=False)
class Stopwatch:
    """A watcher that adds up the time of each stage."""

    seconds: dict[str, float] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)
    _running: dict[str, float] = field(default_factory=dict)

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        self.seconds[stage] = self.seconds.get(stage, 0.0) + now - self._running.pop(stage, now)
        if done < total:
            self._running[stage] = now

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started


@contextmanager
def timing() -> Iterator[Stopwatch]:
    """Give the stopwatch that is running, or else a new one that times the stages in this context."""
    if running := [watcher for watcher in _watchers.get() if isinstance(watcher, Stopwatch)]:
        yield running[0]
    else:
        with watching(stopwatch := Stopwatch()):
            yield stopwatch
