"""Find the peaks of a log density of the Unknowns, from dispersed starts.

Where prior and data conflict, each Unknown that could take up the conflict has a peak of its own. So the search looks
along each axis through the start, and follows every rise that it sees there.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from fipsdask.errors import SolveError
from fipsdask.linalg.arrays import Floats

type Function = Callable[[Floats], Floats]
type Node = tuple[int, ...]

REACH = 100.0  # from the start, in log units: a factor of 1e43
DIFFERENCE = 5e-3
SEARCH_STEPS = 100
LEVEL = 1e-6  # a smaller change of a log density is rounding on a plateau
DEEPEST_PEAK = 14.0  # a peak whose log mass is further below the largest holds less than a millionth
DEEPEST_RIVAL = 5.0  # and one that is further below than this holds less than the Monte Carlo error of chains
MOST_PEAKS = 32


@dataclass(frozen=True, eq=False)
class Peak:
    top: Floats
    height: float
    centre: Floats  # the top, rounded
    axes: Floats  # a root of the covariance of the Gaussian that fits there, with stds of at most 1

    @classmethod
    def of(cls, top: Floats, height: float, curvature: Floats, start: Floats) -> Peak:
        curvatures, directions = np.linalg.eigh(curvature)
        axes = np.linalg.cholesky(directions / np.maximum(curvatures, 1.0) @ directions.T)
        # Rounded, so that the last bits of a sum, which differ between clusters, do not move the nodes or the draws.
        step = 2.0 ** np.floor(np.log2(np.diagonal(axes)))
        centre = start + np.round((top - start) / step * 16) * step / 16
        return cls(top, height, centre, np.round(axes / step[:, None] * 32) * step[:, None] / 32)

    @property
    def log_mass(self) -> float:
        """That of the Gaussian, but for a constant."""
        return self.height + float(np.log(np.diagonal(self.axes)).sum())

    def is_at(self, point: Floats) -> bool:
        return bool(np.linalg.norm(np.linalg.solve(self.axes, point - self.top)) < 1)


@dataclass(frozen=True, eq=False)
class Effort:
    offsets: Floats  # from the start along each axis, ascending
    scattered: int  # further starts, off the axes
    between: Floats  # where a valley is looked for, as shares of the way to a known peak


# A std takes up a conflict by growing, so the few points of the thrifty search lie mostly above the start.
THRIFTY = Effort(np.array([-25, -12, -5, -2, 0, 1, 2, 3, 4.5, 6, 8, 12, 25]), 0, np.array([0.15, 0.4, 0.7]))
THOROUGH = Effort(
    np.concatenate([[-25, -16, -12, -9, -7], np.arange(-6, 8, 0.5), [8, 9, 10, 12, 14, 16, 20, 25]]),
    8,
    np.array([0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9]),
)
SCATTER = 3.0  # the std of the further starts, in log units


def find_peaks(function: Function, start: Floats, effort: Effort, gain: float = 1e-3) -> list[Peak]:
    """Return the distinct peaks that the search reaches, from the one with the most mass down."""
    grid, peaks = _Grid(function, start, effort.offsets), list[Peak]()
    points = [(grid.point(node), grid.known[node]) for node in grid.summits(effort.scattered)]
    while points:
        point, height = points.pop(0)
        if any(_rises_to(peak, point, height, function, effort.between) for peak in peaks):
            continue
        with suppress(SolveError):  # which is raised below if no climb succeeds
            found = climb(function, point, start, gain)
            if not any(peak.is_at(found.top) and found.is_at(peak.top) for peak in peaks):
                points += _crossed(found, peaks, function) if len(start) > 2 and len(peaks) < MOST_PEAKS else []
                peaks.append(found)
    if not peaks:
        raise no_evidence()
    return sorted(peaks, key=lambda peak: -peak.log_mass)


def that_matter(peaks: Sequence[Peak], depth: float = DEEPEST_PEAK) -> list[Peak]:
    return [peak for peak in peaks if peak.log_mass > peaks[0].log_mass - depth]


def _rises_to(peak: Peak, point: Floats, height: float, function: Function, shares: Floats) -> bool:
    """Return whether the straight way from a point to a peak has no valley, and nothing higher than the peak."""
    heights = np.array([height, *function(point + np.outer(shares, peak.top - point)), peak.height])
    banks = np.minimum(np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1])
    return bool((heights >= banks - LEVEL).all() and heights.max() <= peak.height + 0.01)


def _crossed(new: Peak, peaks: Sequence[Peak], function: Function) -> list[tuple[Floats, float]]:
    """Return the new peak, moved as the others differ from the first: separate conflicts combine in every way."""
    if len(peaks) < 2:
        return []
    steps = np.array([peak.top - peaks[0].top for peak in peaks[1:]])
    points = np.vstack([new.top + steps, new.top - steps])
    least = max(peak.height for peak in peaks) - 10 * DEEPEST_PEAK
    return [(point, height) for point, height in zip(points, function(points), strict=True) if height > least]


@dataclass(frozen=True, eq=False)
class _Grid:
    """The function at the start plus an offset along each axis. Ways uphill meet on it, which spares climbs."""

    function: Function
    start: Floats
    offsets: Floats
    known: dict[Node, float] = field(default_factory=dict)

    def point(self, node: Node) -> Floats:
        return self.start + self.offsets[list(node)]

    def heights(self, nodes: Sequence[Node]) -> Floats:
        if new := [node for node in dict.fromkeys(nodes) if node not in self.known]:
            self.known.update(zip(new, self.function(np.array(list(map(self.point, new)))).tolist(), strict=True))
        return np.array([self.known[node] for node in nodes])

    def line(self, node: Node, axis: int, places: Iterable[int]) -> list[Node]:
        return [(*node[:axis], k, *node[axis + 1 :]) for k in places if 0 <= k < len(self.offsets)]

    def summits(self, scattered: int) -> list[Node]:
        """Return where the ways uphill end, from the highest down."""
        size, ends = len(self.start), list[Node]()
        middle = (int(np.abs(self.offsets).argmin()),) * size
        for axis in range(size):
            heights = self.heights(line := self.line(middle, axis, range(len(self.offsets))))
            beside = np.pad(heights, 1, constant_values=-np.inf)
            is_top = (heights > beside[:-2] + LEVEL) & (heights >= beside[2:] - LEVEL)
            ends += [self.uphill(line[k], axis + 1) for k in np.flatnonzero(is_top)]
        for k, away in enumerate(np.random.default_rng(0).normal(0, SCATTER, (scattered * (size > 1), size))):
            ends.append(self.uphill(tuple(np.abs(self.offsets - away[:, None]).argmin(axis=1).tolist()), k))
        return sorted(
            (end for end in dict.fromkeys(ends) if np.isfinite(self.known[end])), key=lambda e: -self.known[e]
        )

    def uphill(self, node: Node, first: int) -> Node:
        """Go uphill along each axis in turn."""
        for axis in np.roll(np.arange(len(node)), -first).tolist():
            while True:
                heights = self.heights(near := self.line(node, axis, range(node[axis] - 1, node[axis] + 2)))
                if not heights.max() > self.known[node] + LEVEL:
                    break
                node = near[heights.argmax()]
        return node


def no_evidence() -> SolveError:
    return SolveError("The evidence cannot be computed at any of the values of the Unknowns that were tried.")


def climb(function: Function, point: Floats, start: Floats, gain: float = 1e-3) -> Peak:
    """Return the peak uphill of a point, by Newton steps until less than `gain` is left."""
    from scipy.optimize import minimize  # slow to import

    @lru_cache(maxsize=4)
    def negative(*at: float) -> tuple[float, Floats, Floats]:
        height, gradient, hessian = expansion(function, np.array(at))
        if not np.isfinite(hessian).all() or np.abs(at - start).max() > REACH:
            return 1e100, np.zeros(len(at)), np.eye(len(at))
        return -height, -gradient, -hessian

    def stop_near_the_top(at: Floats) -> None:
        _, gradient, hessian = negative(*at)
        curvatures, directions = np.linalg.eigh(hessian)
        if ((directions.T @ gradient) ** 2 / np.maximum(curvatures, gain)).sum() < 2 * gain:
            raise StopIteration

    found = minimize(
        lambda at: negative(*at)[:2],
        point,
        method="trust-exact",
        jac=True,
        hess=lambda at: negative(*at)[2],
        callback=stop_near_the_top,
        options={"max_trust_radius": 8.0, "maxiter": SEARCH_STEPS, "gtol": gain / 10},
    )
    height, _, hessian = negative(*found.x)
    if height == 1e100:
        raise no_evidence()
    return Peak.of(found.x, -height, hessian, start)


def expansion(function: Function, point: Floats) -> tuple[float, Floats, Floats]:
    """Return a function's value, gradient and Hessian, from differences."""
    size, unit = len(point), DIFFERENCE * np.eye(len(point))
    first, second = np.triu_indices(size, 1)
    heights = function(point + np.vstack([np.zeros(size), unit, -unit, unit[first] + unit[second]]))
    (centre,), up, down, both = np.split(heights, [1, size + 1, 2 * size + 1])
    with np.errstate(invalid="ignore"):
        hessian = np.diag(up + down - 2 * centre)
        hessian[first, second] = hessian[second, first] = both - up[first] - up[second] + centre
        return centre, (up - down) / (2 * DIFFERENCE), hessian / DIFFERENCE**2
