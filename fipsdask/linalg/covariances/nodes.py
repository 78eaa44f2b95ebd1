"""Move panels between the points of a kernel and the nodes of their lattice."""

from dataclasses import dataclass
from math import prod

import numpy as np

from fipsdask.linalg.arrays import Buffers, Floats, Ints, as_run
from fipsdask.linalg.covariances.circulant import Embedding, Spectrum
from fipsdask.linalg.covariances.lattice import Lattice
from fipsdask.linalg.covariances.roots import scatter

WAVE_ENTRIES = 2**24  # transformed at a time: enough fields that reading the spectrum takes less than using it


@dataclass(frozen=True, eq=False)
class Nodes:
    shape: tuple[int, int]
    points: Ints  # those that are no strays
    places: Ints | None  # the node of each, or None where the points are the nodes

    @classmethod
    def of(cls, lattice: Lattice) -> Nodes:
        shape, points = lattice.shape, np.flatnonzero(lattice.east.is_even)
        places = lattice.row[points] * shape[1] + lattice.east.places[points].astype(np.int64)
        is_whole = len(lattice.row) == len(places) == prod(shape) and isinstance(as_run(places), slice)
        return cls(shape, points, None if is_whole else places)

    def fields(self, panel: Floats) -> Floats:
        return scatter(panel[as_run(self.points)], self.places, prod(self.shape)).reshape(*self.shape, -1)

    def convolve_onto(
        self, out: Floats, embedding: Embedding, spectrum: Spectrum, fields: Floats, buffer: Buffers
    ) -> None:
        """Set the rows of `out` that are no strays to the convolved fields at their nodes."""
        nodes = out if self.places is None else buffer("nodes", (prod(self.shape), out.shape[1]))
        embedding.convolve(spectrum, fields, nodes.reshape(*self.shape, -1, copy=False), buffer, False)
        if self.places is not None:
            out[self.points] = nodes[self.places]
