"""A covariance matrix that is held entry by entry."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from fipsdask.errors import NotPositiveError
from fipsdask.linalg.arrays import Floats, Ints, Sparse
from fipsdask.linalg.covariances.roots import roundoff, unit_diagonal
from fipsdask.linalg.covariances.structures import CovarianceMatrix, stacks


@dataclass(frozen=True, eq=False)
class Explicit(CovarianceMatrix):
    """A dense or CSR matrix given by the user, which need not be semidefinite."""

    matrix: Any

    @property
    def size(self) -> int:
        return int(self.matrix.shape[0])

    def diagonal(self) -> Floats:
        return np.array(self.matrix.diagonal(), np.float64)

    def entries(self, rows: Ints, columns: Ints) -> Floats:
        if not sparse.issparse(self.matrix):
            return np.asarray(self.matrix[rows[..., :, None], columns[..., None, :]], np.float64)
        if rows.ndim == 1:
            return np.asarray(self.matrix[rows][:, columns].toarray(), np.float64)
        i, j = np.broadcast_arrays(rows[..., :, None], columns[..., None, :])
        return np.asarray(self.matrix[i.ravel(), j.ravel()], np.float64).reshape(i.shape)

    def groups(self) -> Ints:
        return self._components

    @cached_property
    def _components(self) -> Ints:
        if not sparse.issparse(self.matrix) and self.matrix[:1].all():
            return np.zeros(self.size, np.int64)
        return connected_components(sparse.csr_array(self.matrix != 0), directed=False)[1]

    def times(self, panel: Floats) -> Floats:
        return np.asarray(self.matrix @ panel)

    @cached_property
    def is_semidefinite(self) -> bool:
        """Whether no eigenvalue is below zero by more than roundoff."""
        if sparse.issparse(self.matrix) and self.size and _has_banded_factor(self.matrix):
            return True
        try:
            for stack in stacks(self.groups()):
                _, correlation = unit_diagonal(self.entries(stack, stack))
                np.einsum("...ii->...i", correlation)[...] += roundoff(stack.shape[1])
                np.linalg.cholesky(correlation)
        except NotPositiveError, np.linalg.LinAlgError:
            return False
        return True


def _has_banded_factor(matrix: Sparse) -> bool:
    """Return whether a sparse matrix is a narrow band in some order, and is positive definite."""
    order = reverse_cuthill_mckee(matrix, symmetric_mode=True)
    lower = sparse.tril(matrix[order][:, order], format="coo")
    if (width := int((lower.row - lower.col).max(initial=0)) + 1) > len(order) / 8:
        return False
    bands = np.zeros((width, len(order)), order="F")
    bands[lower.row - lower.col, lower.col] = lower.data
    return bool(lapack.dpbtrf(bands, lower=True, overwrite_ab=True)[1] == 0)
