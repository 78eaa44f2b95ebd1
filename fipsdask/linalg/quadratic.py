"""The variances of weighted sums, from the entries that each touches where those are few."""

import numpy as np

from fipsdask.linalg.arrays import Floats, Sparse, column_dots, cut, members
from fipsdask.linalg.structures import WORK_ENTRIES, Diagonal, Structure

# What an entry costs, and what a row of a dense panel does, in units of one flop of a product.
ENTRY_COST, PANEL_COST = 500, 200


def quadratic_forms(matrix: Structure, rows: Sparse, panel: int) -> Floats:
    """Return diag(rows @ matrix @ rowsᵀ), with at most `panel` of the rows dense at a time."""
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
    for some in cut(len(long), panel):
        dense = rows[long[some]].T.toarray(order="C")
        out[long[some]] = column_dots(dense, matrix.times(dense))
    return out
