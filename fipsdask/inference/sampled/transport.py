"""Coordinates in which the posterior is nearly standard normal, for any values of the Unknowns.

They follow the Gaussian that fits the peak: v = centre + V(z/√h - r/h). V whitens the curvature at the Unknowns'
best values. Each class of observations and group of elements has a share of the curvature h and of the pull r along
each column, which its factor scales. That straightens the funnel between the Unknowns and the state. It is a change
of variables, so how well it fits decides only how fast the chains mix.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.blas import dtrmv, strmv
lazy from scipy import optimize

from fipsdask.errors import SolveError
from fipsdask.inference.sampled import mode
from fipsdask.inference.sampled.prior import FEW_ROWS, LARGE, times
from fipsdask.inference.sampled.target import Target
from fipsdask.inference.unknowns.peaks import DEEPEST_RIVAL, Peak, climb
from fipsdask.inference.unknowns.starts import handovers
from fipsdask.linalg.arrays import Floats, column_dots, cut

MOST_FITS, MOST_CLIMBS = 12, 150
POINTS_AT_ONCE = 32
NEAR_ENOUGH = 1e-4  # what a fit's centre may lack of the peak's log density
UNSEEN = 1e-3  # a change in the log density
SETTLED = 0.3  # stds of the Unknowns by which a last fit moves them
RAISED = 3.0  # each Unknown in turn starts this far above the others, in log units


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

    def _turn(self, rows: Floats, back: bool = False) -> Floats:
        """Return V times each row, or Vᵀ times each."""
        rows = rows.astype(self.basis.dtype, copy=False)
        if len(self.best) or len(self.basis) < LARGE or len(rows) > FEW_ROWS:
            return (rows @ (self.basis if back else self.basis.T)).astype(np.float64, copy=False)
        trmv = strmv if self.basis.dtype == np.float32 else dtrmv
        return np.array([trmv(self.basis.T, row, lower=1, trans=not back) for row in rows], np.float64)

    def _place(self, z: Floats, logs: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        factors = np.exp(logs - self.logs)
        curvature, pull = factors @ self.shares.T, (factors - 1) @ self.pulls.T
        return self.centre + self._turn(z / np.sqrt(curvature) - pull / curvature), factors, curvature, pull

    def energy(self, position: Floats) -> tuple[Floats, Any]:
        """Return the gradient and the value of the negative log density, at one position or at each of some rows."""
        if position.ndim == 1:
            gradients, energies = self.energy(position[None])
            return gradients[0], float(energies[0])
        if not len(self.best):
            logs = self.logs[None].repeat(len(position), axis=0)
            terms = self.target.terms(self.centre + self._turn(position), logs, self.target.precision)
            return self._turn(terms.gradient, back=True), terms.energy
        if self.target.is_fixed:
            return self._with_unknowns(position)
        each = [self._with_unknowns(row[None]) for row in position]
        return np.concatenate([gradient for gradient, _ in each]), np.concatenate([energy for _, energy in each])

    def _with_unknowns(self, positions: Floats) -> tuple[Floats, Floats]:
        """If the Unknowns change the prior's correlation, there is one row."""
        target, z = self.target, positions[:, : len(self.centre)]
        points = self.best + positions[:, len(self.centre) :] @ self.axes.T
        expanded, jacobian = target.scales.expand(points)
        is_lost = ~np.isfinite(jacobian).all(axis=(1, 2))
        if is_lost.all():
            return np.zeros(positions.shape), np.full(len(positions), np.inf)
        (precision, log_det), logs = target.correlation_at(points[0]), expanded[:, 1:]
        v, factors, curvature, pull = self._place(z, logs)
        terms = target.terms(v, logs, precision)
        along, root = self._turn(terms.gradient, back=True), np.sqrt(curvature)
        by_curvature = (along * (pull / curvature - 0.5 * z / root) + 0.5) / curvature
        by_logs = target.by_logs(terms) + factors * (by_curvature @ self.shares - along / curvature @ self.pulls)
        by_point = np.matvec(jacobian[:, :, 1:], by_logs) - jacobian[:, :, 0]
        if not target.is_fixed:
            by_point += target.by_correlation(points[0], terms.prior.scaled)
        energies = terms.energy + np.log(root).sum(axis=1) + 0.5 * log_det - expanded[:, 0]
        gradients = np.concatenate([along / root, by_point @ self.axes], axis=1)
        gradients[is_lost], energies[is_lost] = 0.0, np.inf
        return gradients, energies

    def values(self, position: Floats) -> Floats:
        """Return the state and then the Unknowns, at one position or at each of some rows."""
        if position.ndim == 1:
            return self.values(position[None])[0]
        z, scales = position[:, : len(self.centre)], self.target.scales
        if not len(self.best):
            return self.target.map.at(self.centre + self._turn(z)).state
        numbers = scales.density.numbers(self.best + position[:, len(self.centre) :] @ self.axes.T)
        v = self._place(z, scales.logs_of(numbers))[0]
        return np.hstack([self.target.map.at(v).state, numbers])

    def position(self, other: StandardCoordinates) -> Floats:
        """Return the position of the peak that other coordinates are about."""
        v = self.target.map.coordinates(other.values(np.zeros(self.size))[: len(self.centre)])
        if not len(self.best):
            return solve_triangular(self.basis, v - self.centre, check_finite=False)
        middle, _, curvature, _ = self._place(0 * v[None], self.target.scales.logs(other.best)[None])
        z = np.linalg.solve(self.basis, v - middle[0]) * np.sqrt(curvature[0])
        return np.append(z, np.linalg.solve(self.axes, other.best - self.best))

    def evidence(self, points: Floats) -> Floats:
        """Return the log density at z = 0: the Laplace approximation to that of the Unknowns alone."""
        plain = replace(self, best=0 * self.best, axes=np.eye(len(self.best)))
        positions = np.pad(points, ((0, 0), (len(self.centre), 0)))
        with np.errstate(all="ignore"):
            found = [-plain.energy(positions[some])[1] for some in cut(len(points), POINTS_AT_ONCE)]
        return np.nan_to_num(np.concatenate(found), nan=-np.inf, neginf=-np.inf)


