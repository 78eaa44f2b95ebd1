"""Named blocks of labels: the axis of every vector and operator."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Ints, as_run, members, offsets, spans
from fipsdask.model import labels, notebook

BLOCK = "block"


class Space:
    """The labels of a state or of some observations, in named blocks.

    Every vector and operator has spaces for its axes. Inputs meet by label, so their order never matters. A label that
    is repeated, missing or found on one side only is an `InputError`. ``space[block]`` gives the labels of one block.

    Parameters
    ----------
    blocks : mapping
        The name of each block, and its labels as a pandas Index or MultiIndex, or as a list.

    Notes
    -----
    Labels match by these rules:

    - Blocks and levels match by name. An unnamed level is called "label", or "level_0", "level_1" and so on in a
      MultiIndex.
    - Floats match within 1% of the level's smallest spacing, but by at most 0.001 or a millionth of its largest value,
      whichever is more. A level of one value matches to a few float32 steps.
    - Levels named "lon", "long" or "longitude" match modulo 360.
    - Times match as instants, in any unit or zone. A time with a zone never matches one without.
    - Categoricals match by value.
    - Text, periods and intervals match only their own kind, so "2020-01" is not a period.

    Examples
    --------
    >>> cells = pd.MultiIndex.from_product([[51.0, 52.0], [0.0, 1.0]], names=["lat", "lon"])
    >>> state = fd.Space({"flux": cells, "bias": pd.Index(["TAC", "MHD"], name="site")})
    >>> state
    Space(flux: 4 by lat, lon; bias: 2 by site)
    >>> state["bias"].tolist()
    ['TAC', 'MHD']
    """

    def __init__(self, blocks: Mapping[str, Any]) -> None:
        if not isinstance(blocks, Mapping) or not all(isinstance(name, str) for name in blocks):
            raise TypeError("A Space takes a mapping from block names to indexes, such as {'flux': index}.")
        if not blocks:
            raise InputError("A Space needs at least one block.")
        self._blocks = {name: _checked(name, index) for name, index in blocks.items()}

    @classmethod
    def _of_checked(cls, blocks: dict[str, pd.Index]) -> Space:
        """Return a part of a space, whose labels need no second check."""
        space = cls.__new__(cls)
        space._blocks = blocks
        return space

    @cached_property
    def _edges(self) -> Ints:
        return offsets([len(index) for index in self._blocks.values()])

    @classmethod
    def from_index(cls, index: pd.Index, block: str | None) -> tuple[Space, Ints | None]:
        """Return the space of an index, and the index's position of each element if they had to be regrouped.

        The index is the one block `block`, or says itself in a `block` level where each label belongs.
        """
        if BLOCK not in index.names:
            if block is None:
                raise InputError("Name the block that these labels form, such as block='flux'.")
            return cls({block: index}), None
        if index.nlevels == 1:
            raise InputError("The only level is 'block', which names blocks. Rename it, or add a level of labels.")
        numbers, sorted_names = labels.level(index, BLOCK)
        codes, seen = pd.factorize(numbers)
        names = sorted_names[seen]
        if block is not None and list(names) not in ([], [block]):
            raise InputError(f"The index already has the blocks {list(names)}, so it cannot be {block!r}.")
        blocks, rest = {}, index.droplevel(BLOCK)
        for name, rows in zip(names, members(codes), strict=True):
            own = rest[rows]
            unused = [k for k in range(own.nlevels) if own.nlevels > 1 and (own.codes[k] < 0).all()]
            blocks[name] = _narrowed(own.droplevel(unused))
        order = np.argsort(codes, kind="stable")
        return cls(blocks or {block or BLOCK: rest}), None if isinstance(as_run(order), slice) else order

    @property
    def blocks(self) -> Mapping[str, pd.Index]:
        """The labels of each block, by its name.

        Examples
        --------
        >>> list(state.blocks)
        ['flux', 'bias']
        """
        return MappingProxyType(self._blocks)

    @property
    def slices(self) -> dict[str, slice]:
        """Where each block stands."""
        return dict(zip(self._blocks, spans(self._edges), strict=True))

    @property
    def size(self) -> int:
        """The count of labels in all blocks.

        Examples
        --------
        >>> state.size
        6
        """
        return int(self._edges[-1])

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, block: str) -> pd.Index:
        if block not in self._blocks:
            raise InputError(f"There is no block {block!r}. The blocks are {list(self._blocks)}.")
        return self._blocks[block]

    def __contains__(self, block: object) -> bool:
        return block in self._blocks

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Space)
            and list(self._blocks) == list(other._blocks)
            and all(a.names == other[name].names and a.equals(other[name]) for name, a in self._blocks.items())
        )

    def _repr_html_(self) -> str:
        return notebook.labelled("Space", self._blocks)

    def __repr__(self) -> str:
        parts = (f"{name}: {len(i):,} by {', '.join(i.names)}" for name, i in self._blocks.items())
        return f"Space({'; '.join(parts)})"

    @cached_property
    def index(self) -> pd.MultiIndex:
        """All labels as one MultiIndex, whose first level is "block". A level that a block lacks is NaN there.

        Examples
        --------
        >>> list(state.index.names)
        ['block', 'lat', 'lon', 'site']
        """
        names = list(dict.fromkeys(name for index in self._blocks.values() for name in index.names))
        numbers = np.arange(len(self._blocks), dtype=np.int16)
        levels, codes = [pd.Index(list(self._blocks))], [np.repeat(numbers, np.diff(self._edges))]
        for name in names:
            found = {b: labels.level(i, name) for b, i in self._blocks.items() if name in i.names}
            first, *others = (values for _, values in found.values())
            ranks, merged = pd.factorize(first.append(others)) if others else (np.arange(len(first)), first)
            column, start = np.full(self.size, -1), 0
            for block, (own, values) in found.items():
                column[self.slices[block]] = ranks[start : start + len(values)][own]
                start += len(values)
            levels.append(merged)
            codes.append(column)
        return pd.MultiIndex(levels, codes, names=[BLOCK, *names], verify_integrity=False)

    def only(self, block: str) -> Space:
        """Return the space of one block."""
        return self if list(self._blocks) == [block] else self._of_checked({block: self[block]})

    def where(self, kept: np.ndarray) -> Space:
        """Return the labels at which a mask is true."""
        return self._of_checked({name: self._blocks[name][kept[own]] for name, own in self.slices.items()})

    def quote(self, positions: Sequence[int] | Ints) -> str:
        """Return a few of the labels at `positions`, for a message."""
        names, described = list(self._blocks), []
        for position in positions[: labels.QUOTED]:
            k = int(np.searchsorted(self._edges, position, side="right")) - 1
            described.append(labels.describe(names[k], self._blocks[names[k]][position - self._edges[k]]))
        return labels.listing(described, len(positions))

    def locate(self, other: Space, mine: str, theirs: str) -> Ints:
        """Return the position in `other` of each label, or -1. `mine` and `theirs` name the two in errors."""
        found = np.full(self.size, -1)
        for name, own in self.slices.items():
            if name not in other.blocks:
                continue
            if set(self[name].names) != set(other[name].names):
                raise InputError(
                    f"In block {name!r}, the levels of {theirs} are {list(other[name].names)} but those of "
                    f"{mine} are {list(self[name].names)}. Levels match by name, so rename them to agree."
                )
            within = labels.locate(self[name], other[name])
            found[own] = np.where(within < 0, -1, within + other.slices[name].start)
        return found

    def order_in(self, other: Space, mine: str, theirs: str) -> Ints | None:
        """Return the position of each label in a space of the same labels, or None if the order is the same."""
        if other is self:
            return None
        found = self.locate(other, mine, theirs)
        extra = np.flatnonzero(np.bincount(found + 1, minlength=other.size + 1)[1:] == 0)
        sides = ((other, extra, theirs, mine), (self, np.flatnonzero(found < 0), mine, theirs))
        faults = [
            f"Found {labels.counted(len(alone), 'label')} in {holder} but not in {lacker}: {space.quote(alone)}"
            for space, alone, holder, lacker in sides
            if len(alone)
        ]
        if faults:
            raise InputError("\n".join([*faults, "Give both the same labels, in any order."]))
        return None if isinstance(as_run(found), slice) else found


def _narrowed(index: pd.Index) -> pd.Index:
    """Undo the widening of a level's type that sharing it with other blocks has caused."""
    if not isinstance(index, pd.MultiIndex):
        return index.infer_objects()
    index = index.remove_unused_levels()
    return index.set_levels([values.infer_objects() for values in index.levels])


def _checked(block: str, index: Any) -> pd.Index:
    if not isinstance(index, pd.Index):
        index = pd.Index(index)
    if isinstance(index, pd.MultiIndex) and index.nlevels == 1:
        index = index.get_level_values(0)
    default = ["label"] if index.nlevels == 1 else [f"level_{k}" for k in range(index.nlevels)]
    names = [fallback if name is None else str(name) for name, fallback in zip(index.names, default, strict=True)]
    if BLOCK in names or len(set(names)) < len(names):
        raise InputError(f"Block {block!r} has the levels {names}. They must differ, and none may be 'block'.")
    index = index.set_names(names)  # a shallow copy, which the caller cannot rename later
    gaps = np.any([c < 0 for c in index.codes], axis=0) if index.nlevels > 1 else index.isna()
    if gaps.any():
        where = labels.quote(index, np.flatnonzero(gaps), block)
        raise InputError(f"Block {block!r} has labels with a missing value: {where}\nFill them in or drop them.")
    if len(repeated := labels.repeats(index)):
        raise InputError(
            f"Block {block!r} has {labels.counted(len(repeated), 'repeated label')}: "
            f"{labels.quote(index, repeated, block)}\nAdd a level that tells them apart, or drop the repeats."
        )
    return index
