"""A stationary kernel on a grid, extended so that it wraps around. The Fourier transform then takes it apart.

A spectrum holds one row-by-row matrix for each wavenumber along the columns, or one number for each pair of
wavenumbers if the rows wrap as well.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil, prod
from typing import Any

import numpy as np
from scipy import fft

from fipsdask.errors import NotPositiveError
from fipsdask.linalg import blas
from fipsdask.linalg.arrays import EPSILON, Buffers, Floats, Ints, cut
from fipsdask.linalg.covariances.lattice import Lattice
from fipsdask.linalg.covariances.roots import STEADY_PIVOT, roundoff

type Decay = Callable[[Floats], Floats]
"""The correlation at the distances of a lattice."""

PADDINGS = 1, 1.5, 2, 3, 4, 6  # how many times larger than the least an embedding may be
LARGEST_PADDED = 2**27  # numbers in a padded spectrum
BAND_ROWS = 40
NOISE = 10 * EPSILON  # that the transform leaves in a spectrum. Dropping it moves no correlation by more.


@dataclass(frozen=True, eq=False)
class Bands:
    """A stack of square matrices, cut into runs of rows. Each run keeps the columns in which it is more than noise."""

    values: Floats
    extents: Ints  # matrix x run x (first column, end of the columns, place in `values`)
    runs: list[slice]

    @classmethod
    def of(cls, blocks: Floats) -> Bands:
        """Return the bands, in the memory of the blocks."""
        values, runs, used = blocks.reshape(-1), cut(blocks.shape[1], BAND_ROWS), 0
        extents = np.zeros((len(blocks), len(runs), 3), np.int64)
        for block, own in zip(blocks, extents, strict=True):
            for rows, extent in zip(runs, own, strict=True):
                if len(kept := np.flatnonzero(np.abs(block[rows]).max(axis=0) > NOISE)):
                    band = block[rows, kept[0] : kept[-1] + 1].flatten()
                    values[used : used + band.size], extent[:] = band, (kept[0], kept[-1] + 1, used)
                    used += band.size
        return cls(values[:used], extents, runs)

    def __iter__(self) -> Iterator[list[tuple[slice, slice, Floats]]]:
        """Yield the rows, the columns and the values of each band, a matrix at a time."""
        for extents in self.extents.tolist():
            bands = []
            for rows, (first, end, place) in zip(self.runs, extents, strict=True):
                shape = rows.stop - rows.start, end - first
                bands.append((rows, slice(first, end), self.values[place : place + prod(shape)].reshape(shape)))
            yield bands


type Spectrum = Any
"""A spectrum in the form that an embedding's `convolve` takes."""


@dataclass(frozen=True, eq=False)
class Embedding(ABC):
    """The nodes of a grid, in the corner of `rows` by `period` nodes that wrap around."""

    lattice: Lattice
    rows: int
    period: int

    @property
    def size(self) -> int:
        return self.rows * self.period

    @property
    def wavenumbers(self) -> int:
        return self.period // 2 + 1

    @property
    @abstractmethod
    def entries(self) -> int:
        """The count of numbers in a spectrum."""

    @property
    def flops(self) -> float:
        """The work of one product, with the transforms counted by the time that they take."""
        return 4.0 * self.entries + 400.0 * self.size

    @abstractmethod
    def spectrum(self, decay: Decay) -> Floats: ...

    @abstractmethod
    def take_root(self, spectrum: Floats) -> None:
        """Replace a spectrum by that of a root, or raise NotPositiveError if it is negative by more than rounding."""

    def packed(self, spectrum: Floats) -> Spectrum:
        """Return a spectrum, which may be overwritten, ready for `convolve`."""
        return spectrum

    @abstractmethod
    def convolve(self, spectrum: Spectrum, fields: Floats, out: Floats, buffer: Buffers, transposed: bool) -> None:
        """Set `out` to the product with `fields`. Each is a corner of the nodes, as a row x column x field array."""


def wrapped(lags: Floats, period: int) -> Floats:
    """Return how far each lag is from the nearest multiple of a period."""
    return np.asarray(np.abs(lags - period * np.rint(lags / period)))


