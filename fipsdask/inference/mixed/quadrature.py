"""One or two Unknowns: the trapezoid rule on a lattice that grows outwards from the peak.

For a smooth density that dies away, the rule's error falls exponentially with the step, so comparing with every
second node bounds it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy import special

from fipsdask.errors import SolveError
from fipsdask.inference.mixed.integral import Integral
from fipsdask.inference.unknowns.density import Density
from fipsdask.inference.unknowns.peaks import Peak
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.solvers.gaussian.protocol import Estimate

LATTICE_REACH = 40.0  # in log units; a density that has not died away by then never does
SQUARES_REACH = 20.0  # how far up the lattice follows the density times a number's square, for the variances
LONGEST_STEP = 1.5  # in stds of a peak, which a lattice of longer steps could pass over
SUBCELLS = {1: 32, 2: 6}


@dataclass(frozen=True)
class Fineness:
    step: float  # in stds of the peak
    depth: float  # the lattice ends where the log density is this far below its top
    disagreement: float  # allowed between the rule and the one with twice its step
    most_nodes: int


FINE = Fineness(0.4, 14.0, 0.01, 40_000)
COARSE = Fineness(1.2, 10.0, 0.1, 1_000)


@dataclass(frozen=True, eq=False)
class Lattice(Integral):
    nodes: Ints
    centre: Floats
    steps: Floats  # points = centre + nodes @ steps.T
    step: float
    heavy: int | None  # a coordinate whose number has no finite variance

    def log_mass(self) -> Estimate:
        return Estimate(special.logsumexp(self.rows[:, 0]) + np.linalg.slogdet(self.steps)[1])

    @cached_property
    def _subcells(self) -> tuple[Floats, Floats]:
        """Small cells and their mass, interpolating linearly what the peak's Gaussian leaves of the log density."""
        size = self.nodes.shape[1]
        rest = self.rows[:, 0] - self.rows[:, 0].max() + self.step**2 * (self.nodes**2).sum(axis=1) / 2
        rest_at = {tuple(node): value for node, value in zip(self.nodes.tolist(), rest, strict=True)}
        corners = np.array(list(product((0, 1), repeat=size)))
        heights = np.array([[rest_at.get(tuple(c), -np.inf) for c in (node + corners).tolist()] for node in self.nodes])
        whole = np.isfinite(heights).all(axis=1)
        within = (np.array(list(product(range(SUBCELLS[size]), repeat=size))) + 0.5) / SUBCELLS[size]
        shares = np.where(corners[:, None], within, 1 - within).prod(axis=2)
        centres = (self.nodes[whole, None] + within).reshape(-1, size)
        logs = (heights[whole] @ shares).ravel() - self.step**2 * (centres**2).sum(axis=1) / 2
        return centres, special.softmax(logs)

    def fine(self) -> tuple[Floats, Floats]:
        centres, weights = self._subcells
        return self.centre + centres @ self.steps.T, weights

    def draws(self, seed: int, count: int) -> Floats:
        (centres, weights), size = self._subcells, self.nodes.shape[1]
        pick, *within = special.ndtr(RandomStreams(seed, slice(0, count)).normal("unknowns", 1 + size))
        thresholds = np.cumsum(weights)[:-1]
        chosen = centres[np.searchsorted(thresholds, pick)]
        return self.centre + (chosen + (np.transpose(within) - 0.5) / SUBCELLS[size]) @ self.steps.T

    def holds(self, point: Floats) -> bool:
        """Return whether the node nearest to a point is one of this lattice's."""
        return bool((self.nodes == np.round(np.linalg.solve(self.steps, point - self.centre))).all(axis=1).any())

    def spans(self, point: Floats) -> bool:
        """Return whether a point lies in one of the small cells that draws come from."""
        past = (np.linalg.solve(self.steps, point - self.centre) - self._subcells[0]) * SUBCELLS[len(point)]
        return bool((np.abs(past) <= 0.5).all(axis=1).any())

    def node_for(self, point: Floats) -> int:
        """Return a node near a draw, such that draws reach each node as often as its weight says.

        The nearest would not do that. Along each axis in turn, the node has the draw's conditional quantile.
        """
        (centres, masses), nodes = self._subcells, np.arange(len(self.nodes))
        for axis, place in enumerate(np.linalg.solve(self.steps, point - self.centre)):
            past = (place - centres[:, axis]) * SUBCELLS[len(point)]  # in widths of a small cell
            share, own = np.average(np.clip(past + 0.5, 0, 1), weights=masses), self.nodes[nodes, axis]
            nodes = nodes[own == np.quantile(own, share, weights=self.weights[nodes], method="inverted_cdf")]
            centres, masses = centres[is_beside := np.abs(past) <= 0.5], masses[is_beside]
        return int(nodes[0])


