"""Coordinates in which the posterior is nearly standard normal, for any values of the Unknowns.

They follow the Gaussian that fits the peak: v = centre + V(z/√h - r/h). V whitens the curvature at the Unknowns'
best values. Each class of observations and group of elements has a share of the curvature h and of the pull r along
each column, which its factor scales. That straightens the funnel between the Unknowns and the state. It is a change
of variables, so how well it fits decides only how fast the chains mix.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.blas import dtrmv

from fipsdask.errors import SolveError
from fipsdask.inference.sampled.lognormal import mode
from fipsdask.inference.sampled.lognormal.target import Target, times
from fipsdask.inference.unknowns.peaks import Peak, climb
from fipsdask.linalg.arrays import Floats, column_dots

MOST_FITS = 12
SETTLED = 0.3  # stds of the Unknowns by which a last fit moves them
RAISED = 3.0  # each Unknown in turn starts this far above the others, in log units
DEEPEST_RIVAL = 5.0  # a peak whose log mass is further below the largest holds less than the Monte Carlo error


@dataclass(frozen=True, eq=False)
class StandardCoordinates:
    """A position holds z, and then the whitened coordinates of the Unknowns."""

    target: Target
    centre: Floats
    basis: Floats  # V, which is upper triangular without Unknowns
    best: Floats  # the Unknowns' coordinates
    axes: Floats
    logs: Floats  # of the factors at which the basis was made
    shares: Floats  # column x factor
    pulls: Floats
    rivals: tuple[Floats, ...] = ()  # the positions of other peaks that matter

    @property
    def size(self) -> int:
        return len(self.centre) + len(self.best)

    def _place(self, z: Floats, logs: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        factors = np.exp(logs - self.logs)
        curvature, pull = self.shares @ factors, self.pulls @ (factors - 1)
        return self.centre + self.basis @ (z / np.sqrt(curvature) - pull / curvature), factors, curvature, pull

    def energy(self, position: Floats) -> tuple[Floats, float]:
        """Return the gradient and the value of the negative log density."""
        target, z = self.target, position[: len(self.centre)]
        if not len(self.best):
            terms = target.terms(self.centre + dtrmv(self.basis.T, z, lower=1, trans=1), self.logs, target.precision)
            return dtrmv(self.basis.T, terms.gradient, lower=1), terms.energy
        point = self.best + self.axes @ position[len(z) :]
        expanded, jacobian = target.scales.expand(point)
        if not np.isfinite(jacobian).all():
            return np.zeros(self.size), np.inf
        precision, log_det = target.correlation_at(point)
        v, factors, curvature, pull = self._place(z, expanded[1:])
        terms = target.terms(v, expanded[1:], precision)
        along, root = terms.gradient @ self.basis, np.sqrt(curvature)
        by_curvature = (along * (pull / curvature - 0.5 * z / root) + 0.5) / curvature
        by_logs = target.by_logs(terms, expanded[1:]) + factors * (
            by_curvature @ self.shares - along / curvature @ self.pulls
        )
        by_point = jacobian @ np.append(-1.0, by_logs) + target.by_correlation(point, terms.scaled)
        energy = terms.energy + np.log(root).sum() + 0.5 * log_det - expanded[0]
        return np.append(along / root, by_point @ self.axes), float(energy)

    def values(self, position: Floats) -> Floats:
        """Return the state and then the Unknowns."""
        z, scales = position[: len(self.centre)], self.target.scales
        if not len(self.best):
            return self.target.state(self.centre + dtrmv(self.basis.T, z, lower=1, trans=1))
        point = self.best + self.axes @ position[len(z) :]
        return np.append(self.target.state(self._place(z, scales.logs(point))[0]), scales.density.numbers(point))

    def position(self, other: StandardCoordinates) -> Floats:
        """Return the position of the peak that other coordinates are about."""
        v = self.target.coordinates(other.values(np.zeros(self.size))[: len(self.centre)])
        if not len(self.best):
            return solve_triangular(self.basis, v - self.centre, check_finite=False)
        middle, _, curvature, _ = self._place(0 * self.centre, self.target.scales.logs(other.best))
        z = np.linalg.solve(self.basis, v - middle) * np.sqrt(curvature)
        return np.append(z, np.linalg.solve(self.axes, other.best - self.best))

    def evidence(self, points: Floats) -> Floats:
        """Return the log density at z = 0: the Laplace approximation to that of the Unknowns alone."""
        plain = replace(self, best=0 * self.best, axes=np.eye(len(self.best)))
        with np.errstate(all="ignore"):
            found = [-plain.energy(np.append(0 * self.centre, point))[1] for point in points]
        return np.nan_to_num(found, nan=-np.inf, neginf=-np.inf)


def fit(target: Target) -> StandardCoordinates:
    """Return the coordinates about the peak with the most mass, of those that dispersed starts lead to."""
    parameters, start = target.scales.parameters, target.scales.start
    found = [_fit_from(target, target.mean, start)]
    each = [np.isin(np.arange(len(start)), parameters.positions(name)) for name in parameters.unknowns]
    starts = [(target.mean, start + RAISED * own) for own in each]
    starts += [(x, start) for x in mode.far_starts(target, target.scales.logs(start))]
    for x, point in starts:
        with suppress(SolveError, np.linalg.LinAlgError), np.errstate(all="ignore"):  # a start may be absurd
            other, peak = _fit_from(target, x, point)
            if np.isfinite(peak.log_mass) and all(np.abs(known.position(other)).max() > 1 for known, _ in found):
                found.append((other, peak))
    (best, highest), *others = sorted(found, key=lambda pair: -pair[1].log_mass)
    rivals = [other for other, peak in others if peak.log_mass > highest.log_mass - DEEPEST_RIVAL]
    return replace(best, rivals=tuple(map(best.position, rivals)))


def _fit_from(target: Target, x: Floats, point: Floats) -> tuple[StandardCoordinates, Peak]:
    """Find the state's peak and the Unknowns' in turn."""
    for number in range(MOST_FITS):
        logs, (precision, _) = target.scales.logs(point), target.correlation_at(point)
        for _ in range(1 if number else 2):
            target = target.with_knees(x, logs, precision)
            centre, lower = mode.find_mode(target, x, logs, precision)
            x = target.state(centre)
        basis = np.ascontiguousarray(solve_triangular(lower, np.eye(len(x)), lower=True, check_finite=False).T)
        volume = float(np.log(np.diagonal(basis)).sum())  # which the energy leaves out, and which differs between peaks
        if not len(point):
            none, height = np.eye(0), volume - target.terms(centre, logs, precision).energy
            return StandardCoordinates(target, centre, basis, point, none, logs, none, none), Peak(
                point, height, point, none
            )
        found = StandardCoordinates(target, centre, *_shared(target, centre, basis, point, logs, precision))
        peak = climb(found.evidence, point, target.scales.start)
        if np.abs(np.linalg.solve(peak.axes, peak.top - point)).max() < SETTLED:
            break
        move = peak.top - point
        longest = float(np.abs(move).max())
        point = point + move / max(1.0, longest / 3)
    return replace(found, best=peak.top, axes=peak.axes), replace(peak, height=peak.height + volume)


def _shared(
    target: Target, centre: Floats, basis: Floats, point: Floats, logs: Floats, precision: Floats
) -> tuple[Floats, Floats, Floats, Floats, Floats, Floats]:
    """Turn the basis so that it parts the factors' curvatures as far as one basis can, and share those out."""
    terms, classes, groups = target.terms(centre, logs, precision), len(target.sizes), target.groups
    prior, weights = mode.curvatures(target, terms, logs, precision)[1], np.exp(logs[:classes])
    # Any sum with different weights has the eigenvectors that its terms have in common.
    data = mode.curvatures(target, terms, logs + np.log1p(np.arange(len(logs)) / len(logs)) - 3, precision)[0]
    marks = np.sqrt(1 + groups / len(logs))
    basis = basis @ np.linalg.eigh(basis.T @ (data + marks[:, None] * prior * marks) @ basis)[1]
    members, sloped = np.eye(len(logs) - classes)[groups], terms.slope[:, None] * basis
    shares = [weight * column_dots(sloped, gram @ sloped) for weight, gram in zip(weights, target.grams, strict=True)]
    shared = np.maximum(np.column_stack([*shares, (basis * (prior @ basis)).T @ members]), 0)
    # The half variance between a lognormal's log mean and its mean log adds a pull that no factor changes.
    away = terms.scaled - np.where(np.arange(len(centre)) < target.count, terms.std / 2, 0)
    drawn = terms.stretch / terms.std * times(precision, away)
    pulls = basis.T @ np.column_stack([(weights[:, None] * terms.pulls * terms.slope).T, drawn[:, None] * members])
    return basis, point, np.eye(len(point)), logs, shared / shared.sum(axis=1, keepdims=True), pulls
