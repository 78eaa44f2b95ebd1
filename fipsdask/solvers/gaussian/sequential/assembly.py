"""The rows of H, as whitened rows over the variables of their window's front. Spans do this independently."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fipsdask.linalg import blas
from fipsdask.linalg.arrays import Floats, Ints, Sparse, as_run, column_dots, spans
from fipsdask.linalg.blocks import Block
from fipsdask.model.operators.arranged import Arranged
from fipsdask.model.operators.matrices import Matrix, ReadCache
from fipsdask.runtime.scratch import release_pages
from fipsdask.solvers.gaussian.sequential.schedule import Front, Schedule

PANEL_ENTRIES = 2**21
CACHED_ENTRIES, FEWEST_ROWS = 2**18, 256  # of a panel that stays in the cache, and of one that multiplies well
MOST_LOADS = 4  # of each band of H, beyond which a copy that is cheap to read in any order pays


@dataclass(eq=False)
class Share:
    """What a window's whitened rows [A d] add to the normal equations."""

    gradient: Floats  # Aᵀd
    diagonal: Floats  # of AᵀA
    rows: list[Floats]  # those of A that are not in `gram`
    gram: Floats | None = None  # the lower triangle of AᵀA, once that is smaller than the rows
    squares: float = 0.0  # dᵀd
    log_det: float = 0.0  # of their errors

    def add(self, white: Floats, log_det: float) -> None:
        rows, values = np.ascontiguousarray(white[:, :-1]), white[:, -1]
        self.gradient += values @ rows
        self.diagonal += column_dots(rows, rows)
        self.squares += float(values @ values)
        self.log_det += log_det
        self.rows.append(rows)
        if self.gram is None and 2 * sum(map(len, self.rows)) > len(self.gradient):
            self.gram = np.zeros((len(self.gradient), len(self.gradient)))
        while self.gram is not None and self.rows:
            blas.add_gram(self.gram, self.rows.pop())


@dataclass(frozen=True, eq=False)
class Rows:
    """The observations of a problem, as tasks get them."""

    schedule: Schedule
    forward: Matrix  # H
    values: Floats  # y - c
    prior: Floats  # x0

    def _reads(self, span: int) -> list[Ints]:
        """Return a span's rows in runs of whole pieces, few enough to hold them dense over a front."""
        rows, widest = self.schedule.rows(span), int(self.schedule.sizes[self.schedule.spans[span]].max(initial=1))
        height = min(self.forward.block_height, PANEL_ENTRIES // widest, max(CACHED_ENTRIES // widest, FEWEST_ROWS))
        return [rows[run] for run in _runs(self.schedule.pieces.codes[rows], max(height, 1))]

    def rereads(self, first: int) -> bool:
        """Return whether the spans from `first` on would load the bands of H again and again."""
        source = self.forward
        places: Ints = np.arange(len(self.values))
        if isinstance(source, Arranged) and source.rows is not None:
            places, source = source.rows, source.base
        if (bands := source.bands) is None:
            return False
        reads = (rows for span in range(first, len(self.schedule.spans)) for rows in self._reads(span))
        changes = sum(len(np.unique(np.searchsorted(bands, places[rows], "right"))) - 1 for rows in reads)
        return changes > MOST_LOADS * len(bands)

    def whitened(self, span: int, gamma: float, states: Floats | None = None) -> Iterator[tuple[Front, Floats, float]]:
        """Yield a span's whitened rows in parts, each with its front and its share of log det(R / gamma).

        After the front's columns comes one for y - c - Hx0, or else those of H @ states.
        """
        memo: ReadCache = {}
        schedule = self.schedule
        pieces, variables = schedule.pieces, schedule.variables
        fronts = {front.window: front for front in schedule.fronts(span)}
        for own in self._reads(span):
            block = self.forward.read(as_run(own), memo)
            sides = (self.values[own] - block.times(self.prior))[:, None] if states is None else block.times(states)
            placed = Block.of(block.placed(variables.placement))
            placed.values.eliminate_zeros()  # a stored zero may lie outside the front
            for run in _runs(pieces.windows[own], 1):
                front, links = fronts[int(pieces.windows[own[run.start]])], pieces.links[own[run]]
                panel = dense_over(front, placed.take(run).values, sides.shape[1])
                variables.mix(panel[:, : len(front.variables)], front.variables)
                panel[:, len(front.variables) :] = sides[run]
                links[links >= 0] = front.locate(variables.links[links[links >= 0]])
                for white, log_det in pieces.whiten(own[run], panel, links):
                    if gamma != 1:
                        white = white * np.sqrt(gamma)
                    yield front, white, log_det - len(white) * float(np.log(gamma))
            release_pages()

    def shares(self, span: int, gamma: float) -> list[Share]:
        """Return the share of each of a span's windows."""
        windows = self.schedule.spans[span]
        shares = [Share(np.zeros(size), np.zeros(size), []) for size in self.schedule.sizes[windows]]
        for front, white, log_det in self.whitened(span, gamma):
            shares[front.window - windows.start].add(white, log_det)
        return shares

    def misfit(self, span: int, gamma: float, solution: Floats) -> float:
        """Return the sum of a span's squared residuals, at some values of the variables."""
        parts = self.whitened(span, gamma)
        return sum(float(((white @ np.append(solution[front.variables], -1)) ** 2).sum()) for front, white, _ in parts)

    def gradients(self, gamma: float, states: Floats) -> Floats:
        """Return the right sides of the normal equations for the observations H @ states."""
        out = np.zeros((len(self.schedule.variables), states.shape[1]))
        for span in range(len(self.schedule.spans)):
            for front, white, _ in self.whitened(span, gamma, states):
                rows, values = np.hsplit(white, [len(front.variables)])
                out[front.variables] += rows.T @ values
        return out


def dense_over(front: Front, rows: Sparse, more: int = 0) -> Floats:
    """Return sparse rows over all variables as dense ones over a front's, with `more` columns of zeros."""
    shape = (rows.shape[0], len(front.variables) + more)
    return np.asarray(sparse.csr_array((rows.data, front.locate(rows.indices), rows.indptr), shape).toarray())


def _runs(codes: Ints, length: int) -> list[slice]:
    """Cut items into runs of about `length`, but never between equal codes."""
    starts = np.append(np.flatnonzero(np.diff(codes, prepend=-1)), len(codes))
    return spans(np.union1d(starts[np.searchsorted(starts, np.arange(0, len(codes), length))], [len(codes)]))
