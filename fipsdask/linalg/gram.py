"""Accumulate tiles of HᵀR⁻¹H in float64, doing no work where H is empty."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from fipsdask.linalg import blas
from fipsdask.linalg.arrays import Buffers, Floats, Ints, Sparse, as_indices, cut, inverse_order
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.locality import similar_rows
from fipsdask.linalg.tiles import Tile

PANEL_BYTES, CACHE_BYTES = 2**25, 2**23
PANEL_ROWS = 256  # the fewest for which syrk runs near its peak
ROW_OVERHEAD = 4  # the memory that grouping takes for a row, in entries
FEW_ENTRIES = 12  # rows with fewer are not worth grouping
# What else costs, in units of one syrk flop.
SPARSE_PRODUCT_COST = 120
SCATTER_COST = 130
PACK_COST = 40

Visit = Callable[[slice, Block, Floats], None]
"""Called with each run of the rows that are added, as a block and its weights, while that is in the cache."""


class Gram:
    """A running sum of AᵀA over blocks of rows A, for some lower-triangle tiles.

    Sparse rows wait until `batch_entries` have gathered, since more rows group into narrower panels.
    """

    def __init__(
        self, edges: Sequence[int], wanted: Iterable[Tile], batch_entries: int, buffer: Buffers | None = None
    ) -> None:
        self._edges = np.asarray(edges)
        self._wanted = sorted(wanted)
        self._batch_entries = batch_entries
        self._tiles: dict[Tile, Floats] = {}
        self._waiting: list[tuple[Sparse, Floats]] = []
        self._buffer = buffer or Buffers()

    def add(self, block: Block, weights: Floats, visit: Visit = lambda *_: None) -> None:
        """Add the rows diag(weights) @ block."""
        if block.is_sparse:
            self._waiting.append((block.values, weights))
            if sum(rows.nnz + ROW_OVERHEAD * rows.shape[0] for rows, _ in self._waiting) >= self._batch_entries:
                self._add_waiting()
        if block.is_sparse or not block.entries:
            visit(slice(0, block.height), block, weights)
            return
        # A product that must be scattered into its tiles is worth a taller panel than the cache holds.
        columns, size = as_indices(block.columns), CACHE_BYTES if isinstance(block.columns, slice) else PANEL_BYTES
        for rows in cut(block.height, _panel_rows(len(columns), size)):
            panel = self._buffer("panel", block.values[rows].shape)
            panel[:] = block.values[rows]
            panel *= weights[rows, None]
            visit(rows, replace(block, values=panel), np.ones(len(panel)))
            self._add_panel(panel, columns)

    def finish(self) -> dict[Tile, Floats]:
        """Return the tiles that any row touched."""
        self._add_waiting()
        for (i, j), tile in self._tiles.items():
            if i == j:
                blas.mirror(tile.T)
        return self._tiles

    def _add_waiting(self) -> None:
        if not self._waiting:
            return
        rows = sparse.vstack([rows for rows, _ in self._waiting], format="csr")
        weights = np.concatenate([weights for _, weights in self._waiting])
        self._waiting = []
        pairs = np.diff(rows.indptr).astype(np.float64) ** 2
        scattered = []
        if rows.nnz < FEW_ENTRIES * len(weights):
            self._add_scattered(sparse.diags_array(weights) @ rows)
            return
        for group in similar_rows(rows):
            part = rows[group]
            indices = self._buffer("indices", (part.nnz,), np.intp)  # NumPy would convert them for each use
            indices[:] = part.indices
            seen = np.zeros(rows.shape[1], bool)
            seen[indices] = True
            columns = np.flatnonzero(seen)
            width = len(columns)
            packed_cost = len(group) * width * (width + PACK_COST) + SCATTER_COST * width**2 / 2
            if packed_cost < SPARSE_PRODUCT_COST * pairs[group].sum():
                inverse_order(columns, len(seen)).astype(part.indices.dtype).take(
                    indices, out=part.indices, mode="clip"
                )
                self._add_packed(part, weights[group], columns)
            else:
                scattered.append(group)
        if scattered:
            group = np.sort(np.concatenate(scattered))
            for some in cut(len(group), max(1, len(group) * (self._batch_entries // 4) // rows.nnz)):
                self._add_scattered(sparse.diags_array(weights[group[some]]) @ rows[group[some]])

    def _add_packed(self, rows: Sparse, weights: Floats, columns: Ints) -> None:
        """Add rows whose indices count along `columns`."""
        for some in cut(len(weights), _panel_rows(len(columns))):
            starts = rows.indptr[some.start : some.stop + 1]
            entries = slice(starts[0], starts[-1])
            data = self._buffer("data", (starts[-1] - starts[0],))
            data[:] = rows.data[entries]
            panel = self._buffer("panel", (len(starts) - 1, len(columns)))
            narrow = (data, rows.indices[entries], starts - starts[0])
            sparse.csr_array(narrow, panel.shape).toarray(out=panel)
            panel *= weights[some, None]
            self._add_panel(panel, columns)

    def _add_scattered(self, rows: Sparse) -> None:
        by_column = rows.tocsc()
        strips = {k: by_column[:, self._edges[k] : self._edges[k + 1]] for k in np.unique(self._wanted)}
        by_row = {k: strip.tocsr() for k, strip in strips.items()}
        for i, j in self._wanted:
            product = (strips[i].T @ by_row[j]).tocoo()
            if product.nnz:
                np.add.at(self._tile(i, j).ravel(), product.row * product.shape[1] + product.col, product.data)

    def _add_panel(self, panel: Floats, columns: Ints) -> None:
        """Add the product of a dense panel whose columns stand for the ascending `columns`."""
        cuts = np.searchsorted(columns, self._edges).tolist()
        parts = {
            k: (panel[:, cuts[k] : cuts[k + 1]], columns[cuts[k] : cuts[k + 1]] - self._edges[k])
            for k in np.flatnonzero(np.diff(cuts)).tolist()
        }
        for i, j in self._wanted:
            if i not in parts or j not in parts:
                continue
            (a, down), (b, across), tile = parts[i], parts[j], self._tile(i, j)
            in_place = down[-1] - down[0] < len(down) and across[-1] - across[0] < len(across)
            if in_place:
                out = tile[down[0] : down[-1] + 1, across[0] : across[-1] + 1]
            else:
                out = self._buffer("product", (len(down), len(across)))
            # On a diagonal tile whatever lands below the diagonal is overwritten in `finish`.
            if i == j:
                blas.add_gram(out, a, keep=float(in_place), upper=True)
            else:
                blas.add_product(out, a.T, b, keep=float(in_place))
            if not in_place:
                flat = self._buffer("places", out.shape, np.intp)
                np.add(down[:, None] * tile.shape[1], across, out=flat)
                np.add.at(tile.ravel(), flat.ravel(), out.ravel())

    def _tile(self, i: int, j: int) -> Floats:
        if (i, j) not in self._tiles:
            self._tiles[i, j] = np.zeros(np.diff(self._edges)[[i, j]])
        return self._tiles[i, j]


def _panel_rows(width: int, size: int = PANEL_BYTES) -> int:
    return PANEL_ROWS * min(max(size // (8 * width * PANEL_ROWS), 1), 16)
