"""The statistics to which the state method reduces the observations. They add over blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, fetch, spans
from fipsdask.linalg.tiles import Symmetric, Tile
from fipsdask.runtime.scratch import Scratch, ScratchFile
from fipsdask.solvers.gaussian.protocol import Statistics


@dataclass(frozen=True, eq=False)
class NormalEquations:
    """What the posterior needs of the observations. With d = y - c - H reference:"""

    gram: Symmetric  # HᵀR⁻¹H
    reference: Floats
    gradient: Floats  # HᵀR⁻¹d
    squares: float  # dᵀR⁻¹d
    log_det: float  # of R

    def to_arrays(self) -> Statistics:
        arrays: dict[str, ValueOrRef[np.ndarray]] = {f"gram-{i}-{j}": tile for (i, j), tile in self.gram.tiles.items()}
        return arrays | {
            "edges": np.array(self.gram.edges),
            "reference": self.reference,
            "gradient": self.gradient,
            "sums": np.array([self.squares, self.log_det]),
        }

    @classmethod
    def from_arrays(cls, arrays: Statistics) -> NormalEquations:
        places = {name: name.split("-")[1:] for name in arrays if name.startswith("gram-")}
        tiles = {(int(i), int(j)): arrays[name] for name, (i, j) in places.items()}
        edges, reference, gradient, sums = (
            np.array(fetch(arrays[name])) for name in ("edges", "reference", "gradient", "sums")
        )
        return cls(Symmetric(edges.tolist(), tiles), reference, gradient, *sums.tolist())


def weighted_sum(classes: list[NormalEquations], weights: Floats, counts: Ints, scratch: Scratch) -> NormalEquations:
    """Return the statistics for an R that is divided by a weight in each class of `counts` observations."""
    found = total(classes, scratch, weights)
    return replace(found, log_det=found.log_det - float(counts @ np.log(weights)))


def total(
    parts: Sequence[NormalEquations], scratch: Scratch, weights: Floats | None = None, copy: bool = False
) -> NormalEquations:
    """Return the sum of statistics on the same tiles, in their order. With `copy`, all its tiles are in `scratch`."""
    weights = np.ones(len(parts)) if weights is None else weights
    terms: dict[Tile, list[tuple[float, ValueOrRef[Floats]]]] = {}
    for weight, part in zip(weights.tolist(), parts, strict=True):
        for place, tile in part.gram.tiles.items():
            terms.setdefault(place, []).append((weight, tile))
    changed = [
        place
        for place, ((weight, tile), *others) in terms.items()
        if others or weight != 1 or (copy and not isinstance(tile, ScratchFile))
    ]
    sums = scratch.map("sum tiles", _sum_tiles, [terms[place] for place in changed], scratch)
    tiles = {place: terms[place][0][1] for place in sorted(terms)} | dict(zip(changed, sums, strict=True))
    return NormalEquations(
        Symmetric(parts[0].gram.edges, tiles),
        parts[0].reference,
        sum((weight * part.gradient for weight, part in zip(weights, parts, strict=True)), np.zeros(1)),
        float(weights @ [part.squares for part in parts]),
        sum(part.log_det for part in parts),
    )


def _sum_tiles(terms: list[tuple[float, ValueOrRef[Floats]]], scratch: Scratch) -> ValueOrRef[Floats]:
    tile = terms[0][0] * fetch(terms[0][1])
    for weight, term in terms[1:]:
        tile += fetch(term) if weight == 1 else weight * fetch(term)
    return scratch.put(tile)


def stacked(classes: list[NormalEquations], scratch: Scratch) -> ValueOrRef[Floats]:
    """Return for each class [[G, b], [bᵀ, dᵀR⁻¹d]]."""
    size = len(classes[0].gradient)
    stack: Floats = np.empty((len(classes), size + 1, size + 1))
    for out, equations in zip(stack, classes, strict=True):
        for columns in spans(equations.gram.edges):
            out[:-1, columns] = equations.gram.columns(columns)
        out[-1] = out[:, -1] = np.append(equations.gradient, equations.squares)
    return scratch.put(stack)
