"""The variances and covariances of weighted sums."""

import numpy as np
from scipy import sparse

from fipsdask.linalg.arrays import Floats, Sparse, column_dots, cut, members, renumber
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.covariances.composites import BlockDiagonal, Scaled, Separable, Sum, map_leaves, submatrix
from fipsdask.linalg.covariances.explicit import Explicit
from fipsdask.linalg.covariances.structures import WORK_ENTRIES, CovarianceMatrix, Diagonal, Kernel

# What an entry costs, and what a row of a dense panel does, in units of one flop of a product.
ENTRY_COST, PANEL_COST = 500, 200
PANEL_ENTRIES = 2**23
KEPT_ENTRIES = 2**26  # once kernels hold this many for all panels, no further one is computed ahead
LARGE_STATE = 2**17  # from which it pays to cut the matrix down to the elements that a few rows touch
LOCAL_ROWS, LOCAL_SIDE = 8, 512  # the count of those rows, and the largest factor that is written out for them


def quadratic_forms(matrix: CovarianceMatrix, rows: Sparse, panel: int) -> Floats:
    """Return diag(rows @ matrix @ rowsᵀ): short rows from the entries that they touch, and `panel` others at a time."""
    rows = rows.astype(np.float64)
    rows.sum_duplicates()
    if isinstance(matrix, Diagonal):
        return np.asarray(rows.power(2) @ matrix.variances)
    counts, out = np.diff(rows.indptr).astype(np.int64), np.zeros(rows.shape[0])
    is_short = counts**2 <= min((matrix.flops + PANEL_COST * matrix.size) / ENTRY_COST, WORK_ENTRIES)
    short, long = np.flatnonzero(is_short & (counts > 0)), np.flatnonzero(~is_short)
    for alike in (short[same] for same in members(counts[short])):
        for some in cut(len(alike), WORK_ENTRIES // counts[alike[0]] ** 2):
            places = rows.indptr[alike[some], None] + np.arange(counts[alike[0]])
            weights, columns = rows.data[places], rows.indices[places]
            out[alike[some]] = np.einsum("ri,rij,rj->r", weights, matrix.entries(columns, columns), weights)
    # Totals over a month or so would otherwise each cost a product with the whole record.
    is_left = np.ones(len(long), bool)
    for some in cut(len(long), min(panel, LOCAL_ROWS)) if matrix.size >= LARGE_STATE else []:
        own = rows[long[some]]
        if 3 * len(used := Block.of(own).occupied()) <= matrix.size:
            local = _on_own_grid(submatrix(matrix, used))
            if 3 * local.flops <= matrix.flops:
                out[long[some]], is_left[some] = _by_products(local, own[:, used]), False
    long = long[is_left]
    matrix = _computed_ahead(matrix) if len(long) > panel else matrix
    for some in cut(len(long), panel):
        out[long[some]] = _by_products(matrix, rows[long[some]])
    return out


def _by_products(matrix: CovarianceMatrix, rows: Sparse) -> Floats:
    dense = rows.T.toarray(order="C")
    return column_dots(dense, matrix.times(dense))


def _on_own_grid(matrix: CovarianceMatrix) -> CovarianceMatrix:
    """Return a matrix with each factor of its products cut down to the rows in use, where those are few."""
    if isinstance(matrix, Scaled | Sum | BlockDiagonal):
        return matrix.with_children([_on_own_grid(part) for part in matrix.parts])
    if not isinstance(matrix, Separable):
        return matrix
    parts, codes = list(matrix.parts), list(matrix.codes)
    for k, part in enumerate(matrix.parts):
        used, ranks = renumber(codes[k], part.size)
        if len(used) <= min(LOCAL_SIDE, part.size / 2):
            parts[k], codes[k] = Explicit(part.entries(used, used)), ranks
    return Separable(parts, codes)


def sandwich(matrix: CovarianceMatrix, weights: Block) -> Floats:
    """Return W @ matrix @ Wᵀ."""
    if isinstance(matrix, Diagonal) and weights.is_sparse:
        out = (weights.values @ sparse.diags_array(matrix.variances) @ weights.values.T).toarray()
    else:
        out, panels = np.empty((weights.height,) * 2), cut(weights.height, PANEL_ENTRIES // max(matrix.panel_height, 1))
        matrix = _computed_ahead(matrix) if len(panels) > 1 else matrix
        for rows in panels:
            out[:, rows] = weights.times(matrix.times(weights.take(rows).dense().T))
    return np.asarray(out + out.T) / 2


def _computed_ahead(matrix: CovarianceMatrix) -> CovarianceMatrix:
    kept = 0

    def computed(part: CovarianceMatrix) -> CovarianceMatrix:
        nonlocal kept
        if not isinstance(part, Kernel) or kept >= KEPT_ENTRIES:
            return part
        kept += part.kept_entries
        return part.computed_ahead()

    return map_leaves(matrix, computed)
