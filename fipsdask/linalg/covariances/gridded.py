"""Kernels on large regular grids, whose products and roots go through the Fourier transform."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from math import prod
from typing import Self

import numpy as np

from fipsdask.errors import NotPositiveError
from fipsdask.linalg.arrays import Buffers, Floats, Ints, ValueOrRef, as_run, cut, fetch
from fipsdask.linalg.covariances import structures
from fipsdask.linalg.covariances.circulant import Embedding, embeddings, wrapped
from fipsdask.linalg.covariances.lattice import Lattice, Metric, lattice_of, on_unit_sphere
from fipsdask.linalg.covariances.roots import BaseRoot, Root, roundoff, scatter
from fipsdask.linalg.covariances.structures import WORK_ENTRIES, Kernel, matern

LEAST_SAVING = 2  # the entries of a kernel for each number of its spectrum
WAVE_ENTRIES = 2**24  # transformed at a time: enough fields that reading the spectrum takes less than using it


type Keep = Callable[[Floats], ValueOrRef[Floats]]
"""Returns an array in the form in which it waits for later tasks."""


@dataclass(frozen=True, eq=False)
class GridKernel(Kernel):
    """A kernel whose points lie on a lattice. The strays of an uneven last column are handled by their entries."""

    _: KW_ONLY
    lattice: Lattice
    unit: float  # of the lattice's distances, in scales
    spectrum: ValueOrRef[Floats] | None = None  # where it has been computed ahead

    @cached_property
    def embeddings(self) -> list[Embedding]:
        return embeddings(self.lattice)

    @property
    def strays(self) -> Ints:
        return np.flatnonzero(~self.lattice.east.is_even)

    @property
    def uses_strips(self) -> bool:
        return False

    @property
    def panel_height(self) -> int:
        return max(self.size, self.embeddings[0].size)

    @property
    def flops(self) -> float:
        return self.embeddings[0].flops + 8.0 * len(self.strays) * self.size

    @property
    def kept_entries(self) -> int:
        return self.embeddings[0].entries

    @property
    def root_entries(self) -> int:
        """The most numbers that `wide_root` holds."""
        return max(each.entries + each.size * len(self.strays) for each in self.embeddings)

    def stretched(self, scale: float) -> Self:
        return replace(super().stretched(scale), unit=self.unit / scale, spectrum=None)

    def new_spectrum(self) -> Floats:
        return self.embeddings[0].spectrum(self._decay)

    def computed_ahead(self) -> Self:
        return replace(self, spectrum=self.new_spectrum()) if self.spectrum is None else self

    def _decay(self, distances: Floats) -> Floats:
        return matern(self.unit * distances, self.nu)

    def times(self, panel: Floats) -> Floats:
        if not panel.any():
            return np.zeros(panel.shape)
        embedding, nodes, strays = self.embeddings[0], _Nodes.of(self.lattice), self.strays
        spectrum = self.new_spectrum() if self.spectrum is None else fetch(self.spectrum)
        out, buffer = np.zeros(panel.shape), Buffers()
        for some in cut(panel.shape[1], WAVE_ENTRIES // embedding.size):
            nodes.convolve_onto(out[:, some], embedding, spectrum, nodes.fields(panel[:, some]), buffer)
        for some in cut(self.size, WORK_ENTRIES // len(strays)) if len(strays) else ():
            across = self.entries(np.arange(some.start, some.stop), strays)
            out[some] += self.lattice.east.is_even[some, None] * (across @ panel[strays])
            out[strays] += across.T @ panel[some]
        return out

    def wide_root(self, keep: Keep = np.asarray) -> Root | None:
        """Return a root with a column for each node of the first embedding that is positive, or None if none is."""
        for embedding in self.embeddings:
            try:
                return self._root_in(embedding, keep)
            except NotPositiveError:
                continue
        return None

    def _root_in(self, embedding: Embedding, keep: Keep) -> Root:
        spectrum, strays = embedding.spectrum(self._decay), self.strays
        rounding = roundoff(embedding.rows * spectrum.max())
        embedding.take_root(spectrum)
        if not len(strays):
            return _GridRoot(embedding, keep(spectrum), np.zeros((embedding.size, 0)), np.zeros((0, 0)))
        # The strays continue the factorization: what the nodes explain of them, and a root of the rest.
        lattice, shape = self.lattice, (embedding.rows, embedding.period, len(strays))
        lags = wrapped(np.arange(embedding.period)[:, None] - lattice.east.places[strays], embedding.period)
        explained, north = np.empty(shape), lattice.north[lattice.row[strays]]
        for row, own in zip(explained, lattice.north, strict=True):
            row[:] = self._decay(lattice.distances(own, north, lags))
        _solve_in_place(spectrum, explained)
        explained = explained.reshape(embedding.size, len(strays))
        values, vectors = np.linalg.eigh(self.entries(strays, strays) - explained.T @ explained)
        if values[0] < -rounding:
            raise NotPositiveError(int(strays[0]))
        rest = (vectors * np.sqrt(np.maximum(values, 0.0))) @ vectors.T
        return _GridRoot(embedding, keep(spectrum), keep(explained), rest)


def kernel_on_sphere(lat: Floats, lon: Floats, radius: float, nu: float, along_arc: bool) -> Kernel:
    """Return the kernel between places in degrees, on a sphere whose radius is given in scales."""
    arc = radius if along_arc else None
    if lattice := _worthwhile_lattice(lat, lon, "arc" if along_arc else "chord"):
        return GridKernel(radius * on_unit_sphere(*lattice.coordinates), nu, arc, lattice=lattice, unit=radius)
    return Kernel(radius * on_unit_sphere(lat, lon), nu, arc)


def kernel_on_plane(first: Floats, second: Floats, scale: float, nu: float) -> Kernel:
    """Return the kernel between points with two coordinates, of which either may be the evenly spaced one."""
    for north, east in ((first, second), (second, first)):
        if lattice := _worthwhile_lattice(north, east, "plane"):
            return GridKernel(np.column_stack(lattice.coordinates) / scale, nu, lattice=lattice, unit=1 / scale)
    return Kernel(np.column_stack([first, second]) / scale, nu)


def _worthwhile_lattice(north: Floats, east: Floats, metric: Metric) -> Lattice | None:
    if len(north) <= structures.LARGE_KERNEL or not (lattice := lattice_of(north, east, metric)):
        return None
    return lattice if LEAST_SAVING * embeddings(lattice)[0].entries < len(north) ** 2 else None


def _solve_in_place(blocks: Floats, fields: Floats) -> None:
    """Undo the convolution with some blocks, for fields that cover their whole embedding."""
    waves = np.fft.rfft(fields, axis=1)
    for k, block in enumerate(blocks):
        waves[:, k] = np.linalg.solve(block, waves[:, k])
    np.fft.irfft(waves, fields.shape[1], axis=1, out=fields)


@dataclass(frozen=True, eq=False)
class _Nodes:
    """Moves panels between the points and the nodes of their lattice."""

    shape: tuple[int, int]
    points: Ints  # those that are no strays
    places: Ints | None  # the node of each, or None where the points are the nodes

    @classmethod
    def of(cls, lattice: Lattice) -> _Nodes:
        shape, points = lattice.shape, np.flatnonzero(lattice.east.is_even)
        places = lattice.row[points] * shape[1] + lattice.east.places[points].astype(np.int64)
        is_whole = len(lattice.row) == len(places) == prod(shape) and isinstance(as_run(places), slice)
        return cls(shape, points, None if is_whole else places)

    def fields(self, panel: Floats) -> Floats:
        return scatter(panel[as_run(self.points)], self.places, prod(self.shape)).reshape(*self.shape, -1)

    def convolve_onto(
        self, out: Floats, embedding: Embedding, spectrum: Floats, fields: Floats, buffer: Buffers
    ) -> None:
        """Set the rows of `out` that are no strays to the convolved fields at their nodes."""
        nodes = out if self.places is None else buffer("nodes", (prod(self.shape), out.shape[1]))
        embedding.convolve(spectrum, fields, nodes.reshape(*self.shape, -1, copy=False), buffer, False)
        if self.places is not None:
            out[self.points] = nodes[self.places]


class _GridRoot(BaseRoot):
    """Its columns are the nodes of an embedding, and then the strays."""

    def __init__(
        self, embedding: Embedding, spectrum: ValueOrRef[Floats], explained: ValueOrRef[Floats], rest: Floats
    ) -> None:
        super().__init__(len(embedding.lattice.row), embedding.size + len(rest))
        self.embedding, self.spectrum, self.explained, self.rest = embedding, spectrum, explained, rest
        self.nodes, self.strays = _Nodes.of(embedding.lattice), np.flatnonzero(~embedding.lattice.east.is_even)

    def _matmat(self, panel: Floats) -> Floats:
        embedding, spectrum, buffer = self.embedding, fetch(self.spectrum), Buffers()
        out, on_nodes = np.empty((self.shape[0], panel.shape[1])), panel[: embedding.size]
        for some in cut(panel.shape[1], WAVE_ENTRIES // embedding.size):
            fields = on_nodes[:, some].reshape(embedding.rows, embedding.period, -1)
            self.nodes.convolve_onto(out[:, some], embedding, spectrum, fields, buffer)
        out[self.strays] = fetch(self.explained).T @ on_nodes + self.rest @ panel[embedding.size :]
        return out

    def _rmatmat(self, panel: Floats) -> Floats:
        embedding, spectrum, buffer = self.embedding, fetch(self.spectrum), Buffers()
        out = np.empty((self.shape[1], panel.shape[1]))
        on_nodes = out[: embedding.size]
        for some in cut(panel.shape[1], WAVE_ENTRIES // embedding.size):
            result = on_nodes[:, some].reshape(embedding.rows, embedding.period, -1, copy=False)
            embedding.convolve(spectrum, self.nodes.fields(panel[:, some]), result, buffer, True)
        if len(self.strays):
            on_nodes += fetch(self.explained) @ panel[self.strays]
            out[embedding.size :] = self.rest.T @ panel[self.strays]
        return out
