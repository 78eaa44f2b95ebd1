"""The posterior density, as an energy with its gradient.

A lognormal element is x = knee · log(1 + eᵛ). Below its knee v acts as log x, in which the prior is Gaussian, and
above it as x, in which the likelihood is. The more the data say of an element, the lower its knee. Any other is x = v.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.linalg.blas import dsymv

from fipsdask.inference.sampled.lognormal.scales import Scales, differences, stencil
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.covariances import varying
from fipsdask.linalg.covariances.roots import unit_diagonal
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal

LIFT = 1e-10  # on a correlation's diagonal, so that a singular one has an inverse


def times(symmetric: Floats, vector: Floats) -> Floats:
    """A vector stands for a diagonal. A matrix is read by half, which halves the time."""
    return symmetric * vector if symmetric.ndim == 1 else dsymv(1.0, symmetric.T, vector)


def inverse_correlation(prior: CovarianceMatrix, is_flat: np.ndarray) -> tuple[Floats, float]:
    """Return the inverse of a prior's correlation, which is zero at flat elements, and that correlation's log det."""
    if isinstance(prior, Diagonal):
        return 1.0 - is_flat, 0.0
    correlation = unit_diagonal(prior.entries(np.arange(prior.size), np.arange(prior.size)))[1]
    np.fill_diagonal(correlation, 1 + LIFT)
    factor = cho_factor(correlation, check_finite=False)
    inverse = cho_solve(factor, np.diag(1.0 - is_flat), check_finite=False)
    return (inverse + inverse.T) / 2, 2 * float(np.log(np.diagonal(factor[0])).sum())


class Terms(NamedTuple):
    """The energy at one point, and what its derivatives are made of."""

    energy: float
    gradient: Floats  # along v
    slope: Floats  # dx/dv
    stretch: Floats  # d log x/dv, or 1
    std: Floats
    pulls: Floats  # G(x - x0) - b, for each class
    misfits: Floats
    scaled: Floats  # the departure from the prior in its stds
    drawn: Floats  # the inverse correlation times that


@dataclass(frozen=True, eq=False)
class Target:
    """On the elements that can vary, with the `count` lognormal ones first."""

    count: int
    mean: Floats  # x0
    grams: Floats  # for each class of observations, as are the next three
    gradients: Floats
    squares: Floats
    sizes: Ints
    prior: CovarianceMatrix
    is_flat: np.ndarray
    std: Floats  # where every Unknown is 1; 1 for a flat element
    precision: Floats  # the inverse correlation
    is_fixed: bool  # whether the correlation does not depend on the Unknowns
    scales: Scales
    groups: Ints  # each element's factor, counted from the first of the prior's
    knees: Floats

    def state(self, v: Floats) -> Floats:
        return np.concatenate([self.knees * np.logaddexp(0, v[: self.count]), v[self.count :]])

    def coordinates(self, x: Floats) -> Floats:
        ratios = x[: self.count] / self.knees
        return np.concatenate([ratios + np.log(-np.expm1(-ratios)), x[self.count :]])

    def with_gamma(self, gamma: float) -> Target:
        return replace(self, grams=gamma * self.grams, gradients=gamma * self.gradients, squares=gamma * self.squares)

    def stds(self, logs: Floats) -> Floats:
        return self.std * np.exp(-0.5 * logs[len(self.sizes) :])[self.groups]

    def terms(self, v: Floats, logs: Floats, precision: Floats, of_x: bool = False) -> Terms:
        """The density is that of v, or with `of_x`, that of x."""
        k, classes, x = self.count, len(self.sizes), self.state(v)
        weights, std, ratios = np.exp(logs[:classes]), self.stds(logs), x[:k] / self.knees
        share = -np.expm1(-ratios)
        slope, stretch, scaled = np.ones(len(v)), np.ones(len(v)), (x - self.mean) / std
        slope[:k], stretch[:k], logged = self.knees * share, share / ratios, np.log(x[:k] / self.mean[:k])
        scaled[:k] = logged / std[:k] + std[:k] / 2
        change, drawn = x - self.mean, times(precision, scaled)
        pulls = np.array([times(gram, change) for gram in self.grams]) - self.gradients
        misfits = self.squares + (pulls - self.gradients) @ change
        gradient = slope * (weights @ pulls) + stretch * drawn / std
        gradient[:k] += stretch[:k] if of_x else stretch[:k] + share - 1
        energy = 0.5 * (weights @ misfits - self.sizes @ logs[:classes] + scaled @ drawn) + np.log(std).sum()
        energy += logged.sum() if of_x else -np.log(stretch[:k]).sum()
        return Terms(float(energy), gradient, slope, stretch, std, pulls, misfits, scaled, drawn)

    def by_logs(self, terms: Terms, logs: Floats) -> Floats:
        """Return the energy's gradient along the logs of the factors."""
        classes, by_std = len(self.sizes), 1 - terms.scaled * terms.drawn
        by_std[: self.count] += (terms.drawn * terms.std)[: self.count]
        by_group = np.bincount(self.groups, by_std, len(logs) - classes)
        return 0.5 * np.append(np.exp(logs[:classes]) * terms.misfits - self.sizes, 0.0 - by_group)

    def correlation_at(self, point: Floats) -> tuple[Floats, float]:
        if self.is_fixed:
            return self.precision, 0.0
        values = self.scales.parameters.values(self.scales.density.numbers(point))
        return inverse_correlation(varying.at(self.prior, values), self.is_flat)

    def by_correlation(self, point: Floats, scaled: Floats) -> Any:
        """Return the energy's gradient along the Unknowns, as far as it comes through the correlation."""
        if self.is_fixed:
            return 0.0
        found = map(self.correlation_at, stencil(point)[1:])
        energies = [0.0, *(0.5 * (scaled @ times(precision, scaled) + log_det) for precision, log_det in found)]
        return differences(np.array(energies))[1]

    def with_knees(self, x: Floats, logs: Floats, precision: Floats) -> Target:
        """Put each knee where, at `x`, the prior and the likelihood bend the energy about equally."""
        k, weights = self.count, np.exp(logs[: len(self.sizes)])
        data = weights @ np.diagonal(self.grams, axis1=1, axis2=2)[:, :k] * x[:k] ** 2
        prior = (precision if precision.ndim == 1 else np.diagonal(precision))[:k] / self.stds(logs)[:k] ** 2
        return replace(self, knees=x[:k] / np.maximum(np.log1p(2 * data / prior), 1e-12))
