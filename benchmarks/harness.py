"""Timing, clusters and reporting, shared by every benchmark."""

import logging
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client, LocalCluster

import fipsdask as fd

LONG_RUN = 20.0  # seconds, beyond which a warm-up changes nothing that can be measured


@dataclass(frozen=True)
class Setting:
    folder: Path
    seed: int
    repeats: int

    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def vary(self, size: int) -> int:
        """Return a size as it is for seed 0, and otherwise changed by up to a fifth."""
        return round(size * np.random.default_rng([self.seed, size]).uniform(0.8, 1.2)) if self.seed else size

    def race(self, *contenders: Callable[[], Any]) -> list[float]:
        """Return each contender's median seconds, taking turns after a warm-up in which their answers must agree."""
        answers: list[np.ndarray] = []
        warm_ups = [seconds(lambda run=run: answers.append(np.asarray(run()))) for run in contenders]
        first, *others = answers
        for other in others:
            if other.shape != first.shape or np.abs(other - first).max() > 1e-7 * np.abs(first).max():
                raise AssertionError(f"The answers differ, by up to {np.abs(other - first).max():.3g}.")
        return self._medians(contenders, warm_ups)

    def median(self, job: Callable[[], Any]) -> float:
        return self._medians([job], [seconds(job)])[0]

    def _medians(self, jobs: Sequence[Callable[[], Any]], warm_ups: list[float]) -> list[float]:
        """A warm-up that proved long stands as its job's time."""
        rounds = [
            [first if first > LONG_RUN else seconds(job) for job, first in zip(jobs, warm_ups, strict=True)]
            for _ in range(self.repeats)
        ]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]


def seconds(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function where nothing earlier has left memory in use."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def process_pool() -> ProcessPoolExecutor:
    """Return both cores, for a baseline."""
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


@contextmanager
def cluster(workers: int = 2, memory: str = "8GB") -> Iterator[Client]:
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=workers, threads_per_worker=1, memory_limit=memory, silence_logs=logging.ERROR, **options
        ) as local,
        Client(local) as client,
    ):
        yield client


def peak_bytes() -> float:
    """Return the most memory that this process has had, on Linux."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024.0 * int(fields["VmHWM"].split()[0])


def reset_peak() -> None:
    """Start this process's peak again from what it has now."""
    Path("/proc/self/clear_refs").write_text("5")


def report(name: str, figure: str, goal: str, reached: bool) -> None:
    print(f"{name:<28}{figure:<72} goal {goal:<14}{'reached' if reached else 'MISSED'}", flush=True)


def write_store(name: str, problem: fd.Problem, setting: Setting) -> Path:
    """Store a problem, and print how long that took, which a solve's time leaves out."""
    store = setting.folder / "p.zarr"
    print(f"{name + ': writing':<28}{seconds(lambda: problem.to_zarr(store)):.2f} s", flush=True)
    return store


def report_ratio(name: str, baseline: float, ours: float, goal: float) -> None:
    figure = f"{baseline / ours:.2f}x: {ours:.2f} s against {baseline:.2f} s"
    report(name, figure, f"{goal:g}x", baseline / ours >= goal)
