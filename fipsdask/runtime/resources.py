"""The workers that tasks will run on, and the memory that one task may use."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral
from weakref import WeakKeyDictionary

import distributed
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from distributed.system import MEMORY_LIMIT

from fipsdask import limits
from fipsdask.errors import InputError

IDLE_BYTES = 230e6  # a worker with our libraries imported
USABLE = 0.75  # Dask pauses a worker at 80% of its limit
WORKER_WAIT_SECONDS = 600

promised: WeakKeyDictionary[distributed.Client, Resources] = WeakKeyDictionary()
"""The workers that a run has asked for, of which a queue may so far have given few or none."""


def in_bytes(count: float) -> str:
    """Return a size in the decimal units that users give memory in."""
    unit, size = next(((u, s) for u, s in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if count >= s), ("kB", 1e3))
    return f"{count / size:,.{0 if count >= 100 * size else 1}f} {unit}"


def _memory_bytes(memory: str | float) -> int:
    with suppress(ValueError, OverflowError):
        if 0 < (count := parse_bytes(memory)) <= limits.MEMORY:
            return count
    raise InputError(
        f"The memory of a worker must be a size above zero and of at most {in_bytes(limits.MEMORY)}, such as '2GB', "
        f"not {memory!r}."
    )


_is_alone = ContextVar("is_alone", default=False)


def current_client() -> distributed.Client | None:
    try:
        return None if _is_alone.get() else distributed.Client.current()
    except ValueError:
        return None


@contextmanager
def without_client() -> Iterator[None]:
    """Run tasks in this process, even if there is a cluster."""
    with _is_alone.set(True):
        yield


@dataclass(frozen=True)
class Resources:
    """Some workers, each with `memory` bytes and `threads` threads that run one task each."""

    workers: int
    threads: int
    memory: float

    @classmethod
    def of(cls, workers: int | None, memory: str | float | None, threads: int | None) -> Resources:
        """Return the current resources but for the figures given. Workers that are given have one thread."""
        for name, count, most in (("workers", workers, limits.WORKERS), ("threads", threads, limits.THREADS)):
            if count is not None and (not isinstance(count, Integral) or count < 1):
                raise InputError(f"The count of {name} must be a whole number above zero, not {count!r}.")
            limits.check(count or 1, most, f"The count of {name}")
        found = cls(1, 1, 0) if workers is not None and memory is not None else cls.current()
        return cls(
            found.workers if workers is None else workers,
            (found.threads if workers is None else 1) if threads is None else threads,
            found.memory if memory is None else _memory_bytes(memory),
        )

    @classmethod
    def current(cls) -> Resources:
        if (client := current_client()) is None:
            return cls(1, CPU_COUNT, MEMORY_LIMIT / 2)  # the rest is for what the caller holds
        if client in promised:
            return promised[client]
        client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
        workers = list(client.scheduler_info()["workers"].values())
        memory = min(worker["memory_limit"] or MEMORY_LIMIT / len(workers) for worker in workers)
        return cls(len(workers), max(worker["nthreads"] for worker in workers), memory)

    @property
    def slots(self) -> int:
        """How many tasks run at once."""
        return self.workers * self.threads

    @property
    def task_bytes(self) -> float:
        """The memory that one task may use."""
        return (USABLE * self.memory - IDLE_BYTES) / self.threads

    def peak(self, task_bytes: float) -> float:
        """Return a worker's memory while each of its threads uses `task_bytes`."""
        return IDLE_BYTES + self.threads * task_bytes

    def __str__(self) -> str:
        workers, threads = "worker" + "s" * (self.workers > 1), "thread" + "s" * (self.threads > 1)
        return f"{self.workers} {workers} with {self.threads} {threads} and {in_bytes(self.memory)}"