class AlongRows(Embedding):
    """Only the columns wrap, so rows may lie anywhere, and on a sphere."""

    @property
    def entries(self) -> int:
        return self.wavenumbers * self.rows**2

    def spectrum(self, decay: Decay) -> Floats:
        north, lags = self.lattice.north, np.arange(self.wavenumbers, dtype=np.float64)
        mirrored = wrapped(np.arange(self.period, dtype=np.float64), self.period).astype(np.int64)
        blocks = np.zeros((self.wavenumbers, self.rows, self.rows))
        for row in range(self.rows):
            correlations = decay(self.lattice.distances(north[row], north[: row + 1], lags[:, None]))
            blocks[:, row, : row + 1] = fft.rfft(correlations[mirrored], axis=0).real
        for block in blocks:
            blas.mirror(block)
        return blocks

    def take_root(self, spectrum: Floats) -> None:
        largest, identity = float(spectrum[0].sum(axis=1).max()), np.eye(self.rows)  # no eigenvalue is larger
        for block in spectrum[::-1]:  # short waves fail first, and this test is cheap
            blas.cholesky(block + roundoff(largest) * identity)
        for block in spectrum:
            block[:] = _steady_root(block, largest)

    def packed(self, spectrum: Floats) -> Bands:
        return Bands.of(spectrum)  # short waves along a row are felt only in the rows nearby

    def convolve(self, spectrum: Bands, fields: Floats, out: Floats, buffer: Buffers, transposed: bool) -> None:
        count = fields.shape[2]
        waves = buffer("waves", (self.wavenumbers, self.rows, count), np.complex128)
        padded, before = np.zeros((self.period, count)), np.empty((self.rows, 2 * count))
        for row, field in enumerate(fields):
            padded[: len(field)] = field
            waves[:, row] = fft.rfft(padded, axis=0) if field.any() else 0.0
        for bands, wave in zip(spectrum, waves.view(np.float64), strict=True):
            before[:] = wave
            if transposed:
                wave[:] = 0.0
            for rows, columns, band in bands:
                if transposed:
                    wave[columns] += band.T @ before[rows]
                else:
                    np.matmul(band, before[columns], out=wave[rows])
        for row, result in enumerate(out):
            result[:] = fft.irfft(np.ascontiguousarray(waves[:, row]), self.period, axis=0)[: len(result)]


def _steady_root(block: Floats, largest: float) -> Floats:
    """Return a root that has an inverse, and that does not depend on how a BLAS rounds."""
    try:
        blas.cholesky(root := block.copy())
        if np.diagonal(root).min() ** 2 > STEADY_PIVOT * max(float(np.diagonal(block).max()), 1.0):
            return root
    except NotPositiveError:
        pass
    values, vectors = np.linalg.eigh(block)
    return np.asarray((vectors * np.sqrt(np.maximum(values, 2 * EPSILON * largest))) @ vectors.T)


class BothWays(Embedding):
    """Rows and columns both wrap, which takes an even grid on a plane."""

    @property
    def entries(self) -> int:
        return self.rows * self.wavenumbers

    def spectrum(self, decay: Decay) -> Floats:
        down, across = (wrapped(np.arange(count, dtype=np.float64), count) for count in (self.rows, self.period))
        north = down[:, None] * (self.lattice.row_step or 0.0)
        return np.array(fft.rfft2(decay(self.lattice.distances(north, np.zeros(1), across))).real)

    def take_root(self, spectrum: Floats) -> None:
        if spectrum.min() < -roundoff(float(spectrum.max())):
            raise NotPositiveError(int(spectrum.argmin()))
        spectrum[spectrum < EPSILON * spectrum.max()] = 0.0
        np.sqrt(spectrum, out=spectrum)

    def convolve(self, spectrum: Floats, fields: Floats, out: Floats, buffer: Buffers, transposed: bool) -> None:
        for k in range(fields.shape[2]):  # one field at a time stays in the cache
            waves = fft.fft(fft.rfft(fields[..., k], self.period), self.rows, axis=0)
            waves *= spectrum
            waves = fft.ifft(waves, axis=0, overwrite_x=True)[: len(out)]
            out[..., k] = fft.irfft(waves, self.period)[:, : out.shape[1]]


def embeddings(lattice: Lattice) -> list[Embedding]:
    """Return the least embedding, which serves for products, and then the others in which to look for a root."""
    rows, columns = len(lattice.north), ceil(np.ptp(lattice.east.places)) + 1
    periods = {_period(columns, padding) for padding in PADDINGS}
    if lattice.metric != "plane":
        # Once around the globe is positive if the step divides the circle, and comes closest to that if not.
        around = round(360 / lattice.east.step)
        if (lattice.east.circle or around >= 2 * columns - 2) and around <= max(periods):
            periods = {period for period in periods if period < around} | {around}
    found: list[Embedding] = [AlongRows(lattice, rows, period) for period in sorted(periods)]
    if lattice.row_step is not None:
        sides = [padding**0.5 for padding in PADDINGS]
        found = [*(BothWays(lattice, _period(rows, side), _period(columns, side)) for side in sides), *found]
    return [found[0], *(padded for padded in found[1:] if padded.entries <= LARGEST_PADDED)]


def _period(count: int, padding: float) -> int:
    return int(fft.next_fast_len(int(padding * (2 * count - 2)), real=True))
