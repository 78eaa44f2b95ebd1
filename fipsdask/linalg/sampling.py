"""Random numbers that do not depend on how draws are chunked, and order statistics."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fipsdask.linalg.arrays import Floats


def draws_per_stream(size: int) -> int:
    """Return how many consecutive draws of `size` numbers share a stream. Changing it changes every draw."""
    return 64 if size <= 2**13 else 8 if size <= 2**17 else 1


@dataclass(frozen=True)
class Noise:
    """The random numbers of some consecutive draws."""

    seed: int
    draws: slice

    @property
    def count(self) -> int:
        return int(self.draws.stop - self.draws.start)

    def normal(self, purpose: str, size: int) -> Floats:
        """Return standard normals, a column per draw. Each purpose has independent streams."""
        step, start, stop = draws_per_stream(size), self.draws.start, self.draws.stop
        out, numbers = np.empty((size, self.count)), np.empty((size, step))
        for first in range(start - start % step, stop, step):
            key = np.random.SeedSequence(self.seed, spawn_key=(zlib.crc32(purpose.encode()), first // step))
            np.random.Generator(np.random.SFC64(key)).standard_normal(out=numbers)
            low, high = max(first, start), min(first + step, stop)
            out[:, low - start : high - start] = numbers[:, low - first : high - first]
        return out


def quantiles_of_sorted(ordered: Floats, probabilities: Sequence[float] | Floats) -> Floats:
    """Return np.quantile along the last axis of an array that is sorted along it."""
    places = np.asarray(probabilities, np.float64) * (ordered.shape[-1] - 1)
    below = np.floor(places).astype(int)
    low, high, share = ordered[..., below], ordered[..., np.ceil(places).astype(int)], places - below
    with np.errstate(invalid="ignore"):
        between = np.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    return np.where(np.isnan(ordered[..., -1:]), np.nan, np.where(low == high, low, between))
