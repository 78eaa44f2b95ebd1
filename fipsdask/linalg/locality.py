"""Group sparse rows that touch the same columns, so that each group packs into a narrow dense panel."""

import numpy as np
from scipy import sparse

from fipsdask.linalg.arrays import Floats, Ints, Sparse, cut, members

GROUP_ROWS = 192  # smaller groups are narrower, but each pays to scatter its product
MOST_GROUPS = 320
SAMPLED_ENTRIES = 48
LEAST_OVERLAP = 0.3  # of a row with the centre of its group
TRIAL_ROWS, TRIAL_ROUNDS = 12, 2  # of each group, which move its centre so many times
LEAST_ALIKE = 0.02  # if fewer of those rows are like a centre, the rest are not tried


def middle_columns(rows: Sparse) -> Ints:
    """Return the column of each row's middle entry. In the order of these, products miss the cache far less."""
    middles = rows.indptr[:-1] + np.diff(rows.indptr) // 2
    return np.asarray(rows.indices.take(middles, mode="clip")) if rows.nnz else middles


def similar_rows(rows: Sparse) -> list[Ints]:
    """Return groups of the non-empty rows that touch much the same columns, by k-means. Like groups are neighbours.

    This needs no coordinates, so it works for any order of rows and columns. Only speed depends on the outcome.
    """
    filled = np.flatnonzero(np.diff(rows.indptr))
    count = min(len(filled) // GROUP_ROWS, MOST_GROUPS, 2**22 // rows.shape[1])
    if count < 2:
        return [filled] if len(filled) else []
    rng, middles = np.random.default_rng(0), middle_columns(rows)
    shares = (np.arange(SAMPLED_ENTRIES) + rng.random(SAMPLED_ENTRIES)) / SAMPLED_ENTRIES
    filled = filled[middles[filled].argsort(kind="stable")]
    trial = np.sort(rng.choice(len(filled), count * TRIAL_ROWS, replace=False))
    centres = _centres(rows[filled[trial]], shares)
    groups = np.full(len(filled), -1) if centres is None else _nearest(rows, filled, centres, shares)
    # Rows that are like no centre are grouped by their middle column.
    strays = np.flatnonzero(groups < 0)
    groups[strays] = count + np.arange(len(strays)) // (2 * GROUP_ROWS)
    return [np.sort(filled[group]) for group in members(groups)]


def _centres(trial: Sparse, shares: Floats) -> Sparse | None:
    """Return for each group a weight on the columns that its rows touch, or None if hardly any rows are alike."""
    touched = sparse.csr_array((np.ones(trial.nnz, np.float32), trial.indices, trial.indptr), trial.shape)
    everyone, centres = np.arange(trial.shape[0]), touched[::TRIAL_ROWS]
    for _ in range(TRIAL_ROUNDS):
        groups = _nearest(trial, everyone, centres, shares)
        groups[::TRIAL_ROWS] = np.arange(centres.shape[0])  # so that none is empty
        alike = np.flatnonzero(groups >= 0)
        if len(alike) - centres.shape[0] < LEAST_ALIKE * len(groups):
            return None
        joined = groups[alike]
        parts = 1 / np.bincount(joined).astype(np.float32)
        means = sparse.csr_array((parts[joined], (joined, alike)), (len(parts), len(groups)))
        centres = means @ touched
        centres.data **= 0.5  # a column that few of the rows touch widens their panel as much as any
    return centres


def _nearest(rows: Sparse, which: Ints, centres: Sparse, shares: Floats) -> Ints:
    """Return the centre that best fits each of some rows, or -1. It looks at the entries at `shares` of a row."""
    weights = centres.T.toarray(order="C")
    closeness = np.einsum("cg,cg->g", weights, weights) ** -0.5  # or the widest centre would take every row
    starts, sizes = rows.indptr[which], np.diff(rows.indptr)[which]
    groups = np.empty(len(which), int)
    for some in cut(len(which), 1024):
        columns = rows.indices[starts[some, None] + (sizes[some, None] * shares).astype(np.int64)]
        sample = (np.ones(columns.size, np.float32), columns.ravel(), np.arange(len(columns) + 1) * len(shares))
        overlap = sparse.csr_array(sample, (len(columns), rows.shape[1])) @ weights
        best = (overlap * closeness).argmax(axis=1)
        groups[some] = np.where(overlap[np.arange(len(best)), best] < LEAST_OVERLAP * len(shares), -1, best)
    return groups
