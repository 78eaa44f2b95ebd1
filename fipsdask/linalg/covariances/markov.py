"""Correlation that decays exponentially along one level is a Markov chain, so all work on it takes linear time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from fipsdask.linalg.arrays import Floats, Ints, Positions, as_run, inverse_order
from fipsdask.linalg.covariances.roots import BaseRoot

LONG_CHAIN = 512  # rows, up to which dense algebra is as fast


@dataclass(frozen=True, eq=False)
class Chain:
    """R[i, j] = std[i] std[j] exp(-|places[i] - places[j]|), plus `nugget` on the diagonal.

    R = KKᵀ, where K is the Cholesky factor if the rows are taken in the order of their places.
    """

    places: Floats
    std: Floats
    nugget: Floats

    @classmethod
    def of(cls, size: int, places: Floats | float = 0.0, std: float = 0.0, nugget: Floats | float = 0.0) -> Chain:
        return cls(*(np.broadcast_to(each, size) for each in (places, std, nugget)))

    def scaled(self, std: Floats | float) -> Chain:
        return Chain(self.places, self.std * std, self.nugget * std**2)

    @cached_property
    def _orders(self) -> tuple[Positions, Positions]:
        order: Ints = np.argsort(self.places, kind="stable")
        return as_run(order), as_run(inverse_order(order))

    @cached_property
    def _gaps(self) -> Floats:
        return np.diff(self.places[self._orders[0]], prepend=-np.inf)

    @cached_property
    def _filter(self) -> Floats:
        """Return each row's variance given those before it, and its Kalman gain."""
        order, back = self._orders
        steps = zip(
            *(a.tolist() for a in (-np.expm1(-2 * self._gaps), self.std[order], self.nugget[order])), strict=True
        )
        found, left = [], 0.0  # the variance of the hidden state
        for renewed, std, nugget in steps:
            left += renewed * (1 - left)
            pivot = std * std * left + nugget
            found.append((pivot, std * left / pivot if pivot else 0.0))
            left *= nugget / pivot if pivot else 1.0
        return np.array(found)[back].T

    @property
    def pivots(self) -> Floats:
        """The squares of K's diagonal."""
        return self._filter[0]

    def _carried(self, gain: Floats, kept: Floats | float, panel: Floats, transposed: bool) -> Floats:
        """Return F @ panel or Fᵀ @ panel, where Fx = std s, and each s is what decay leaves of kept s + gain x."""
        if not panel.size:
            return np.zeros(panel.shape)
        (order, back), decay = self._orders, np.exp(-self._gaps[1:])
        bands, inflow = np.ones((2, len(gain))), (decay * gain[order][:-1])[:, None]
        kept_in_order = np.broadcast_to(kept, len(gain))[order]
        bands[1, :-1] = -decay * kept_in_order[:-1]
        out, std = np.zeros(panel.shape, order="F"), self.std[order, None]
        if transposed:
            out[:-1] = inflow * lapack.dtbtrs(bands, std * panel[order], "L", "T", "U")[0][1:]
        else:
            out[1:] = inflow * panel[order][:-1]
            out = lapack.dtbtrs(bands, out, "L", "N", "U", overwrite_b=True)[0]
            out *= std
        return out[back]

    def times(self, panel: Floats) -> Floats:
        """Return R @ panel."""
        out = np.multiply((self.std**2 + self.nugget)[:, None], panel, order="C")
        for transposed in (False, True):
            out += self._carried(self.std, 1.0, panel, transposed)
        return out

    def root_times(self, panel: Floats, transposed: bool = False) -> Floats:
        """Return K @ panel, or Kᵀ @ panel."""
        roots = np.sqrt(self.pivots)
        return roots[:, None] * panel + self._carried(roots * self._filter[1], 1.0, panel, transposed)

    def whiten(self, panel: Floats, transposed: bool = False) -> None:
        """Set panel = K⁻¹ panel, or K⁻ᵀ panel."""
        roots = np.sqrt(self.pivots)[:, None]
        if transposed:
            panel /= roots
        panel -= self._carried(self._filter[1], self.nugget / self.pivots, panel, transposed)
        if not transposed:
            panel /= roots

    def solve(self, panel: Floats) -> Floats:
        """Return R⁻¹ panel."""
        out = np.array(panel, np.float64)
        for transposed in (False, True):
            self.whiten(out, transposed)
        return out


class ChainRoot(BaseRoot):
    def __init__(self, chain: Chain) -> None:
        super().__init__(len(chain.pivots), len(chain.pivots))
        self.chain = chain

    def _matmat(self, panel: Floats) -> Floats:
        return self.chain.root_times(panel)

    def _rmatmat(self, panel: Floats) -> Floats:
        return self.chain.root_times(panel, transposed=True)
