"""Compute lazy arrays together and keep them on disk, so that what they share is computed only once."""

from typing import Any

import dask.array as da
import numpy as np
from dask.base import unpack_collections
from dask.task_spec import Task

from fipsdask.linalg.arrays import fetch
from fipsdask.runtime.graphs import map_chunks, on_top_of, task_name
from fipsdask.runtime.scratch import Scratch


def persisted(nested: list[Any], scratch: Scratch) -> Any:
    """Return lists and dicts of arrays as they were given, each now reading its chunks from the scratch folder."""
    arrays, repack = unpack_collections(*nested)
    return repack(list(map(_reading, arrays, map_chunks("draws", scratch.put, arrays, 0), strict=False)))


def _reading(array: da.Array, chunks: np.ndarray) -> da.Array:
    name = task_name("fetch")
    reads = {(name, *place): Task((name, *place), _read, chunk) for place, chunk in np.ndenumerate(chunks)}
    # No task of the original is needed any more, but its layers tell `summarize` where scratch files go.
    return da.Array(on_top_of([array], name, reads), name, array.chunks, meta=array)


def _read(held: Any) -> np.ndarray:
    return np.array(fetch(held))  # a copy outlives the scratch folder
