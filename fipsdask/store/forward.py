"""H as row blocks, each dense over the columns that it touches, or CSR."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import prod
from pathlib import Path

import numpy as np
from scipy import sparse

from fipsdask.errors import StoreError
from fipsdask.linalg.arrays import Ints, Sparse, offsets
from fipsdask.linalg.blocks import Block
from fipsdask.model.inputs import Aligned, Inputs
from fipsdask.model.operators.arranged import Arranged
from fipsdask.model.operators.free import is_matrix_free
from fipsdask.model.operators.matrices import MatrixSize, leaves
from fipsdask.model.operators.nonlinear import function_of
from fipsdask.model.row_pass import Checked, RowPass
from fipsdask.runtime.cache import FIXED
from fipsdask.runtime.places import Store, locate, relative
from fipsdask.runtime.progress import expect_rows
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import band_limit, staged, stream
from fipsdask.store.access import check_access
from fipsdask.store.arrays import Entry, StoredArray, digest
from fipsdask.store.covariances import CSR_PARTS
from fipsdask.store.manifest import Reader, Writer, arrays_in

TASKS_PER_SLOT = 4


@dataclass(frozen=True, eq=False)
class StoredForward(Checked):
    store: Store
    entries: list[Entry]
    width: int
    is_shared: bool  # whether `store` is a problem store, which posteriors may refer to
    added: Sparse | None = None  # a few more entries, which change more often than the blocks

    @cached_property
    def bands(self) -> Ints:
        return offsets([entry["rows"] for entry in self.entries])

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.bands[-1]), self.width

    @cached_property
    def weight(self) -> MatrixSize:
        counts = [prod(entry["data" if "data" in entry else "values"]["shape"]) for entry in self.entries]
        sizes = [sum(map(_nbytes, entry.values())) for entry in self.entries]
        return MatrixSize(
            sum(counts) + (0 if self.added is None else self.added.nnz), sum(sizes), max(sizes, default=0)
        )

    def load_band(self, band: int) -> Block:
        entry = self.entries[band]
        holds = f"rows {self.bands[band]:,} to {self.bands[band + 1] - 1:,} of the forward operator"

        for following in self.entries[band + 1 : band + 2]:
            for part in following.values():
                if isinstance(part, dict):
                    StoredArray(self.store, part, version=FIXED).prefetch()

        def load(part: str) -> np.ndarray:
            return StoredArray(self.store, entry[part], holds, version=FIXED).load()

        width = entry.get("width", self.width)
        if "data" in entry:
            block = Block.of(sparse.csr_array(tuple(map(load, CSR_PARTS)), (entry["rows"], width)))
        else:
            block = Block(load("values"), load("columns") if "columns" in entry else slice(*entry["span"]), width)
        if "moves" in entry:
            block = _shifted(block, _moves(entry, width), self.width)
        if self.added is not None:
            block = Block.of(block.csr() + self.added[self.bands[band] : self.bands[band + 1]])
        return block

    def extended(self, entries: list[Entry]) -> StoredForward:
        more = sparse.csr_array((sum(entry["rows"] for entry in entries), self.width))
        added = None if self.added is None else sparse.vstack([self.added, more], format="csr")
        return replace(self, entries=self.entries + entries, added=added)

    def widened(self, places: Ints, width: int) -> StoredForward:
        """Return it with column j moved to `places[j]` of a wider state. The blocks' arrays stay as they are."""
        breaks = np.flatnonzero(np.diff(places) != 1) + 1

        def moved(entry: Entry) -> Entry:
            moves = []
            for own, start, size in _moves(entry, self.width).tolist():
                edges = [start, *breaks[(start < breaks) & (breaks < start + size)].tolist(), start + size]
                moves += [[own + a - start, int(places[a]), b - a] for a, b in pairwise(edges) if a < b]
            return {"width": self.width} | entry | {"moves": moves}

        added = None if self.added is None else Block.of(self.added).moved(places, width).values
        return replace(self, entries=list(map(moved, self.entries)), width=width, added=added)

    def fingerprints(self, runs: Iterable[Ints], names: np.ndarray) -> Iterator[list[object]]:
        """Yield for each run of rows what changes if their entries do, wherever their columns stand in the state.

        `names` has a number for each column, which depends on its label alone.
        """
        # Each name is weighed by its column in the block. Such sums do not depend on how the moves cut the columns.
        counts = np.arange(len(names), dtype=np.uint64)
        plain, weighed = (np.cumulative_sum(each, include_initial=True) for each in (names, 2 * counts * names))
        for rows in runs:
            found: list[object] = []
            band_of = np.searchsorted(self.bands, rows, "right") - 1
            for band in np.unique(band_of):
                entry = self.entries[band]
                own, start, size = _moves(entry, self.width).astype(np.uint64).T
                shifts = (2 * (own - start) + 1) * (plain[start + size] - plain[start])
                columns = int((weighed[start + size] - weighed[start] + shifts).sum())
                found += [[array["xxh3"] for array in arrays_in(entry)], entry.get("span"), columns]
            if self.added is not None:
                added = self.added[rows]
                found += map(digest, (added.data, names[added.indices], added.indptr.astype(np.int64)))
            yield [found, digest(band_of - band_of.min()), digest(rows - self.bands[band_of])]


def _moves(entry: Entry, width: int) -> Ints:
    return np.array(entry.get("moves", [0, 0, width]), np.int64).reshape(-1, 3)


