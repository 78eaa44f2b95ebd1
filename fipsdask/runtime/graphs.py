"""Run a stage's graph on the current Dask client, or in this process.

Parallelism comes from tasks alone: wherever several may run at once, BLAS has one thread.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any
from uuid import uuid4

import dask.local
import dask.threaded
import distributed
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT
from dask.task_spec import Task
from threadpoolctl import ThreadpoolController

from fipsdask.errors import PlanError
from fipsdask.runtime import progress
from fipsdask.runtime.resources import current_client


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
    with distributed.span(stage), _blas().limit(limits=1):
        futures = client.get(dict(graph), list(keys), sync=False)
        try:
            for done, future in enumerate(distributed.as_completed(futures, loop=client.loop), 1):
                if future.status != "finished":
                    future.result()
                progress.report(stage, done, len(keys))
            return list(client.gather(futures))
        except distributed.KilledWorker as error:
            raise PlanError(
                f"Workers died again and again in the stage '{stage}', most likely out of memory: {error}"
            ) from None
        except BaseException:
            client.cancel(futures)
            raise


def _run_here(stage: str, graph: Mapping[Any, Any], keys: Sequence[Any]) -> list[Any]:
    wanted, finished = set(keys), []

    def note(key: Any, *_: Any) -> None:
        if key in wanted:
            finished.append(key)
            progress.report(stage, len(finished), len(wanted))

    callbacks = [(None, None, None, note, None)]
    if len(graph) == 1:
        return list(dask.local.get_sync(graph, list(keys), callbacks=callbacks))
    # The pool is closed before an error is raised, so that no task writes on after its caller has cleaned up.
    with _blas().limit(limits=1), ThreadPoolExecutor(CPU_COUNT) as pool:
        return list(dask.threaded.get(graph, list(keys), pool=pool, callbacks=callbacks))


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


def map_tasks(stage: str, function: Callable[..., Any], items: Iterable[Any], *common: Any) -> list[Any]:
    """Return function(item, *common) for each item, as one task each."""
    name = task_name(stage)
    graph = {(name, k): Task((name, k), function, item, *common) for k, item in enumerate(items)}
    return run(stage, graph, list(graph))
