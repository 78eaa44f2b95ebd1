"""The posterior density of the Unknowns, in coordinates without bounds, and the search for its peak."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from typing import TypeAlias

import numpy as np
from scipy import special

from fipsdask.errors import InputError, SolveError
from fipsdask.linalg.arrays import Floats
from fipsdask.model.unknown import Parameter, Parameters

Evaluate: TypeAlias = Callable[[Floats], Floats]
"""Takes a row of values per point. Returns a row per point: the log evidence, the misfit, and the mean's shift."""

REACH = 100.0  # from the start, in log units: a factor of 1e43, which spans any choice of units
SCAN = np.array([0, -2, 2, -5, 5, -12, 12, -25, 25], float)
DIFFERENCE = 5e-3
SEARCH_STEPS = 100
# Where, from the peak, the tail of a number with a flat prior is looked at. A kernel levels off only when its
# scale dwarfs every distance, while far above a std's peak rounding takes over.
STD_TAIL = np.arange(-14.0, 9, 2)
SCALE_TAIL = np.array([25.0, 27.0])


def coordinates(parameters: Parameters, numbers: Floats) -> Floats:
    """Return the log of each number's distance from its lower bound, or its logit between two bounds."""
    low, high = parameters.bounds
    return np.log(numbers - low) - np.log(np.where(np.isinf(high), 1.0, high - numbers))


@dataclass(frozen=True, eq=False)
class Density:
    """A function of points, which are the `coordinates` of the Unknowns' numbers."""

    parameters: Parameters
    evaluate: Evaluate

    def numbers(self, points: Floats) -> Floats:
        low, high = self.parameters.bounds
        is_open = np.isinf(high)
        width = np.where(is_open, 1.0, high - low)
        return low + width * np.where(is_open, np.exp(points.clip(-300, 300)), special.expit(points))

    @property
    def start(self) -> Floats:
        """The priors' medians, and 1 for a flat one."""
        return coordinates(
            self.parameters, np.array([1.0 if p.unknown.is_flat else p.unknown.quantile(0.5) for p in self.parameters])
        )

    def rows(self, points: Floats) -> Floats:
        """Return the rows of `evaluate`, with the log posterior density in the place of the log evidence."""
        low, high = self.parameters.bounds
        bounded = np.log(high - low) + special.log_expit(points) + special.log_expit(-points)
        numbers = self.numbers(points)
        rows = self.evaluate(numbers)
        with np.errstate(over="ignore", invalid="ignore"):
            rows[:, 0] += self.parameters.log_prior(numbers) + np.where(np.isinf(high), points, bounded).sum(axis=1)
        rows[np.isnan(rows[:, 0]), 0] = -np.inf
        return rows

    def __call__(self, points: Floats) -> Floats:
        return self.rows(points)[:, 0]

    def improper(self, which: list[int], how: str) -> InputError:
        names = ", ".join(repr(str(self.parameters[k])) for k in which)
        return InputError(
            f"The posterior of the Unknown {names} does not integrate: it does not fall off {how}. "
            "Give it a proper prior that does, such as scipy.stats.lognorm(1, scale=s)."
        )


@dataclass(frozen=True, eq=False)
class Peak:
    top: Floats
    centre: Floats  # the same, rounded
    axes: Floats  # a root of the covariance of the Gaussian that fits there, with stds of at most 1


def find_peak(function: Callable[[Floats], Floats], start: Floats, gain: float = 1e-3) -> Peak:
    """Maximize until less than `gain` is left, by a scan along each axis and then Newton steps."""
    from scipy.optimize import minimize  # slow to import

    point, size = start.copy(), len(start)
    for k in range(size):
        tried = point + SCAN[:, None] * np.eye(size)[k]
        point = tried[np.argmax(function(tried))]
    pairs, unit = list(combinations(range(size), 2)), np.eye(size)
    stencil = DIFFERENCE * np.array([np.zeros(size), *unit, *-unit, *(unit[i] + unit[j] for i, j in pairs)])

    @lru_cache(maxsize=4)
    def expansion(*at: float) -> tuple[float, Floats, Floats]:
        """Return the negative of the function, with its gradient and Hessian."""
        heights = -function(np.array(at) + stencil)
        if not np.isfinite(heights).all() or np.abs(at - start).max() > REACH:
            return 1e100, np.zeros(size), unit
        centre, up, down = heights[0], heights[1 : size + 1], heights[size + 1 : 2 * size + 1]
        hessian = np.diag(up + down - 2 * centre)
        for (i, j), both in zip(pairs, heights[2 * size + 1 :], strict=True):
            hessian[i, j] = hessian[j, i] = both - up[i] - up[j] + centre
        return centre, (up - down) / (2 * DIFFERENCE), hessian / DIFFERENCE**2

    def stop_near_the_top(at: Floats) -> None:
        _, gradient, hessian = expansion(*at)
        curvatures, directions = np.linalg.eigh(hessian)
        if ((directions.T @ gradient) ** 2 / np.maximum(curvatures, gain)).sum() < 2 * gain:
            raise StopIteration

    found = minimize(
        lambda at: expansion(*at)[:2],
        point,
        method="trust-exact",
        jac=True,
        hess=lambda at: expansion(*at)[2],
        callback=stop_near_the_top,
        options={"max_trust_radius": 8.0, "maxiter": SEARCH_STEPS, "gtol": gain / 10},
    )
    height, _, hessian = expansion(*found.x)
    if height == 1e100:
        raise SolveError("The evidence cannot be computed at any of the values of the Unknowns that were tried.")
    curvatures, directions = np.linalg.eigh(hessian)
    axes = np.linalg.cholesky(directions / np.maximum(curvatures, 1.0) @ directions.T)
    # Rounded, so that the last bits of a sum, which differ between clusters, do not move the nodes or the draws.
    step = 2.0 ** np.floor(np.log2(np.diagonal(axes)))
    return Peak(
        found.x, np.round(found.x / step * 16) * step / 16, np.round(axes / step[:, None] * 32) * step[:, None] / 32
    )


def check_integrable(density: Density, peak: Peak, scales: list[Parameter]) -> None:
    """Refuse a posterior that has no peak, or that a flat prior leaves level towards infinity.

    Far out, the log density falls by a whole number per log unit: the directions that the number governs and
    the data see, less one.
    """
    for k in np.flatnonzero(np.abs(peak.centre - density.start) > REACH - 10).tolist():
        raise density.improper([k], "towards zero" if peak.centre[k] < density.start[k] else "towards infinity")
    flat = [k for k, parameter in enumerate(density.parameters) if parameter.unknown.is_flat]
    stds = [k for k in flat if density.parameters[k] not in scales]
    for which in [[k] for k in flat] + [stds] * (len(stds) > 1):
        ray = STD_TAIL if which[0] in stds else SCALE_TAIL
        with np.errstate(invalid="ignore"):
            slopes = np.diff(density(peak.centre + np.outer(ray, np.isin(range(len(peak.centre)), which)))) / 2
        if slopes[-1] > -0.5 or np.convolve(np.abs(slopes) < 0.05, np.ones(3)).max() == 3:
            raise density.improper(which, "towards infinity")
