"""The standard normal, cut off below `low` and above `high`. Either may be infinite, or far out in a tail."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from fipsdask.linalg.arrays import Floats

NODES, DEPTH = 64, 40.0  # the quadrature reaches to where the log density has fallen by this much


def log_mass(low: Floats, high: Floats) -> Floats:
    """Return log(Φ(high) - Φ(low))."""
    # By symmetry the interval is moved into the lower tail, where Φ keeps its digits.
    inner, outer = special.log_ndtr(np.minimum(high, -low)), special.log_ndtr(np.minimum(low, -high))
    in_tail = inner + np.log(-np.expm1(outer - inner))
    across = (special.erf(high / 2**0.5) - special.erf(low / 2**0.5)) / 2
    is_across = (low <= 0) & (high >= 0)
    return np.where(is_across, np.log(np.where(is_across, across, 1.0)), in_tail)


def mass_elasticity(low: Floats, high: Floats) -> Floats:
    """Return d log(mass)/d log(std), for a Gaussian whose bounds stay where they are."""
    scale = log_mass(low, high) + 0.5 * np.log(2 * np.pi)
    at_low, at_high = (np.where(np.isinf(end), 0.0, end) * np.exp(-0.5 * end**2 - scale) for end in (low, high))
    return at_low - at_high


def moments(low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """Return the mean and the variance. Quadrature keeps the digits that their closed forms lose in a far tail."""
    peak = np.clip(0.0, low, high)
    reach = 2 * DEPTH / (np.abs(peak) + np.sqrt(peak**2 + 2 * DEPTH))
    start, stop = np.maximum(low - peak, -reach), np.minimum(high - peak, reach)
    nodes, weights = np.polynomial.legendre.leggauss(NODES)
    away = start[:, None] + np.outer(stop - start, nodes + 1) / 2
    weights = weights * np.exp(-away * (peak[:, None] + away / 2))
    weights /= weights.sum(axis=1, keepdims=True)
    shift = np.vecdot(weights, away)
    return peak + shift, np.vecdot(weights, (away - shift[:, None]) ** 2)


class Cut(NamedTuple):
    values: Floats
    slopes: Floats


@dataclass(frozen=True, eq=False)
class QuantileMap:
    """Takes each quantile of the standard normal to the same one of the cut normal.

    It works with the logs of upper tails, which keep their digits. An interval that leans down is mirrored.
    """

    signs: Floats
    low: Floats
    high: Floats

    @classmethod
    def between(cls, low: Floats, high: Floats) -> QuantileMap:
        return cls(np.where(high < -low, -1.0, 1.0), np.maximum(low, -high), np.maximum(high, -low))

    @cached_property
    def _logs(self) -> tuple[Floats, Floats, Floats]:
        """Of the mass above each bound, and of that between them."""
        return special.log_ndtr(-self.low), special.log_ndtr(-self.high), log_mass(self.low, self.high)

    def at(self, normals: Floats) -> Cut:
        (above_low, above_high, between), mirrored = self._logs, self.signs * normals
        above = above_low + special.log_ndtr(-mirrored)
        if np.isfinite(self.high).any():
            above = np.logaddexp(above, above_high + special.log_ndtr(mirrored))
        values = -self.signs * special.ndtri_exp(np.minimum(above, 0.0))
        return Cut(values, np.exp(between + (values**2 - normals**2) / 2))

    def by_stretch(self, normals: Floats, cut: Cut) -> Floats:
        """Return the derivative of the values along the log of a factor on both bounds."""
        found = np.zeros(normals.shape)
        for bound, inward in ((self.low, self.signs), (self.high, -self.signs)):
            if (is_finite := np.isfinite(bound)).any():
                logs = (cut.values**2 - bound**2) / 2 + special.log_ndtr(-inward * normals)
                found += np.where(is_finite, bound, 0.0) * np.exp(logs)
        return self.signs * found
