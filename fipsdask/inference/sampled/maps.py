"""The map from a coordinate v without bounds to an element x that has some.

Well inside its bounds x = v. Within about one knee of a bound the map bends, and beyond that v acts as the log of the
distance from it. With a lower bound of zero, x = knee · log(1 + exp(v / knee)).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fipsdask.linalg.arrays import Floats

LONGEST_MOVE = 3.0  # in knees


class Mapped(NamedTuple):
    state: Floats
    slope: Floats  # dx/dv
    bend: Floats  # d log(slope)/dv
    log_volume: Floats  # the sum of the logs of the slopes, for each row


@dataclass(frozen=True, eq=False)
class Map:
    """On the first elements of a row. The others have x = v, as has any whose bounds are infinite."""

    lower: Floats
    upper: Floats
    knees: Floats

    @cached_property
    def _room(self) -> Floats:
        """What two bounds that are near each other leave of the slope."""
        return -np.expm1((self.lower - self.upper) / self.knees)

    @cached_property
    def _sides(self) -> list[tuple[float, Floats]]:
        """The inward direction and the bounds, of each side that has any."""
        return [
            (inward, bound) for inward, bound in ((1.0, self.lower), (-1.0, self.upper)) if np.isfinite(bound).any()
        ]

    def at(self, v: Floats) -> Mapped:
        state, slope, bend = v.copy(), np.ones(v.shape), np.zeros(v.shape)
        own = np.s_[..., : len(self.knees)]
        # Written as a correction to the clipped value, so that a far bound costs no digits.
        state[own], slope[own] = np.minimum(np.maximum(v[own], self.lower), self.upper), self._room
        for inward, bound in self._sides:
            depth = (v[own] - bound) * (inward / self.knees)
            tail, share = np.exp(-np.abs(depth)), expit(depth)
            state[own] += inward * self.knees * np.log1p(tail)
            slope[own] *= share
            bend[own] += (1 - share) * (inward / self.knees)
        if len(self._sides) > 1:  # the two corrections cancel, but for rounding
            state[own] = state[own].clip(self.lower, self.upper)
        return Mapped(state, slope, bend, np.log(slope[own]).sum(axis=-1))

    def curvature(self, v: Floats) -> Floats:
        """Return -d² log(slope)/dv²."""
        found, count = np.zeros(len(v)), len(self.knees)
        for _, bound in self._sides:
            depth = (v[:count] - bound) / self.knees
            found[:count] += expit(depth) * expit(-depth) / self.knees**2
        return found

    def limited(self, v: Floats, moved: Floats) -> Floats:
        """Cut short each element's move into or out of a tail, where the curvature vanishes and is no guide."""
        moved, count = moved.copy(), len(self.knees)
        for inward, bound in self._sides:
            depth, reach = inward * (v[:count] - bound), LONGEST_MOVE * self.knees
            least, most = np.minimum(depth, 0) - reach, np.where(depth < -reach, reach, np.inf)
            wanted = inward * (moved[:count] - bound)
            is_cut = np.flatnonzero((wanted < least) | (wanted > most))
            moved[is_cut] = bound[is_cut] + inward * wanted.clip(least, most)[is_cut]
        return moved

    def coordinates(self, state: Floats) -> Floats:
        """Return v. An element that rounding has put on its bound is taken to lie just inside."""
        v, count = state.copy(), len(self.knees)
        for inward, bound in self._sides:
            depth = inward * (state[:count] - bound) / self.knees
            share = -np.expm1(-np.where(depth > 0, depth, 1e-16))
            v[:count] += inward * self.knees * np.log(share)
        return v
