"""Covariance matrices built from others: scaled, summed, block-diagonal and separable."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from fipsdask.linalg.arrays import Floats, Ints, as_run, combine, offsets, representatives, spans
from fipsdask.linalg.covariances.explicit import Explicit
from fipsdask.linalg.covariances.markov import Chain
from fipsdask.linalg.covariances.roots import (
    KroneckerRoot,
    Root,
    along_axes,
    premultiply,
    scatter,
    selection,
    side_by_side,
)
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal, Factorize


@dataclass(frozen=True, eq=False)
class _Composite(CovarianceMatrix):
    parts: Sequence[CovarianceMatrix]

    @property
    def children(self) -> Sequence[CovarianceMatrix]:
        return self.parts

    def with_children(self, children: Sequence[CovarianceMatrix]) -> CovarianceMatrix:
        return replace(self, parts=children)

    @property
    def size(self) -> int:
        return self.parts[0].size

    @property
    def root_width(self) -> int:
        return sum(part.root_width for part in self.parts)

    @property
    def flops(self) -> float:
        return sum(part.flops for part in self.parts)


@dataclass(frozen=True, eq=False)
class Scaled(_Composite):
    """diag(std) B diag(std), for the one part B."""

    std: Floats

    def diagonal(self) -> Floats:
        return self.std**2 * self.parts[0].diagonal()

    def entries(self, rows: Ints, columns: Ints) -> Floats:
        out = self.parts[0].entries(rows, columns)
        out *= self.std[rows][..., :, None]
        out *= self.std[columns][..., None, :]
        return out

    def groups(self) -> Ints:
        return self.parts[0].groups()

    def chain(self, rows: Ints) -> Chain | None:
        return (chain := self.parts[0].chain(rows)) and chain.scaled(self.std[rows])

    def times(self, panel: Floats) -> Floats:
        out = self.parts[0].times(self.std[:, None] * panel)
        out *= self.std[:, None]
        return out

    def root(self, factorize: Factorize) -> Root:
        return premultiply(sparse.diags_array(self.std, format="csr"), self.parts[0].root(factorize))


class Sum(_Composite):
    def on_rows(self, rows: Ints) -> CovarianceMatrix:
        return replace(self, parts=[submatrix(term, rows) for term in self.parts])

    def diagonal(self) -> Floats:
        return np.sum([part.diagonal() for part in self.parts], axis=0)

    def entries(self, rows: Ints, columns: Ints) -> Floats:
        out = self.parts[0].entries(rows, columns)
        for part in self.parts[1:]:
            out += part.entries(rows, columns)
        return out

    def groups(self) -> Ints:
        each = [part.groups() for part in self.parts if not isinstance(part, Diagonal)]
        if len(each) == 1:
            return each[0]
        # Link each row to the first of its group under each term.
        firsts = np.concatenate([representatives(g, int(g.max(initial=0)) + 1)[g] for g in each])
        links = (np.ones(len(firsts), bool), (np.tile(np.arange(self.size), len(each)), firsts))
        return connected_components(sparse.coo_array(links, (self.size, self.size)), directed=False)[1]

    def chain(self, rows: Ints) -> Chain | None:
        terms = [term for part in self.parts if (term := part.chain(rows))]
        linked = [term for term in terms if term.std.any()] or terms[:1]
        if len(terms) < len(self.parts) or len(linked) > 1:
            return None
        return replace(linked[0], nugget=np.sum([term.nugget for term in terms], axis=0))

    def times(self, panel: Floats) -> Floats:
        out = self.parts[0].times(panel)
        for part in self.parts[1:]:
            out += part.times(panel)
        return out

    def root(self, factorize: Factorize) -> Root:
        return side_by_side([(slice(0, self.size), part.root(factorize)) for part in self.parts], self.size)


class BlockDiagonal(_Composite):
    @cached_property
    def placed(self) -> list[tuple[slice, CovarianceMatrix]]:
        """Each part with its rows."""
        return list(zip(spans(offsets([part.size for part in self.parts])), self.parts, strict=True))

    @property
    def size(self) -> int:
        return self.placed[-1][0].stop

    def diagonal(self) -> Floats:
        return np.concatenate([part.diagonal() for part in self.parts])

    def entries(self, rows: Ints, columns: Ints) -> Floats:
        out = np.zeros((*rows.shape, columns.shape[-1]))
        for own, part in self.placed:
            down, across = ((own.start <= k) & (k < own.stop) for k in (rows, columns))
            if down.any() and across.any():
                values = part.entries((rows - own.start) * down, (columns - own.start) * across)
                np.copyto(out, values, where=down[..., :, None] & across[..., None, :])
        return out

    def groups(self) -> Ints:
        return np.concatenate([combine([part.groups()])[0] + own.start for own, part in self.placed])

    def chain(self, rows: Ints) -> Chain | None:
        own, part = next((own, part) for own, part in self.placed if rows.min() < own.stop)
        return part.chain(rows - own.start) if rows.max() < own.stop else None

    def times(self, panel: Floats) -> Floats:
        return np.concatenate([part.times(panel[own]) for own, part in self.placed])

    def root(self, factorize: Factorize) -> Root:
        return side_by_side([(own, part.root(factorize)) for own, part in self.placed], self.size)


@dataclass(frozen=True, eq=False)
class Separable(_Composite):
    """B[i, j] = ∏ₖ partₖ[codesₖ[i], codesₖ[j]]: some rows and columns of a Kronecker product."""

    codes: Sequence[Ints]

    @property
    def size(self) -> int:
        return len(self.codes[0])

    @property
    def grid_shape(self) -> list[int]:
        return [part.size for part in self.parts]

    @cached_property
    def on_grid(self) -> bool:
        """Whether products are cheaper on the whole grid than from the entries of each group."""
        cells = prod(self.grid_shape)
        return cells <= 2 * self.size or self._grid_flops + 100 * cells < super().flops

    @property
    def _grid_flops(self) -> float:
        return prod(self.grid_shape) * sum(part.flops / max(part.size, 1) for part in self.parts)

    @cached_property
    def places(self) -> Ints | None:
        """Each row's position on the grid, or None where the rows are the grid."""
        places = np.ravel_multi_index(self.codes, self.grid_shape)
        return None if len(places) == prod(self.grid_shape) and isinstance(as_run(places), slice) else places

    @property
    def children(self) -> Sequence[CovarianceMatrix]:
        return self.parts if self.on_grid else ()

    @property
    def panel_height(self) -> int:
        return max(self.size, prod(part.panel_height for part in self.parts)) if self.on_grid else self.size

    @property
    def root_width(self) -> int:
        return prod(part.root_width for part in self.parts) if self.on_grid else self.size

    @property
    def flops(self) -> float:
        return self._grid_flops if self.on_grid else super().flops

    def diagonal(self) -> Floats:
        return np.prod([p.diagonal()[c] for p, c in zip(self.parts, self.codes, strict=True)], axis=0)

    def entries(self, rows: Ints, columns: Ints) -> Floats:
        out = np.ones((*rows.shape, columns.shape[-1]))
        for part, codes in zip(self.parts, self.codes, strict=True):
            if rows.ndim == 1 and 2 * part.size < len(rows):
                everything = np.arange(part.size)
                out *= part.entries(everything, codes[columns])[codes[rows]]
            else:
                out *= part.entries(codes[rows], codes[columns])
        return out

    def groups(self) -> Ints:
        return combine([p.groups()[c] for p, c in zip(self.parts, self.codes, strict=True)])[0]

    def chain(self, rows: Ints) -> Chain | None:
        factors = [(part, codes[rows]) for part, codes in zip(self.parts, self.codes, strict=True)]
        moving = [(part, codes) for part, codes in factors if np.ptp(codes)]
        chain = moving[0][0].chain(moving[0][1]) if moving else Chain.of(len(rows), std=1.0)
        # Two rows at one place of a factor would share its nugget.
        if len(moving) > 1 or chain is None or (chain.nugget.any() and len(np.unique(moving[0][1])) < len(rows)):
            return None
        return chain.scaled(prod(part.diagonal()[codes[0]] for part, codes in factors if not np.ptp(codes)) ** 0.5)

    def times(self, panel: Floats) -> Floats:
        if not self.on_grid:
            return super().times(panel)
        grid = scatter(panel, self.places, prod(self.grid_shape))
        grid = along_axes([part.times for part in self.parts], self.grid_shape, grid)
        return grid if self.places is None else grid[self.places]

    def root(self, factorize: Factorize) -> Root:
        if not self.on_grid:
            return super().root(factorize)
        roots = [part.root(factorize) for part in self.parts]
        root = roots[0] if len(roots) == 1 else KroneckerRoot(roots)
        return root if self.places is None else premultiply(selection(self.places, root.shape[0]), root)