def fit(
    target: Target,
    guesses: Sequence[Floats] = (),
    around: Callable[[StandardCoordinates], Sequence[Floats]] = lambda _: (),
) -> StandardCoordinates:
    """Return the coordinates about the peak with the most mass, of those that dispersed starts lead to.

    The search starts from any `guesses` of the state, then from the prior, and then from the states that `around`
    gives for the best peak so far, and from other Unknowns in the place of those that have grown there.
    """
    parameters, start = target.scales.parameters, target.scales.start
    first, *rest = (target.start(target.scales.logs(start), x) for x in (*guesses, None))
    found = [_fit_from(target, first, start)]
    each = [np.isin(np.arange(len(start)), parameters.positions(name)) for name in parameters.unknowns]
    starts = [(first, start + RAISED * own) for own in each]
    starts += [(x, start) for x in rest + mode.far_starts(target, first, target.scales.logs(start))]
    searched = None
    while True:
        for x, point in starts:
            with suppress(SolveError, np.linalg.LinAlgError), np.errstate(all="ignore"):  # a start may be absurd
                if _leads_back(found[0][0], x):
                    continue
                other, peak = _fit_from(target, x, point)
                if np.isfinite(peak.log_mass) and all(np.abs(known.position(other)).max() > 1 for known, _ in found):
                    found.append((other, peak))
        if (best := max(found, key=lambda pair: pair[1].log_mass)[0]) is searched:
            break
        searched, starts = best, [(target.start(best.logs, x), best.best) for x in around(best)]
        starts += [(first, point) for point in handovers(parameters, start, best.best)]
    (best, highest), *others = sorted(found, key=lambda pair: -pair[1].log_mass)
    rivals = [other for other, peak in others if peak.log_mass > highest.log_mass - DEEPEST_RIVAL]
    return _compact(replace(best, rivals=tuple(map(best.position, rivals))))


