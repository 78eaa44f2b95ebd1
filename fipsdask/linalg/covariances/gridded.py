"""Kernels on large regular grids, whose products and roots go through the Fourier transform."""

from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from math import ceil
from typing import Self

import numpy as np
from scipy import sparse

from fipsdask.errors import NotPositiveError
from fipsdask.linalg.arrays import Buffers, Floats, Sparse, ValueOrRef, cut, fetch
from fipsdask.linalg.covariances import structures
from fipsdask.linalg.covariances.circulant import Embedding, Spectrum, embeddings
from fipsdask.linalg.covariances.decays import matern
from fipsdask.linalg.covariances.grid_roots import Keep, embedded_root, interpolated_root
from fipsdask.linalg.covariances.lattice import Lattice, Metric, lattice_of, on_unit_sphere
from fipsdask.linalg.covariances.nodes import WAVE_ENTRIES, Nodes
from fipsdask.linalg.covariances.roots import Root
from fipsdask.linalg.covariances.structures import WORK_ENTRIES, Kernel

LEAST_SAVING = 2  # the entries of a kernel for each number of its spectrum


@dataclass(frozen=True, eq=False)
class GridKernel(Kernel):
    """A kernel whose points lie on a lattice. The strays of an uneven last column are handled by their entries."""

    _: KW_ONLY
    lattice: Lattice
    unit: float  # of the lattice's distances, in scales
    spectrum: ValueOrRef[Spectrum] | None = None  # where it has been computed ahead

    @cached_property
    def embeddings(self) -> list[Embedding]:
        return embeddings(self.lattice)

    @property
    def uses_strips(self) -> bool:
        return False

    @property
    def panel_height(self) -> int:
        return max(self.size, self.embeddings[0].size)

    @property
    def flops(self) -> float:
        return self.embeddings[0].flops + 8.0 * len(self.lattice.strays) * self.size

    @property
    def kept_entries(self) -> int:
        return self.embeddings[0].entries

    @property
    def root_entries(self) -> int:
        """The most numbers that `wide_root` holds."""
        return max(each.entries + each.size * len(self.lattice.strays) for each in self.embeddings)

    def stretched(self, scale: float) -> Self:
        return replace(super().stretched(scale), unit=self.unit / scale, spectrum=None)

    def new_spectrum(self) -> Spectrum:
        least = self.embeddings[0]
        return least.packed(least.spectrum(self._decay))

    def computed_ahead(self) -> Self:
        return replace(self, spectrum=self.new_spectrum()) if self.spectrum is None else self

    def _decay(self, distances: Floats) -> Floats:
        return matern(self.unit * distances, self.nu)

    def times(self, panel: Floats) -> Floats:
        out = np.zeros(panel.shape)
        if panel.any():
            self.multiply(panel, out, Buffers())
        return out

    def multiply(self, panel: Floats | Sparse, out: Floats, buffer: Buffers) -> None:
        """Set out = K @ panel, for a dense or sparse panel."""
        embedding, nodes, strays = self.embeddings[0], Nodes.of(self.lattice), self.lattice.strays
        spectrum = self.new_spectrum() if self.spectrum is None else fetch(self.spectrum)
        for some in cut(panel.shape[1], WAVE_ENTRIES // embedding.size):
            part: Sparse = panel[:, some]  # or dense
            if sparse.issparse(part):
                part = part.astype(np.float64).toarray(out=buffer("fields", part.shape))
            nodes.convolve_onto(out[:, some], embedding, spectrum, nodes.fields(part), buffer)
        if len(strays):
            out[strays], on_strays = 0.0, panel[strays]
            for some in cut(self.size, WORK_ENTRIES // len(strays)):
                across = self.entries(np.arange(some.start, some.stop), strays)
                out[some] += self.lattice.east.is_even[some, None] * (across @ on_strays)
                out[strays] += across.T @ panel[some]

    def wide_root(self, keep: Keep = lambda value: value) -> Root | None:
        """Return a root with a column for each node of an embedding that is positive, or None if there is none."""
        for embedding in self.embeddings:
            with suppress(NotPositiveError):
                return embedded_root(embedding, self._decay, keep)
        if np.isinf(self.nu) and self.lattice.metric == "chord":
            # Around the globe, a Gaussian kernel has no shorter waves than these above rounding.
            meridians = 2 * ceil(9 * self.unit) + 41
            if meridians <= max(each.period for each in self.embeddings):
                return interpolated_root(self.lattice, meridians, self._decay, keep)
        return None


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
