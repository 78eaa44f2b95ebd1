"""Three or more Unknowns whose evidence is dear: their density is interpolated between exact values.

What the proposal misses of the log density is smooth and small, so a Gaussian process fits it from a few hundred values
at most. Leaving each value out in turn measures the error, and values are added until that is small. The state is then
averaged over a few nodes that have the mean and the covariance of the Unknowns, and whose exact values test the fit.
"""

from dataclasses import dataclass
from itertools import product
from math import ceil

import numpy as np
from scipy import special
lazy from scipy import optimize, spatial

from fipsdask.errors import SolveError
from fipsdask.inference.mixed.integral import Integral
from fipsdask.inference.mixed.proposal import Proposal
from fipsdask.inference.mixed.sampling import ADVICE
from fipsdask.inference.unknowns.density import Density
from fipsdask.linalg.arrays import Floats, Ints, cut
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.runtime import progress
from fipsdask.solvers.gaussian.protocol import Estimate
from fipsdask.solvers.planning.unknowns import MOST_NODES, MOST_PAIRED, first_values

FINE_POINTS = 2**15  # at which the interpolated density is taken, for quantiles and draws
MOST_VALUES = 1500
MOST_ERROR = 0.15  # of the log density, as a root mean square over the posterior
MOST_MISSED = 2 * MOST_ERROR  # at the nodes, which are so few that chance has a part
LENGTHS, NUGGETS = (0.75, 1.5, 3.0, 6.0), (1e-6, 1e-4, 1e-2, 1.0, 100.0)  # of the processes that are tried
LEAST_SHARE = 1e-4  # of a peak that has nodes
NARROW = 0.08  # the std of an Unknown's log, up to which one set of nodes serves
MOST_SETS = 4
TRIES, DIRECTIONS = 100, 50  # sets of nodes that are tried, and the lines along which their moments are compared


@dataclass(frozen=True, eq=False)
class EmulatedIntegral(Integral):
    cloud: Floats  # the fine points
    masses: Floats
    nodes: Ints  # the node that stands for each of them
    evidence: Estimate

    def log_mass(self) -> Estimate:
        return self.evidence

    def fine(self) -> tuple[Floats, Floats]:
        return self.cloud, self.masses

    def draws(self, seed: int, count: int) -> Floats:
        pick = special.ndtr(RandomStreams(seed, slice(0, count)).normal("unknowns", 1)[0])
        return self.cloud[np.searchsorted(np.cumsum(self.masses)[:-1], pick)]

    def node_for(self, point: Floats) -> int:
        return int(self.nodes[np.abs(self.cloud[:, 0] - point[0]).argmin()])


