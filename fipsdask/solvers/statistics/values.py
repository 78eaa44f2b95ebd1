"""The statistics to which the state method reduces the observations. They add over blocks of rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, Ref, ValueOrRef, fetch, spans
from fipsdask.linalg.tiles import Symmetric, Tile
from fipsdask.runtime.scratch import Scratch, ScratchFile
from fipsdask.solvers.statistics.sample import RowSample
from fipsdask.store.checkpoints import Arrays


@dataclass(frozen=True, eq=False)
class Statistics:
    """What a posterior needs of the observations, for each of their classes. With d = y - c - H reference:

    Adding and weighting leave the large tiles as sums to be taken, which `computed` then does in tasks.
    """

    grams: Sequence[Symmetric]  # HᵀR⁻¹H
    reference: Floats
    gradients: Floats  # HᵀR⁻¹d
    squares: Floats  # dᵀR⁻¹d
    log_dets: Floats  # of R. Only their sum has a meaning.
    sample: RowSample | None = None  # of the rows of H, if the pass that gave these took one

    @classmethod
    def zeros(cls, count: int, edges: Sequence[int], reference: Floats) -> Statistics:
        """Return those of no observations, in `count` classes."""
        gradients = np.zeros((count, len(reference)))
        return cls([Symmetric(edges, {})] * count, reference, gradients, np.zeros(count), np.zeros(count))

    @classmethod
    def total(cls, parts: Sequence[Statistics]) -> Statistics:
        """Return those of all the parts' rows, about the first reference. Their tiles and classes must match."""
        parts = [part.about(parts[0].reference) for part in parts]
        grams = [_summed([(1.0, gram) for gram in each]) for each in zip(*(part.grams for part in parts), strict=True)]

        def summed(name: str) -> Floats:
            first, *rest = (getattr(part, name) for part in parts)
            return sum(rest, first.copy())

        return cls(grams, parts[0].reference, summed("gradients"), summed("squares"), summed("log_dets"))

    def __add__(self, other: Statistics) -> Statistics:
        return self.total([self, other])

    @property
    def log_det(self) -> float:
        return float(self.log_dets.sum())

    def weighted(self, weights: Floats, counts: Ints) -> Statistics:
        """Return them as one class, for an R that is divided by a weight in each class of `counts` observations."""
        gram, row = _summed(list(zip(weights.tolist(), self.grams, strict=True))), weights[None]
        log_dets = self.log_det - np.log(row) @ counts
        return Statistics([gram], self.reference, row @ self.gradients, row @ self.squares, log_dets, self.sample)

    def about(self, reference: Floats) -> Statistics:
        """Return them for another reference. That subtracts, so digits are lost as far as `squares` shrink."""
        if not (shift := reference - self.reference).any():
            return self
        gradients = self.gradients - [gram.times(shift[:, None])[:, 0] for gram in self.grams]
        squares = self.squares - (self.gradients + gradients) @ shift
        return replace(self, reference=reference, gradients=gradients, squares=squares)

    @property
    def tiles(self) -> list[ValueOrRef[Floats]]:
        return [tile for gram in self.grams for tile in gram.tiles.values()]

    def with_tiles(self, tiles: Iterable[ValueOrRef[Floats]]) -> Statistics:
        """Return them with each of their `tiles` held in another way."""
        new = iter(tiles)
        return replace(self, grams=[Symmetric(g.edges, {place: next(new) for place in g.tiles}) for g in self.grams])

    def computed(self, scratch: Scratch, copy: bool = False) -> Statistics:
        """Return them with the sums taken. With `copy`, they then refer to no files but the scratch folder's."""
        tiles = [_TileSum([(1.0, t)]) if copy and not isinstance(t, ScratchFile | _TileSum) else t for t in self.tiles]
        sums = iter(scratch.map("sum tiles", _written, [tile for tile in tiles if isinstance(tile, _TileSum)], scratch))
        return self.with_tiles(next(sums) if isinstance(tile, _TileSum) else tile for tile in tiles)

    def diagonal(self, weights: Floats) -> Floats:
        """Return diag HᵀR⁻¹H, with a weight on each class."""
        total = np.zeros(len(self.reference))
        for weight, gram in zip(weights, self.grams, strict=True):
            for k, own in enumerate(spans(gram.edges)):
                if (tile := gram.tile(k, k)) is not None:
                    total[own] += weight * np.diagonal(tile)
        return total

    def stacked(self, scratch: Scratch) -> ValueOrRef[Floats]:
        """Return the dense [H d]ᵀR⁻¹[H d] of each class."""
        stack: Floats = np.empty((len(self.grams), len(self.reference) + 1, len(self.reference) + 1))
        for out, gram, gradient, squares in zip(stack, self.grams, self.gradients, self.squares, strict=True):
            for columns in spans(gram.edges):
                out[:-1, columns] = gram.columns(columns)
            out[-1] = out[:, -1] = np.append(gradient, squares)
        return scratch.put(stack)

    def to_arrays(self, by_class: bool = False) -> Arrays:
        """A lone class is saved without its number, unless `by_class`."""
        arrays: dict[str, ValueOrRef[np.ndarray]] = {}
        for k, gram in enumerate(self.grams):
            own = f"class{k}." if by_class or len(self.grams) > 1 else ""
            arrays |= {f"{own}gram-{i}-{j}": tile for (i, j), tile in gram.tiles.items()}
            arrays[f"{own}edges"], arrays[f"{own}reference"] = np.array(gram.edges), self.reference
            arrays[f"{own}gradient"] = self.gradients[k]
            square, log_det = self.squares[k], self.log_dets[k]
            arrays[f"{own}sums"] = np.array([square, log_det])
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Statistics | None:
        """Return the statistics among some arrays, if there are any."""
        count = sum(name.endswith(".sums") for name in arrays)
        if not (classes := [""] if "sums" in arrays else [f"class{k}." for k in range(count)]):
            return None
        tiles: dict[str, dict[Tile, ValueOrRef[Floats]]] = {own: {} for own in classes}
        for name, array in arrays.items():
            own, is_tile, place = name.partition("gram-")
            if is_tile:
                i, j = map(int, place.split("-"))
                tiles[own][i, j] = array
        edges, reference = (np.array(fetch(arrays[classes[0] + name])) for name in ("edges", "reference"))
        gradients, sums = (np.array([fetch(arrays[own + name]) for own in classes]) for name in ("gradient", "sums"))
        return cls([Symmetric(edges.tolist(), tiles[own]) for own in classes], reference, gradients, *sums.T)


@dataclass(frozen=True, eq=False)
class _TileSum(Ref[Floats]):
    terms: Sequence[tuple[float, ValueOrRef[Floats]]]  # each with its weight

    def load(self) -> Floats:
        tile = self.terms[0][0] * fetch(self.terms[0][1])
        for weight, term in self.terms[1:]:
            tile += fetch(term) if weight == 1 else weight * fetch(term)
        return tile


def _summed(grams: Sequence[tuple[float, Symmetric]]) -> Symmetric:
    terms: dict[Tile, list[tuple[float, ValueOrRef[Floats]]]] = {}
    for weight, gram in grams:
        for place, tile in gram.tiles.items():
            terms.setdefault(place, []).append((weight, tile))
    tiles = {at: own[0][1] if len(own) == 1 == own[0][0] else _TileSum(own) for at, own in sorted(terms.items())}
    return Symmetric(grams[0][1].edges, tiles)


def _written(tile: _TileSum, scratch: Scratch) -> ValueOrRef[Floats]:
    return scratch.put(tile.load())
