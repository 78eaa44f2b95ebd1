"""Coordinates in which the posterior is nearly standard normal, with no matrix the size of the state's covariance.

The data inform only a few directions V of u, along which the curvature is h = 1 + λ. A position z gives u in two steps:

1. The part of z across V, where the prior rules, is added to the centre as it is.
2. Along V, u then takes the Gauss-Newton step that fits the data again, and Vᵀz/√h is added.

Step 2 follows the bend of the thin sheet on which precise observations of a nonlinear map leave the posterior. It
depends only on the part across V, so it changes no volume. It is all a change of variables, and how well it fits
decides only how fast the chains mix. Each class of observations and group of elements has a share of each direction,
through which the Unknowns change λ.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fipsdask.inference.sampled.forward import Jacobian
from fipsdask.inference.sampled.products.rooted import Placed, Rooted
from fipsdask.inference.sampled.scales import Scales
from fipsdask.linalg.arrays import Floats


@dataclass(frozen=True, eq=False)
class Directions:
    """What the data inform, at some `logs` of the factors."""

    basis: Any  # V, an array or a LinearOperator with orthonormal columns
    values: Floats  # λ
    gains: Floats  # observation x direction: how a whitened residual pulls along V
    logs: Floats
    class_shares: Floats  # class x direction
    group_shares: Floats

    def along(self, rows: Floats) -> Floats:
        return np.asarray(self.basis.T @ rows.T).T

    def combined(self, amounts: Floats) -> Floats:
        return np.asarray(self.basis @ amounts.T).T


class _Steps(NamedTuple):
    """Rows of u, and all that led to them."""

    u: Floats
    first: Placed  # after step 1
    jacobians: list[Jacobian]  # there
    factors: Floats  # on the precision of each class, and then on the variance of each group, since the fit
    weight: Floats  # what those come to along each direction, as does the next
    variance: Floats
    curvature: Floats  # h
    spread: Floats  # Vᵀz/√h
    force: Floats  # of the data
    step: Floats  # of Gauss-Newton


@dataclass(frozen=True, eq=False)
class ProductCoordinates:
    """A position holds z, and then the whitened coordinates of the Unknowns."""

    rooted: Rooted
    scales: Scales
    directions: Directions
    centre: Floats
    held: Floats  # Vᵀ centre, with which the prior pulls back
    origin: Floats  # what is added to z
    best: Floats  # the Unknowns' coordinates
    axes: Floats
    rivals: tuple[Floats, ...] = ()

    @property
    def size(self) -> int:
        return len(self.centre) + len(self.best)

    def points(self, rows: Floats) -> Floats:
        """Return the Unknowns' coordinates for rows of positions."""
        return self.best + rows[:, len(self.centre) :] @ self.axes.T

    def steps(self, rows: Floats, logs: Floats) -> _Steps:
        fitted, rooted, z = self.directions, self.rooted, self.origin + rows[:, : len(self.centre)]
        of_data, of_prior = rooted.split(logs - fitted.logs)
        weights, variances = np.exp(of_data), np.exp(-of_prior)
        weight, variance = weights @ fitted.class_shares, variances @ fitted.group_shares
        curvature, amounts = 1 + fitted.values * weight * variance, fitted.along(z)
        u = self.centre + z - fitted.combined(amounts)
        first = rooted.place(u, logs)
        residuals, jacobians = rooted.likelihood.linearized(first.state)
        force = residuals @ fitted.gains * weight * np.sqrt(variance)
        spread, step = amounts / np.sqrt(curvature), (force - self.held) / curvature
        u += fitted.combined(spread + step)
        factors = np.hstack([weights, variances])
        return _Steps(u, first, jacobians, factors, weight, variance, curvature, spread, force, step)

    def energy(self, position: Floats) -> tuple[Floats, Any]:
        """Return the gradient and the value of the negative log density."""
        rows, fitted, rooted = np.atleast_2d(position), self.directions, self.rooted
        expanded: Floats = np.zeros((len(rows), 1 + self.scales.count))
        by_point = None
        if len(self.best):
            expanded, by_point = self.scales.expand(self.points(rows))
        found = self.steps(rows, expanded[:, 1:])
        fit = rooted.at(found.u, expanded[:, 1:])
        energy = fit.energy + 0.5 * np.log(found.curvature).sum(axis=1) - expanded[:, 0]

        by_amounts = fitted.along(fit.gradient)
        by_pull = by_amounts * found.weight * np.sqrt(found.variance) / found.curvature
        by_state = rooted.likelihood.pulled(found.jacobians, -by_pull @ fitted.gains.T)
        by_first = fit.gradient + rooted.pulled(found.first.slope * by_state)
        gradient = by_first + fitted.combined(by_amounts / np.sqrt(found.curvature) - fitted.along(by_first))
        if by_point is not None:
            by_logs = fit.by_logs + self._by_logs(found, by_amounts, by_state)
            by_unknowns = np.matvec(by_point[..., 1:], by_logs) - by_point[..., 0]
            gradient = np.hstack([gradient, by_unknowns @ self.axes])
        energy[~np.isfinite(energy + gradient.sum(axis=1))] = np.inf
        return (gradient, energy) if position.ndim > 1 else (gradient[0], float(energy[0]))

    def _by_logs(self, found: _Steps, by_amounts: Floats, by_state: Floats) -> Floats:
        """Return the energy's gradient along the logs of the factors, as far as they move u and its volume."""
        fitted, (weights, variances) = self.directions, self.rooted.split(found.factors)
        # Both are along logs: of λ, and of the force.
        by_value = (0.5 - by_amounts * (found.spread / 2 + found.step)) * (1 - 1 / found.curvature)
        by_force = by_amounts * found.force / found.curvature
        by_class = (by_value + by_force) / found.weight @ fitted.class_shares.T
        by_group = (by_value + by_force / 2) / found.variance @ fitted.group_shares.T
        by_first = self.rooted.by_group(by_state * found.first.by_std, variances.shape[1])
        return np.hstack([weights * by_class, -variances * by_group - by_first / 2])

    def logs(self, rows: Floats) -> Floats:
        """Return the logs of the factors for rows of positions."""
        if not len(self.best):
            return np.zeros((len(rows), self.scales.count))
        return self.scales.logs_of(self.scales.density.numbers(self.points(rows)))

    def values(self, position: Floats) -> Floats:
        """Return the state and then the Unknowns."""
        rows = np.atleast_2d(position)
        logs = self.logs(rows)
        found = self.rooted.place(self.steps(rows, logs).u, logs).state
        if len(self.best):
            found = np.hstack([found, self.scales.density.numbers(self.points(rows))])
        return found if position.ndim > 1 else found[0]