def emulate(density: Density, proposal: Proposal, effective_size: int) -> EmulatedIntegral:
    """Return the integral once its error is that of `effective_size` independent draws or less, or raise."""
    rng, size = np.random.default_rng(0), len(density.parameters)
    wider = proposal.widened(1 + 0.7 / np.sqrt(size))
    cloud = wider.draw(max(FINE_POINTS, 8 * effective_size), rng)
    parts, drawn_at = proposal.by_part(cloud).argmax(axis=0), wider.log_density(cloud)
    chosen = np.arange(min(first_values(size) * len(proposal.parts), MOST_VALUES))
    heights = density(cloud[chosen])
    try:
        while True:
            logs, squares = _interpolated(proposal, cloud, parts, chosen, heights)
            masses = special.softmax(logs - drawn_at)
            error = float(np.sqrt(masses @ squares[parts]))
            reached = 1 / (error**2 / len(chosen) + masses @ masses)
            if error <= MOST_ERROR and reached >= effective_size:
                evidence = Estimate(special.logsumexp(logs - drawn_at) - np.log(len(cloud)), reached**-0.5)
                integral, places = _condensed(density, cloud, parts, masses, evidence, rng)
                # The process was chosen for its small error, so only values that it has not seen are a fair test.
                missed = float(np.sqrt(integral.weights @ (integral.rows[:, 0] - logs[places]) ** 2))
                if missed <= MOST_MISSED:
                    return integral
                error, is_new = missed, ~np.isin(places, chosen)
                chosen, heights = np.append(chosen, places[is_new]), np.append(heights, integral.rows[is_new, 0])
            if len(chosen) >= MOST_VALUES:
                raise SolveError(
                    f"The integral over the {size} Unknowns has not converged on {len(chosen):,} solves: their log "
                    f"density is known to {error:.2f} ({MOST_ERROR} is needed), and the effective size is "
                    f"{reached:,.0f} ({effective_size:,} are needed). Coarsen the state, or {ADVICE}"
                )
            progress.report_convergence(f"error of the Unknowns' log density {error:.2f} ({MOST_ERROR} is good)")
            chances = np.sqrt(masses) + 1e-300  # which reaches into the tails
            chances[chosen] = 0
            more = rng.choice(len(cloud), len(chosen) // 2, replace=False, p=chances / chances.sum())
            chosen, heights = np.append(chosen, more), np.append(heights, density(cloud[more]))
    finally:
        progress.report_convergence("")


def _condensed(
    density: Density, cloud: Floats, parts: Ints, masses: Floats, evidence: Estimate, rng: np.random.Generator
) -> tuple[EmulatedIntegral, Ints]:
    """Return the integral on a few nodes for each peak, and their places in the cloud."""
    kept = np.flatnonzero((masses > 0) & (np.bincount(parts, masses)[parts] >= LEAST_SHARE))
    points, parts, masses = cloud[kept], parts[kept], masses[kept] / masses[kept].sum()
    places, weights, nodes = list[int](), list[float](), np.zeros(len(kept), np.int64)
    for own in (parts == part for part in np.unique(parts)):
        share = masses[own].sum()
        picked, shares, nearest = _nodes(points[own], masses[own] / share, rng)
        nodes[own] = len(places) + nearest
        places.extend(kept[own][picked])
        weights.extend(share * shares)
    rows = density.rows(cloud[places])
    return EmulatedIntegral(cloud[places], np.array(weights), rows, points, masses, nodes, evidence), np.array(places)


def _interpolated(
    proposal: Proposal, cloud: Floats, parts: Ints, chosen: Ints, heights: Floats
) -> tuple[Floats, Floats]:
    """Return the log density at all points from its `heights` at the chosen, and its mean square error in each part."""
    logs, squares, size = proposal.log_density(cloud), np.zeros(len(proposal.parts)), cloud.shape[1]
    for k, part in enumerate(proposal.parts):
        is_here = (parts[chosen] == k) & np.isfinite(heights + logs[chosen])
        own, known = np.flatnonzero(parts == k), chosen[is_here]
        if len(known) < 3:
            logs[own], squares[k] = logs[own] + part.log_mass, 1.0
            continue
        # Nine tenths of a Gaussian's mass lie less than this below its top. Values that lie deeper count less.
        bulk = heights[is_here].max() - size / 2 - np.sqrt(2 * size)
        relevance = np.exp(np.clip(heights[is_here] - bulk, -20, 0))
        missed = np.maximum(heights[is_here], bulk - 20) - logs[known]
        fitted, squares[k] = _regression(
            part.standardized(cloud[known]), missed, relevance, part.standardized(cloud[own])
        )
        logs[own] += fitted
    return logs, squares


def _regression(points: Floats, values: Floats, relevance: Floats, wanted: Floats) -> tuple[Floats, float]:
    """Return what the Gaussian process that best predicts each value from the others gives, and its error in that."""

    def kernel(some: Floats, length: float) -> Floats:
        squares = spatial.distance.cdist(some, points, "sqeuclidean")
        return np.asarray(1 + np.exp(-0.5 * squares / length**2 / points.shape[1]))

    level, tried = np.average(values, weights=relevance), []
    for length, nugget in product(LENGTHS, NUGGETS):
        inverse = np.linalg.inv(kernel(points, length) + np.diag(nugget / relevance))
        coefficients = inverse @ (values - level)
        errors = coefficients / np.diagonal(inverse)
        tried.append((float(np.average(errors**2, weights=relevance)), length, coefficients))
    error, length, coefficients = min(tried, key=lambda each: each[0])
    fitted = level + np.concatenate([kernel(wanted[some], length) @ coefficients for some in cut(len(wanted), 2000)])
    return np.minimum(fitted, values.max() + 1), error  # far from all values, a process can swing wide


def _nodes(cloud: Floats, masses: Floats, rng: np.random.Generator) -> tuple[Ints, Floats, Ints]:
    """Return a few of the points, weights that give those the moments of all, and the node of each point."""
    centred, size = cloud - masses @ cloud, cloud.shape[1]
    root = np.linalg.cholesky(centred.T * masses @ centred + 1e-12 * np.eye(size))
    z, directions = np.linalg.solve(root, centred.T).T, rng.standard_normal((size, DIRECTIONS))
    along = z @ (directions / np.linalg.norm(directions, axis=0))
    first, second = np.triu_indices(size) if size <= MOST_PAIRED else np.diag_indices(size)
    moments = np.concatenate([[1], np.zeros(size), first == second])
    higher, tried = [masses @ along**power for power in (2, 3, 4)], []
    # Many sets of nodes have these moments. Those that come nearest to the next moments too are the best.
    for drawn in rng.choice(len(cloud), (TRIES, 8 * len(moments)), p=masses):
        some = np.unique(drawn)
        own = z[some].T
        weights, missed = optimize.nnls(np.vstack([np.ones(len(some)), own, own[first] * own[second]]), moments)
        errors = [np.mean((weights @ along[some] ** power - right) ** 2) for power, right in enumerate(higher, 2)]
        tried.append((1e4 * missed**2 + np.dot(errors, [9, 1, 1 / 16]), some[weights > 0], weights[weights > 0]))
    # The wider the Unknowns spread, the more the next moments matter, and the more sets are averaged.
    count = min(ceil(np.linalg.norm(root, axis=1).max() / NARROW), MOST_SETS, max(MOST_NODES // len(moments), 1))
    _, sets, shares = zip(*sorted(tried, key=lambda each: each[0])[:count], strict=True)
    places, same = np.unique(np.concatenate(sets), return_inverse=True)
    weights = np.bincount(same, np.concatenate(shares))
    places, weights = places[np.argsort(weights)], np.sort(weights) / weights.sum()
    # From the lightest up, each node takes the nearest points that are left, until it has its weight.
    nodes, left = np.full(len(cloud), len(places) - 1), np.arange(len(cloud))
    for k, place in enumerate(places[:-1]):
        left = left[np.argsort(np.linalg.norm(z[left] - z[place], axis=1))]
        taken = np.searchsorted(np.cumsum(masses[left]), weights[k])
        nodes[left[:taken]], left = k, left[taken:]
    return places, weights, nodes