def scaled(structure: CovarianceMatrix, std: Floats) -> CovarianceMatrix:
    if isinstance(structure, Diagonal):
        return Diagonal(structure.variances * std**2)
    return Scaled([structure], std)


def summed(terms: Sequence[CovarianceMatrix]) -> CovarianceMatrix:
    if all(isinstance(term, Diagonal) for term in terms):
        return Diagonal(Sum(terms).diagonal())
    return Sum(terms)


def block_diagonal(blocks: Sequence[CovarianceMatrix]) -> CovarianceMatrix:
    if len(blocks) == 1:
        return blocks[0]
    if all(isinstance(block, Diagonal) for block in blocks):
        return Diagonal(BlockDiagonal(blocks).diagonal())
    return BlockDiagonal(blocks)


def separable(factors: Sequence[tuple[CovarianceMatrix, Ints]]) -> CovarianceMatrix:
    """Return the product of factors, each with the position in it of every row."""
    parts, codes = [part for part, _ in factors], [code for _, code in factors]
    whole = Separable(parts, codes)
    if all(isinstance(part, Diagonal) for part in parts) and combine(codes)[1] == whole.size:
        return Diagonal(whole.diagonal())
    return whole


def submatrix(structure: CovarianceMatrix, rows: Ints) -> CovarianceMatrix:
    """Return B[rows, rows] for distinct rows."""
    if len(rows) == structure.size and isinstance(as_run(rows), slice):
        return structure
    match structure:
        case Diagonal():
            return Diagonal(structure.variances[rows])
        case Explicit():
            return Explicit(structure.matrix[np.ix_(rows, rows)])
        case Scaled():
            return Scaled([submatrix(structure.parts[0], rows)], structure.std[rows])
        case Sum():
            return structure.on_rows(rows)
        case BlockDiagonal() if len(rows) and (np.diff(rows) > 0).all():
            within = [
                (part, rows[(own.start <= rows) & (rows < own.stop)] - own.start) for own, part in structure.placed
            ]
            return block_diagonal([submatrix(part, own) for part, own in within if len(own)])
        case Separable():
            return Separable(structure.parts, [codes[rows] for codes in structure.codes])
    return Separable([structure], [rows])


def walk(structure: CovarianceMatrix) -> Iterator[CovarianceMatrix]:
    """Yield a structure and everything that it is made of."""
    yield structure
    if isinstance(structure, _Composite):
        for part in structure.parts:
            yield from walk(part)


def map_leaves(structure: CovarianceMatrix, change: Callable[[CovarianceMatrix], CovarianceMatrix]) -> CovarianceMatrix:
    """Return a structure with `change` applied to each part that does its own products."""
    if not structure.children:
        return change(structure)
    return structure.with_children([map_leaves(child, change) for child in structure.children])