def _leads_back(known: StandardCoordinates, x: Floats) -> bool:
    """Return whether the way uphill from a state ends at a known peak, if asking is cheaper than a new fit."""
    if len(known.best) or len(x) < LARGE:
        return False
    start = solve_triangular(known.basis, known.target.map.coordinates(x) - known.centre, check_finite=False)
    options = {"maxiter": MOST_CLIMBS, "gtol": 0.01}
    found = optimize.minimize(lambda z: known.energy(z)[::-1], start, jac=True, method="L-BFGS-B", options=options)
    return bool(np.abs(found.x).max() < 0.5)


def _compact(fitted: StandardCoordinates) -> StandardCoordinates:
    """Keep a large basis in single precision, which halves a step's time, if no density can tell the difference.

    The basis only chooses the points. The density at them is still computed in double precision.
    """
    if len(fitted.basis) < LARGE:
        return fitted
    size = np.abs(fitted.basis)
    with np.errstate(all="ignore"):
        # Tiny entries would become subnormal numbers, which are very slow.
        basis = np.where(size > 1e-12 * size.max(axis=1, keepdims=True), fitted.basis, 0).astype(np.float32)
        compact, positions = replace(fitted, basis=basis), np.random.default_rng(0).standard_normal((4, fitted.size))
        errors = compact.energy(positions)[1] - fitted.energy(positions)[1]
    return compact if np.abs(errors).max() < UNSEEN else fitted


def _fit_from(target: Target, x: Floats, point: Floats) -> tuple[StandardCoordinates, Peak]:
    """Find the state's peak and the Unknowns' in turn."""
    for number in range(MOST_FITS):
        logs, (precision, _) = target.scales.logs(point), target.correlation_at(point)
        for _ in range(1 if number else 2):
            target = target.with_knees(x, logs, precision)
            centre, lower = mode.find_mode(target, x, logs, precision, least_gain=NEAR_ENOUGH)
            x = target.map.at(centre).state
        basis = np.ascontiguousarray(solve_triangular(lower, np.eye(len(x)), lower=True, check_finite=False).T)
        volume = float(np.log(np.diagonal(basis)).sum())  # which the energy leaves out, and which differs between peaks
        if not len(point):
            none, height = np.eye(0), volume - float(target.terms(centre, logs, precision).energy[0])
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
    terms, classes, groups = target.terms(centre, logs, precision), target.likelihood.classes, target.prior.groups
    prior, (state, slope) = mode.prior_curvature(target, terms, precision), (terms.mapped.state, terms.mapped.slope)
    # Any sum with different weights has the eigenvectors that its terms have in common.
    data = mode.data_curvature(target, terms, logs, (1 + np.arange(classes) / len(logs)) / 20)
    marks = np.sqrt(1 + groups / len(logs))
    basis = basis @ np.linalg.eigh(basis.T @ (data + marks[:, None] * prior * marks) @ basis)[1]
    members = np.eye(len(logs) - classes)[groups]
    shares = [column_dots(basis, mode.data_curvature(target, terms, logs, own) @ basis) for own in np.eye(classes)]
    shared = np.maximum(np.column_stack([*shares, (basis * (prior @ basis)).T @ members]), 0)
    # A class's pull is what doubling its precision adds to the gradient.
    doubled = target.likelihood.at(state.repeat(classes, axis=0), logs[:classes] + np.log(2) * np.eye(classes))
    by_class = slope * (doubled.gradient - terms.data.gradient)
    # The half variance between a lognormal's log mean and its mean log adds a pull that no factor changes.
    away = terms.prior.scaled - np.where(np.arange(len(centre)) < target.prior.lognormal, terms.prior.std / 2, 0)
    drawn = target.prior.stretch(state[0], slope[0]) / terms.prior.std * times(away, precision)
    pulls = basis.T @ np.hstack([by_class.T, drawn.T * members])
    return basis, point, np.eye(len(point)), logs, shared / shared.sum(axis=1, keepdims=True), pulls
