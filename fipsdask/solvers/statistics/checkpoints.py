"""Statistics of some blocks of a stored problem, kept from one solve to the next.

A checkpoint names its blocks by their content and its columns by their labels. So it serves any problem that has
those blocks, whatever its other observations, its prior and its other elements are.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import BaseFileLock, FileLock
from scipy import sparse

from fipsdask.errors import StoreError
from fipsdask.linalg.arrays import Floats, Ints, Ref, ValueOrRef, fetch, members, spans
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.tiles import Symmetric, Tile, lower_triangle
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.protocol import Solver
from fipsdask.solvers.statistics import checkpoint_keys, sample
from fipsdask.solvers.statistics.normal_equations import NormalEquations
from fipsdask.solvers.statistics.state_pass import Pass, Reduced
from fipsdask.store.arrays import Entry, StoredArray, digest
from fipsdask.store.covariances import CSR_PARTS
from fipsdask.store.manifest import LOCK_FILE, Writer, checksum
from fipsdask.store.parts import Part, keep_parts, read_parts, remove_parts, writing_part

# Moving statistics to another prior mean subtracts. Where that leaves less than this share, they are made anew.
CANCELLATION = 1e-5


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A checkpoint as the problem at hand sees it."""

    name: str
    blocks: Ints  # of the pass
    tiles: set[Tile] | None  # that it covers, if not all
    reduced: Reduced

    def covers(self, patch: Sequence[Tile]) -> bool:
        return self.tiles is None or self.tiles.issuperset(patch)

    def within(self, patch: Sequence[Tile]) -> Reduced:
        """Return what a task with this patch would have given."""
        is_first, classes = (0, 0) in patch, []
        for each in self.reduced.classes:
            gram = Symmetric(
                each.gram.edges, {place: each.gram.tiles[place] for place in patch if place in each.gram.tiles}
            )
            classes.append(
                replace(each, gram=gram) if is_first else NormalEquations(gram, np.zeros(0), np.zeros(1), 0.0, 0.0)
            )
        return Reduced(classes, self.reduced.picked if is_first else self.reduced.picked.thinned(0))


