"""Square roots L of covariances B = LLᵀ, which need not be square, and the ways they compose."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from fipsdask.errors import NotPositiveError
from fipsdask.linalg.arrays import EPSILON, Floats, Ints, Positions, ValueOrRef, fetch, offsets, spans
from fipsdask.linalg.tiles import Lower

type Root = Any
"""A SciPy sparse array or LinearOperator: use `root @ panel`, `root.T @ panel` and `root.shape`."""

# Below this squared pivot a Cholesky factor, though valid, changes visibly with the rounding of its input.
STEADY_PIVOT = 1e-6


def roundoff(size: float) -> float:
    """Return how far below zero rounding can push an eigenvalue of a correlation matrix."""
    return 50 * size * EPSILON


def unit_diagonal(covariance: Floats) -> tuple[Floats, Floats]:
    """Return the stds and correlations of a stack of matrices. An element without variance gets a 1."""
    variances = np.diagonal(covariance, axis1=-2, axis2=-1)
    broken = (variances < 0) | ((variances == 0) & covariance.any(axis=-1))
    if broken.any():
        raise NotPositiveError(int(np.nonzero(broken)[-1][0]))
    std = np.sqrt(variances)
    scale = np.where(std > 0, std, 1.0)
    correlation = covariance / scale[..., :, None] / scale[..., None, :]
    np.einsum("...ii->...i", correlation)[...] = 1.0
    return std, correlation


def dense_root(covariance: Floats) -> Floats:
    """Return a root of each of a stack of semidefinite matrices.

    It is the Cholesky factor where that is steady, and otherwise the symmetric root. Both are unique, so
    draws do not depend on how a BLAS rounds.
    """
    std, correlation = unit_diagonal(covariance)
    try:
        root = np.linalg.cholesky(correlation)
        if np.diagonal(root, axis1=-2, axis2=-1).min(initial=1.0) ** 2 > STEADY_PIVOT:
            return std[..., None] * root
    except np.linalg.LinAlgError:
        pass
    values, vectors = np.linalg.eigh(correlation)
    is_rounding = values < EPSILON * values[..., -1:]
    values[is_rounding] = 0.0
    return std[..., None] * (vectors * np.sqrt(values)[..., None, :]) @ vectors.swapaxes(-1, -2)


def along_axes(maps: Sequence[Callable[[Floats], Floats]], sizes: Sequence[int], panel: Floats) -> Floats:
    """Return (A₁ ⊗ A₂ ⊗ ...) @ panel, given the product with each factor and its count of columns."""
    grid = panel.reshape(*sizes, panel.shape[1])
    # Aggregates and footprints fill few time steps. The costliest factor goes first, while most fibres are zero.
    for axis in np.argsort(sizes, kind="stable")[::-1].tolist():
        moved = np.moveaxis(grid, axis, 0)
        rest = moved.shape[1:]
        fibres = moved.reshape(len(moved), prod(rest))
        filled = np.flatnonzero(fibres.any(axis=0))
        if 2 * len(filled) > fibres.shape[1]:
            mapped = maps[axis](fibres)
        else:
            part = maps[axis](fibres[:, filled])
            mapped = np.zeros((len(part), fibres.shape[1]))
            mapped[:, filled] = part
        del moved, fibres
        grid = np.moveaxis(mapped.reshape(len(mapped), *rest), 0, axis)
    return grid.reshape(prod(grid.shape[:-1]), panel.shape[1])


def times_in_place(root: Root, panel: Floats) -> Floats:
    """Return root @ panel. If the root is diagonal, that is the panel itself, which spares new memory."""
    size = len(panel)
    if (
        sparse.issparse(root)
        and root.shape == (size, size)
        and root.count_nonzero() == np.count_nonzero(root.diagonal())
    ):
        panel *= root.diagonal()[:, None]
        return panel
    return root @ panel


def scatter(panel: Floats, places: Ints | None, size: int) -> Floats:
    """Return Sᵀ @ panel, where S picks `places` out of `size` rows, or all of them for None."""
    if places is None:
        return panel
    return np.asarray(selection(places, size).T @ panel)


def selection(places: Ints, size: int) -> Root:
    """Return the sparse matrix that picks `places` out of `size` rows."""
    return sparse.csr_array((np.ones(len(places)), places, np.arange(len(places) + 1)), (len(places), size))


class BaseRoot(LinearOperator):
    def __init__(self, height: int, width: int) -> None:
        super().__init__(np.float64, (height, width))

    def _rmatvec(self, vector: Floats) -> Floats:
        return self._rmatmat(vector.reshape(-1, 1))


class DenseRoot(BaseRoot):
    def __init__(self, matrix: ValueOrRef[Floats], size: int) -> None:
        super().__init__(size, size)
        self.matrix = matrix

    def _matmat(self, panel: Floats) -> Floats:
        return fetch(self.matrix) @ panel

    def _rmatmat(self, panel: Floats) -> Floats:
        return fetch(self.matrix).T @ panel


class TiledRoot(BaseRoot):
    def __init__(self, factor: Lower) -> None:
        super().__init__(factor.size, factor.size)
        self.factor = factor

    def _matmat(self, panel: Floats) -> Floats:
        return self.factor.times(panel)

    def _rmatmat(self, panel: Floats) -> Floats:
        return self.factor.times(panel, transposed=True)


class KroneckerRoot(BaseRoot):
    def __init__(self, factors: Sequence[Root]) -> None:
        super().__init__(prod(f.shape[0] for f in factors), prod(f.shape[1] for f in factors))
        self.factors = factors

    def _matmat(self, panel: Floats) -> Floats:
        return along_axes([f.__matmul__ for f in self.factors], [f.shape[1] for f in self.factors], panel)

    def _rmatmat(self, panel: Floats) -> Floats:
        return along_axes([f.T.__matmul__ for f in self.factors], [f.shape[0] for f in self.factors], panel)


class _Scaled(BaseRoot):
    def __init__(self, left: Root, root: Root) -> None:
        super().__init__(left.shape[0], root.shape[1])
        self.left, self.root = left, root

    def _matmat(self, panel: Floats) -> Floats:
        return self.left @ (self.root @ panel)

    def _rmatmat(self, panel: Floats) -> Floats:
        return self.root.T @ (self.left.T @ panel)


class _SideBySide(BaseRoot):
    def __init__(self, parts: Sequence[tuple[Positions, Root]], height: int) -> None:
        edges = offsets([root.shape[1] for _, root in parts])
        super().__init__(height, int(edges[-1]))
        self.parts = list(zip(parts, spans(edges), strict=True))

    def _matmat(self, panel: Floats) -> Floats:
        out = np.zeros((self.shape[0], panel.shape[1]))
        for (rows, root), columns in self.parts:
            out[rows] += root @ panel[columns]
        return out

    def _rmatmat(self, panel: Floats) -> Floats:
        out = np.empty((self.shape[1], panel.shape[1]))
        for (rows, root), columns in self.parts:
            out[columns] = root.T @ panel[rows]
        return out


def premultiply(left: Root, root: Root) -> Root:
    """Return left @ root for a sparse `left`, such as stds or a selection."""
    if isinstance(root, _Scaled):
        return _Scaled((left @ root.left).tocsr(), root.root)
    return (left @ root).tocsr() if sparse.issparse(root) else _Scaled(left, root)


def side_by_side(parts: Sequence[tuple[Positions, Root]], height: int) -> Root:
    """Return the root of a sum of independent parts, each on some of `height` rows."""
    if not all(sparse.issparse(root) for _, root in parts):
        whole = len(parts) == 1 and isinstance(parts[0][0], slice) and parts[0][1].shape[0] == height
        return parts[0][1] if whole else _SideBySide(parts, height)
    placed = [selection(np.arange(height)[rows], height).T @ root for rows, root in parts]
    return sparse.hstack(placed, format="csr") if placed else sparse.csr_array((height, 0))
