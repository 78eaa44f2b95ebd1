"""The prior's density of x: Gaussian in log x for lognormal elements, and in x for the others, within any bounds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.linalg.blas import dsymv

from fipsdask.linalg import truncated
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.covariances.inverses import LIFT
from fipsdask.linalg.covariances.roots import unit_diagonal
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal

FEW_ROWS, LARGE = 6, 500  # so few rows are quicker one at a time, by a matrix of this size or more


def times(rows: Floats, symmetric: Any) -> Floats:
    """Return rows @ symmetric. A vector stands for a diagonal, and for few rows a matrix is read by half."""
    if symmetric.ndim == 1:
        return rows * symmetric
    if isinstance(symmetric, np.ndarray) and len(rows) <= FEW_ROWS and len(symmetric) >= LARGE:
        return np.array([dsymv(1.0, symmetric.T, row) for row in rows])
    return rows @ symmetric


def inverse_correlation(prior: CovarianceMatrix, is_flat: np.ndarray) -> tuple[Floats, float]:
    """Return the inverse of a prior's correlation, which is zero at flat elements, and that correlation's log det."""
    if isinstance(prior, Diagonal):
        return 1.0 - is_flat, 0.0
    correlation = unit_diagonal(prior.entries(np.arange(prior.size), np.arange(prior.size)))[1]
    np.fill_diagonal(correlation, 1 + LIFT)
    factor = cho_factor(correlation, check_finite=False)
    inverse = cho_solve(factor, np.diag(1.0 - is_flat), check_finite=False)
    return (inverse + inverse.T) / 2, 2 * float(np.log(np.diagonal(factor[0])).sum())


class PriorTerms(NamedTuple):
    """The energy with a row for each state, and what its derivatives are made of."""

    energy: Floats
    gradient: Floats  # along x
    std: Floats  # of x, or of log x
    scaled: Floats  # the departure from the prior in its stds
    drawn: Floats  # the inverse correlation times that


@dataclass(frozen=True, eq=False)
class Prior:
    """On the elements that can vary: the lognormal ones, then the bounded ones, and then the others.

    Each group of elements has a factor on its precision, and `logs` has a row of their logs for each state.
    """

    mean: Floats  # x0
    lognormal: int  # elements
    lower: Floats  # of the lognormal and the bounded elements, as is the next
    upper: Floats
    matrix: CovarianceMatrix
    groups: Ints
    normalized: Ints  # the bounded elements whose stds vary, and so the share of their Gaussian that the bounds leave

    @cached_property
    def is_flat(self) -> np.ndarray:
        return np.asarray(self.matrix.diagonal() == 0)

    @cached_property
    def std(self) -> Floats:
        """Where every Unknown is 1. A flat element has 1."""
        return np.sqrt(self.matrix.diagonal() + self.is_flat)

    @cached_property
    def _counts(self) -> Floats:
        return np.bincount(self.groups).astype(np.float64)

    @property
    def box(self) -> Floats:
        """A row of lower and one of upper bounds, which are infinite but for the bounded elements."""
        box, own = (
            np.array([[-np.inf], [np.inf]]).repeat(len(self.mean), axis=1),
            slice(self.lognormal, len(self.lower)),
        )
        box[:, own] = self.lower[own], self.upper[own]
        return box

    def stds(self, logs: Floats) -> Floats:
        return self.std * np.exp(-0.5 * logs).take(self.groups, axis=-1)

    def _limits(self, std: Floats) -> tuple[Floats, Floats]:
        """Return the bounds of the normalized elements, in stds from the mean."""
        own = self.normalized
        return (self.lower[own] - self.mean[own]) / std[:, own], (self.upper[own] - self.mean[own]) / std[:, own]

    def at(self, states: Floats, logs: Floats, precision: Any) -> PriorTerms:
        """`precision` is the inverse correlation. The log det of the correlation is left out."""
        k, std = self.lognormal, self.stds(logs)
        scaled, logged = (states - self.mean) / std, np.log(states[:, :k] / self.mean[:k])
        scaled[:, :k] = logged / std[:, :k] + std[:, :k] / 2
        drawn = times(scaled, precision)
        gradient = drawn / std
        gradient[:, :k] = (gradient[:, :k] + 1) / states[:, :k]
        energy = 0.5 * (np.vecdot(scaled, drawn) - logs[:, : len(self._counts)] @ self._counts) + logged.sum(axis=1)
        if len(self.normalized):
            energy += truncated.log_mass(*self._limits(std)).sum(axis=1)
        return PriorTerms(energy, gradient, std, scaled, drawn)

    def by_logs(self, terms: PriorTerms, count: int) -> Floats:
        """Return the energy's gradient along the logs of `count` factors."""
        k, by_std = self.lognormal, 1 - terms.scaled * terms.drawn
        by_std[:, :k] += terms.drawn[:, :k] * terms.std[:, :k]
        if len(self.normalized):
            by_std[:, self.normalized] += truncated.mass_elasticity(*self._limits(terms.std))
        return -0.5 * np.array([np.bincount(self.groups, row, count) for row in by_std])

    def stretch(self, state: Floats, slope: Floats) -> Floats:
        """Return how fast what is Gaussian, log x or x, changes where x changes by `slope`."""
        k = self.lognormal
        return np.concatenate([slope[:k] / state[:k], slope[k:]])
