"""Statistics of some blocks of a stored problem, kept from one solve to the next.

A checkpoint names its blocks by their content and its columns by their labels. So it serves any problem that has
those blocks, whatever its other observations, its prior and its other elements are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.errors import StoreError
from fipsdask.linalg.arrays import Floats, Ints, Ref, members, spans
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.tiles import Symmetric, Tile, lower_triangle
from fipsdask.runtime.places import Store
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.statistics.checkpoint_keys import block_keys, names_of
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.solvers.statistics.reducer import Reduction
from fipsdask.solvers.statistics.sample import RowSample
from fipsdask.solvers.statistics.values import Statistics
from fipsdask.store.arrays import digest
from fipsdask.store.checkpoints import Checkpoint, read_checkpoints, write_checkpoint
from fipsdask.store.covariances import CSR_PARTS
from fipsdask.store.manifest import checksum

# Moving statistics to another prior mean subtracts. Where that leaves less than this share, they are made anew.
CANCELLATION = 1e-5


@dataclass(frozen=True, eq=False)
class Kept:
    """A checkpoint as the problem at hand sees it."""

    name: str
    blocks: Ints  # of the pass
    tiles: set[Tile] | None  # that it covers, if not all
    statistics: Statistics

    def covers(self, patch: Sequence[Tile]) -> bool:
        return self.tiles is None or self.tiles.issuperset(patch)

    def within(self, patch: Sequence[Tile]) -> Statistics:
        """Return what a task with this patch would have given."""
        whole = self.statistics
        grams = [Symmetric(g.edges, {at: g.tiles[at] for at in patch if at in g.tiles}) for g in whole.grams]
        vectors = whole if (0, 0) in patch else Statistics.zeros(len(grams), grams[0].edges, whole.reference)
        return replace(vectors, grams=grams)


@dataclass(frozen=True, eq=False)
class Keeper:
    """Writes and reads the checkpoints of one reduction."""

    folder: Store
    keys: Sequence[str]  # of the pass's blocks
    starts: Ints  # of their rows
    names: np.ndarray  # of the state's elements
    setting: Reduction
    confirm: Callable[[], None] = lambda: None  # raises if another solve has taken over the folder

    @classmethod
    def of(cls, data: Pass, setting: Reduction) -> Keeper | None:
        if data.checkpoints is None:
            return None
        names = names_of(data.inputs.prior.space)
        if (keys := block_keys(data.inputs, names, setting.classes)) is None:
            return None
        # Two blocks can hold the same numbers, and each must count.
        keys = [f"{key}-{k}" for key, k in zip(keys, pd.Series(keys).groupby(keys).cumcount(), strict=True)]
        return cls(data.checkpoints / "statistics", keys, data.inputs.row_pass.edges, names, setting)

    @cached_property
    def _layout(self) -> str:
        return checksum([digest(self.names), self.setting.edges, digest(self.setting.reference)])

    def usable(self, scratch: Scratch) -> list[Kept]:
        """Return those whose blocks are all in the problem and whose chunks are whole, the largest first."""
        keys = set(self.keys)
        fitting = [
            one
            for one in read_checkpoints(self.folder)
            if keys.issuperset(one.about["keys"])
            and (one.about["tiles"] is None or one.about["layout"] == self._layout)
        ]
        found = scratch.map("check statistics", _checked, fitting, self)
        return sorted(filter(None, found), key=lambda one: (-len(one.blocks), int(one.blocks[0])))

    def write(
        self, blocks: Ints, patch: Sequence[Tile], found: Statistics, scratch: Scratch | None = None
    ) -> Checkpoint:
        """Write the statistics of some blocks on a patch of the tiles: with a scratch folder, by tasks."""
        assert found.sample is not None
        self.confirm()
        places, rows = found.sample.places, found.sample.block.csr()
        block_of = np.searchsorted(self.starts, places, "right") - 1
        sampled_blocks, within = np.searchsorted(blocks, block_of), places - self.starts[block_of]
        arrays = {
            **found.to_arrays(),
            "names": self.names,
            "sampled": np.array([sampled_blocks, within]),
            "ranks": found.sample.ranks,
            **{part: getattr(rows, part) for part in CSR_PARTS},
        }
        is_whole = len(patch) == len(lower_triangle(len(self.setting.edges) - 1))
        about = {"keys": [self.keys[k] for k in blocks], "tiles": None if is_whole else patch, "layout": self._layout}
        return write_checkpoint(self.folder, arrays, about, scratch)

    def open(self, checkpoint: Checkpoint) -> Kept:
        """Raises StoreError if it is damaged, or too far from this problem's prior mean."""
        arrays, setting = checkpoint.arrays, self.setting
        names, (block_of, within), ranks, *csr = (
            np.array(arrays[name].load()) for name in ("names", "sampled", "ranks", *CSR_PARTS)
        )
        theirs, ours = pd.Index(names).get_indexer(self.names), pd.Index(self.names).get_indexer(names)
        stored = Statistics.from_arrays(arrays)
        assert stored is not None
        moved = stored.about(np.where(ours >= 0, setting.reference[ours], stored.reference))
        if (moved.squares < CANCELLATION * stored.squares).any():
            raise StoreError("The prior mean has moved too far.")
        # A class or an element that came later has nothing here.
        found, count = setting.nothing, min(setting.count, len(moved.grams))
        is_shared, gradients = theirs >= 0, moved.gradients[:count, theirs]
        found.gradients[:count] = np.where(is_shared, gradients, 0.0)
        found.squares[:count], found.log_dets[:count] = moved.squares[:count], moved.log_dets[:count]
        is_alike = np.array_equal(names, self.names) and moved.grams[0].edges == setting.edges
        grams = [gram if is_alike else _rearranged(gram, theirs, setting.edges) for gram in moved.grams[:count]]
        blocks = pd.Index(self.keys).get_indexer(checkpoint.about["keys"])
        rows = Block.of(sparse.csr_array(tuple(csr), (len(within), len(names)))).moved(ours, len(self.names))
        sample = RowSample(self.starts[blocks[block_of]] + within, ranks, [rows]).thinned(setting.share)
        tiles = checkpoint.about["tiles"] and {(i, j) for i, j in checkpoint.about["tiles"]}
        return Kept(checkpoint.name, blocks, tiles, replace(found, grams=[*grams, *found.grams[count:]], sample=sample))


