"""The gradient of the log evidence in the logs of the Unknowns, from one conditional posterior.

With A = [H d]ᵀR⁻¹[H d], and Q the posterior mean of vvᵀ for v = (x - prior, -1), the slope along the log of an
element's prior variance is -(QA)ᵢᵢ / 2. Along the log of an observation's variance it is (aᵀQa - 1) / 2, where a is
its whitened row of [H d].
"""

from dataclasses import dataclass
from typing import cast

import numpy as np

from fipsdask.inference.mixed.conditional import ByClass, Conditional, Data
from fipsdask.linalg.arrays import Floats, Ints, column_dots, fetch, representatives
from fipsdask.linalg.covariances import varying
from fipsdask.linalg.covariances.dependence import Variances
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.model.unknown import Parameters
from fipsdask.runtime.staging import stream_whitened
from fipsdask.solvers.gaussian.state.solution import StateSolution
from fipsdask.solvers.statistics.triangles import augmented


@dataclass(frozen=True, eq=False)
class Powers:
    """The variances of a covariance's rows, as sums of terms that are each a product of powers of the Unknowns."""

    known: Floats  # term x row
    which: Ints  # term x row: the product
    powers: Floats  # product x Unknown
    is_plain: np.ndarray  # whether each Unknown leaves the correlation as it is

    @classmethod
    def of(cls, covariance: CovarianceMatrix, parameters: Parameters, by_group: bool = False) -> Powers:
        """With `by_group`, an Unknown is plain only if it scales all of any correlated rows alike."""
        variances, groups = Variances.of(covariance), covariance.groups()
        powers = np.array([[2.0 * product.count(p) for p in parameters] for product in [*variances.products, ()]])
        which = variances.which % len(powers)
        scales = varying.scales_of(covariance)
        is_plain = np.array([p not in scales for p in parameters])
        rows = np.flatnonzero((np.bincount(groups)[groups] > 1) & (variances.which[0] >= 0))
        codes = np.unique(groups[rows], return_inverse=True)[1] if by_group else np.arange(len(rows))
        firsts = rows[representatives(codes, int(codes.max(initial=-1)) + 1)]
        usual = which[0][firsts[codes]]
        for term in variances.which[:, rows]:
            one, other = np.unique([term[term >= 0], usual[term >= 0]], axis=1)
            is_plain &= (powers[one] == powers[other]).all(axis=0)
        return cls(variances.known, which, powers, is_plain)

    def _terms(self, numbers: Floats) -> Floats:
        return self.known * np.exp(np.log(numbers) @ self.powers.T)[..., self.which]

    def factors(self, numbers: Floats) -> Floats:
        """Return each variance over its value where every Unknown is 1, for a row of numbers or for several."""
        ones, found = self.known.sum(axis=0), self._terms(numbers).sum(axis=-2)
        return np.divide(found, ones, out=np.ones(found.shape), where=ones > 0)

    def chained(self, numbers: Floats, slopes: Floats) -> Floats:
        """Turn slopes along the logs of the variances into slopes along the logs of the numbers."""
        terms = self._terms(numbers)
        shares = terms / np.maximum(terms.sum(axis=0), np.finfo(float).tiny)
        return np.bincount(self.which.ravel(), (shares * slopes).ravel(), len(self.powers)) @ self.powers


@dataclass(frozen=True, eq=False)
class Gradient:
    data: Data
    parameters: Parameters
    prior: Powers
    errors: Powers  # of the classes of observations if there are any, and otherwise of the observations

    @classmethod
    def of(cls, data: Data, prior: CovarianceMatrix, parameters: Parameters) -> Gradient:
        noise = data.scaling.sample if isinstance(data, ByClass) else data.noise
        return cls(data, parameters, Powers.of(prior, parameters), Powers.of(noise, parameters, by_group=True))

    @property
    def is_known(self) -> np.ndarray:
        """Whether the formulas hold for each Unknown. They do not for one that changes a correlation."""
        return np.asarray(self.prior.is_plain & self.errors.is_plain)

    def __call__(self, fit: Conditional, numbers: Floats, gamma: float) -> Floats:
        solution = cast(StateSolution, fit.solution)
        size, width = len(solution.shift), solution.factor.size
        root = np.zeros((size + 1, width + 1))  # of Q
        root[:-1, :-1], root[:, -1] = solution.root_columns(slice(0, width)), np.append(solution.shift, -1.0)
        if isinstance(self.data, ByClass):
            by_errors, by_prior = self._by_class(self.data, root, numbers, gamma)
        else:
            by_errors, by_prior = self._by_row(root, numbers, gamma)
        return (self.errors.chained(numbers, by_errors) - self.prior.chained(numbers, by_prior[:-1])) / 2

    def _by_class(self, data: ByClass, root: Floats, numbers: Floats, gamma: float) -> tuple[Floats, Floats]:
        """Return the sum of aᵀQa - 1 over each class, and diag QA."""
        weights, stack = gamma / self.errors.factors(numbers), fetch(data.stack)
        if data.is_triangle:
            each = np.array([np.vecdot(triangle.T @ (triangle @ root), root) for triangle in stack])
        else:
            each = np.vecdot(stack, root @ root.T)
        return weights * each.sum(axis=1) - data.scaling.counts, weights @ each

    def _by_row(self, root: Floats, numbers: Floats, gamma: float) -> tuple[Floats, Floats]:
        """Return aᵀQa - 1 for each observation, and diag QA."""
        assert not isinstance(self.data, ByClass)
        noise = varying.at(self.data.noise, self.parameters.values(numbers))
        squares, diagonal = np.zeros(noise.size), np.zeros(len(root))
        for part in stream_whitened(fetch(self.data.row_pass).with_noise(noise)):
            found = []
            for rows in augmented(part, self.data.reference):
                seen = rows @ root
                found.append(column_dots(seen.T, seen.T))
                diagonal += np.vecdot(rows.T @ seen, root)
            squares[part.rows.ravel()] = np.concatenate(found)
        return gamma * squares - 1, gamma * diagonal
