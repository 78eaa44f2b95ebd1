"""The mean and the covariance of a Gaussian that is cut off at bounds."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fipsdask.linalg import truncated
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.covariances import composites, varying
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal
from fipsdask.model.covariances.lognormal import over_unknowns
from fipsdask.model.covariances.marginal import Marginal


class Chains(Protocol):
    """Draws, as rows, of correlated elements with bounds. Nothing about those has a closed form."""

    @property
    def states(self) -> Floats:
        """The same ones every time, and enough of them for moments."""

    def draws(self, seed: int, count: int) -> Floats: ...


class Moments(NamedTuple):
    mean: Floats
    covariance: CovarianceMatrix
    is_infinite: np.ndarray  # whether an element's variance is, in which case the matrix is zero there


@dataclass(frozen=True, eq=False)
class LowRank(CovarianceMatrix):
    """factor factorᵀ."""

    factor: Floats

    @property
    def size(self) -> int:
        return len(self.factor)

    def diagonal(self) -> Floats:
        return np.vecdot(self.factor, self.factor)

    def entries(self, rows: Ints, columns: Ints) -> Floats:
        return self.factor[rows] @ self.factor[columns].mT

    def groups(self) -> Ints:
        return np.zeros(self.size, np.int64)

    @property
    def flops(self) -> float:
        return 4.0 * self.factor.size

    def times(self, panel: Floats) -> Floats:
        return self.factor @ (self.factor.T @ panel)


def of_draws(states: Floats) -> Moments:
    shift = (states - states[0]).mean(axis=0)  # so that an element which cannot vary has exactly no variance
    factor = (states - states[0] - shift).T / (len(states) - 1) ** 0.5
    return Moments(states[0] + shift, LowRank(np.ascontiguousarray(factor)), np.zeros(len(shift), bool))


def of_independent(matrix: CovarianceMatrix, centre: Floats, bounds: Floats) -> Moments:
    """Average over the priors of any Unknowns. Those move the means, which ties the elements that share one."""
    is_infinite = np.isinf(Marginal.of(matrix, np.zeros(0, int)).evaluate(lambda own: own.diagonal()))
    is_infinite &= np.isinf(bounds).any(axis=0)
    each, weights = over_unknowns(matrix)
    shifts, variances = np.zeros((len(each), matrix.size)), np.zeros(matrix.size)
    for own, weight, shift in zip(each, weights, shifts, strict=True):
        std = np.sqrt(own.diagonal())
        free = np.flatnonzero((std > 0) & ~is_infinite)
        mean, variance = truncated.moments(*(bounds - centre)[:, free] / std[free])
        shift[free] = std[free] * mean
        variances[free] += weight * std[free] ** 2 * variance
    shift, parts = weights @ shifts, list[CovarianceMatrix]([Diagonal(variances)])
    if varying.keys_of(matrix):
        parts.append(LowRank((shifts - shift).T * np.sqrt(weights)))
    return Moments(centre + shift, composites.summed(parts), is_infinite)
