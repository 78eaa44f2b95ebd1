"""The map from a standard normal to one that is cut off at two bounds, which takes each quantile to the same one."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.truncated import log_mass


class Cut(NamedTuple):
    values: Floats
    slopes: Floats


@dataclass(frozen=True, eq=False)
class QuantileMap:
    """It works with the logs of upper tails, which keep their digits. An interval that leans down is mirrored."""

    signs: Floats
    low: Floats
    high: Floats

    @classmethod
    def between(cls, low: Floats, high: Floats) -> QuantileMap:
        return cls(np.where(high < -low, -1.0, 1.0), np.maximum(low, -high), np.maximum(high, -low))

    @cached_property
    def _logs(self) -> tuple[Floats, Floats, Floats]:
        """Of the mass above each bound, and of that between them."""
        return log_ndtr(-self.low), log_ndtr(-self.high), log_mass(self.low, self.high)

    def at(self, normals: Floats) -> Cut:
        (above_low, above_high, between), mirrored = self._logs, self.signs * normals
        above = above_low + log_ndtr(-mirrored)
        if np.isfinite(self.high).any():
            above = np.logaddexp(above, above_high + log_ndtr(mirrored))
        values = -self.signs * ndtri_exp(np.minimum(above, 0.0))
        return Cut(values, np.exp(between + (values**2 - normals**2) / 2))

    def by_stretch(self, normals: Floats, cut: Cut) -> Floats:
        """Return the derivative of the values along the log of a factor on both bounds."""
        found = np.zeros(normals.shape)
        for bound, inward in ((self.low, self.signs), (self.high, -self.signs)):
            if (is_finite := np.isfinite(bound)).any():
                logs = (cut.values**2 - bound**2) / 2 + log_ndtr(-inward * normals)
                found += np.where(is_finite, bound, 0.0) * np.exp(logs)
        return self.signs * found
