"""What a group of observations adds to the precision of the state, beside some others: UᵀU, for a few rows U.

With independent errors U is the group's whitened rows of H. With correlated ones it is what the other rows do not
predict of them. A group that has more rows than it sees elements is reduced to a root of UᵀU as it is read.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from scipy import linalg, sparse

from fipsdask.linalg.arrays import Floats, Ints, as_indices, as_run, combine, cut, inverse_order, members, offsets
from fipsdask.linalg.blocks import Block, stack_rows
from fipsdask.linalg.conditioning import precision_times
from fipsdask.linalg.covariances.composites import submatrix
from fipsdask.linalg.covariances.structures import SMALL_GROUP, WORK_ENTRIES
from fipsdask.linalg.whitening import whiten
from fipsdask.model.operators.matrices import ReadCache
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.scratch import release_pages


class TooLargeError(Exception):
    """A group has so many rows, and sees so many elements, that its update does not fit in a task."""


@dataclass(eq=False)
class Information:
    """A task's reader of groups. Groups that follow each other in H share what was read and factored."""

    row_pass: RowPass
    beside: np.ndarray  # whether each observation is there, whatever the group
    room: float  # bytes
    _memo: ReadCache = field(default_factory=dict)
    _last: tuple[Ints, Block, Callable[[Floats], Floats]] | None = None

    def root(self, rows: Ints, carried: int) -> Block:
        """Return U for a group. The caller will hold `carried` numbers for each row of it."""
        total = _Sum(self.row_pass.matrix.shape[1])
        for block in self._pieces(np.sort(self._places[rows])):
            total.add(block)
            if 8.0 * total.rank * (4 * total.rank + 2 * len(total.columns) + carried) > self.room:
                raise TooLargeError
            if len(total.blocks) and total.height > 2 * len(total.columns):
                total.fold()
                release_pages()
        return total.root()

    @cached_property
    def _places(self) -> Ints:
        return inverse_order(self.row_pass.order)

    def _pieces(self, own: Ints) -> Iterator[Block]:
        """Yield the rows of U for some places in the pass, from whole groups of correlated rows at a time."""
        groups, height = self.row_pass.groups, self.row_pass.matrix.block_height
        if groups is None:
            for run in cut(len(own), height):
                yield from self._whitened(own[run], np.ones(len(own[run]), bool), None)
            return
        touched = np.unique(groups[own])
        starts, ends = np.searchsorted(groups, touched), np.searchsorted(groups, touched, "right")
        edges = offsets(ends - starts)
        places = np.repeat(starts - edges[:-1], ends - starts) + np.arange(edges[-1])
        places = places[np.isin(places, own) | self.beside[self.row_pass.order[places]]]
        is_own, codes = np.isin(places, own), np.searchsorted(touched, groups[places])
        sizes = np.bincount(codes)
        is_split = (sizes > SMALL_GROUP) & (np.bincount(codes, is_own) < sizes)
        chunks = np.where(is_split, -1 - np.arange(len(sizes)), offsets(sizes)[:-1] // height)
        for some in members(chunks[codes]):
            if is_split[codes[some[0]]]:
                yield self._part_of_large(places[some], is_own[some])
            else:
                yield from self._whitened(places[some], is_own[some], combine([codes[some]])[0])

    def _read(self, places: Ints) -> Block:
        block = self.row_pass.matrix.read(as_run(places), self._memo).compact()
        block.check_finite(self.row_pass.order[places])
        return block

    def _whitened(self, places: Ints, is_own: np.ndarray, codes: Ints | None) -> Iterator[Block]:
        """A Cholesky factor whitens each row given those before it, so the group's own rows go last."""
        last = np.argsort(is_own, kind="stable")
        rows, block = self.row_pass.order[places], self._read(places).take(as_run(last))
        groups = None if codes is None else codes[last]
        for part in whiten(block, np.zeros(len(rows)), self.row_pass.noise, rows[last], groups):
            kept = as_run(np.flatnonzero(np.isin(part.rows, rows[is_own])))
            white, weights = part.block.take(kept), part.weights[kept]
            values = sparse.diags_array(weights) @ white.values if white.is_sparse else weights[:, None] * white.values
            yield Block(values, white.columns, white.width)

    def _part_of_large(self, places: Ints, is_own: np.ndarray) -> Block:
        """Return U for a part g of many correlated rows. With Q = R⁻¹, it is Q_gg^(-1/2) (QH)_g."""
        rows, noise, own = self.row_pass.order[places], self.row_pass.noise, np.flatnonzero(is_own)
        (block, solve), chain = self._factored(places), noise.long_chain(rows)
        if chain and len(own) > block.values.shape[1]:  # Q_gg would be the larger, so whiten H less its prediction
            gain, rest = np.zeros(block.values.shape), ~is_own
            gain[rest] = precision_times(noise, rows[rest], np.zeros(rest.sum(), int), gain[rest] + block.values[rest])
            left = block.values - submatrix(noise, rows).times(gain)
            left[rest] = 0
            chain.whiten(left)
            return Block(left, block.columns, block.width)
        square, seen = np.empty((len(own), len(own))), np.empty((len(own), block.values.shape[1]))
        for some in cut(len(own), max(WORK_ENTRIES // len(rows), 16)):
            columns = solve(1.0 * (np.arange(len(rows))[:, None] == own[some]))
            square[some], seen[some] = columns[own].T, columns.T @ block.values
        return Block(linalg.solve_triangular(np.linalg.cholesky(square), seen, lower=True), block.columns, block.width)

    def _factored(self, places: Ints) -> tuple[Block, Callable[[Floats], Floats]]:
        """Return the dense rows of H for some correlated observations, and the product with their R⁻¹."""
        if self._last is None or not np.array_equal(self._last[0], places):
            self._last, rows, noise = None, self.row_pass.order[places], self.row_pass.noise
            solve: Callable[[Floats], Floats]
            if chain := noise.long_chain(rows):
                solve = chain.solve
            else:
                factor = np.linalg.cholesky(noise.entries(rows, rows))
                solve = partial(linalg.cho_solve, (factor.T, False), check_finite=False)
            self._last = places, self._read(places).packed(), solve
        return self._last[1:]


class _Sum:
    """UᵀU over the columns that U has touched so far: a Gram matrix, and rows that are not yet folded into it."""

    def __init__(self, width: int) -> None:
        self.width, self.height, self.blocks = width, 0, list[Block]()
        self.columns = self.folded = np.zeros(0, int)  # of all rows, and of the Gram matrix
        self.gram = np.zeros((0, 0))

    @property
    def rank(self) -> int:
        """The most that it can be."""
        return min(self.height, len(self.columns))

    def add(self, block: Block) -> None:
        self.blocks.append(block)
        self.height, self.columns = self.height + block.height, np.union1d(self.columns, block.occupied())

    def fold(self) -> None:
        if len(self.folded) < len(self.columns):
            wider, old = np.zeros((len(self.columns), len(self.columns))), np.searchsorted(self.columns, self.folded)
            wider[np.ix_(old, old)] = self.gram
            self.gram, self.folded = wider, self.columns
        while self.blocks:
            block = self.blocks.pop()
            for some in cut(block.height, max(4 * WORK_ENTRIES // max(len(self.columns), 1), 256)):
                part = block.take(some).packed()
                own = np.searchsorted(self.columns, as_indices(part.columns))
                self.gram[np.ix_(own, own)] += part.values.T @ part.values

    def root(self) -> Block:
        """Return the rows, or if they outnumber their columns, a Cholesky factor with as many rows as its rank."""
        if not len(self.columns):
            return Block.zeros(0, self.width)
        if not len(self.folded) and self.height <= len(self.columns):
            return stack_rows(self.blocks)
        self.fold()
        lengths = np.sqrt(np.diagonal(self.gram))  # the rank is judged without the elements' units
        lengths[lengths == 0] = 1
        upper, pivots, rank, _ = linalg.lapack.dpstrf(self.gram / lengths / lengths[:, None], overwrite_a=True)
        rows = np.triu(upper[:rank])[:, inverse_order(pivots - 1)]
        return Block(rows * lengths, as_run(self.columns), self.width)
