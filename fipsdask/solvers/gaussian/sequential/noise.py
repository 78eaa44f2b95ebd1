"""Observation errors, cut into pieces that each lie in one window.

Whitening a site's whole series would make each row see every earlier step. So where errors are a Markov chain, the
chain's value between two windows becomes a variable, a link, and given its links each piece is independent.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fipsdask.errors import NotPositiveError
from fipsdask.linalg.arrays import EPSILON, Floats, Ints, combine, members, offsets
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.covariances.markov import LONG_CHAIN, Chain
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal
from fipsdask.linalg.whitening import whiten


@dataclass(frozen=True, eq=False)
class Pieces:
    noise: CovarianceMatrix  # R
    windows: Ints  # each observation's
    codes: Ints  # each observation's piece
    is_chained: np.ndarray  # whether an observation's error is described by the next two
    chains: Floats  # its place, std and nugget
    links: Ints  # the link before its piece and the one after, or -1
    link_places: Floats
    link_windows: Ints  # the two windows that each link joins

    @classmethod
    def of(cls, noise: CovarianceMatrix, earliest: Ints, is_timed: np.ndarray) -> Pieces:
        """Put each observation in its `earliest` window, or in a later one where its errors require that."""
        size, is_white = len(earliest), isinstance(noise, Diagonal)
        codes, count = (np.arange(size), size) if is_white else combine([noise.groups()])
        low, high = np.full(count, earliest.max(initial=0)), np.zeros(count, np.int64)
        np.minimum.at(low, codes[is_timed], earliest[is_timed])
        # A row that sees no time, such as an empty footprint, must not hold back the rest of its group.
        has_time = np.bincount(codes[is_timed], minlength=count) > 0
        earliest = np.where(is_timed | ~has_time[codes], earliest, low[codes])
        np.minimum.at(low, codes, earliest)
        np.maximum.at(high, codes, earliest)
        sizes = np.bincount(codes, minlength=count)
        windows, by_group, edges = high[codes], np.argsort(codes, kind="stable"), offsets(sizes)
        is_chained, chains, links = np.zeros(size, bool), np.zeros((size, 3)), np.full((size, 2), -1)
        link_places, link_windows, linked = [np.zeros(0)], [np.zeros((0, 2), np.int64)], 0

        # A small group that only straddles two windows is cheaper whole, in the second.
        for group in np.flatnonzero(high - low > (sizes <= LONG_CHAIN)):
            rows = by_group[edges[group] : edges[group + 1]]
            if (chain := noise.chain(rows)) is None:
                continue
            chains[rows] = np.column_stack([chain.places, chain.std, chain.nugget])
            alone, rows = rows[chain.std == 0], rows[chain.std != 0]
            windows[alone], codes[alone] = earliest[alone], count + np.arange(len(alone))
            rows = rows[np.argsort(chains[rows, 0], kind="stable")]
            places = chains[rows, 0]
            # Windows must follow the chain's order, and a link needs room between two places.
            own = np.maximum.accumulate(earliest[rows])[np.searchsorted(places, places, "right") - 1]
            ends = np.flatnonzero(np.diff(own))
            piece = np.searchsorted(ends, np.arange(len(rows)))
            windows[rows], codes[rows], is_chained[rows] = own, count + len(alone) + piece, True
            links[rows, 0] = np.where(piece > 0, linked + piece - 1, -1)
            links[rows, 1] = np.where(piece < len(ends), linked + piece, -1)
            link_places.append((places[ends] + places[ends + 1]) / 2)
            link_windows.append(np.column_stack([own[ends], own[ends + 1]]))
            count, linked = count + len(alone) + len(ends) + 1, linked + len(ends)
        return cls(
            noise, windows, codes, is_chained, chains, links, np.concatenate(link_places), np.concatenate(link_windows)
        )

    def whiten(self, rows: Ints, panel: Floats, link_columns: Ints) -> Iterator[tuple[Floats, float]]:
        """Yield the whitened panel of some whole pieces in parts, each with its share of log det R.

        `link_columns` has the panel's column for each of the rows' `links`. The panel may be overwritten.
        """
        if isinstance(self.noise, Diagonal):
            variances = self.noise.variances[rows]
            panel /= np.sqrt(variances)[:, None]
            yield panel, float(np.log(variances).sum())
            return
        chained, plain = np.flatnonzero(self.is_chained[rows]), np.flatnonzero(~self.is_chained[rows])
        for piece in members(self.codes[rows[chained]]):
            own = chained[piece]
            yield self._whiten_chained(rows[own], panel[own], link_columns[own[0]])
        if len(plain):
            groups = np.unique(self.codes[rows[plain]], return_inverse=True)[1]
            for part in whiten(Block.of(panel[plain]), np.zeros(len(plain)), self.noise, rows[plain], groups):
                yield part.block.values, part.log_det

    def _whiten_chained(self, rows: Ints, panel: Floats, link_columns: Ints) -> tuple[Floats, float]:
        """A link counts as one more observation: of zero, as the chain's value there less the link's variable."""
        links = self.links[rows[0]]
        is_first, used = links[0] < 0, links >= 0
        seen = np.zeros((used.sum(), panel.shape[1]))
        seen[np.arange(len(seen)), link_columns[used]] = -1.0
        ends = np.column_stack([self.link_places[links[used]], np.ones(len(seen)), np.zeros(len(seen))])
        chain, white = Chain(*np.vstack([ends, self.chains[rows]]).T), np.vstack([seen, panel])
        lost = (chain.pivots <= 1e4 * EPSILON * (chain.std**2 + chain.nugget))[len(seen) :]
        if lost.any():
            raise NotPositiveError(int(rows[lost][0]))
        chain.whiten(white)
        new = slice(0 if is_first else 1, None)  # the piece before has given the first link its density
        return white[new], float(np.log(chain.pivots[new]).sum())
