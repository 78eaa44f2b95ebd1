"""Student's t, for errors z in units of their scales. The last axis has `df`, which is infinite for a Gaussian one."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from fipsdask.linalg.arrays import Floats


@dataclass(frozen=True, eq=False)
class StudentLoss:
    """The negative log density, (df + 1)/2 · log(1 + z²/df) less a constant."""

    df: Floats

    @cached_property
    def _tail(self) -> Floats:
        """1/df, kept so far above zero that the same formulas give the Gaussian's values."""
        return np.maximum(1 / self.df, 1e-100)

    def __call__(self, z: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the sum, its gradient, and curvatures that are positive and right on average."""
        tail, weights = self._tail, self.weights(z)
        return self.energies(z).sum(axis=-1), weights * z, weights * ((1 + tail) / (1 + 3 * tail))

    def energies(self, z: Floats) -> Floats:
        return np.log1p(self._tail * z**2) * (0.5 + 0.5 / self._tail)

    def weights(self, z: Floats) -> Floats:
        """Return (df + 1)/(df + z²): an error is Gaussian given a factor on its precision, and this is its mean."""
        return (1 + self._tail) / (1 + self._tail * z**2)

    def log_densities(self, z: Floats) -> Floats:
        df = 1 / self._tail
        return -self.energies(z) - special.betaln(df / 2, 0.5) - np.log(df) / 2


def stretches(df: Floats, rng: np.random.Generator) -> Floats:
    """Return random factors √(df/χ²), which make Gaussian errors Student-t."""
    out, is_heavy = np.ones(len(df)), np.isfinite(df)
    out[is_heavy] = np.sqrt(df[is_heavy] / rng.chisquare(df[is_heavy]))
    return out
