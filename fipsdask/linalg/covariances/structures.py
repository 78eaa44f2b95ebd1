"""Covariance matrices that are described rather than held. Composites are in `composites`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from fipsdask.linalg import blas
from fipsdask.linalg.arrays import Floats, Ints, Positions, ValueOrRef, as_run, cut, fetch, members, offsets
from fipsdask.linalg.covariances.decays import arcs_of, matern
from fipsdask.linalg.covariances.markov import LONG_CHAIN, Chain, ChainRoot
from fipsdask.linalg.covariances.roots import Root, dense_root, side_by_side

type Factorize = Callable[["CovarianceMatrix", Ints], Root]
"""Returns a square root of a structure's dense submatrix on the given rows."""

SMALL_GROUP = 48  # groups up to this size are handled as stacks, in sparse matrices
STRIP_WIDTH = 256
LARGE_KERNEL = 6_000  # points, beyond which a kernel's entries are never kept
WORK_ENTRIES = 2**20  # entries generated at a time


class CovarianceMatrix(ABC):
    """A symmetric matrix B. The defaults work from its entries, one group of correlated rows at a time."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def diagonal(self) -> Floats: ...

    @abstractmethod
    def entries(self, rows: Ints, columns: Ints) -> Floats:
        """Return a new array B[rows, columns]. Leading axes of the positions stack submatrices."""

    @abstractmethod
    def groups(self) -> Ints:
        """Return a number for each row, such that B is zero between rows of different numbers."""

    def chain(self, rows: Ints) -> Chain | None:
        """Return B[rows, rows] as a chain, if it is one."""
        return None

    def long_chain(self, rows: Ints) -> Chain | None:
        """Return the chain only if it is faster than dense algebra."""
        return self.chain(rows) if len(rows) > LONG_CHAIN else None

    def dense_sizes(self) -> list[int]:
        """Return the size of each group of correlated rows that is neither small nor a long chain."""
        large = (rows for stack in stacks(self.groups()) if stack.shape[1] > SMALL_GROUP for rows in stack)
        return [len(rows) for rows in large if not self.long_chain(rows)]

    @property
    def children(self) -> Sequence[CovarianceMatrix]:
        """The structures that `times` and `root` delegate to."""
        return ()

    def with_children(self, children: Sequence[CovarianceMatrix]) -> CovarianceMatrix:
        return self

    @property
    def panel_height(self) -> int:
        """The most rows that a panel has on its way through `times` or the root."""
        return max([self.size, *(child.panel_height for child in self.children)])

    @property
    def root_width(self) -> int:
        return self.size

    @property
    def flops(self) -> float:
        """The work of `times` for one column."""
        lengths = (
            (stack.size, LONG_CHAIN if self.long_chain(stack[0]) else stack.shape[1]) for stack in stacks(self.groups())
        )
        return sum(2.0 * rows * length for rows, length in lengths)

    def times(self, panel: Floats) -> Floats:
        """Return B @ panel."""
        out = np.zeros(panel.shape)
        for stack in stacks(self.groups()):
            if not panel[stack].any():
                continue
            if len(stack) == 1 and (chain := self.long_chain(stack[0])):
                out[stack[0]] = chain.times(panel[stack[0]])
                continue
            for some in cut(stack.shape[1], WORK_ENTRIES // stack.size):
                out[stack[:, some]] = self.entries(stack[:, some], stack) @ panel[stack]
        return out

    def root(self, factorize: Factorize) -> Root:
        """Return L with B = LLᵀ."""
        small, parts = [], list[tuple[Positions, Root]]()
        for stack in stacks(self.groups()):
            if stack.shape[1] <= SMALL_GROUP:
                small.append((stack, dense_root(self.entries(stack, stack))))
            else:
                for rows in stack:
                    chain = self.long_chain(rows)
                    parts.append((as_run(rows), ChainRoot(chain) if chain else factorize(self, rows)))
        if small:
            used = np.sort(np.concatenate([stack.ravel() for stack, _ in small]))
            parts.append((slice(0, self.size), assemble(small, self.size)[:, used]))
        return side_by_side(parts, self.size)


def stacks(groups: Ints) -> Iterator[Ints]:
    """Yield the rows of groups of one size as (groups, size) arrays, few enough to hold their entries.

    A group that could be a long chain comes alone.
    """
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
    starts = offsets(sizes)
    for same in members(sizes):
        if size := int(sizes[same[0]]):
            for some in cut(len(same), 1 if size > LONG_CHAIN else WORK_ENTRIES // size**2):
                yield order[starts[same[some], None] + np.arange(size)]


def assemble(parts: Sequence[tuple[Ints, Floats]], size: int) -> Any:
    """Return the CSR matrix that holds each stack of square matrices on its rows and columns."""
    rows = np.concatenate([np.broadcast_to(stack[:, :, None], m.shape).ravel() for stack, m in parts])
    columns = np.concatenate([np.broadcast_to(stack[:, None, :], m.shape).ravel() for stack, m in parts])
    matrix = sparse.csr_array((np.concatenate([m.ravel() for _, m in parts]), (rows, columns)), (size, size))
    matrix.eliminate_zeros()
    return matrix


@dataclass(frozen=True, eq=False)
class Diagonal(CovarianceMatrix):
    variances: Floats

    @property
    def size(self) -> int:
        return len(self.variances)

    @property
    def flops(self) -> float:
        return float(self.size)

    def diagonal(self) -> Floats:
        return self.variances

    def entries(self, rows: Ints, columns: Ints) -> Floats:
        return (rows[..., :, None] == columns[..., None, :]) * self.variances[rows][..., None]

    def groups(self) -> Ints:
        return np.arange(self.size)

    def chain(self, rows: Ints) -> Chain:
        return Chain.of(len(rows), nugget=self.variances[rows])

    def times(self, panel: Floats) -> Floats:
        return self.variances[:, None] * panel

    def root(self, factorize: Factorize) -> Root:
        return sparse.diags_array(np.sqrt(self.variances), format="csr")


@dataclass(frozen=True, eq=False)
class Kernel(CovarianceMatrix):
    """Matérn correlations between points, in units of the scale. `nu` 0.5 is exponential, infinity Gaussian."""

    points: Floats
    nu: float
    radius: float | None = None  # of the sphere along which distances run; None for straight lines
    strips: Sequence[ValueOrRef[Floats]] = ()  # the columns, where they have been computed ahead

    @property
    def size(self) -> int:
        return len(self.points)

    def diagonal(self) -> Floats:
        return np.ones(self.size)

    def groups(self) -> Ints:
        return np.zeros(self.size, np.int64)

    def chain(self, rows: Ints) -> Chain | None:
        is_chain = self.nu == 0.5 and self.points.shape[1] == 1
        return Chain.of(len(rows), self.points[rows, 0], 1.0) if is_chain else None

    def entries(self, rows: Ints, columns: Ints) -> Floats:
        a, b = self.points[rows], self.points[columns]
        if rows.ndim == 1:
            distance = cdist(a, b)
        else:
            distance = np.sqrt(((a[..., :, None, :] - b[..., None, :, :]) ** 2).sum(axis=-1))
        if self.radius is not None:
            distance = arcs_of(distance, a, b, self.radius)
        return matern(distance, self.nu)

    @property
    def strip_columns(self) -> list[slice]:
        return cut(self.size, STRIP_WIDTH)

    @property
    def uses_strips(self) -> bool:
        return self.long_chain(np.arange(self.size)) is None

    @property
    def kept_entries(self) -> int:
        """The count of numbers that are worth computing ahead of many products."""
        return self.size**2 if self.size <= LARGE_KERNEL and self.uses_strips else 0

    def strip(self, k: int, rows: Positions = slice(None)) -> Floats:
        """Return some rows of the columns `strip_columns[k]`."""
        if self.strips:
            return fetch(self.strips[k])[rows]
        everything = np.arange(self.size)
        return self.entries(everything[rows], everything[self.strip_columns[k]])

    def with_strips(self, strips: Sequence[ValueOrRef[Floats]]) -> Kernel:
        return replace(self, strips=strips)

    def computed_ahead(self) -> Kernel:
        """Return this kernel with its `kept_entries` computed."""
        if self.strips or not self.kept_entries:
            return self
        return self.with_strips([self.strip(k) for k in range(len(self.strip_columns))])

    def stretched(self, scale: float) -> Self:
        """Return the kernel whose scale is `scale` times as long."""
        return replace(self, points=self.points / scale, radius=self.radius and self.radius / scale, strips=())

    def times(self, panel: Floats) -> Floats:
        if chain := self.long_chain(np.arange(self.size)):
            return chain.times(panel)
        out, filled = np.empty(panel.shape), np.flatnonzero(panel.any(axis=1))
        rows = filled if 0 < 2 * len(filled) < self.size else slice(None)  # aggregates touch few of the points
        panel = panel[rows]
        for k, columns in enumerate(self.strip_columns):
            blas.add_product(out[columns], self.strip(k, rows).T, panel, keep=0.0)
        return out
