"""Turn rows with correlated errors into rows with independent errors of unit variance."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fipsdask.errors import NotPositiveError
from fipsdask.linalg import blas
from fipsdask.linalg.arrays import EPSILON, Floats, Ints, as_run, cut, members
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.covariances.markov import Chain
from fipsdask.linalg.covariances.roots import BaseRoot, Root
from fipsdask.linalg.covariances.structures import SMALL_GROUP, WORK_ENTRIES, CovarianceMatrix, assemble, stacks


@dataclass(frozen=True)
class Whitened:
    """Rows K⁻¹H = diag(weights) @ block and K⁻¹y, where KKᵀ = R is the covariance of some observations."""

    block: Block
    weights: Floats
    values: Floats
    log_det: float  # of R
    rows: Ints  # the observations, as positions in the whole covariance

    def by_class(self, classes: Ints | None) -> Iterator[tuple[int, Whitened]]:
        """Split the rows by each observation's class, which no correlation crosses. The first part has log det R."""
        if classes is None:
            yield 0, self
            return
        for k, some in enumerate(members(classes[self.rows])):
            own = as_run(some)
            part = Whitened(
                self.block.take(own), self.weights[own], self.values[own], 0.0 if k else self.log_det, self.rows[own]
            )
            yield int(classes[part.rows[0]]), part

    def residuals(self, state: Floats) -> Floats:
        """Return K⁻¹(y - H state)."""
        return self.values - self.weights * self.block.times(state)


def whiten(
    block: Block, values: Floats, covariance: CovarianceMatrix, rows: Ints, groups: Ints | None
) -> Iterator[Whitened]:
    """Yield the whitened parts of a block that holds whole groups.

    `rows` are the block's positions in the covariance, and `groups` number them from zero, or are None where
    the covariance is diagonal.
    """
    if groups is None:
        variances = covariance.diagonal()[rows]
        weights = variances**-0.5
        yield Whitened(block, weights, weights * values, float(np.log(variances).sum()), rows)
        return
    for stack in stacks(groups):
        if stack.shape[1] <= SMALL_GROUP:
            yield _whiten_small(block.take(stack.ravel()), values[stack], covariance, rows[stack])
        else:
            for group in stack:
                yield _whiten_large(block.take(group), values[group], covariance, rows[group])


def inverse_root(covariance: CovarianceMatrix) -> Root:
    """Return K⁻¹, for whitening again and again. Each of its rows stands for the same row of R = KKᵀ."""
    small, large = list[tuple[Ints, Floats]](), list[tuple[Ints, Chain | Floats]]()
    for stack in stacks(covariance.groups()):
        if stack.shape[1] <= SMALL_GROUP:
            small.append((stack, _small_inverses(covariance, stack)[0]))
        else:
            large += [(rows, _large_inverse(covariance, rows)) for rows in stack]
    stacked = assemble(small, covariance.size) if small else sparse.csr_array((covariance.size, covariance.size))
    return _InverseRoot(stacked, large) if large else stacked


def _large_inverse(covariance: CovarianceMatrix, rows: Ints) -> Chain | Floats:
    if chain := covariance.long_chain(rows):
        _log_det(chain.pivots, chain.std**2 + chain.nugget, rows)
        return chain
    factor, inverse = _factor(covariance, rows), np.eye(len(rows))
    _log_det(np.diagonal(factor) ** 2, np.einsum("ij,ij->i", factor, factor), rows)
    blas.solve_lower(factor, inverse)
    return inverse


class _InverseRoot(BaseRoot):
    def __init__(self, small: Root, large: list[tuple[Ints, Chain | Floats]]) -> None:
        super().__init__(*small.shape)
        self.small, self.large = small, large

    def _matmat(self, panel: Floats, transposed: bool = False) -> Floats:
        out: Floats = (self.small.T if transposed else self.small) @ panel
        for rows, inverse in self.large:
            own = panel[rows]
            if isinstance(inverse, Chain):
                inverse.whiten(own, transposed)
                out[rows] = own
            else:
                out[rows] = (inverse.T if transposed else inverse) @ own
        return out

    def _rmatmat(self, panel: Floats) -> Floats:
        return self._matmat(panel, transposed=True)


def _small_inverses(covariance: CovarianceMatrix, rows: Ints) -> tuple[Floats, float]:
    """Return K⁻¹ for each of a stack of groups, and log det R."""
    matrices = covariance.entries(rows, rows)
    try:
        factors = np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        factors = np.array([_factor(covariance, group) for group in rows])
    log_det = _log_det(np.einsum("gii->gi", factors) ** 2, np.einsum("gii->gi", matrices), rows)
    return np.tril(np.linalg.inv(factors)), log_det


def _whiten_small(block: Block, values: Floats, covariance: CovarianceMatrix, rows: Ints) -> Whitened:
    inverses, log_det = _small_inverses(covariance, rows)
    if block.is_sparse:
        local = np.arange(rows.size).reshape(rows.shape)
        white = sparse.csr_array(assemble([(local, inverses)], rows.size) @ block.values)
    else:
        white = (inverses @ block.values.reshape(*rows.shape, -1)).reshape(block.values.shape)
    residuals = (inverses @ values[..., None]).ravel()
    return Whitened(Block(white, block.columns, block.width), np.ones(rows.size), residuals, log_det, rows.ravel())


def _whiten_large(block: Block, values: Floats, covariance: CovarianceMatrix, rows: Ints) -> Whitened:
    block = block.packed()
    white = np.empty((len(rows), block.values.shape[1] + 1))
    white[:, :-1], white[:, -1] = block.values, values
    if chain := covariance.long_chain(rows):
        log_det = _log_det(chain.pivots, chain.std**2 + chain.nugget, rows)
        for columns in cut(white.shape[1], WORK_ENTRIES // len(rows)):
            chain.whiten(white[:, columns])
    else:
        factor = _factor(covariance, rows)
        log_det = _log_det(np.diagonal(factor) ** 2, np.einsum("ij,ij->i", factor, factor), rows)
        blas.solve_lower(factor, white)
    return Whitened(Block(white[:, :-1], block.columns, block.width), np.ones(len(rows)), white[:, -1], log_det, rows)


def _factor(covariance: CovarianceMatrix, rows: Ints) -> Floats:
    factor = np.zeros((len(rows), len(rows)))
    for some in cut(len(rows), WORK_ENTRIES // len(rows)):
        factor[some, : some.stop] = covariance.entries(rows[some], rows[: some.stop])
    try:
        blas.cholesky(factor)
    except NotPositiveError as error:
        raise NotPositiveError(int(rows[error.position])) from None
    return factor


def _log_det(pivots: Floats, variances: Floats, rows: Ints) -> float:
    """Return log det R, refusing a pivot that is mostly rounding error."""
    lost = pivots <= 1e4 * EPSILON * variances
    if lost.any():
        raise NotPositiveError(int(rows[lost][0]))
    return float(np.log(pivots).sum())
