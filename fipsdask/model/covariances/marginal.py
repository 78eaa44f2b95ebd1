"""A covariance before the data: averaged over the priors of its Unknowns, and infinite where those have no variance."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.covariances import composites, varying
from fipsdask.linalg.covariances.composites import Separable
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal
from fipsdask.linalg.covariances.varying import VaryingStd

SCALE_NODES = 256  # in all, for the average over unknown correlation scales
MOST_NODES = 48  # for one of them


@dataclass(frozen=True, eq=False)
class Marginal:
    finite: CovarianceMatrix
    infinite: CovarianceMatrix | None  # the terms that `finite` leaves out, with 1 for each infinite std

    @classmethod
    def of(cls, matrix: CovarianceMatrix, flat: Ints) -> Marginal:
        keys = varying.keys_of(matrix)
        if not keys and not len(flat):
            return cls(matrix, None)
        ones = np.zeros(matrix.size)
        ones[flat] = 1.0
        finite = _averaged(matrix, 0.0)
        if not len(flat) and all(np.isfinite(key.unknown.moments[1]) for key in keys):
            return cls(finite, None)
        return cls(finite, composites.summed([_averaged(_unbounded(matrix), 1.0), Diagonal(ones)]))

    def evaluate(self, function: Callable[[CovarianceMatrix], Floats]) -> Floats:
        """Return a linear function of the matrix, infinite wherever an infinite variance enters it."""
        value = function(self.finite)
        if self.infinite is None:
            return value
        excess = function(self.infinite)
        return np.where(excess != 0, np.copysign(np.inf, excess), value)


def _lacks_variance(part: CovarianceMatrix) -> bool:
    return isinstance(part, VaryingStd) and not np.isfinite(part.keys[0].unknown.moments[1])


def _unbounded(matrix: CovarianceMatrix) -> CovarianceMatrix:
    """Return only the terms that a std without a finite variance multiplies."""
    if _lacks_variance(matrix):
        return matrix
    if not any(map(_lacks_variance, composites.walk(matrix))):
        return Diagonal(np.zeros(matrix.size))
    return matrix.with_children([_unbounded(part) for part in getattr(matrix, "parts", ())])


def _averaged(matrix: CovarianceMatrix, infinite_std: float) -> CovarianceMatrix:
    """Average exactly over stds, and by Gauss-Legendre quadrature over the quantiles of correlation scales."""
    scales, matrix = varying.scales_of(matrix), _averaged_stds(matrix, infinite_std)
    if not scales:
        return varying.at(matrix, {})
    nodes, weights = np.polynomial.legendre.leggauss(min(max(int(SCALE_NODES ** (1 / len(scales))), 2), MOST_NODES))
    # A flat prior has all its mass at infinity.
    axes = [np.full(len(nodes), 1e100) if s.unknown.is_flat else s.unknown.quantile((nodes + 1) / 2) for s in scales]
    terms = []
    for node in product(range(len(nodes)), repeat=len(scales)):
        term = varying.at(matrix, {scale: axis[k] for scale, axis, k in zip(scales, axes, node, strict=True)})
        terms.append(composites.scaled(term, np.full(matrix.size, np.prod(weights[list(node)] / 2) ** 0.5)))
    return composites.summed(terms)


def _averaged_stds(matrix: CovarianceMatrix, infinite_std: float) -> CovarianceMatrix:
    parts = [_averaged_stds(part, infinite_std) for part in getattr(matrix, "parts", ())]
    if not isinstance(matrix, VaryingStd):
        return replace(matrix, parts=parts) if parts else matrix  # type: ignore[type-var]
    keys = matrix.keys
    mean, square = keys[0].unknown.moments
    if not np.isfinite(square):
        mean, square = 0.0, infinite_std**2
    if len(keys) == 1 or isinstance(parts[0], Diagonal):
        return composites.scaled(parts[0], np.full(matrix.size, square**0.5))
    # E[θᵢθⱼ] is the squared mean, plus the variance where rows i and j have the same number.
    same = Diagonal(np.full(len(keys), square - mean**2))
    shared = composites.scaled(parts[0], np.full(matrix.size, mean))
    return composites.summed([shared, Separable([parts[0], same], [np.arange(matrix.size), matrix.which])])
