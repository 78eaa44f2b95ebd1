"""Dask and Zarr arrays as matrices."""

from collections import Counter
from functools import cached_property
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.optimization import cull
from dask.task_spec import DataNode, GraphNode
from distributed import futures_of

from fipsdask.linalg.arrays import Ints, offsets
from fipsdask.linalg.blocks import Block, stack_columns
from fipsdask.model.matrices import Chunked, Weight


class Lazy(Chunked):
    """A Dask array. A task that needs a band computes it itself, so no chunk travels between workers."""

    def __init__(self, array: da.Array) -> None:
        self.array = array

    @property
    def shape(self) -> tuple[int, int]:
        return self.array.shape

    @cached_property
    def bands(self) -> Ints:
        return offsets(self.array.chunks[0])

    @cached_property
    def weight(self) -> Weight:
        band_bytes = max(self.array.chunks[0]) * self.shape[1] * self.array.dtype.itemsize
        return Weight(self.array.size, self.array.nbytes, band_bytes)

    def load_band(self, band: int) -> Block:
        keys = self._keys(band)
        if self._is_persisted:
            chunks = dask.compute(*self.array.blocks[band].to_delayed().ravel())
        else:
            chunks = dask.get(cull(self._graph, keys)[0], keys)
        return stack_columns([chunk_block(chunk) for chunk in chunks])

    @cached_property
    def is_entangled(self) -> bool:
        """Whether computing the bands one by one would need the cluster's data, or repeat much work."""
        if self._is_persisted:
            return True
        uses = Counter(key for band in range(len(self.bands) - 1) for key in cull(self._graph, self._keys(band))[0])
        return any(count > 1 and not _is_data(self._graph[key]) for key, count in uses.items())

    @cached_property
    def _is_persisted(self) -> bool:
        return bool(futures_of(self.array))

    @cached_property
    def _graph(self) -> dict[Any, Any]:
        return dict(self.array.dask)

    def _keys(self, band: int) -> list[Any]:
        return [(self.array.name, band, j) for j in range(self.array.numblocks[1])]

    def __getstate__(self) -> dict[str, Any]:
        return {"array": self.array}


def chunk_block(chunk: Any) -> Block:
    """Return a computed chunk as a block. Masked cells become NaN, so that they are reported."""
    if isinstance(chunk, np.ma.MaskedArray):
        chunk = np.ma.filled(chunk.astype(np.float64), np.nan)
    return Block.of(chunk.tocsr() if hasattr(chunk, "tocsr") else chunk)


def _is_data(node: Any) -> bool:
    return isinstance(node, DataNode) or not (isinstance(node, GraphNode) or dask.istask(node))
