"""Symmetric and triangular matrices as lower-triangle tiles, applied to a panel one tile at a time."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fipsdask.linalg import blas
from fipsdask.linalg.arrays import Floats, ValueOrRef, fetch, spans

type Tile = tuple[int, int]
type TileSource = Callable[[slice, slice], Floats | None]
"""Returns a new array with some rows and columns of a symmetric matrix, or None if they are zero.

Entries above the diagonal are never used.
"""


def lower_triangle(count: int) -> list[Tile]:
    """Return the tiles on and below the diagonal, row by row."""
    return [(i, j) for i in range(count) for j in range(i + 1)]


def tile_work(tile: Tile) -> int:
    """Return the work of a tile of a symmetric product, of which one on the diagonal takes half."""
    return 1 if tile[0] == tile[1] else 2


@dataclass(frozen=True)
class _Tiled:
    edges: Sequence[int]
    tiles: Mapping[Tile, ValueOrRef[Floats]]  # those absent are zero

    @property
    def size(self) -> int:
        return self.edges[-1]


class Symmetric(_Tiled):
    """A symmetric matrix. Its diagonal tiles are held whole."""

    def tile(self, i: int, j: int) -> Floats | None:
        """Return a tile from either triangle, not to be written to."""
        held = self.tiles.get((max(i, j), min(i, j)))
        if held is None:
            return None
        return fetch(held) if i >= j else fetch(held).T

    def columns(self, columns: slice) -> Floats:
        """Return some columns that lie within one column of tiles."""
        out = np.zeros((self.size, columns.stop - columns.start))
        for rows in spans(self.edges):
            if (part := self.block(rows, columns)) is not None:
                out[rows] = part
        return out

    def block(self, rows: slice, columns: slice) -> Floats | None:
        """Return some rows and columns that lie within one tile, not to be written to, or None for zeros."""
        i, j = (bisect_right(self.edges, part.start) - 1 for part in (rows, columns))
        if (tile := self.tile(i, j)) is None:
            return None
        top, left = self.edges[i], self.edges[j]
        part = tile[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
        return part if part[0].any() or part.any() else None

    def times(self, panel: Floats) -> Floats:
        out, parts = np.zeros(panel.shape), spans(self.edges)
        for (i, j), held in self.tiles.items():
            tile = fetch(held)
            blas.add_product(out[parts[i]], tile, panel[parts[j]])
            if i != j:
                blas.add_product(out[parts[j]], tile.T, panel[parts[i]])
        return out


@dataclass(frozen=True)
class Strips:
    """A symmetric matrix as strips of columns, each from the diagonal down."""

    edges: Sequence[int]
    strips: Sequence[ValueOrRef[Floats]]

    def block(self, rows: slice, columns: slice) -> Floats:
        """Return a new array with any rows and columns. Entries above the diagonal may be zero."""
        out = np.zeros((rows.stop - rows.start, columns.stop - columns.start))
        for k in range(bisect_right(self.edges, columns.start) - 1, bisect_left(self.edges, columns.stop)):
            start = self.edges[k]
            left, right = max(start, columns.start), min(self.edges[k + 1], columns.stop)
            top = max(start, rows.start)
            part = fetch(self.strips[k])[top - start : rows.stop - start, left - start : right - start]
            out[top - rows.start :, left - columns.start : right - columns.start] = part
        return out


class Lower(_Tiled):
    """A lower-triangular matrix C with every diagonal tile present."""

    def times(self, panel: Floats, transposed: bool = False) -> Floats:
        """Return C @ panel, or Cᵀ @ panel."""
        out, parts = np.array(panel, np.float64, order="C"), spans(self.edges)
        for i, rows in enumerate(parts):
            blas.multiply_lower(fetch(self.tiles[i, i]), out[rows], transposed)
            for j, tile in self._beside(i, transposed):
                blas.add_product(out[rows], tile, panel[parts[j]])
        return out

    def solve(self, panel: Floats, transposed: bool = False, overwrite: bool = False) -> Floats:
        """Return C⁻¹ @ panel, or C⁻ᵀ @ panel. Leading zeros of the panel cost nothing."""
        out = np.array(panel, np.float64, order="C", copy=None if overwrite else True)
        parts, solved = spans(self.edges), set[int]()
        for i in reversed(range(len(parts))) if transposed else range(len(parts)):
            if not solved and not out[parts[i]].any():
                continue
            for j, tile in self._beside(i, transposed, solved):
                blas.add_product(out[parts[i]], tile, out[parts[j]], -1.0)
            blas.solve_lower(fetch(self.tiles[i, i]), out[parts[i]], transposed)
            solved.add(i)
        return out

    def solve_both(self, panel: Floats) -> Floats:
        """Return (CCᵀ)⁻¹ @ panel."""
        return self.solve(self.solve(panel), transposed=True, overwrite=True)

    def log_det(self) -> float:
        """Return log det CCᵀ."""
        pivots = (np.diagonal(fetch(self.tiles[i, i])) for i in range(len(self.edges) - 1))
        return 2.0 * sum(float(np.log(pivot).sum()) for pivot in pivots)

    def _beside(self, i: int, transposed: bool, among: set[int] | None = None) -> Iterator[tuple[int, Floats]]:
        """Yield the off-diagonal tiles in row i of C or of Cᵀ, each with its column."""
        for j in range(i + 1, len(self.edges) - 1) if transposed else range(i):
            held = self.tiles.get((j, i) if transposed else (i, j))
            if held is not None and (among is None or j in among):
                yield j, fetch(held).T if transposed else fetch(held)


def solve_checked(factor: Lower, vector: Floats, source: TileSource) -> tuple[Floats, float, float]:
    """Return M⁻¹ vector, log det M and the growth of rounding errors, where M = CCᵀ comes from `source`.

    The growth is the norm of the inverse of M scaled to a unit diagonal, estimated from a few random probes.
    """
    if not factor.size:
        return vector, 0.0, 1.0
    diagonal = [np.diagonal(np.asarray(source(part, part))).copy() for part in spans(factor.edges)]
    scale = np.sqrt(np.concatenate(diagonal))[:, None]
    probes = scale * np.random.default_rng(0).standard_normal((factor.size, 3))
    half = factor.solve(np.column_stack([vector, probes]), overwrite=True)
    whole = factor.solve(half, transposed=True)
    return (
        whole[:, 0].copy(),
        factor.log_det(),
        float(((scale * whole[:, 1:]) ** 2).sum() / (half[:, 1:] ** 2).sum()),
    )
