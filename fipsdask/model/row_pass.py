"""One pass over the observations: the order in which rows are read, and where blocks of them end."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, combine, even_edges, representatives, spans
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal
from fipsdask.linalg.whitening import Whitened, whiten
from fipsdask.model.operators.arranged import Arranged, arrange
from fipsdask.model.operators.matrices import Chunked, Matrix, ReadCache


class Checked(Chunked):
    """A source whose bands are blocks of a pass already: finite, compact and of a good size."""


@dataclass(frozen=True, eq=False)
class RowPass:
    """H in the order in which its source is cheapest to read, except that correlated rows come together."""

    matrix: Matrix  # H, in this order
    order: Ints  # the observation in each row
    edges: Ints  # the boundaries of blocks, none of which splits a group of correlated rows
    values: Floats  # y - c, in the observations' order
    noise: CovarianceMatrix  # R, in the observations' order
    groups: Ints | None  # each row's group, counting up; None where R is diagonal

    @classmethod
    def over(cls, forward: Matrix, values: Floats, noise: CovarianceMatrix) -> RowPass:
        source = forward.rows if isinstance(forward, Arranged) else None
        order = np.arange(len(values)) if source is None else np.argsort(source, kind="stable")
        groups = None
        if not isinstance(noise, Diagonal):
            codes, count = combine([noise.groups()[order]])
            if count == len(order):
                noise = Diagonal(noise.diagonal())
            else:
                first = representatives(codes, count)[codes]
                together = np.argsort(first, kind="stable")
                order, groups = order[together], combine([first[together]])[0]
        matrix = forward if source is None and groups is None else arrange(forward, order)
        edges = _block_edges(matrix)
        if groups is not None:
            starts = np.append(np.flatnonzero(np.diff(groups, prepend=-1)), len(groups))
            edges = np.unique(starts[np.searchsorted(starts, edges)])
        return cls(matrix, order, edges, values, noise, groups)

    def with_noise(self, noise: CovarianceMatrix) -> RowPass:
        """Return this pass for another R that correlates the same groups."""
        return replace(self, noise=Diagonal(noise.diagonal()) if self.groups is None else noise)

    @property
    def count(self) -> int:
        """The number of blocks."""
        return len(self.edges) - 1

    @cached_property
    def largest_group(self) -> int:
        return 1 if self.groups is None else int(np.bincount(self.groups).max())

    @property
    def source(self) -> Matrix:
        return _source(self.matrix)

    def blocks(self, which: slice | None = None) -> Iterator[tuple[slice, Block]]:
        """Yield some blocks, or all, each with its rows. NaN or infinity in one is an error."""
        memo: ReadCache = {}
        for rows in spans(self.edges if which is None else self.edges[which.start : which.stop + 1]):
            block = self.matrix.read(rows, memo)
            if not isinstance(self.source, Checked):
                block = block.compact()
                block.check_finite(self.order[rows])
            yield rows, block

    def groups_in(self, rows: slice) -> Ints | None:
        """Return the groups of a block's rows, counting from zero."""
        return None if self.groups is None else self.groups[rows] - self.groups[rows.start]

    def whiten(self, rows: slice, block: Block) -> Iterator[Whitened]:
        """Yield the rows of a block with their errors made independent."""
        own = self.order[rows]
        return whiten(block, self.values[own], self.noise, own, self.groups_in(rows))

    def shares(self, count: int) -> list[slice]:
        """Deal the blocks into at most `count` runs of near-equal rows, between the source's bands."""
        allowed = np.arange(self.count + 1)
        if self.matrix.bands is not None:
            allowed = np.unique(np.searchsorted(self.edges, np.append(self.matrix.bands, 0)))
        targets = np.linspace(0, self.edges[-1], count + 1)
        cuts, numbers = self.edges[allowed], np.arange(len(allowed))
        between = np.interp(targets, cuts, numbers)
        nearest = np.rint(between).astype(int)
        return spans(np.unique(allowed[nearest]))

    @property
    def rereads(self) -> bool:
        """Whether rows are so scattered over the source that its bands would be loaded again and again."""
        if self.source.is_scattered:
            return True
        bands = self.source.bands
        if not isinstance(self.matrix, Arranged) or self.matrix.rows is None or bands is None:
            return False
        band_of = np.searchsorted(bands, self.matrix.rows, side="right")
        lowest, highest = (f.reduceat(band_of, self.edges[:-1]) for f in (np.minimum, np.maximum))
        return bool((lowest[1:] < highest[:-1]).any())


def _source(matrix: Matrix) -> Matrix:
    return matrix.base if isinstance(matrix, Arranged) else matrix


def _block_edges(matrix: Matrix) -> Ints:
    """Return boundaries that follow the source's bands, merging thin bands and splitting thick ones."""
    size, height, bands = matrix.shape[0], matrix.block_height, matrix.bands
    if bands is None or not size:
        return np.array(even_edges(size, height))
    if isinstance(_source(matrix), Checked):
        return bands
    merged = np.union1d(bands[np.searchsorted(bands, np.arange(0, size, max(height * 3 // 4, 1)))], [size])
    pieces = -(-np.diff(merged) // (height * 3 // 2))
    steps = np.arange(pieces.sum() + 1)
    return np.unique(np.rint(np.interp(steps, np.append(0, np.cumsum(pieces)), merged)).astype(np.int64))
