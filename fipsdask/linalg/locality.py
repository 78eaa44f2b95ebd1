"""Group sparse rows that touch the same columns, so that each group packs into a narrow dense panel."""

import numpy as np
from scipy import sparse

from fipsdask.linalg.arrays import Ints, Sparse, cut, members

GROUP_ROWS = 192  # smaller groups are narrower, but each pays to scatter its product
MOST_GROUPS = 320
SAMPLED_ENTRIES = 48
LEAST_OVERLAP = 0.3  # of a row with its seed
TRIAL_ROWS, LEAST_ALIKE = 8192, 0.02  # if fewer of the first rows are like a seed, the rest are not tried


def middle_columns(rows: Sparse) -> Ints:
    """Return the column of each row's middle entry. In the order of these, products miss the cache far less."""
    middles = rows.indptr[:-1] + np.diff(rows.indptr) // 2
    return np.asarray(rows.indices.take(middles, mode="clip")) if rows.nnz else middles


def similar_rows(rows: Sparse) -> list[Ints]:
    """Return groups of the non-empty rows: each joins the seed row that shares most of a sample of its columns.

    This needs no coordinates, so it works for any order of rows and columns. Only speed depends on the outcome.
    """
    filled = np.flatnonzero(np.diff(rows.indptr))
    count = min(len(filled) // GROUP_ROWS, MOST_GROUPS, 2**22 // rows.shape[1])
    if count < 2:
        return [filled] if len(filled) else []
    rng = np.random.default_rng(0)
    seeds = (rows[rng.choice(filled, count, replace=False)] != 0).T.astype(np.float32).toarray(order="C")
    closeness = np.maximum(seeds.sum(axis=0), 1) ** -0.5  # or the widest seed would take every row
    shares = (np.arange(SAMPLED_ENTRIES) + rng.random(SAMPLED_ENTRIES)) / SAMPLED_ENTRIES
    starts, sizes = rows.indptr[filled], np.diff(rows.indptr)[filled]
    groups = np.full(len(filled), -1)
    for some in cut(len(filled), 1024):
        columns = rows.indices[starts[some, None] + (sizes[some, None] * shares).astype(np.int64)]
        sample = (np.ones(columns.size, np.float32), columns.ravel(), np.arange(len(columns) + 1) * len(shares))
        overlap = sparse.csr_array(sample, (len(columns), rows.shape[1])) @ seeds
        best = (overlap * closeness).argmax(axis=1)
        groups[some] = np.where(overlap[np.arange(len(best)), best] < LEAST_OVERLAP * len(shares), -1, best)
        if some.stop >= TRIAL_ROWS and np.mean(groups[: some.stop] >= 0) < LEAST_ALIKE:
            break
    # Rows that are like no seed are grouped by their middle column.
    strays = np.flatnonzero(groups < 0)
    strays = strays[middle_columns(rows)[filled[strays]].argsort(kind="stable")]
    groups[strays] = count + np.arange(len(strays)) // (2 * GROUP_ROWS)
    return [filled[group] for group in members(groups)]
