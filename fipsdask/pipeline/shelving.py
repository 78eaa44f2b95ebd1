"""Compute lazy arrays together and keep them on disk, so that what they share is computed only once."""

from typing import Any

import dask.array as da
import numpy as np
from dask.base import unpack_collections
from dask.task_spec import Task, TaskRef

from fipsdask.linalg.arrays import fetch
from fipsdask.runtime.graphs import on_top_of, run, task_name
from fipsdask.runtime.shelf import Shelf


def shelved(nested: list[Any], shelf: Shelf) -> Any:
    """Return lists and dicts of arrays as they were given, with each array reading its chunks from the shelf."""
    arrays, repack = unpack_collections(*nested)
    name = task_name("draws")
    tasks = {
        (name, k, *place): Task((name, k, *place), shelf.put, TaskRef((array.name, *place)), 0)
        for k, array in enumerate(arrays)
        for place in np.ndindex(array.numblocks)
    }
    graph = da.optimize(on_top_of(arrays, name, tasks), list(tasks)) if arrays else {}
    held = dict(zip(tasks, run("draws", dict(graph), list(tasks)), strict=True))

    def stored(k: int, array: da.Array) -> da.Array:
        own = task_name("fetch")
        reads = {
            (own, *place): Task((own, *place), _read, held[name, k, *place]) for place in np.ndindex(array.numblocks)
        }
        # No task of the original is needed any more, but its layers tell `summarize` where scratch files go.
        return da.Array(on_top_of([array], own, reads), own, array.chunks, meta=array._meta)

    return repack([stored(k, array) for k, array in enumerate(arrays)])


def _read(held: Any) -> np.ndarray:
    return np.array(fetch(held))  # a copy outlives the shelf
