"""Fit product coordinates to a posterior.

Among many elements the peak is no typical state: where data say little, a lognormal element has its median there,
and totals have the mean. So the peak is only a start. The coordinates are moved to where the energy is least on
average over some fixed standard normal positions, and the directions are found again about those states.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import optimize
from scipy.linalg import solve_triangular
from scipy.sparse.linalg import aslinearoperator

from fipsdask.errors import SolveError
from fipsdask.inference.sampled.products.coordinates import Directions, ProductCoordinates
from fipsdask.inference.sampled.products.peak import APART, higher_peak, rough_peak, several_peaks
from fipsdask.inference.sampled.products.rooted import Rooted
from fipsdask.inference.sampled.scales import Scales
from fipsdask.inference.unknowns.peaks import DEEPEST_RIVAL
from fipsdask.inference.unknowns.starts import LEAST_GAP, handovers
from fipsdask.linalg.arrays import Floats, cut
from fipsdask.linalg.covariances.roots import BaseRoot
from fipsdask.linalg.leading import leading

LEAST_VALUE = 1.0  # directions in which the data add less to the prior's curvature are left to the chains
PRECISE, TOO_PRECISE = 1e6, 1e15  # curvatures from which rounding shows in the weakest directions, and swamps them
PANEL_ENTRIES = 2**20
LEAST_PAIRS, MOST_PAIRS, PAIRED_ENTRIES = 3, 32, 2**15  # of opposite positions that the energy is averaged over
MOST_ROUNDS, MOVES = 8, 20  # fits of the directions, and steps of the optimizer after each
SETTLED = 1.0  # stds of the Unknowns by which a last round moves them
STEP = 1e-3  # of a difference


class Sensitivity(BaseRoot):
    """A, the derivative of the standardized observations along u. The data's curvature is AᵀA."""

    def __init__(self, rooted: Rooted, state: Floats, slope: Floats, logs: Floats) -> None:
        self.rooted, self.slope = rooted, slope
        self.scales, self.jacobian = rooted.likelihood.gauss_newton(state, rooted.split(logs)[0])
        super().__init__(len(self.scales), len(rooted.proper))

    def _matmat(self, panel: Floats) -> Floats:
        changes = self.slope * self.rooted.normals(panel.T)
        return (self.rooted.likelihood.pushed(self.jacobian, changes) * self.scales).T

    def _rmatmat(self, panel: Floats) -> Floats:
        return self.rooted.pulled(self.on_normals(panel)).T

    def on_normals(self, panel: Floats) -> Floats:
        """Return rows that Cᵀ takes to the columns of Aᵀ @ panel."""
        return self.slope * self.rooted.likelihood.pulled([self.jacobian], panel.T * self.scales)

    def runs(self, count: int) -> list[slice]:
        """Return runs of `count` columns that are few enough to pass through the state together."""
        return cut(count, PANEL_ENTRIES // max(self.shape))

    def squared(self, panel: Floats) -> Floats:
        """Return AAᵀ @ panel."""
        out = np.empty(panel.shape)
        for some in self.runs(panel.shape[1]):
            out[:, some] = self._matmat(self._rmatmat(panel[:, some]))
        return out


def fit(rooted: Rooted, scales: Scales, most: int, most_held: int) -> ProductCoordinates:
    """Fit at `most` so many directions. Up to `most_held` are kept as an array, and more go through products.

    The fit is about the highest peak that is found, and a rival to that is an error.
    """
    about = partial(_fit_about, rooted, scales, most, most_held)
    peak = rough_peak(rooted, scales.logs(scales.start))
    found, depth = about(peak, scales.start)
    second = np.inf
    for point in handovers(scales.parameters, scales.start, found.best):
        with suppress(SolveError, np.linalg.LinAlgError):  # a start may be absurd
            other, own = about(start := rough_peak(rooted, scales.logs(point)), point)
            move = other.best - found.best
            if np.abs(move).max() > LEAST_GAP and np.abs(np.linalg.solve(found.axes, move)).max() > APART:
                second = min(second, max(own, depth))
                found, depth, peak = (other, own, start) if own < depth else (found, depth, peak)
    if second < depth + 2 * DEEPEST_RIVAL:  # twice, since these depths are rough
        raise several_peaks(
            "different Unknowns can take up a conflict between sites, or with the prior",
            "Give the sites offsets of their own, widen the prior",
        )
    if rooted.prior.lognormal and (higher := higher_peak(rooted, scales.logs(found.best), peak)) is not None:
        return about(higher, found.best)[0]
    return found


def _fit_about(
    rooted: Rooted, scales: Scales, most: int, most_held: int, peak: Floats, point: Floats
) -> tuple[ProductCoordinates, float]:
    """Also return the average energy, which is near the negative log of the peak's mass, but for a constant."""
    logs, width = scales.logs(point), len(rooted.proper)
    pairs = int(np.clip(PAIRED_ENTRIES // width, LEAST_PAIRS, MOST_PAIRS))
    half = np.pad(np.random.default_rng(1).standard_normal((pairs, width)), [(0, 0), (0, len(point))])
    positions, u = np.vstack([half, -half]), peak[None]
    vectors: Floats = np.zeros((len(rooted.likelihood.observed), 0))
    for number in range(MOST_ROUNDS):
        placed, centre = rooted.place(u, np.tile(logs, (len(u), 1))), u.mean(axis=0)
        sensitivity = Sensitivity(rooted, placed.state.mean(axis=0), placed.slope.mean(axis=0), logs)
        values, vectors = leading(sensitivity.squared, vectors, LEAST_VALUE, most) if most else (np.zeros(0), vectors)
        is_used = values > LEAST_VALUE
        directions = _directions(sensitivity, values[is_used], vectors[:, is_used], logs, most_held)
        held = directions.along(rooted.proper * centre[None])[0]
        found = ProductCoordinates(rooted, scales, directions, centre, held, 0 * centre, point, np.eye(len(point)))
        with np.errstate(all="ignore"):
            found = _scaled(_moved(_scaled(found, positions), positions), positions)
        move, point = np.linalg.solve(found.axes, found.best - point), found.best
        if number and np.abs(move).max(initial=0) < SETTLED:
            break
        logs = scales.logs(point)
        u = found.steps(positions, found.logs(positions)).u
    with np.errstate(all="ignore"):
        return found, _averaged(np.zeros(found.size), found, positions)[0] - np.linalg.slogdet(found.axes)[1]


def _directions(sensitivity: Sensitivity, values: Floats, vectors: Floats, logs: Floats, most_held: int) -> Directions:
    """Return V = AᵀW/√λ for eigenvectors W of AAᵀ."""
    rooted, largest = sensitivity.rooted, values.max(initial=0)
    if not largest < TOO_PRECISE:
        raise SolveError(
            f"The observations are {largest**0.5:.0e} times as precise as the prior, which is beyond what products "
            "can resolve. Tighten the widest prior stds and loosen the smallest errors, or use method='state'."
        )
    weights = vectors / np.sqrt(values)
    if largest > PRECISE:  # V must be orthonormal, or step 2 would change volumes
        lower = np.linalg.cholesky(weights.T @ sensitivity.squared(weights))
        weights = solve_triangular(lower, weights.T, lower=True).T
    (of_data, of_prior), is_held = rooted.split(logs), len(values) <= most_held
    basis = np.empty((len(values) if is_held else 0, sensitivity.shape[1]))
    groups = np.ones((len(values), len(of_prior)))
    for some in sensitivity.runs(len(values)) if is_held or len(of_prior) > 1 else ():
        seen = sensitivity.on_normals(weights[:, some])
        own = rooted.pulled(seen)
        groups[some] = rooted.by_group(seen * rooted.normals(own), len(of_prior)).clip(min=0)
        if is_held:
            basis[some] = own
    classes = np.zeros((len(of_data), len(values)))
    np.add.at(classes, rooted.likelihood.class_of, vectors**2)
    gains = sensitivity.scales[:, None] * weights * values
    whole = basis.T if is_held else sensitivity.T @ aslinearoperator(weights)
    return Directions(whole, values, gains, logs, classes, groups.T / groups.sum(axis=1))


def _averaged(shift: Floats, found: ProductCoordinates, positions: Floats) -> tuple[float, Floats]:
    gradients, energies = found.energy(positions + shift)
    if not np.isfinite(energies).all():  # a wall that the optimizer can back away from
        return 1e100, shift
    return float(energies.mean()), gradients.mean(axis=0)


def _moved(found: ProductCoordinates, positions: Floats) -> ProductCoordinates:
    """Return the coordinates with their origin where the average energy is least, or some way towards there."""
    options, start = {"maxiter": MOVES, "gtol": 0.02, "ftol": 0}, np.zeros(found.size)
    shift = optimize.minimize(_averaged, start, (found, positions), "L-BFGS-B", jac=True, options=options).x
    return replace(found, origin=found.origin + shift[: len(found.centre)], best=found.points(shift[None])[0])


def _scaled(found: ProductCoordinates, positions: Floats) -> ProductCoordinates:
    """Return the coordinates with axes that whiten the Unknowns, but reach no further than 1 in their coordinates."""
    if not (count := len(found.best)):
        return found
    plain, pair = replace(found, axes=np.eye(count)), positions[:: len(positions) // 2]
    shifts = STEP * np.eye(count + 1, found.size, found.size - count)  # the last is none
    gradients = np.array([_averaged(shift, plain, pair)[1][-count:] for shift in shifts])
    hessian = (gradients[:-1] - gradients[-1]) / STEP
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    return replace(found, axes=vectors / np.sqrt(np.abs(values).clip(min=1)) @ vectors.T)
