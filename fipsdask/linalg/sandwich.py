"""HBHᵀ for a wide H, one pair of row panels at a time, without forming HB.

B is a sum of terms. A term is (D ⊗ K) on a grid of steps and cells, placed on the state with its stds. A panel
of rows sees a short window of steps, so K is applied to that window alone. Between windows that do not overlap
D has a low rank (one for an exponential, zero for independent steps), so each panel first collapses its window.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from scipy import sparse

from fipsdask.linalg.arrays import Buffers, Floats, Ints, Sparse, as_indices, as_run
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.covariances.composites import BlockDiagonal, Scaled, Separable, Sum
from fipsdask.linalg.covariances.markov import LONG_CHAIN
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal, Kernel
from fipsdask.linalg.spreading import DENSE_ABOVE, multiplier, spread

RANK_TOLERANCE = 1e-14  # of D's unit diagonal: only rounding error lies below
NEGLIGIBLE = 1e-20  # so that even a million such entries stay below that
LOCAL_SAMPLE = 64  # rows that decide which factor is D


@dataclass(frozen=True, eq=False)
class SeparableTerm:
    placement: Sparse  # element x grid position, holding the stds
    steps: CovarianceMatrix  # D
    cells: CovarianceMatrix | None  # K, or None for a term that is the identity on its grid

    @property
    def cell_count(self) -> int:
        return int(self.placement.shape[1]) // self.steps.size

    def windows(self, block: Block) -> Ints:
        """Return the first step that each row sees and the one after its last, as two columns."""
        step_of = np.full(block.width, -1, np.int32)
        step_of[np.diff(self.placement.indptr) > 0] = self.placement.indices // self.cell_count
        return _windows(block, step_of, self.steps.size)


def _windows(block: Block, step_of: Ints, count: int) -> Ints:
    if count == 1 and not block.is_sparse:
        is_seen = ((block.values != 0) & (step_of[block.columns] >= 0)).any(axis=1)
        return np.column_stack([~is_seen, is_seen]).astype(np.int64)
    rows = block.csr()
    steps, filled = step_of[rows.indices], np.flatnonzero(np.diff(rows.indptr))
    windows = np.tile([count, 0], (block.height, 1))
    if len(filled):
        windows[filled, 0] = np.minimum.reduceat(np.where(steps < 0, count, steps), rows.indptr[filled])
        windows[filled, 1] = np.maximum.reduceat(steps, rows.indptr[filled]) + 1
    return windows


def terms_of(prior: CovarianceMatrix, sample: Block) -> list[SeparableTerm]:
    """Split a prior into terms. In each, D is the factor along which the sample's rows are most local."""
    sample = sample.take(np.unique(np.linspace(0, sample.height - 1, LOCAL_SAMPLE).astype(int)))
    return list(_terms(prior, slice(0, prior.size), np.ones(prior.size), sample))


def _terms(part: CovarianceMatrix, own: slice, std: Floats, sample: Block) -> Iterator[SeparableTerm]:
    def placed(std: Floats, places: Ints, width: int) -> Sparse:
        return sparse.csr_array((std, (as_indices(own), places)), (sample.width, width))

    if not part.size:
        return
    if isinstance(part, BlockDiagonal):
        for rows, block in part.placed:
            yield from _terms(block, slice(own.start + rows.start, own.start + rows.stop), std[rows], sample)
    elif isinstance(part, Sum):
        for term in part.parts:
            yield from _terms(term, own, std, sample)
    elif isinstance(part, Scaled):
        yield from _terms(part.parts[0], own, std * part.std, sample)
    elif isinstance(part, Diagonal):
        yield SeparableTerm(
            placed(std * np.sqrt(part.variances), np.arange(part.size), part.size), Diagonal(np.ones(1)), None
        )
    elif isinstance(part, Separable) and part.on_grid:
        factors, codes = [Diagonal(np.ones(1)), *part.parts], [np.zeros(part.size, int), *part.codes]
        seen = [_share_seen(sample, own, code, factor) for factor, code in zip(factors, codes, strict=True)]
        # Of equals, a factor with one step is best: it leaves the others as they are.
        best = min(range(len(factors)), key=lambda k: (seen[k], k == 0 or factors[k].size > 1))
        first = best if len(part.parts) > 1 else 0
        order = [first, *(k for k in range(1, len(factors)) if k != first)]
        steps, *rest = (factors[k] for k in order)
        shape = [factors[k].size for k in order]
        cells = rest[0] if len(rest) == 1 else Separable(rest, list(np.indices(shape[1:]).reshape(len(rest), -1)))
        places = np.asarray(np.ravel_multi_index([codes[k] for k in order], shape))
        yield SeparableTerm(placed(std, places, prod(shape)), steps, cells)
    else:
        yield SeparableTerm(placed(std, np.arange(part.size), part.size), Diagonal(np.ones(1)), part)


