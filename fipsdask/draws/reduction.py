"""The last stage: turn chunks of draws into slabs of elements, and reduce each slab along its draws.

The turn goes through the scratch folder. Each chunk is written once, and each slab's task maps only its own rows of
every chunk, so memory does not grow with the number of draws or of elements.
"""

from collections.abc import Callable, Sequence
from math import prod

import dask.array as da
import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, cut, fetch, offsets, spans
from fipsdask.runtime.graphs import map_chunks
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.scratch import INLINE_BYTES, Scratch

SLAB_BYTES = 2**24
MOST_SLABS = 256  # each opens every chunk, so beyond this count slabs grow instead
INLINE_TOTAL_BYTES = 2**22

Slab = tuple[slice, list[ValueOrRef[Floats]], Ints]
"""Some rows of a run of element x draw chunks, and the boundaries of the chunks' draws."""

Reducer = Callable[[Floats], Floats]
"""Takes an element x draw array, which it may overwrite, and returns an element x statistic array."""


def reduce_draws(arrays: Sequence[da.Array], reducer: Reducer, within: Scratch | None = None) -> list[Floats]:
    """Reduce arrays along their first axis, computing what they share once. The statistics become a last axis."""
    inline = INLINE_BYTES if sum(array.size for array in arrays) * 8 <= INLINE_TOTAL_BYTES else 0
    resources = Resources.current()
    with Scratch(within) as scratch:
        chunks = map_chunks("simulate", _turn, arrays, scratch, inline)
        slabs: list[Slab] = []
        columns = []
        for k, array in enumerate(arrays):
            slab_bytes = min(max(SLAB_BYTES, 8 * array.size / MOST_SLABS), resources.task_bytes / 8)
            for place in np.ndindex(array.numblocks[1:]):
                where = tuple(spans(offsets(sizes))[i] for sizes, i in zip(array.chunks[1:], place, strict=True))
                size = prod(part.stop - part.start for part in where)
                own = list(chunks[k][:, *place])
                rows = cut(size, min(int(slab_bytes / 8 / array.shape[0]), -(-size // 2)))
                columns.append((k, where, slice(len(slabs), len(slabs) + len(rows))))
                slabs += [(some, own, offsets(array.chunks[0])) for some in rows]
        reduced = scratch.map("summarize", _reduce_slab, slabs, reducer)
    width = reducer(np.zeros((0, arrays[0].shape[0]))).shape[1]
    results = [np.empty((*array.shape[1:], width)) for array in arrays]
    for k, where, parts in columns:
        if reduced[parts]:
            results[k][where] = np.concatenate(reduced[parts]).reshape(results[k][where].shape)
    return results


def _turn(chunk: np.ndarray, scratch: Scratch, inline: int) -> ValueOrRef[Floats]:
    return scratch.put(np.ascontiguousarray(chunk.reshape(len(chunk), -1).T, np.float64), inline)


def _reduce_slab(slab: Slab, reducer: Reducer) -> Floats:
    rows, chunks, edges = slab
    gathered = np.empty((rows.stop - rows.start, edges[-1]))
    for chunk, draws in zip(chunks, spans(edges), strict=True):
        gathered[:, draws] = fetch(chunk)[rows]
    return reducer(gathered)
