"""A covariance matrix that a user gives entry by entry."""

from typing import Any

import numpy as np
from scipy import sparse

from fipsdask.errors import InputError
from fipsdask.linalg.covariances.explicit import Explicit
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal
from fipsdask.model.operators.operator import Operator, naming_entries
from fipsdask.model.space import Space

ASYMMETRY = 1e-6  # of the product of two stds; float32 rounding stays below it


def explicit(matrix: Any, space: Space) -> CovarianceMatrix:
    """Return the matrix in the order of `space`, once it is known to be finite and symmetric."""
    try:
        block = Operator(matrix, space, space).matrix.whole()
    except InputError as error:
        raise InputError(f"In the covariance matrix: {error}") from None
    with naming_entries("The covariance matrix", space, space):
        block.check_finite(slice(0, space.size))
    values: Any = block.values if block.values.shape[1] == space.size else block.dense()
    variances = values.diagonal().astype(np.float64)
    filled = values.count_nonzero() if block.is_sparse else np.count_nonzero(values)
    if filled == np.count_nonzero(variances) and (variances >= 0).all():
        return Diagonal(variances)
    values, std = values.astype(np.float64), np.sqrt(np.abs(variances))
    symmetric = (values + values.T) / 2
    skew = sparse.coo_array(values - symmetric)
    if len(far := np.flatnonzero(np.abs(skew.data) > ASYMMETRY * std[skew.row] * std[skew.col])):
        i, j = skew.row[far[0]], skew.col[far[0]]
        raise InputError(
            f"The covariance matrix is not symmetric: between {space.quote([i])} and {space.quote([j])} "
            f"it holds both {values[i, j]} and {values[j, i]}."
        )
    return Explicit(sparse.csr_array(symmetric) if block.is_sparse else symmetric)
