"""A small discrete-event simulation of a task graph on one-thread workers, and the rates that it is fed."""

import heapq
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
from dask.task_spec import Task
from threadpoolctl import threadpool_limits

from benchmarks.harness import cluster
from fipsdask.linalg import blas
from fipsdask.linalg.arrays import even_edges
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.gram import Gram
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.factorization import cholesky
from fipsdask.store.arrays import digest

LATENCY = 0.005  # seconds from a task's end to its successor's start, beside the scheduler's work


def makespan(graph: Mapping[Any, Task], cost: Callable[[Task], float], workers: int, overhead: float) -> float:
    """Return the seconds that a graph takes if each free worker gets the first task that can start.

    The client and the scheduler hand out one task at a time, and take `overhead` seconds for each.
    """
    keys = list(graph)
    rank = {key: k for k, key in enumerate(keys)}
    sorter = TopologicalSorter({key: task.dependencies for key, task in graph.items()})
    sorter.prepare()
    ready, running, now, scheduler_free = list[int](), list[tuple[float, int]](), 0.0, 0.0
    while sorter.is_active():
        for key in sorter.get_ready():
            heapq.heappush(ready, rank[key])
        while ready and len(running) < workers:
            k, scheduler_free = heapq.heappop(ready), max(scheduler_free, now) + overhead
            heapq.heappush(running, (scheduler_free + LATENCY + cost(graph[keys[k]]), k))
        now, k = heapq.heappop(running)
        sorter.done(keys[k])
    return now


def cpu_seconds(job: Callable[[], Any]) -> float:
    """Return the median of three, after a warm-up."""
    times = []
    for _ in range(4):
        start = time.thread_time()
        job()
        times.append(time.thread_time() - start)
    return float(np.median(times[1:]))


@dataclass(frozen=True)
class Rates:
    """One thread's, a second."""

    gram: float  # operations in the pass
    prepared: float  # bytes of H that are checked, converted and weighted
    vectors: float  # bytes of H that go into HᵀR⁻¹d
    added: float  # bytes of tiles that are added into new memory
    product: float  # operations of the factorization's products
    triangular: float  # of its triangular solves and Cholesky factors
    solved: float  # bytes of the factor that are applied to four columns
    tasks: float  # that the client and the scheduler together hand out

    @classmethod
    def measured(cls, n: int, height: int, gram_tile: int, tile: int) -> Rates:
        rng, edges, tasks = np.random.default_rng(0), even_edges(n, gram_tile), _tasks_a_second()
        block, weights, state = Block.of(rng.random((height, n), np.float32)), np.ones(height), np.zeros(n)
        none, some = Gram(edges, [], 0), Gram(edges, [(2, 0), (2, 1), (2, 2)], 0)
        large, small, out = rng.random((gram_tile, gram_tile)), rng.random((tile, tile)), np.zeros((tile, tile))
        other, columns, positive = large.copy(), np.ones((gram_tile, 4)), np.eye(tile) * tile + small

        def vectors(_: slice, part: Block, own: np.ndarray) -> None:
            part.add_transposed_times(state, own * part.times(state))

        def finish() -> None:
            blas.cholesky(pivot := positive.copy())
            blas.solve_lower(pivot, small.copy(), transposed=True, on_right=True)

        with threadpool_limits(1):
            converting = cpu_seconds(lambda: none.add(block, weights))
            panel = Block.of(block.dense())
            return cls(
                gram=5 * height * gram_tile**2 / (cpu_seconds(lambda: some.add(block, weights)) - converting),
                prepared=block.values.nbytes / (converting + cpu_seconds(lambda: digest(block.values))),
                vectors=block.values.nbytes / cpu_seconds(lambda: vectors(slice(None), panel, weights)),
                added=large.nbytes / cpu_seconds(lambda: np.add(copy := 1.0 * large, other, out=copy)),
                product=2 * tile**3 / cpu_seconds(lambda: blas.add_product(out, small, positive.T)),
                triangular=4 / 3 * tile**3 / cpu_seconds(finish),
                solved=large.nbytes / cpu_seconds(lambda: blas.add_product(np.zeros(columns.shape), large, columns)),
                tasks=tasks,
            )


def _tasks_a_second(columns: int = 24) -> float:
    """Factor tiles so small that the time is the client's and the scheduler's, which share this process."""
    matrix, edges = np.eye(columns) + 1, list(range(columns + 1))
    with cluster() as client, Scratch() as scratch:
        scheduler = client.cluster.scheduler
        cholesky(lambda rows, across: matrix[rows, across].copy(), edges[:4], scratch)
        start, before = time.process_time(), scheduler.n_tasks
        cholesky(lambda rows, across: matrix[rows, across].copy(), edges, scratch, slots=500)
        return float((scheduler.n_tasks - before) / (time.process_time() - start))
