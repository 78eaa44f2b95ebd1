"""Run a stage's graph on the current Dask client, or in this process.

Parallelism comes from tasks alone: wherever several may run at once, BLAS has one thread.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from graphlib import TopologicalSorter
from typing import Any, cast
from uuid import uuid4

import dask.array as da
import dask.threaded
import distributed
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef
from threadpoolctl import ThreadpoolController

from fipsdask.errors import PlanError
from fipsdask.runtime import progress
from fipsdask.runtime.allocator import reuse_small_buffers
from fipsdask.runtime.resources import Resources, current_client


def task_name(stage: str) -> str:
    """Return a new name for a stage's tasks, which the dashboard shows up to the token."""
    return f"{stage.replace(' ', '-')}-{uuid4().int:040d}"


def on_top_of(collections: Sequence[Any], name: str, tasks: Mapping[Any, Any]) -> HighLevelGraph:
    """Return the graph of some Dask collections, with a layer of tasks that use their chunks."""
    return HighLevelGraph.from_collections(name, tasks, collections)


def run(stage: str, graph: Mapping[Any, Any], keys: Sequence[Any]) -> list[Any]:
    """Return the results of `keys`."""
    if not keys:
        return []
    progress.report(stage, 0, len(keys))
    client = current_client()
    if client is None:
        return _run_here(stage, graph, keys)
    with _stage(stage):
        futures = client.get(dict(graph), list(keys), sync=False)
        try:
            for done, future in enumerate(distributed.as_completed(futures, loop=client.loop), 1):
                if future.status != "finished":
                    future.result()
                progress.report(stage, done, len(keys))
            return list(client.gather(futures))
        except BaseException:
            client.cancel(futures)
            raise


def _run_here(stage: str, graph: Mapping[Any, Any], keys: Sequence[Any]) -> list[Any]:
    if len(graph) == 1 and isinstance(task := graph[keys[0]], Task):  # a scheduler would outlast a small problem
        result = task({})
        progress.report(stage, 1, 1)
        return [result]
    wanted, finished = set(keys), []

    def note(key: Any, *_: Any) -> None:
        if key in wanted:
            finished.append(key)
            progress.report(stage, len(finished), len(wanted))

    callbacks = [(None, None, None, note, None)]
    # The pool is closed before an error is raised, so that no task writes on after its caller has cleaned up.
    with _stage(stage), ThreadPoolExecutor(CPU_COUNT) as pool:
        return list(dask.threaded.get(graph, list(keys), pool=pool, callbacks=callbacks))


def run_in_order(stage: str, graph: Mapping[Any, Task]) -> list[Any]:
    """Return every task's result, always starting the first task in `graph` that can start.

    Dask hands a task to a worker as soon as it is ready, however busy that worker is, which idles a third of
    the cores in a factorization. Here a task is handed over only when a thread is free. Results must be small.
    """
    keys, results, running = list(graph), dict[Any, Any](), dict[Future[Any], Any]()
    rank, ready = {key: k for k, key in enumerate(keys)}, list[int]()
    sorter = TopologicalSorter({key: task.dependencies for key, task in graph.items()})
    sorter.prepare()
    client, slots = current_client(), Resources.current().slots
    if client is None and len(graph) == 1:
        return run(stage, graph, keys)
    progress.report(stage, 0, len(keys))
    with _stage(stage), ThreadPoolExecutor(slots) as pool:
        while sorter.is_active():
            ready = sorted([*ready, *(rank[key] for key in sorter.get_ready())])
            while ready and len(running) < slots:
                task = graph[keys[ready.pop(0)]]
                call = partial(task, {key: results[key] for key in task.dependencies})
                running[pool.submit(call if client is None else client.submit(call, key=task.key).result)] = task.key
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                key = running.pop(future)
                results[key] = future.result()
                sorter.done(key)
            progress.report(stage, len(results), len(keys))
    return [results[key] for key in keys]


@contextmanager
def _stage(stage: str) -> Iterator[None]:
    try:
        with distributed.span(stage) as span, one_blas_thread():
            progress.enter_span(span)
            yield
    except distributed.KilledWorker as error:
        raise PlanError(
            f"Workers died again and again in the stage '{stage}', most likely out of memory: {error}"
        ) from None


def one_blas_thread() -> AbstractContextManager[Any]:
    return cast(AbstractContextManager[Any], _blas().limit(limits=1))


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


def map_tasks(stage: str, function: Callable[..., Any], items: Iterable[Any], *common: Any) -> list[Any]:
    """Return function(item, *common) for each item, as one task each."""
    name = task_name(stage)
    graph = {(name, k): Task((name, k), _call, name, function, item, *common) for k, item in enumerate(items)}
    return run(stage, graph, list(graph))


def _call(stage: str, function: Callable[..., Any], *arguments: Any) -> Any:
    reuse_small_buffers(stage)
    return function(*arguments)


def map_chunks(stage: str, function: Callable[..., Any], arrays: Sequence[da.Array], *common: Any) -> list[np.ndarray]:
    """Return for each array the grid of function(chunk, *common). What the arrays share is computed once."""
    name, grids = task_name(stage), [np.empty(array.numblocks, object) for array in arrays]
    tasks: dict[Any, Task] = {
        (name, k, *place): Task((name, k, *place), function, TaskRef((array.name, *place)), *common)
        for k, array in enumerate(arrays)
        for place in np.ndindex(array.numblocks)
    }
    graph = da.optimize(on_top_of(arrays, name, tasks), list(tasks)) if arrays else {}
    for (_, k, *place), result in zip(tasks, run(stage, dict(graph), list(tasks)), strict=True):
        grids[k][tuple(place)] = result
    return grids