def _share_seen(sample: Block, own: slice, codes: Ints, factor: CovarianceMatrix) -> float:
    """Return the share of a factor that a row's window covers, or infinity if the factor cannot be D.

    The entries of D between windows are formed densely. So D is no kernel in space, whose windows are whole bands
    of the map, and only a chain or independent steps may have long windows.
    """
    if isinstance(factor, Kernel) and factor.points.shape[1] > 1:
        return np.inf
    step_of = np.full(sample.width, -1)
    step_of[own] = codes
    longest = int(np.diff(_windows(sample, step_of, factor.size)).max(initial=1))
    return np.inf if longest > LONG_CHAIN and factor.chain(np.arange(factor.size)) is None else longest / factor.size


@dataclass(frozen=True, eq=False)
class Panel:
    """Rows of H on one term's grid."""

    window: slice  # the steps that they see
    rows: Block  # over (step in the window, cell)
    basis: Floats  # step in the window x rank: all of them that correlates with earlier steps
    collapsed: Block  # over (rank, cell)


def pack(block: Block, term: SeparableTerm, window: slice) -> Panel:
    cells = term.cell_count
    rows = _for_products(_on_grid(block, term, slice(window.start * cells, window.stop * cells)), term.cells is None)
    basis = _basis(term.steps, window, slice(0, window.start))
    if not basis.size:
        return Panel(window, rows, basis, Block.zeros(block.height, 0))
    if rows.is_sparse:
        step, cell = np.divmod(rows.values.indices, cells)
        parts = [(rows.values.data * weights[step], cell, rows.values.indptr) for weights in basis.T]
        collapsed = sparse.hstack([sparse.csr_array(part, (block.height, cells)) for part in parts], format="csr")
    else:
        collapsed = (basis.T @ rows.values.reshape(block.height, -1, cells)).reshape(block.height, -1)
    return Panel(window, rows, basis, _for_products(Block.of(collapsed)))


def _on_grid(block: Block, term: SeparableTerm, columns: slice) -> Block:
    """Return block @ placement[:, columns]."""
    if not block.is_sparse:
        return Block.of(block.values @ term.placement[block.columns][:, columns])
    rows, shape = block.placed(term.placement), (block.height, columns.stop - columns.start)
    return Block.of(sparse.csr_array((rows.data, rows.indices - columns.start, rows.indptr), shape))


def _for_products(block: Block, narrow: bool = False) -> Block:
    """Return rows dense or CSR, whichever multiplies faster. Only if `narrow` may empty columns go."""
    if not block.is_sparse:
        return replace(block, values=np.ascontiguousarray(block.values))
    if block.entries <= DENSE_ABOVE * block.height * (len(block.occupied()) if narrow else block.width):
        return block
    return block.packed() if narrow else Block.of(block.values.toarray())


