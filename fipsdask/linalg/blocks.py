"""A few rows of an operator, in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from fipsdask.errors import NotFiniteError
from fipsdask.linalg.arrays import (
    Floats,
    Ints,
    Positions,
    Sparse,
    as_indices,
    as_run,
    cut,
    inverse_order,
    offsets,
    renumber,
)

# Below this share of non-zeros CSR is at most half the size of the dense rows, and faster to multiply.
SPARSE_BELOW = 0.25
WIDE_PANEL, CACHED_ENTRIES = 48, 2**22
DROPPED_BITS = 29  # that a float64 has beyond a float32's precision


@dataclass(frozen=True)
class Block:
    """Rows that are zero outside `columns`: a dense array over those columns, or CSR over all of them."""

    values: Any
    columns: Positions  # ascending
    width: int

    @classmethod
    def of(cls, values: Any) -> Block:
        """Wrap a dense or sparse matrix."""
        values = sparse.csr_array(values) if sparse.issparse(values) else np.asarray(values)
        if values.dtype not in (np.float32, np.float64):
            values = values.astype(np.float64)
        return cls(values, slice(0, values.shape[1]), values.shape[1])

    @classmethod
    def zeros(cls, height: int, width: int) -> Block:
        return cls(np.zeros((height, 0), np.float32), slice(0, 0), width)

    @property
    def is_sparse(self) -> bool:
        return not isinstance(self.values, np.ndarray)

    @property
    def height(self) -> int:
        return int(self.values.shape[0])

    @property
    def entries(self) -> int:
        """The count of numbers held."""
        return int(self.values.size)

    def occupied(self) -> Ints:
        """Return the columns that hold entries."""
        if not self.is_sparse:
            return as_indices(self.columns)
        seen = np.zeros(self.width, bool)
        seen[self.values.indices] = True
        return np.flatnonzero(seen)

    def take(self, rows: Positions) -> Block:
        if isinstance(rows, slice) and (rows.start, rows.stop) == (0, self.height):
            return self
        if isinstance(rows, slice) and self.is_sparse:  # SciPy would look at each entry's column
            first, stop, _ = rows.indices(self.height)
            starts = self.values.indptr[first : stop + 1]
            own = (part[starts[0] : starts[-1]].copy() for part in (self.values.data, self.values.indices))
            return Block.of(sparse.csr_array((*own, starts - starts[0]), (len(starts) - 1, self.width)))
        return Block(self.values[rows], self.columns, self.width)

    def dense(self) -> Floats:
        out = np.zeros((self.height, self.width))
        out[:, self.columns] = self.values.toarray() if self.is_sparse else self.values
        return out

    def fill(self, out: Floats, columns: slice) -> None:
        """Set `out` to a run of the columns."""
        if self.is_sparse:
            out[:] = self.values[:, columns].toarray()
            return
        own = as_indices(self.columns)
        first, stop = own.searchsorted([columns.start, columns.stop])
        if stop - first < out.shape[1]:
            out[:] = 0.0
        out[:, as_run(own[first:stop] - columns.start)] = self.values[:, first:stop]

    def pick(self, columns: Ints) -> Floats:
        """Return some columns, dense."""
        if self.is_sparse:
            return np.asarray(self.values[:, columns].toarray(), np.float64)
        own = inverse_order(as_indices(self.columns), self.width)[columns]
        out = np.zeros((self.height, len(columns)))
        out[:, own >= 0] = self.values[:, own[own >= 0]]
        return out

    def csr(self) -> Sparse:
        if self.is_sparse:
            return self.values
        mask = self.values != 0
        starts = offsets(np.count_nonzero(mask, axis=1))
        index = sparse.get_index_dtype(maxval=max(self.width, starts[-1]))
        columns = np.broadcast_to(as_indices(self.columns).astype(index), mask.shape)[mask]
        return sparse.csr_array((self.values[mask], columns, starts.astype(index)), (self.height, self.width))

    def packed(self) -> Block:
        """Return these rows dense, over the columns that they touch."""
        if not self.is_sparse:
            return self
        columns = self.occupied()
        return Block(self.values[:, columns].toarray(), as_run(columns), self.width)

    def moved(self, places: Ints, width: int) -> Block:
        """Return these rows with column j moved to `places[j]`."""
        if self.is_sparse:
            old = self.values
            columns = places.astype(sparse.get_index_dtype([old.indices], maxval=width))[old.indices]
            # SciPy sorts indices in place, which would scramble the entries of the original if they were shared.
            return Block.of(sparse.csr_array((old.data.copy(), columns, old.indptr.copy()), (self.height, width)))
        columns = places[self.columns]
        order = np.argsort(columns)
        return Block(self.values[:, as_run(order)], as_run(columns[order]), width)

    def shifted(self, moves: Ints, width: int) -> Block:
        """Return these rows as CSR with runs of columns moved, and the others dropped.

        `moves` has a row for each run, in ascending order: its first column, where that goes, and its length.
        """
        old, (starts, targets, lengths) = self.csr(), np.vstack([[-1, 0, 0], moves]).T
        run = np.searchsorted(starts, old.indices, "right") - 1
        within = old.indices - starts[run]
        kept = within < lengths[run]
        index = sparse.get_index_dtype(maxval=max(width, old.nnz))
        columns, ends = (targets[run] + within)[kept].astype(index), offsets(kept)[old.indptr].astype(index)
        return Block.of(sparse.csr_array((old.data[kept], columns, ends), (self.height, width)))

    def placed(self, placement: Sparse) -> Sparse:
        """Return H @ placement with its terms not yet summed, in a time that does not depend on the widths."""
        rows = self.csr()
        picked = placement[rows.indices]
        picked.data *= np.repeat(rows.data, np.diff(picked.indptr))
        shape = self.height, placement.shape[1]
        return sparse.csr_array((picked.data, picked.indices, picked.indptr[rows.indptr]), shape)

    def compact(self) -> Block:
        """Return these rows without their empty columns, and as CSR if they are mostly zero even then."""
        if self.is_sparse:
            return self
        mask = self.values != 0
        kept = np.flatnonzero(mask.any(axis=0))
        values = self.values[:, as_run(kept)]
        block = Block(values, as_run(as_indices(self.columns)[kept]), self.width)
        return Block.of(block.csr()) if np.count_nonzero(mask) < SPARSE_BELOW * values.size else block

    def check_finite(self, rows: Positions) -> None:
        """Raise at the first NaN or infinity, counting the rows as `rows` does."""
        numbers = self.values.data if self.is_sparse else self.values
        if np.isfinite(numbers).all():
            return
        entries = self.csr().tocoo()
        first = np.argmin(np.isfinite(entries.data))
        row = as_indices(rows)[entries.row[first]]
        raise NotFiniteError(int(row), int(entries.col[first]), float(entries.data[first]))

    def times(self, panel: Floats) -> Floats:
        """Return H @ panel."""
        if self.is_sparse:
            return np.asarray(self.values @ panel)
        out, panel = np.empty((self.height, *panel.shape[1:])), panel[self.columns]
        for rows, values in self._in_float64(panel):
            np.matmul(values, panel, out=out[rows])
        return out

    def row_hashes(self, weights: Ints) -> Ints:
        """Return H @ weights modulo 2⁶⁴, with each entry's bits taken as a whole number.

        Whole numbers add exactly, so the result is the same however the rows are stored. Entries count to single
        precision, since a computed one may differ in its last bits from one reading to the next.
        """
        numbers = np.add(self.values.data if self.is_sparse else self.values, 0.0, dtype=np.float64)  # no -0.0
        bits = numbers.view(np.uint64)
        bits += 1 << (DROPPED_BITS - 1)
        bits >>= DROPPED_BITS
        if self.is_sparse:
            bits = sparse.csr_array((bits, self.values.indices, self.values.indptr), self.values.shape)
        return np.asarray(bits @ weights[self.columns])

    def add_transposed_times(self, out: Floats, panel: Floats) -> None:
        """Add Hᵀ @ panel to `out`."""
        if self.is_sparse and self.entries < self.width:
            columns = self.occupied()  # spares a temporary as large as `out`
            out[columns] += self.values[:, columns].T @ panel
        elif self.is_sparse:
            # Row by row, the sums land all over `out`. For a wide panel it pays to sort the entries by column first.
            is_wide = panel.ndim > 1 and panel.shape[1] >= WIDE_PANEL and out.size > max(CACHED_ENTRIES, panel.size)
            out += (self.values.tocsc() if is_wide else self.values).T @ panel
        else:
            for rows, values in self._in_float64(panel):
                out[self.columns] += values.T @ panel[rows]

    def _in_float64(self, panel: Floats) -> Iterator[tuple[slice, Floats]]:
        """Yield dense rows in float64: for a vector, few enough at a time that converting them stays in cache."""
        if self.values.dtype == np.float64 or panel.size > len(panel):
            yield slice(0, self.height), self.values.astype(np.float64, copy=False)
            return
        buffer = np.empty((max(2**15 // max(self.values.shape[1], 1), 8), self.values.shape[1]))
        for rows in cut(self.height, len(buffer)):
            part = buffer[: rows.stop - rows.start]
            part[:] = self.values[rows]
            yield rows, part


def stack_rows(blocks: Sequence[Block]) -> Block:
    """Return blocks of one width on top of each other."""
    if len(blocks) == 1:
        return blocks[0]
    if any(block.is_sparse for block in blocks):
        return _stack_sparse(blocks)
    each = [as_indices(block.columns) for block in blocks]
    columns, edges = renumber(np.concatenate(each), blocks[0].width)[0], offsets([block.height for block in blocks])
    if sum(block.entries for block in blocks) < SPARSE_BELOW * edges[-1] * len(columns):  # they share few columns
        return _stack_sparse(blocks)
    values = np.zeros((edges[-1], len(columns)), np.result_type(*{block.values.dtype for block in blocks}))
    for block, own, start in zip(blocks, each, edges, strict=False):
        values[start : start + block.height, as_run(np.searchsorted(columns, own))] = block.values
    return Block(values, as_run(columns), blocks[0].width)


def _stack_sparse(blocks: Sequence[Block]) -> Block:
    return Block.of(sparse.vstack([block.csr() for block in blocks], format="csr"))


def stack_columns(blocks: Sequence[Block]) -> Block:
    """Return blocks of one height side by side."""
    if len(blocks) == 1:
        return blocks[0]
    if any(block.is_sparse for block in blocks):
        return Block.of(sparse.hstack([block.csr() for block in blocks], format="csr"))
    edges = offsets([block.width for block in blocks])
    columns = [as_indices(block.columns) + start for block, start in zip(blocks, edges, strict=False)]
    return Block(np.hstack([b.values for b in blocks]), as_run(np.concatenate(columns)), int(edges[-1]))
