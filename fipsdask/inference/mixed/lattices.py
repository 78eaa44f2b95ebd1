"""One or two Unknowns whose posterior may have several peaks: a lattice for each region that valleys set apart."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from fipsdask.inference.mixed.integral import Integral
from fipsdask.inference.mixed.quadrature import Fineness, Lattice, integrate
from fipsdask.inference.unknowns.density import Density
from fipsdask.inference.unknowns.peaks import Peak, that_matter
from fipsdask.linalg.arrays import Floats, offsets
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.solvers.gaussian.protocol import Estimate


@dataclass(frozen=True, eq=False)
class Lattices(Integral):
    parts: Sequence[Lattice]
    shares: Floats

    @classmethod
    def of(cls, parts: Sequence[Lattice]) -> Lattices:
        shares = special.softmax([part.log_mass().value for part in parts])
        weights = np.concatenate([share * part.weights for share, part in zip(shares, parts, strict=True)])
        points, rows = np.vstack([part.points for part in parts]), np.vstack([part.rows for part in parts])
        return cls(points, weights, rows, [replace(part, rows=part.rows[:, :1].copy()) for part in parts], shares)

    @property
    def heavy(self) -> int | None:
        """A coordinate whose number has no finite variance."""
        return next((part.heavy for part in self.parts if part.heavy is not None), None)

    def log_mass(self) -> Estimate:
        return Estimate(special.logsumexp([part.log_mass().value for part in self.parts]))

    def fine(self) -> tuple[Floats, Floats]:
        points, weights = zip(*(part.fine() for part in self.parts), strict=True)
        return np.vstack(points), np.concatenate([s * own for s, own in zip(self.shares, weights, strict=True)])

    def draws(self, seed: int, count: int) -> Floats:
        pick = special.ndtr(RandomStreams(seed, slice(0, count)).normal("peak", 1)[0])
        each = np.array([part.draws(seed, count) for part in self.parts])
        return each[np.searchsorted(np.cumsum(self.shares)[:-1], pick), np.arange(count)]

    def node_for(self, point: Floats) -> int:
        """Return a node near a draw, as `Lattice.node_for` does."""
        k = next((k for k, part in enumerate(self.parts[:-1]) if part.spans(point)), len(self.parts) - 1)
        return int(offsets([len(part.nodes) for part in self.parts])[k]) + self.parts[k].node_for(point)


def cover(density: Density, peaks: Sequence[Peak], fineness: Fineness) -> Lattices:
    """Return lattices that hold each peak that matters once. The peaks come from the largest down."""
    peaks, parts = that_matter(peaks, fineness.depth), list[Lattice]()
    for peak in peaks:
        if not any(part.holds(peak.top) for part in parts):
            top = min(peak.height + peaks[0].log_mass - peak.log_mass, peaks[0].height)
            new = integrate(density, peak, fineness, [other for other in peaks if other is not peak], top)
            # A wide, low peak's lattice goes deeper than those before it, and so can swallow them.
            parts = [*(part for part in parts if not new.holds(part.centre)), new]
    return Lattices.of(parts)