def _checked(checkpoint: Checkpoint, keeper: Keeper) -> Kept | None:
    try:
        for array in checkpoint.arrays.values():
            array.load()
        return keeper.open(checkpoint)
    except StoreError:
        return None


def _rearranged(gram: Symmetric, theirs: Ints, edges: Sequence[int]) -> Symmetric:
    """Return a matrix on other tiles, whose row k is the row `theirs[k]` of `gram`, or zero."""
    sources, parts = np.searchsorted(gram.edges, theirs, "right") - 1, spans(edges)
    drawn_on = [set(np.unique(sources[own]).tolist()) for own in parts]
    return Symmetric(
        edges,
        {
            (i, j): _Gathered(gram, theirs[parts[i]], theirs[parts[j]])
            for i, j in lower_triangle(len(parts))
            if any((max(a, b), min(a, b)) in gram.tiles for a in drawn_on[i] for b in drawn_on[j])
        },
    )


@dataclass(frozen=True, eq=False)
class _Gathered(Ref[Floats]):
    gram: Symmetric
    rows: Ints
    columns: Ints

    def load(self) -> Floats:
        out, edges = np.zeros((len(self.rows), len(self.columns))), self.gram.edges
        down, across = (np.searchsorted(edges, own, "right") - 1 for own in (self.rows, self.columns))
        for rows in members(down):
            for columns in members(across):
                row, column = rows[0], columns[0]
                i, j = int(down[row]), int(across[column])
                if min(i, j) >= 0 and (tile := self.gram.tile(i, j)) is not None:
                    out[np.ix_(rows, columns)] = tile[
                        np.ix_(self.rows[rows] - edges[i], self.columns[columns] - edges[j])
                    ]
        return out