def _shifted(block: Block, moves: Ints, width: int) -> Block:
    if moves.tolist() != [[0, 0, block.width]]:
        return block.shifted(moves, width)
    if block.is_sparse:  # the state has only grown at its end
        old = block.values
        return Block.of(sparse.csr_array((old.data, old.indices, old.indptr), (block.height, width)))
    return replace(block, width=width)


def _nbytes(entry: object) -> int:
    return prod(entry["shape"]) * np.dtype(entry["dtype"]).itemsize if isinstance(entry, dict) else 0


def source_of(inputs: Aligned) -> tuple[StoredForward | None, Ints]:
    """Return the stored blocks that H consists of, if its columns are in their order, and each observation's row."""
    matrix = inputs.forward.matrix
    source, rows, places = (
        (matrix.base, matrix.rows, matrix.places) if isinstance(matrix, Arranged) else (matrix, None, None)
    )
    stored = source if isinstance(source, StoredForward) and places is None else None
    return stored, np.arange(matrix.shape[0]) if rows is None else rows


def check_forward(inputs: Inputs) -> None:
    """Refuse an H on S3 that some worker cannot read."""
    for leaf in leaves(inputs.forward.matrix):
        if isinstance(leaf, StoredForward) and not isinstance(leaf.store, Path):
            check_access(leaf.store)


def check_storable(inputs: Inputs) -> None:
    """Refuse an H that is code, before anything is written."""
    if function_of(inputs.forward.matrix) is not None:
        raise StoreError(
            "A problem whose forward model is Nonlinear cannot be stored, nor can its posterior: a store holds "
            "numbers, and no code. Nothing was written. Save the results that you need, such as mean, "
            "uncertainty(W) or fipsdask.to_arviz(posterior)."
        )
    if is_matrix_free(inputs.forward.matrix):
        raise StoreError(
            "A problem whose forward operator is a LinearOperator cannot be stored, nor can its posterior: a store "
            "holds numbers, and no code. Nothing was written. Save the results that you need, such as mean, "
            "uncertainty(W) or draws, or give the Operator a matrix, such as forward.dense()."
        )


def write_forward(writer: Writer, inputs: Inputs, may_refer: bool, may_keep: bool = True) -> tuple[Entry, Ints]:
    """Write H, keep the store's own blocks, or refer to another's. Also return each observation's row there."""
    source, rows = source_of(inputs)
    if source is not None and isinstance(source.store, Path) and not isinstance(writer.store, Path):
        may_refer = False  # those who read a bucket cannot be expected to see this machine's folders
    if source is not None and source.is_shared and (may_keep if source.store == writer.store else may_refer):
        where = {"relative": relative(source.store, writer.store), "absolute": str(source.store)}
        entry: Entry = {"store": None if source.store == writer.store else where, "blocks": source.entries}
        if source.added is not None:
            entry["added"] = {part: writer.array(f"added-{part}", getattr(source.added, part)) for part in CSR_PARTS}
        return entry, rows
    resources = Resources.current()
    check_forward(inputs)
    check_access(group := writer.store / writer.group)
    # Whatever must be staged is as large as the store, so it goes where the store has room.
    with Scratch(group) as scratch, inputs.naming_faults():
        row_pass = staged(inputs.row_pass, band_limit(resources), scratch)
        shares = inputs.row_pass.shares(TASKS_PER_SLOT * resources.slots)
        expect_rows("write forward", inputs.shape[0])
        written = scratch.map("write forward", _write_blocks, shares, row_pass, Writer(writer.store, writer.group))
    return {"store": None, "blocks": [entry for share in written for entry in share]}, np.argsort(row_pass.order)


def _write_blocks(share: slice, row_pass: RowPass, writer: Writer) -> list[Entry]:
    return [
        write_block(writer, number, block) for number, (_, block) in enumerate(stream(row_pass, share), share.start)
    ]


def write_block(writer: Writer, number: int, block: Block) -> Entry:
    entry: Entry = {"rows": block.height}
    if block.is_sparse:
        index = sparse.get_index_dtype(maxval=max(block.width, block.entries))
        arrays = {part: getattr(block.values, part).astype(index, copy=False) for part in CSR_PARTS[1:]}
        arrays["data"] = block.values.data
    elif isinstance(block.columns, slice):
        arrays, entry["span"] = {"values": block.values}, [block.columns.start, block.columns.stop]
    else:
        arrays = {"values": block.values, "columns": block.columns}
    return entry | {part: writer.array(f"forward-{number}-{part}", values) for part, values in arrays.items()}


def store_of(reader: Reader, entry: Entry) -> Store:
    """Return the store that holds some blocks. If it is another, the two may have moved together, or this one alone."""
    if (where := entry["store"]) is None:
        return reader.store
    if where["relative"] is None:
        return locate(where["absolute"])
    store, first = (reader.store / where["relative"]).resolve(), next(arrays_in(entry["blocks"]), {"array": ""})
    return store if (store / first["array"]).exists() else locate(where["absolute"])


def read_forward(reader: Reader, entry: Entry, width: int) -> StoredForward:
    added = None
    if "added" in entry:
        data, indices, starts = (reader.array(entry["added"][part]) for part in CSR_PARTS)
        added = sparse.csr_array((data, indices, starts), (len(starts) - 1, width))
    is_shared = entry["store"] is not None or reader.kind == "problem"
    return StoredForward(store_of(reader, entry), entry["blocks"], width, is_shared, added)