def integrate(
    density: Density, peak: Peak, fineness: Fineness, others: Sequence[Peak] = (), top: float = -np.inf
) -> Lattice:
    """Return the lattice of the longest step that agrees with its own double, and resolves the `others` it reaches.

    Depths count from `top` if that is above the peak, which spares nodes on a minor one.
    """
    known: dict[tuple[int, ...], Floats] = {}
    step, size = fineness.step, len(peak.centre)
    while True:
        steps = step * peak.axes
        heavy = _flood(density, known, peak.centre, steps, fineness, top)
        nodes = np.array(sorted(node for node, row in known.items() if np.isfinite(row[0])))
        rows = np.array([known[tuple(node)] for node in nodes.tolist()])
        weights = special.softmax(rows[:, 0])
        # Each sublattice of twice the step is a rule of its own, and should hold an equal share.
        shares = np.bincount((nodes % 2) @ 2 ** np.arange(size), weights, 2**size)
        agrees = np.abs(shares * 2**size - 1).max() * np.exp(min(peak.height - top, 0)) <= size * fineness.disagreement
        lattice = Lattice(peak.centre + nodes @ steps.T, weights, rows, nodes, peak.centre, steps, step, heavy)
        reached = [other for other in others if lattice.holds(other.top)]
        if agrees and all(np.linalg.norm(np.linalg.solve(other.axes, steps), 2) <= LONGEST_STEP for other in reached):
            return lattice
        known, step = {tuple(2 * k for k in node): row for node, row in known.items()}, step / 2


def _flood(
    density: Density,
    known: dict[tuple[int, ...], Floats],
    centre: Floats,
    steps: Floats,
    fineness: Fineness,
    top: float,
) -> int | None:
    """Evaluate nodes, a front at a time, until each that matters has its neighbours. Return `Lattice.heavy`."""
    size, reach = len(density.parameters), int(3 / fineness.step)
    moves = np.vstack([np.eye(size, dtype=int), -np.eye(size, dtype=int)])
    ball = [node for node in product(range(-reach, reach + 1), repeat=size) if np.linalg.norm(node) <= reach]
    front = [node for node in ball if node not in known]
    while True:
        if len(known) + len(front) > fineness.most_nodes:
            raise SolveError(
                f"The integral over {list(density.parameters.labels)} has not converged on {len(known):,} nodes. "
                "Their posterior has a narrow peak on a wide base: give them more informative priors."
            )
        if front:
            known.update(zip(front, density.rows(centre + np.array(front) @ steps.T), strict=True))
        nodes, heights = np.array(list(known)), np.array([row[0] for row in known.values()])
        away = nodes @ steps.T
        depths = max(heights.max(), top) - heights
        if (lost := (np.abs(away) > LATTICE_REACH) & (depths < fineness.depth)[:, None]).any():
            node, k = np.argwhere(lost)[0]
            raise density.improper([int(k)], "towards zero" if away[node, k] < 0 else "towards infinity")
        upwards = np.where([np.isinf(p.unknown.bounds[1]) for p in density.parameters], away, 0.0).max(axis=1)
        for_squares = (depths - 2 * upwards < fineness.depth) & (fineness is FINE)
        matters = (depths < fineness.depth) | (for_squares & (upwards < SQUARES_REACH))
        front = sorted(set(map(tuple, (nodes[matters, None] + moves).reshape(-1, size).tolist())) - set(known))
        if not front:
            break
    heavy = (upwards >= SQUARES_REACH) & (depths - 2 * upwards < fineness.depth / 2)
    return int(away[heavy][0].argmax()) if heavy.any() else None
