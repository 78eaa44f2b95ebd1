"""Group sparse rows that touch the same columns, so that each group packs into a narrow dense panel."""

import numpy as np
from scipy import sparse

from fipsdask.linalg.arrays import Ints, Sparse, members

GROUP_ROWS = 256  # smaller groups are narrower, but each pays to scatter its product
MOST_GROUPS = 256
SAMPLED_ENTRIES = 24
ROUNDS = 2


def similar_rows(rows: Sparse) -> list[Ints]:
    """Return groups of the non-empty rows, by spherical k-means on a sample of each row's columns.

    It needs no coordinates, so it works for any order of rows and columns. Only speed depends on the outcome.
    """
    filled = np.flatnonzero(np.diff(rows.indptr))
    count = min(len(filled) // GROUP_ROWS, MOST_GROUPS, 2**22 // rows.shape[1])
    if count < 2:
        return [filled] if len(filled) else []
    rng = np.random.default_rng(0)
    starts, sizes = rows.indptr[filled, None], np.diff(rows.indptr)[filled, None]
    shares = (np.arange(SAMPLED_ENTRIES) + rng.random(SAMPLED_ENTRIES)) / SAMPLED_ENTRIES
    columns = rows.indices[starts + (sizes * shares).astype(np.int64)]
    sample = sparse.csr_array(
        (np.ones(columns.size, np.float32), columns.ravel(), np.arange(len(filled) + 1) * SAMPLED_ENTRIES),
        (len(filled), rows.shape[1]),
    )
    centres = (rows[rng.choice(filled, count, replace=False)] != 0).T.astype(np.float32).toarray(order="C")
    for remaining in reversed(range(ROUNDS)):
        centres /= np.maximum(np.linalg.norm(centres, axis=0), 1)
        groups = np.concatenate(
            [(sample[start : start + 4096] @ centres).argmax(axis=1) for start in range(0, len(filled), 4096)]
        )
        if remaining:
            votes = np.bincount((columns * np.int64(count) + groups[:, None]).ravel(), minlength=centres.size)
            centres = votes.reshape(centres.shape).astype(np.float32)
    return [filled[group] for group in members(groups)]
