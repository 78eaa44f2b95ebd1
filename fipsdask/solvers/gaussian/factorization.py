"""The tiled Cholesky factorization, and the roots of covariances that it gives."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from dask.task_spec import List, Task, TaskRef
from scipy import sparse

from fipsdask.errors import NotPositiveError, PlanError, SolveError
from fipsdask.linalg import blas
from fipsdask.linalg.arrays import EPSILON, Floats, Ints, ValueOrRef, even_edges, fetch, spans
from fipsdask.linalg.covariances.gridded import GridKernel
from fipsdask.linalg.covariances.roots import DenseRoot, Root, TiledRoot, dense_root, premultiply, roundoff
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.linalg.tiles import Lower, TileSource, lower_triangle
from fipsdask.runtime.graphs import run_in_order, task_name
from fipsdask.runtime.places import free_bytes
from fipsdask.runtime.resources import in_bytes
from fipsdask.runtime.scratch import Scratch, release_pages
from fipsdask.store.checkpoints import NO_CHECKPOINTS, Checkpoints

DENSE_ROOT_SIZE = 1200  # up to here the client takes a root itself
ROOT_TILE = 1024  # fixed, so that a prior's root, and with it every draw, is the same on any cluster
LAST_COLUMNS = 3  # whose products the task that finishes a tile subtracts itself, if another has gone ahead

Done = ValueOrRef[Floats] | None
Pairs = list[list[Done]]  # for each column to the left of a tile: the tiles in its row, and in its pivot's


def looks_ahead(slots: int, columns: float) -> bool:
    """Whether threads would wait so long for each column of tiles that it pays to write most tiles twice."""
    return columns > 2 * LAST_COLUMNS and slots > max(4, columns / 4)


def cholesky_graph(
    source: ValueOrRef[TileSource],
    edges: list[int],
    scratch: Scratch,
    stage: str,
    kept: Checkpoints = NO_CHECKPOINTS,
    ahead: Scratch | None = None,
) -> dict[tuple, Task]:
    """Return a left-looking factorization: one task finishes each tile, from the tiles to its left.

    Given a folder `ahead`, an earlier task subtracts all but the last few of those, while the columns between are
    still being factored. The arithmetic is the same, and in the same order.
    """
    name, early_name, parts, graph = task_name(stage), task_name(f"{stage} ahead"), spans(edges), {}
    # Column by column, but with each diagonal tile as early as it can be, since a whole column waits for it.
    for i, j in sorted(lower_triangle(len(parts)), key=lambda t: (t[1] - (t[0] == t[1]), t[0], t[1])):
        pairs = [List(TaskRef((name, i, k)), TaskRef((name, j, k))) for k in range(j)]
        place, started = (source, parts[i], parts[j]), None
        if ahead is not None and j > LAST_COLUMNS:
            key = (early_name, i, j)
            graph[key], started = Task(key, _start, kept, ahead, *place, List(*pairs[:-LAST_COLUMNS])), TaskRef(key)
        pivot = None if i == j else TaskRef((name, j, j))
        graph[name, i, j] = Task((name, i, j), _finish, kept, scratch, *place, List(*pairs), started, pivot)
    return graph


def cholesky(
    source: TileSource,
    edges: list[int],
    scratch: Scratch,
    stage: str = "cholesky",
    kept: Checkpoints = NO_CHECKPOINTS,
    slots: int = 1,
) -> Lower:
    """Return C with CCᵀ = source, which does not depend on the `slots`. Zero tiles that stay zero cost nothing."""
    with Scratch(scratch) as passing:
        ahead = passing if looks_ahead(slots, len(edges) - 1) else None
        graph = cholesky_graph(passing.share(source), edges, scratch, stage, kept, ahead)
        results = run_in_order(stage, graph)
    tiles = {key[1:]: tile for key, tile in zip(graph, results, strict=True) if graph[key].func is _finish}
    for tile in tiles.values():
        if isinstance(tile, NotPositiveError):
            raise tile
    return Lower(edges, {place: tile for place, tile in tiles.items() if tile is not None})


def _start(
    kept: Checkpoints, scratch: Scratch, source: ValueOrRef[TileSource], rows: slice, columns: slice, pairs: Pairs
) -> Done:
    """Return a tile less its first products, or None if there is nothing to gain by that."""
    if _failure(pairs) or kept.get(_name(rows, columns), lambda: None) is not None:
        return None
    tile = _less_products(fetch(source)(rows, columns), rows, columns, pairs)
    return None if tile is None else scratch.put(tile)


def _finish(
    kept: Checkpoints, scratch: Scratch, source: ValueOrRef[TileSource], rows: slice, columns: slice, *earlier: Any
) -> Done | NotPositiveError:
    tile = kept.get(_name(rows, columns), lambda: _factor_tile(source, rows, columns, *earlier))
    return scratch.put(tile) if isinstance(tile, np.ndarray) else tile


def _name(rows: slice, columns: slice) -> str:
    return f"{rows.start}-{columns.start}"


def _failure(groups: Iterable[Iterable[object]]) -> NotPositiveError | None:
    failures = [tile for group in groups for tile in group if isinstance(tile, NotPositiveError)]
    return failures[0] if failures else None


def _less_products(tile: Floats | None, rows: slice, columns: slice, pairs: Pairs) -> Floats | None:
    release_pages()
    for left, top in pairs:
        if left is None or top is None:
            continue
        if tile is None:
            tile = np.zeros((rows.stop - rows.start, columns.stop - columns.start))
        a, b = _corner(fetch(left)), _corner(fetch(top))
        out, width = tile[: len(a), : len(b)], min(a.shape[1], b.shape[1])
        if rows == columns:
            blas.add_gram(out, a.T, -1.0)
        else:
            blas.add_product(out, a[:, -width:], b[:, -width:].T, -1.0)
    return tile


def _corner(tile: Floats) -> Floats:
    """Return a tile without its last rows and first columns of zeros, which are many at the edge of a band."""
    if tile[-1].any() and tile[:, 0].any():
        return tile
    is_filled = tile != 0
    return tile[: len(tile) - is_filled.any(axis=1)[::-1].argmax(), is_filled.any(axis=0).argmax() :]


def _factor_tile(
    source: ValueOrRef[TileSource], rows: slice, columns: slice, pairs: Pairs, started: Done, pivot: Done
) -> Floats | NotPositiveError | None:
    """Return one tile of the factor. A failure is handed on as a value: callers expect it, and try another way."""
    if failure := _failure([*pairs, [pivot]]):
        return failure
    if started is None:
        tile = _less_products(fetch(source)(rows, columns), rows, columns, pairs)
    else:
        tile = _less_products(np.array(fetch(started)), rows, columns, pairs[-LAST_COLUMNS:])
    if tile is None:
        return None
    if pivot is not None:
        width = (corner := _corner(tile)).shape[1]
        blas.solve_lower(fetch(pivot)[-width:, -width:], corner, transposed=True, on_right=True)
        return tile
    try:
        blas.cholesky(tile)
    except NotPositiveError as error:
        return NotPositiveError(rows.start + error.position)
    return tile


def root_of(structure: CovarianceMatrix, scratch: Scratch, most_width: float = np.inf) -> Root:
    """Return L with LLᵀ = structure.

    Given `most_width`, kernels on grids keep square roots, and a structure whose root is still wider is factored whole.
    """
    factorize = partial(_grid_or_dense_root if most_width == np.inf else _dense_part_root, scratch=scratch)
    if structure.root_width <= most_width:
        return structure.root(factorize)
    return CovarianceMatrix.root(structure, factorize)


def dense_root_bytes(side: int) -> float:
    """Return the disk that the tiled root of a dense matrix takes."""
    return 4.0 * side * (side + ROOT_TILE)


def _grid_or_dense_root(structure: CovarianceMatrix, rows: Ints, scratch: Scratch) -> Root:
    if not isinstance(structure, GridKernel):
        return _dense_part_root(structure, rows, scratch)
    if (root := scratch.call("factor covariance", _wide_root, structure, scratch)) is not None:
        return root
    if (needed := dense_root_bytes(len(rows))) > (free := free_bytes(scratch.folder)):
        raise PlanError(
            f"The correlation length is so long beside this grid of {len(rows):,} cells that draws and the iterative "
            f"method need its dense root: a workdir with {in_bytes(needed)} free ({scratch.folder.parent} has "
            f"{in_bytes(free)}). Or coarsen the grid, which loses little at such a length."
        )
    return _dense_part_root(structure, rows, scratch)


def _wide_root(kernel: GridKernel, scratch: Scratch) -> Root | None:
    return kernel.wide_root(scratch.put)


def _dense_part_root(structure: CovarianceMatrix, rows: Ints, scratch: Scratch) -> Root:
    if len(rows) <= DENSE_ROOT_SIZE:
        return DenseRoot(scratch.put(dense_root(structure.entries(rows, rows))), len(rows))
    std = np.sqrt(structure.diagonal()[rows])
    # A valid kernel can be singular to working precision. Raising its diagonal by no more than rounding moves
    # its eigenvalues keeps the pivots positive, and is as exact as an eigendecomposition would be.
    for lift in (4 * EPSILON * len(rows) ** 0.5, 2 * roundoff(len(rows))):
        source = _Correlation(structure, rows, 1 / np.where(std > 0, std, 1.0), lift)
        try:
            factor = cholesky(source, even_edges(len(rows), ROOT_TILE), scratch, "factor covariance")
        except NotPositiveError:
            continue
        return premultiply(sparse.diags_array(std, format="csr"), TiledRoot(factor))
    raise SolveError("A covariance is not positive semidefinite, so it has no root.")


@dataclass(frozen=True, eq=False)
class _Correlation:
    structure: CovarianceMatrix
    rows: Ints
    scale: Floats
    lift: float

    def __call__(self, rows: slice, columns: slice) -> Floats | None:
        tile = self.structure.entries(self.rows[rows], self.rows[columns])
        tile *= self.scale[rows, None]
        tile *= self.scale[columns]
        if rows == columns:
            np.fill_diagonal(tile, 1 + self.lift)
        return tile if tile.any() else None
