"""Random numbers that do not depend on how draws are chunked, and order statistics."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, Positions, as_indices, as_run, members

MOST_SELECTIONS = 16  # for more order statistics than this, sorting is faster


def draws_per_stream(size: int) -> int:
    """Return how many consecutive draws of `size` numbers share a stream. Changing it changes every draw."""
    return 64 if size <= 2**13 else 8 if size <= 2**17 else 1


@dataclass(frozen=True)
class RandomStreams:
    """The random numbers of some draws."""

    seed: int
    draws: Positions  # ascending
    unknowns: Floats = field(default_factory=lambda: np.zeros((0, 0)), compare=False)  # their values, a row per draw

    @property
    def count(self) -> int:
        return len(as_indices(self.draws))

    def take(self, which: Ints) -> RandomStreams:
        return RandomStreams(self.seed, as_indices(self.draws)[which], self.unknowns[which])

    def normal(self, purpose: str, size: int) -> Floats:
        """Return standard normals, a column per draw. Each purpose has independent streams."""
        streams, places = np.divmod(as_indices(self.draws), step := draws_per_stream(size))
        out, numbers = np.empty((size, self.count)), np.empty((size, step))
        for own in members(streams):
            np.random.Generator(np.random.SFC64(self._key(purpose, int(streams[own[0]])))).standard_normal(out=numbers)
            out[:, as_run(own)] = numbers[:, as_run(places[own])]
        return out

    def generators(self, purpose: str) -> Iterator[np.random.Generator]:
        """Yield a generator for each draw, apart from every stream of `normal`."""
        for draw in as_indices(self.draws).tolist():
            yield np.random.default_rng(self._key(purpose, draw, 0))

    def _key(self, purpose: str, *numbers: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed, spawn_key=(zlib.crc32(purpose.encode()), *numbers))


def quantiles_in_place(rows: Floats, probabilities: Floats) -> Floats:
    """Return np.quantile along each row, several times faster. The rows are left in another order."""
    places = probabilities * (rows.shape[1] - 1)
    below, above = np.floor(places).astype(int), np.ceil(places).astype(int)
    has_nan, ranks = np.isnan(rows).any(axis=1, keepdims=True), np.union1d(below, above)
    if len(ranks) > MOST_SELECTIONS:
        rows.sort(axis=1)
        found = rows[:, ranks]
    else:
        found = np.array(_select(rows, ranks)).reshape(len(ranks), len(rows)).T
    low, high, share = found[:, ranks.searchsorted(below)], found[:, ranks.searchsorted(above)], places - below
    with np.errstate(invalid="ignore"):
        between = np.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    return np.where(has_nan, np.nan, np.where(low == high, low, between))


def _select(rows: Floats, ranks: Ints) -> list[Floats]:
    """Return each row's values of some ascending ranks. NumPy vectorizes a partition only for one rank."""
    if not len(ranks):
        return []
    if ranks[0] == 0:
        return [rows.min(axis=1), *_select(rows, ranks[1:])]
    k = (len(ranks) - 1) // 2
    k -= k > 0 and ranks[k - 1] == ranks[k] - 1  # the rank after a pivot is then a mere minimum
    rows.partition(pivot := ranks[k], axis=1)
    lower, upper = _select(rows[:, :pivot], ranks[:k]), _select(rows[:, pivot + 1 :], ranks[k + 1 :] - pivot - 1)
    return [*lower, rows[:, pivot].copy(), *upper]
