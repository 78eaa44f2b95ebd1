"""Copy to the scratch folder those sources of H that cannot be streamed block by block."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fipsdask.linalg.arrays import spans
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.whitening import Whitened
from fipsdask.model.operators.lazy import Lazy, chunk_block
from fipsdask.model.operators.matrices import Array, BlockMatrix, Chunked, Matrix, leaves
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.graphs import map_chunks
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.scratch import Scratch, release_pages
from fipsdask.runtime.tally import counted

STAGE = "stage forward"


def band_limit(resources: Resources) -> float:
    """Return the largest band of a source that a task may load at once."""
    return resources.task_bytes / 4


def sources_to_stage(row_pass: RowPass, band_bytes: float) -> list[Matrix]:
    """Return the sources that would be read repeatedly, or in bands larger than `band_bytes`."""
    scattered = row_pass.rereads
    return [
        leaf
        for leaf in leaves(row_pass.matrix)
        if (isinstance(leaf, Chunked) and scattered)
        or (isinstance(leaf, Lazy) and (leaf.weight.band_bytes > band_bytes or leaf.is_entangled))
    ]


def staged(row_pass: RowPass, band_bytes: float, scratch: Scratch) -> RowPass:
    """Return a pass that streams, having read once each source that does not. Any rows of a copy are cheap."""
    copies = {id(leaf): _copy(leaf, scratch) for leaf in sources_to_stage(row_pass, band_bytes)}
    if not copies:
        return row_pass
    return replace(row_pass, matrix=row_pass.matrix.map_leaves(lambda leaf: copies.get(id(leaf), leaf)))


def copied(matrix: Matrix, scratch: Scratch) -> Matrix:
    """Return a matrix of which any rows are cheap, having read once each source that loads in bands."""
    return matrix.map_leaves(lambda leaf: _copy(leaf, scratch) if isinstance(leaf, Chunked) else leaf)


def _copy(source: Matrix, scratch: Scratch) -> Matrix:
    if not isinstance(source, Lazy):
        assert source.bands is not None
        return BlockMatrix([[cell] for cell in scratch.map(STAGE, _copy_rows, spans(source.bands), source, scratch)])
    return BlockMatrix(map_chunks(STAGE, _copy_chunk, [source.array], scratch)[0].tolist())


def _copy_rows(rows: slice, source: Matrix, scratch: Scratch) -> Array:
    return _in_scratch(source.read(rows, {}), scratch)


def _copy_chunk(chunk: Any, scratch: Scratch) -> Array:
    return _in_scratch(chunk_block(chunk), scratch)


def _in_scratch(block: Block, scratch: Scratch) -> Array:
    block = block.compact()
    if not block.is_sparse:
        block = replace(block, values=np.ascontiguousarray(block.values))
    return Array.of(block, lambda block: scratch.put(block, inline_bytes=0))


def stream(row_pass: RowPass, which: slice | None = None) -> Iterator[tuple[slice, Block]]:
    """Yield blocks as `RowPass.blocks` does, without letting earlier pages pile up, and count their rows."""
    for item in counted(row_pass.blocks(which), lambda item: item[0].stop - item[0].start):
        yield item
        release_pages()


def stream_whitened(row_pass: RowPass, which: slice | None = None) -> Iterator[Whitened]:
    """Yield the rows of some blocks, or all, with their errors made independent."""
    for rows, block in stream(row_pass, which):
        yield from row_pass.whiten(rows, block)
