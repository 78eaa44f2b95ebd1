"""Copy to the shelf those sources of H that cannot be streamed block by block."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fipsdask.linalg.arrays import spans
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.whitening import Whitened
from fipsdask.model.lazy import Lazy, chunk_block
from fipsdask.model.matrices import Array, Chunked, Grid, Matrix, leaves
from fipsdask.model.sweep import Sweep
from fipsdask.runtime.graphs import map_chunks
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.shelf import Shelf, release_pages
from fipsdask.runtime.tally import counted

STAGE = "stage forward"


def band_limit(resources: Resources) -> float:
    """Return the largest band of a source that a task may load at once."""
    return resources.task_bytes / 4


def sources_to_stage(sweep: Sweep, band_bytes: float) -> list[Matrix]:
    """Return the sources that would be read repeatedly, or in bands larger than `band_bytes`."""
    scattered = sweep.rereads
    return [
        leaf
        for leaf in leaves(sweep.matrix)
        if (isinstance(leaf, Chunked) and scattered)
        or (isinstance(leaf, Lazy) and (leaf.weight.band_bytes > band_bytes or leaf.is_entangled))
    ]


def staged(sweep: Sweep, band_bytes: float, shelf: Shelf) -> Sweep:
    """Return a sweep that streams, having read once each source that does not. Any rows of a copy are cheap."""
    copies = {id(leaf): _copy(leaf, shelf) for leaf in sources_to_stage(sweep, band_bytes)}
    if not copies:
        return sweep
    return replace(sweep, matrix=sweep.matrix.map_leaves(lambda leaf: copies.get(id(leaf), leaf)))


def _copy(source: Matrix, shelf: Shelf) -> Matrix:
    if not isinstance(source, Lazy):
        assert source.bands is not None
        return Grid([[cell] for cell in shelf.map(STAGE, _copy_rows, spans(source.bands), source, shelf)])
    return Grid(map_chunks(STAGE, _copy_chunk, [source.array], shelf)[0].tolist())


def _copy_rows(rows: slice, source: Matrix, shelf: Shelf) -> Array:
    return _shelved(source.read(rows, {}), shelf)


def _copy_chunk(chunk: Any, shelf: Shelf) -> Array:
    return _shelved(chunk_block(chunk), shelf)


def _shelved(block: Block, shelf: Shelf) -> Array:
    block = block.compact()
    if not block.is_sparse:
        block = replace(block, values=np.ascontiguousarray(block.values))
    return Array.of(block, lambda block: shelf.put(block, inline_bytes=0))


def stream(sweep: Sweep, which: slice | None = None) -> Iterator[tuple[slice, Block]]:
    """Yield blocks as `Sweep.blocks` does, without letting the pages of those before pile up, and count their rows."""
    for item in counted(sweep.blocks(which), lambda item: item[0].stop - item[0].start):
        yield item
        release_pages()


def stream_whitened(sweep: Sweep, which: slice | None = None) -> Iterator[Whitened]:
    """Yield the rows of some blocks, or all, with their errors made independent."""
    for rows, block in stream(sweep, which):
        yield from sweep.whiten(rows, block)
