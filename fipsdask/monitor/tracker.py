"""Work out a run's figures from what its stages and workers report."""

import os
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import Any

from fipsdask.monitor.figures import Figures
from fipsdask.monitor.overall import Phase
from fipsdask.runtime.resources import in_bytes
from fipsdask.solvers.planning.plan import Plan, duration


@dataclass
class _Stage:
    name: str
    began: float
    tasks: int = 0
    done: int = 0
    ended: float | None = None
    span: str | None = None
    expected: int | None = None
    convergence: str = ""  # as its tasks report it
    read: dict[str, int] = field(default_factory=dict)  # by task, so that one that is run again counts once

    def seconds(self, now: float) -> float:
        return (now if self.ended is None else self.ended) - self.began

    @property
    def rows(self) -> int:
        if self.expected is None:
            return sum(self.read.values())
        return self.expected if self.ended is not None else min(sum(self.read.values()), self.expected)

    def seconds_left(self, now: float) -> float | None:
        share = self.rows / self.expected if self.expected else self.done / max(self.tasks, 1)
        return self.seconds(now) * (1 - share) / share if share else None


class Tracker:
    """A watcher of stages and rows. Reports may come from any thread."""

    def __init__(self, output: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._given = Figures(output, socket.gethostname(), os.getpid(), time.time())
        self._clock, self._began, self._lock = clock, clock(), Lock()
        self._stage = self._pass = _Stage(self._given.stage, self._began)
        self._seconds: dict[str, float] = {}
        self._expected: dict[str, int] = {}
        self._read = 0  # in earlier stages
        self._phase: Phase | None = None
        self._share = 0.0  # the most so far, since a revised estimate should not take progress back

    def __call__(self, stage: str, done: int, total: int) -> None:
        with self._lock:
            now = self._clock()
            if not done:
                before = self._stage
                self._seconds[before.name] = self._seconds.get(before.name, 0.0) + before.seconds(now)
                self._read += before.rows
                self._stage = _Stage(stage, now, total, expected=self._expected.pop(stage, None) or None)
                self._pass = self._stage if self._stage.expected else self._pass
            if (stage, total) == (self._stage.name, self._stage.tasks):  # of stages side by side, the latest is shown
                self._stage.done, self._stage.ended = done, now if done == total else None

    def enter_phase(self, name: str, planned: Mapping[str, float]) -> None:
        """Begin one of the `planned` phases, unless the run has come that far already."""
        with self._lock:
            phase = Phase(name, self._clock() if self._phase else self._began, planned)
            if self._phase is None or phase.number > self._phase.number:
                self._phase = phase

    def expect_rows(self, stage: str, count: int) -> None:
        self._expected[stage] = count

    def enter_span(self, span: str) -> None:
        self._stage.span = span

    def report_convergence(self, words: str) -> None:
        self.note(convergence=words)

    def count_rows(self, span: str, task: str, rows: int) -> None:
        """Note all that a task has read so far. Tasks of other spans belong to earlier stages, or to other runs."""
        with self._lock:
            if span == self._stage.span:
                self._stage.read[task], self._pass = rows, self._stage

    def note_convergence(self, span: str, words: str) -> None:
        """Note what a task on a worker reports. It lapses with its stage, since it may arrive after the task's end."""
        with self._lock:
            if span == self._stage.span:
                self._stage.convergence = words

    def note(self, **figures: Any) -> None:
        """Set figures that no stage reports."""
        with self._lock:
            self._given = replace(self._given, **figures)

    def note_memory(self, used: float) -> None:
        self.note(memory=used, peak_memory=max(used, self._given.peak_memory or 0))

    def figures(self, plan: Plan | None = None, **outcome: Any) -> Figures:
        """Return the figures of this moment, or those of a run that ends now with an `outcome`."""
        with self._lock:
            given = replace(self._given, **outcome)
            now, stage, last = self._clock(), self._stage, self._pass
            figures = replace(
                given,
                elapsed=now - self._began,
                stage=stage.name,
                tasks_done=stage.done,
                tasks=stage.tasks,
                seconds_left=stage.seconds_left(now) if given.state == "running" else None,
                convergence=(given.convergence or stage.convergence) if given.state == "running" else "",
                stages=self._seconds | {stage.name: self._seconds.get(stage.name, 0.0) + stage.seconds(now)},
                observations_read=self._read + stage.rows,
                observations_done=last.rows,
                observations=last.expected,
                throughput=last.rows / seconds if last.rows and (seconds := last.seconds(now)) else None,
            )
            figures = self._with_outlook(figures, now)
        if plan is not None:
            limit = plan.resources.memory
            figures = replace(figures, plan=plan.facts, planned_memory=plan.peak_bytes, memory_limit=limit)
        earlier = "" if last is stage else f" in '{last.name}'"
        return replace(figures, words=_words(figures, earlier, self._phase.name if self._phase else ""))

    def _with_outlook(self, figures: Figures, now: float) -> Figures:
        if self._phase is None:
            return figures
        if figures.state != "running":
            return replace(figures, share_done=1.0 if figures.report else self._share)
        share, left = self._phase.outlook(now, figures.seconds_left or 0.0)
        self._share = max(self._share, share)
        return replace(figures, share_done=self._share, run_seconds_left=left)


def _words(figures: Figures, earlier: str, phase: str) -> dict[str, tuple[str, str]]:
    """Put the figures that are known into words. `earlier` names the pass, if it is not the current stage."""
    words = {"stage": (figures.stage, f"({figures.tasks_done:,} of {figures.tasks:,} tasks)" if figures.tasks else "")}
    if figures.share_done is not None:
        left = figures.run_seconds_left
        outlook = f"{phase}, about {duration(left)} left" if left else f"{phase}, which takes longer than planned"
        words["whole run"] = f"{int(100 * figures.share_done)}%", f"({outlook})" if figures.state == "running" else ""
    if figures.observations or figures.observations_done:
        whole = f"of {figures.observations:,}" if figures.observations else "read"
        words["observations"] = f"{figures.observations_done:,}", whole + earlier
    if (rate := figures.throughput) is not None:
        words["throughput"] = f"{rate:,.{0 if rate >= 10 else 2}f}", "observations/s"
    if figures.convergence:
        words["convergence"] = figures.convergence, ""
    if figures.seconds_left:
        words["time left"] = duration(figures.seconds_left), "in this stage"
    if figures.memory and figures.planned_memory:
        words["memory"] = in_bytes(figures.memory), f"of {in_bytes(figures.planned_memory)} planned per worker"
    return words | {"elapsed": (duration(figures.elapsed), "")}