@dataclass(frozen=True, eq=False)
class Checkpoints:
    folder: Path
    keys: Sequence[str]  # of the pass's blocks
    starts: Ints  # of their rows
    names: np.ndarray  # of the state's elements
    setting: Pass

    @classmethod
    def of(cls, solver: Solver, setting: Pass) -> Checkpoints | None:
        if solver.checkpoints is None:
            return None
        names = checkpoint_keys.names_of(solver.inputs.prior.space)
        if (keys := checkpoint_keys.block_keys(solver.inputs, names, setting.classes)) is None:
            return None
        # Two blocks can hold the same numbers, and each must count.
        keys = [f"{key}-{k}" for key, k in zip(keys, pd.Series(keys).groupby(keys).cumcount(), strict=True)]
        return cls(solver.checkpoints / "statistics", keys, solver.inputs.row_pass.edges, names, setting)

    @cached_property
    def _layout(self) -> str:
        return checksum([digest(self.names), self.setting.edges, digest(self.setting.reference)])

    def lock(self) -> BaseFileLock:
        """Solves take turns, since each removes the checkpoints that it does not use."""
        return FileLock(self.folder / LOCK_FILE)

    def usable(self, scratch: Scratch) -> list[Checkpoint]:
        """Return those whose blocks are all in the problem and whose chunks are whole, the largest first."""
        keys = set(self.keys)
        parts = [
            part
            for part in read_parts(self.folder)
            if keys.issuperset(part.content["keys"])
            and (part.content["tiles"] is None or part.content["layout"] == self._layout)
        ]
        found = scratch.map("check statistics", _checked, parts, self)
        return sorted(filter(None, found), key=lambda one: (-len(one.blocks), int(one.blocks[0])))

    def keep(self, names: Iterable[str]) -> None:
        keep_parts(self.folder, names)

    def write(self, blocks: Ints, patch: Sequence[Tile], reduced: Reduced, last: Checkpoint | None) -> Checkpoint:
        """Write a checkpoint, and then remove the `last`, which it holds."""
        is_whole = len(patch) == len(lower_triangle(len(self.setting.edges) - 1))
        with writing_part(self.folder) as writer:
            tiles = [_write_tile(item, writer) for item in _tiles(reduced)]
            self._describe(writer, blocks, None if is_whole else patch, reduced, tiles)
        remove_parts(self.folder, [] if last is None else [last.name])
        return self.open(Part(writer.group, writer.content))

    def write_from_scratch(self, blocks: Ints, reduced: Reduced, scratch: Scratch) -> str:
        with writing_part(self.folder) as writer:
            tiles = scratch.map("keep statistics", _write_tile, _tiles(reduced), Writer(writer.store, writer.group))
            self._describe(writer, blocks, None, reduced, tiles)
        return writer.group

    def _describe(
        self, writer: Writer, blocks: Ints, patch: Sequence[Tile] | None, reduced: Reduced, tiles: list[Entry]
    ) -> None:
        places, rows = reduced.picked.places, reduced.picked.block.csr()
        block_of = np.searchsorted(self.starts, places, "right") - 1
        vectors = [np.append(each.gradient, [each.squares, each.log_det]) for each in reduced.classes]
        arrays = {
            "names": self.names,
            "reference": self.setting.reference,
            "vectors": np.array(vectors),
            "sampled": np.array([np.searchsorted(blocks, block_of), places - self.starts[block_of]]),
            "ranks": reduced.picked.ranks,
            **{part: getattr(rows, part) for part in CSR_PARTS},
        }
        writer.content.update(
            {name: writer.array(name, values) for name, values in arrays.items()},
            keys=[self.keys[block] for block in blocks],
            tiles=patch,
            layout=self._layout,
            edges=self.setting.edges,
            gram=tiles,
        )

    def open(self, part: Part) -> Checkpoint:
        """Raises StoreError if it is damaged, or too far from this problem's prior mean."""
        content, setting = part.content, self.setting
        names, reference, vectors, (block_of, within), ranks, *csr = (
            np.array(StoredArray(self.folder, content[name]).load())
            for name in ("names", "reference", "vectors", "sampled", "ranks", *CSR_PARTS)
        )
        theirs, ours = pd.Index(names).get_indexer(self.names), pd.Index(self.names).get_indexer(names)
        shift = np.where(ours >= 0, setting.reference[ours] - reference, 0.0)
        is_alike = np.array_equal(names, self.names) and content["edges"] == setting.edges
        classes = []
        for k in range(setting.count):  # a class that came later has nothing here
            *_, squares, log_det = vector = vectors[k] if k < len(vectors) else np.zeros(vectors.shape[1])
            stored = {(i, j): StoredArray(self.folder, entry) for c, i, j, entry in content["gram"] if c == k}
            gram = Symmetric(content["edges"], stored)
            gradient = vector[:-2] - (gram.times(shift[:, None])[:, 0] if shift.any() else 0.0)
            moved = float(squares - shift @ (vector[:-2] + gradient))
            if moved < CANCELLATION * squares:
                raise StoreError("The prior mean has moved too far.")
            gram = gram if is_alike else _rearranged(gram, theirs, setting.edges)
            classes.append(NormalEquations(gram, np.zeros(0), np.append(gradient, 0.0)[theirs], moved, float(log_det)))
        blocks = pd.Index(self.keys).get_indexer(content["keys"])
        rows = Block.of(sparse.csr_array(tuple(csr), (len(within), len(names)))).moved(ours, len(self.names))
        picked = sample.Picked(self.starts[blocks[block_of]] + within, ranks, rows).thinned(setting.share)
        tiles = content["tiles"] and {(i, j) for i, j in content["tiles"]}
        return Checkpoint(part.name, blocks, tiles, Reduced(classes, picked))


def _tiles(reduced: Reduced) -> list[tuple[int, Tile, ValueOrRef[Floats]]]:
    return [(k, place, tile) for k, each in enumerate(reduced.classes) for place, tile in each.gram.tiles.items()]


def _write_tile(item: tuple[int, Tile, ValueOrRef[Floats]], writer: Writer) -> Any:
    k, (i, j), tile = item
    return [k, i, j, writer.array(f"gram-{k}-{i}-{j}", fetch(tile))]


def _checked(part: Part, checkpoints: Checkpoints) -> Checkpoint | None:
    try:
        for *_, entry in part.content["gram"]:
            StoredArray(checkpoints.folder, entry).load()
        return checkpoints.open(part)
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
                i, j = int(down[rows[0]]), int(across[columns[0]])
                if min(i, j) >= 0 and (tile := self.gram.tile(i, j)) is not None:
                    out[np.ix_(rows, columns)] = tile[
                        np.ix_(self.rows[rows] - edges[i], self.columns[columns] - edges[j])
                    ]
        return out
