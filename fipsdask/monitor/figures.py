"""The figures of a run at one moment. This imports nothing large, since `status` and the scheduler read them."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

type RunState = Literal["running", "finished", "failed", "killed"]


@dataclass(frozen=True)
class Figures:
    output: str
    host: str
    process: int
    started: float  # in seconds since 1970
    elapsed: float = 0.0
    state: RunState = "running"
    reason: str = ""  # why it failed or was killed
    dashboard: str = ""  # the address of the Inversion page
    run_file: str = ""  # unless the run is of a Study
    report: str = ""  # its path, once it is published

    # Of the whole run.
    share_done: float | None = None
    run_seconds_left: float | None = None

    stage: str = "start"
    tasks_done: int = 0
    tasks: int = 0
    seconds_left: float | None = None  # in this stage
    stages: Mapping[str, float] = field(default_factory=dict)  # the seconds in each so far

    convergence: str = ""  # how far iterations or chains are from their goal

    observations_read: int = 0  # in all passes

    # Of the pass over the observations that is under way, or else of the last one.
    observations_done: int = 0
    observations: int | None = None
    throughput: float | None = None

    # Of the worker that uses the most.
    memory: float | None = None
    peak_memory: float | None = None
    planned_memory: float | None = None
    memory_limit: float | None = None

    plan: Mapping[str, str] = field(default_factory=dict)
    words: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # the main figures, each with a remark

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Return the figures in a message or a file, which another version of fipsdask may have written."""
        return cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})

    @property
    def updated(self) -> float:
        return self.started + self.elapsed

    @property
    def command(self) -> str:
        """The command that says how the run is, if it has a run file."""
        return self.run_file and shlex.join(["fipsdask", "status", self.run_file])

    @property
    def facts(self) -> dict[str, str]:
        return {name: f"{value} {remark}".strip() for name, (value, remark) in self.words.items()}
