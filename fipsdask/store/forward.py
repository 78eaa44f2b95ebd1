"""H as row blocks, each dense over the columns that it touches, or CSR."""

import os
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path

import numpy as np
from scipy import sparse

from fipsdask.linalg.arrays import Ints, offsets
from fipsdask.linalg.blocks import Block
from fipsdask.model.inputs import Inputs
from fipsdask.model.matrices import Arranged, Weight
from fipsdask.model.sweep import Checked, Sweep
from fipsdask.runtime.resources import Resources
from fipsdask.runtime.shelf import Shelf, check_visible
from fipsdask.runtime.staging import band_limit, staged, stream
from fipsdask.store.arrays import Entry, StoredArray
from fipsdask.store.covariances import CSR_PARTS
from fipsdask.store.manifest import Reader, Writer

TASKS_PER_SLOT = 4


@dataclass(frozen=True, eq=False)
class StoredForward(Checked):
    store: Path
    entries: list[Entry]
    width: int
    is_shared: bool  # whether `store` is a problem store, which posteriors may refer to

    @cached_property
    def bands(self) -> Ints:
        return offsets([entry["rows"] for entry in self.entries])

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.bands[-1]), self.width

    @cached_property
    def weight(self) -> Weight:
        counts = [prod(entry["data" if "data" in entry else "values"]["shape"]) for entry in self.entries]
        sizes = [sum(map(_nbytes, entry.values())) for entry in self.entries]
        return Weight(sum(counts), sum(sizes), max(sizes, default=0))

    def load_band(self, band: int) -> Block:
        entry = self.entries[band]
        holds = f"rows {self.bands[band]:,} to {self.bands[band + 1] - 1:,} of the forward operator"

        for following in self.entries[band + 1 : band + 2]:
            for part in following.values():
                if isinstance(part, dict):
                    StoredArray(self.store, part).prefetch()

        def load(part: str) -> np.ndarray:
            return StoredArray(self.store, entry[part], holds).load()

        if "data" in entry:
            return Block.of(sparse.csr_array(tuple(map(load, CSR_PARTS)), (entry["rows"], self.width)))
        return Block(load("values"), load("columns") if "columns" in entry else slice(*entry["span"]), self.width)


def _nbytes(entry: object) -> int:
    return prod(entry["shape"]) * np.dtype(entry["dtype"]).itemsize if isinstance(entry, dict) else 0


def write_forward(writer: Writer, inputs: Inputs, may_refer: bool) -> tuple[Entry, Ints]:
    """Write H, or refer to the problem store that holds it. Also return each observation's row there."""
    matrix, source = inputs.forward.matrix, inputs.sweep.source
    if may_refer and isinstance(source, StoredForward) and source.is_shared:
        rows, places = (matrix.rows, matrix.places) if isinstance(matrix, Arranged) else (None, None)
        if places is None:
            where = {"relative": os.path.relpath(source.store, writer.store), "absolute": str(source.store)}
            return {"store": where, "blocks": source.entries}, np.arange(matrix.shape[0]) if rows is None else rows
    resources = Resources.current()
    check_visible(writer.store / writer.group, "Write the store to a file system that they share.")
    # Whatever must be staged is as large as the store, so it goes where the store has room.
    with Shelf(writer.store / writer.group) as shelf, inputs.naming_faults():
        sweep = staged(inputs.sweep, band_limit(resources), shelf)
        shares = inputs.sweep.shares(TASKS_PER_SLOT * resources.slots)
        written = shelf.map("write forward", _write_blocks, shares, sweep, Writer(writer.store, writer.group))
    return {"store": None, "blocks": [entry for share in written for entry in share]}, np.argsort(sweep.order)


def _write_blocks(share: slice, sweep: Sweep, writer: Writer) -> list[Entry]:
    entries = []
    for number, (_, block) in enumerate(stream(sweep, share), share.start):
        name = f"forward-{number}"
        entry: Entry = {"rows": block.height}
        if block.is_sparse:
            index = sparse.get_index_dtype(maxval=max(block.width, block.entries))
            arrays = {part: getattr(block.values, part).astype(index, copy=False) for part in CSR_PARTS[1:]}
            arrays["data"] = block.values.data
        elif isinstance(block.columns, slice):
            arrays, entry = (
                {"values": block.values},
                entry | {"span": [block.columns.start, block.columns.stop]},
            )
        else:
            arrays = {"values": block.values, "columns": block.columns}
        entries.append(entry | {part: writer.array(f"{name}-{part}", values) for part, values in arrays.items()})
    return entries


def read_forward(reader: Reader, entry: Entry, width: int) -> StoredForward:
    store = reader.store
    if (where := entry["store"]) is not None:
        # The two stores may have moved together, or this one alone.
        store = (reader.store / where["relative"]).resolve()
        arrays = (part["array"] for block in entry["blocks"] for part in block.values() if isinstance(part, dict))
        if not (store / next(arrays, "")).exists():
            store = Path(where["absolute"])
    return StoredForward(store, entry["blocks"], width, is_shared=where is not None or reader.kind == "problem")
