"""Dask and Zarr arrays as matrices."""

from collections import Counter
from functools import cached_property
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.optimization import cull
from dask.task_spec import DataNode, GraphNode
from distributed import futures_of

from fipsdask.linalg.arrays import Ints, offsets
from fipsdask.linalg.blocks import Block, stack_columns
from fipsdask.model.operators.matrices import Chunked, MatrixSize
from fipsdask.model.operators.watching import changed, watched_source


class Lazy(Chunked):
    """A Dask array. A task that needs a band computes it itself, so no chunk travels between workers."""

    def __init__(self, array: da.Array) -> None:
        self.array = array
        self._sketches: dict[int, np.ndarray] = {}

    @property
    def shape(self) -> tuple[int, int]:
        return self.array.shape

    @cached_property
    def bands(self) -> Ints:
        return offsets(self.array.chunks[0])

    @cached_property
    def weight(self) -> MatrixSize:
        band_bytes = max(self.array.chunks[0]) * self.shape[1] * self.array.dtype.itemsize
        return MatrixSize(self.array.size, self.array.nbytes, band_bytes)

    def load_band(self, band: int) -> Block:
        keys = self._keys(band)
        if self._is_persisted:
            chunks = dask.compute(*self.array.blocks[band].to_delayed().ravel())
        else:
            chunks = dask.get(cull(self._graph, keys)[0], keys)
        block = stack_columns([chunk_block(chunk) for chunk in chunks])
        self._compare(band, block)
        return block

    def _compare(self, band: int, block: Block) -> None:
        """Refuse a band that differs from its first reading. A graph may round otherwise, so no checksum serves."""
        probe = np.sin(np.arange(1, block.values.shape[1] + 1)).astype(block.values.dtype)
        with np.errstate(invalid="ignore", over="ignore"):  # rows that are left out may hold anything
            sketch = np.nan_to_num(block.values @ probe, posinf=0, neginf=0)
        first = self._sketches.setdefault(band, sketch)
        if (abs(sketch - first) > np.sqrt(np.finfo(sketch.dtype).eps) * abs(first).max(initial=0)).any():
            raise changed(f"The source of the array of shape {self.shape}")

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
        return {"array": self.array, "_sketches": dict(self._sketches)}


def with_watched_sources(array: da.Array) -> da.Array:
    """Return a Dask array that watches the Zarr arrays which `from_zarr` or `from_array` put in its graph."""
    graph, layers = array.dask, {}
    for name in (name for name in graph.layers if str(name).startswith("original-")):
        source = graph.layers[name].get(name)
        source = source.value if isinstance(source, DataNode) else source
        if (watched := watched_source(source)) is not source:
            layers[name] = MaterializedLayer({name: DataNode(name, watched)})
    if not layers:
        return array
    graph = HighLevelGraph({**graph.layers, **layers}, graph.dependencies)
    return da.Array(graph, array.name, array.chunks, meta=array)


def chunk_block(chunk: Any) -> Block:
    """Return a computed chunk as a block. Masked cells become NaN, so that they are reported."""
    if isinstance(chunk, np.ma.MaskedArray):
        chunk = np.ma.filled(chunk.astype(np.float64), np.nan)
    return Block.of(chunk.tocsr() if hasattr(chunk, "tocsr") else chunk)


def _is_data(node: Any) -> bool:
    return isinstance(node, DataNode) or not (isinstance(node, GraphNode) or dask.istask(node))
