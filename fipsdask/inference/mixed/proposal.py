"""A distribution that is close to the posterior of the Unknowns, and that is easy to draw from and to evaluate.

About each peak, it has the posterior's own profile along each of some axes, and takes the axes as independent.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import special
lazy from scipy import interpolate

from fipsdask.inference.unknowns.peaks import Function, Peak
from fipsdask.linalg.arrays import Floats

KNOTS = np.array([1.2, 2.5, 4.0, 7.0])  # where a profile is measured on either side of a peak, in its stds
EDGES = np.sinh(np.linspace(-4.4, 4.4, 1201))  # of the cells on which it is constant, out to 40 stds
LEAST_SLOPE, DEEPEST = 0.3, 100.0  # of a profile's log, for each std and in all
EVEN_SHARE = 0.2  # of the draws go to all peaks alike, so that none is forgotten


@dataclass(frozen=True, eq=False)
class Profiles:
    """Points are centre + axes @ z, where each z has its own histogram."""

    centre: Floats
    axes: Floats
    shares: Floats  # axis x cell
    log_mass: float  # of the posterior about this peak, if its axes were independent

    @classmethod
    def of(cls, function: Function, peak: Peak) -> Profiles:
        # The symmetric root keeps each axis near one Unknown, along which its skew lies.
        stds = np.linalg.norm(peak.axes, axis=1)
        left, spreads, _ = np.linalg.svd(peak.axes / stds[:, None])
        axes = stds[:, None] * (left * spreads @ left.T)
        steps = np.array([-KNOTS, KNOTS])[:, None, :, None] * axes.T[:, None]  # side x axis x knot x coordinate
        heights = function(peak.centre + np.vstack([0 * peak.centre, steps.reshape(-1, len(axes))]))
        depths = np.clip(heights[0] - heights[1:].reshape(2, len(axes), -1), LEAST_SLOPE * KNOTS, DEEPEST)
        masses = np.exp(-_interpolated(np.maximum.accumulate(depths, axis=2))) * np.diff(EDGES)
        totals = masses.sum(axis=1)
        log_mass = heights[0] + np.log(totals).sum() + np.linalg.slogdet(axes)[1]
        return cls(peak.centre, axes, masses / totals[:, None], float(log_mass))

    def widened(self, factor: float) -> Self:
        return replace(self, axes=factor * self.axes)

    def standardized(self, points: Floats) -> Floats:
        """Return z."""
        return (points - self.centre) @ self._inverse.T

    @cached_property
    def _inverse(self) -> Floats:
        return np.linalg.inv(self.axes)

    @cached_property
    def _below(self) -> Floats:
        return np.cumulative_sum(self.shares, axis=1, include_initial=True)

    @cached_property
    def _logs(self) -> Floats:
        """The log density in each cell, and beyond the cells."""
        logs = np.log(self.shares / np.diff(EDGES)) - np.linalg.slogdet(self.axes)[1] / len(self.axes)
        return np.pad(logs, ((0, 0), (1, 1)), constant_values=-np.inf)

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        z = [np.interp(rng.random(count), below, EDGES) for below in self._below]
        return self.centre + np.transpose(z) @ self.axes.T

    def log_density(self, points: Floats) -> Floats:
        cells = np.searchsorted(EDGES, self.standardized(points))
        return np.asarray(self._logs[np.arange(len(self.axes)), cells].sum(axis=1))


def _interpolated(depths: Floats) -> Floats:
    """Return the depth in each cell, from side x axis x knot. Its signed root is a straight line for a Gaussian."""
    knots, middles = np.concatenate([-KNOTS[::-1], [0], KNOTS]), (EDGES[1:] + EDGES[:-1]) / 2
    roots = np.column_stack([-np.sqrt(depths[0, :, ::-1]), np.zeros(depths.shape[1]), np.sqrt(depths[1])])
    inner = interpolate.PchipInterpolator(knots, roots, axis=1)(middles.clip(knots[0], knots[-1])) ** 2
    slopes = np.maximum((depths[..., -1] - depths[..., -2]) / (KNOTS[-1] - KNOTS[-2]), LEAST_SLOPE)
    beyond = np.array([-middles - KNOTS[-1], middles - KNOTS[-1]]).clip(0)
    return np.minimum(inner + slopes.T @ beyond, 6 * DEEPEST)


@dataclass(frozen=True, eq=False)
class Proposal:
    """A mixture. Its draws cross the valleys between peaks, which gives each peak its due weight."""

    parts: Sequence[Profiles]
    weights: Floats

    @classmethod
    def of(cls, function: Function, peaks: Sequence[Peak]) -> Proposal:
        parts = [Profiles.of(function, peak) for peak in peaks]
        shares = special.softmax([part.log_mass for part in parts])
        return cls(parts, (1 - EVEN_SHARE) * shares + EVEN_SHARE / len(parts))

    def widened(self, factor: float) -> Proposal:
        return replace(self, parts=[part.widened(factor) for part in self.parts])

    def mixed_with(self, other: Proposal, share: float) -> Proposal:
        return Proposal([*self.parts, *other.parts], np.append((1 - share) * self.weights, share * other.weights))

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        chosen, points = rng.choice(len(self.parts), count, p=self.weights), np.empty((count, len(self.parts[0].axes)))
        for k in np.unique(chosen).tolist():
            points[chosen == k] = self.parts[k].draw(int(np.count_nonzero(chosen == k)), rng)
        return points

    def by_part(self, points: Floats) -> Floats:
        """Return the log of each part's term of the density, in a row for each."""
        return np.log(self.weights)[:, None] + [part.log_density(points) for part in self.parts]

    def log_density(self, points: Floats) -> Floats:
        return np.asarray(np.logaddexp.reduce(self.by_part(points), axis=0))