def _basis(steps: CovarianceMatrix, window: slice, others: slice) -> Floats:
    """Return orthonormal columns that span D[window, others]."""
    if others.start >= others.stop or isinstance(steps, Diagonal):
        return np.zeros((window.stop - window.start, 0))
    columns = as_indices(others)
    if isinstance(steps, Kernel) and (chain := steps.chain(np.arange(steps.size))) and np.diff(chain.places).min() >= 0:
        columns = columns[[0, -1]]  # the nearer of which spans them all
    entries = steps.entries(as_indices(window), columns)
    vectors, values, _ = np.linalg.svd(entries[:, np.abs(entries).max(axis=0) > NEGLIGIBLE], full_matrices=False)
    return vectors[:, values > RANK_TOLERANCE * values.max(initial=1.0)]


def _coupled(steps: CovarianceMatrix, rows: slice, columns: slice, panel: Floats, room: Floats | None = None) -> Floats:
    """Return D[rows, columns] @ panel, for which `room` may be used."""
    first, own, other = min(rows.start, columns.start), as_indices(rows), as_indices(columns)
    span = np.arange(first, max(rows.stop, columns.stop))
    if len(own) * len(other) > LONG_CHAIN * len(span) and (chain := steps.long_chain(span)):
        padded = np.zeros((len(span), panel.shape[1]))
        padded[other - first] = panel
        return chain.times(padded)[own - first]
    return np.asarray(np.matmul(steps.entries(own, other), panel, out=room))


class Products:
    """One panel with K applied, ready to meet other panels."""

    def __init__(self, panel: Panel, term: SeparableTerm, buffer: Buffers) -> None:
        self._panel, self._term, self._buffer = panel, term, buffer
        if term.cells is not None:
            self._spread = spread(panel.rows, term.cells, buffer)
            self._basis = _basis(term.steps, panel.window, slice(panel.window.stop, term.steps.size))
            self._collapsed = self._basis.T @ self._spread
            self._mixed, self._mixed_steps = self._spread, slice(0, 0)

    def meet(self, other: Panel) -> Any:
        """Return other B panelᵀ, or 0."""
        own = self._panel
        if self._term.cells is None:
            return _rows_times_rows(other.rows, own.rows)
        if other.window.start < own.window.stop:
            return multiplier(other.rows)(self._mixed_at(other.window).reshape(-1, own.rows.height))
        if not (other.basis.size and self._basis.size):
            return 0.0
        coupling = other.basis.T @ _coupled(self._term.steps, other.window, own.window, self._basis)
        if not coupling.any():
            return 0.0
        if coupling.shape == (1, 1):
            return coupling[0, 0] * other.collapsed.times(self._collapsed.reshape(-1, own.rows.height))
        return other.collapsed.times((coupling @ self._collapsed).reshape(-1, own.rows.height))

    def _mixed_at(self, steps: slice) -> Floats:
        """Return some steps of B panelᵀ. Those of the next few panels are computed along with them."""
        if self._term.steps.size == 1:
            return self._spread
        if isinstance(self._term.steps, Diagonal):
            coupling = sparse.diags_array(self._term.steps.variances, format="csr")[steps, self._panel.window]
            return np.asarray(coupling @ self._spread)
        if not self._mixed_steps.start <= steps.start <= steps.stop <= self._mixed_steps.stop:
            stop = min(max(steps.stop, steps.start + 2 * len(self._spread)), self._term.steps.size)
            self._mixed_steps = slice(steps.start, stop)
            room = self._buffer("mixed", (stop - steps.start, self._spread.shape[1]))
            self._mixed = _coupled(self._term.steps, self._mixed_steps, self._panel.window, self._spread, room)
        return self._mixed[steps.start - self._mixed_steps.start : steps.stop - self._mixed_steps.start]


def _rows_times_rows(a: Block, b: Block) -> Floats:
    if a.is_sparse or b.is_sparse:
        return np.asarray((a.csr() @ b.csr().T).toarray())
    if np.array_equal(of_a := as_indices(a.columns), of_b := as_indices(b.columns)):
        return np.asarray(a.values @ b.values.T)
    _, in_a, in_b = np.intersect1d(of_a, of_b, assume_unique=True, return_indices=True)
    return np.asarray(a.values[:, as_run(in_a)] @ b.values[:, as_run(in_b)].T)
