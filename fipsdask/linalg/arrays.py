"""Array types, references to arrays kept elsewhere, and the cutting of ranges."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Positions = slice | Ints
type Sparse = Any  # a scipy.sparse.csr_array; SciPy ships no types

EPSILON = float(np.finfo(np.float64).eps)


class Ref[T](ABC):
    """A small, picklable handle on a value in a file."""

    @abstractmethod
    def load(self) -> T:
        """Return the value. Its arrays may be read-only."""


type ValueOrRef[T] = T | Ref[T]


def fetch[T](held: ValueOrRef[T]) -> T:
    """Return a value, whether it is held directly or through a reference."""
    return held.load() if isinstance(held, Ref) else held


class Buffers:
    """Named arrays whose memory is reused: faulting in fresh pages can cost more than the arithmetic on them."""

    def __init__(self) -> None:
        self._memory: dict[str, np.ndarray] = {}

    def __call__(self, name: str, shape: tuple[int, ...], dtype: Any = np.float64) -> np.ndarray:
        """Return an array that holds whatever its last user left, or zeros."""
        size = prod(shape)
        if name not in self._memory or self._memory[name].size < size:
            self._memory.pop(name, None)
            self._memory[name] = np.zeros(size + size // 8, dtype)
        return self._memory[name][:size].reshape(shape)


def even_edges(size: int, most: int) -> list[int]:
    """Return the boundaries that cut `size` items into near-equal runs of at most `most`."""
    count = -(-size // max(most, 1))
    return [size * k // max(count, 1) for k in range(count + 1)]


def spans(edges: Iterable[int]) -> list[slice]:
    """Return the slice between each boundary and the next."""
    return [slice(int(start), int(stop)) for start, stop in pairwise(edges)]


def cut(size: int, most: int) -> list[slice]:
    """Return near-equal slices of at most `most` that cover `size` items."""
    return spans(even_edges(size, most))


def refined(edges: Sequence[int], most: int) -> list[int]:
    """Return boundaries with each run between `edges` cut into near-equal runs of at most `most`."""
    return [0, *(part.start + e for part in spans(edges) for e in even_edges(part.stop - part.start, most)[1:])]


def offsets(sizes: Sequence[int] | NDArray[Any]) -> Ints:
    """Return the boundaries of consecutive runs of the given sizes."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def as_indices(positions: Positions) -> Ints:
    """Return positions as an array."""
    return np.arange(positions.start, positions.stop) if isinstance(positions, slice) else positions


def as_run(positions: Ints) -> Positions:
    """Return positions as a slice where they count up by one, since slices index without copying."""
    if len(positions) == 0:
        return slice(0, 0)
    first, last = int(positions[0]), int(positions[-1])
    if last - first == len(positions) - 1 and (np.diff(positions) == 1).all():
        return slice(first, last + 1)
    return positions


def inverse_order(order: Ints, size: int | None = None) -> Ints:
    """Return where each item stands in `order`, or -1 if it does not."""
    inverse = np.full(len(order) if size is None else size, -1)
    inverse[order] = np.arange(len(order))
    return inverse


def members(groups: Ints) -> list[Ints]:
    """Return the ascending positions of each group's items, by ascending group."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(order) else []


def renumber(codes: Ints, size: int) -> tuple[Ints, Ints]:
    """Return the distinct codes of `range(size)` that occur, ascending, and each item's rank among them."""
    if size > 8 * len(codes) + 4096:
        used, ranks = np.unique(codes, return_inverse=True)
        return used, ranks
    seen = np.zeros(size, bool)
    seen[codes] = True
    used = np.flatnonzero(seen)
    return used, codes if len(used) == size else (np.cumsum(seen) - 1)[codes]


def combine(codes: Sequence[Ints]) -> tuple[Ints, int]:
    """Number the combinations of several codes in sorted order. Return the numbers and their count."""
    joint: Ints = np.zeros(len(codes[0]), np.int64)
    count = 1
    for column in codes:
        size = int(column.max(initial=0)) + 1
        used, joint = renumber(joint * size + column, count * size)
        count = len(used)
    return joint, count


def representatives(groups: Ints, count: int) -> Ints:
    """Return the position of the first item of each group."""
    first = np.zeros(count, np.int64)
    first[groups[::-1]] = np.arange(len(groups))[::-1]
    return first


def unit_panel(size: int, columns: Positions) -> Floats:
    """Return some columns of the identity."""
    places = as_indices(columns)
    panel = np.zeros((size, len(places)))
    panel[places, np.arange(len(places))] = 1.0
    return panel


def column_dots(a: Floats, b: Floats) -> Floats:
    """Return diag(aᵀb)."""
    return np.einsum("ij,ij->j", a, b)
