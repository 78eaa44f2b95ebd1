"""The one pass of the state method: reduce the observations to statistics that add over blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fipsdask.linalg.arrays import Floats, Held, fetch
from fipsdask.linalg.gram import Gram
from fipsdask.linalg.tiles import Symmetric, Tile
from fipsdask.model.sweep import Sweep
from fipsdask.runtime.shelf import Shelf, discard
from fipsdask.runtime.staging import stream_whitened
from fipsdask.solvers.plan import Plan
from fipsdask.solvers.protocol import Statistics


@dataclass(frozen=True, eq=False)
class NormalEquations:
    """What the posterior needs of the observations. With d = y - c - H reference:"""

    gram: Symmetric  # HᵀR⁻¹H
    reference: Floats
    gradient: Floats  # HᵀR⁻¹d
    squares: float  # dᵀR⁻¹d
    log_det: float  # of R

    def to_arrays(self) -> Statistics:
        arrays: dict[str, Held[np.ndarray]] = {f"gram-{i}-{j}": tile for (i, j), tile in self.gram.tiles.items()}
        return arrays | {
            "edges": np.array(self.gram.edges),
            "reference": self.reference,
            "gradient": self.gradient,
            "sums": np.array([self.squares, self.log_det]),
        }

    @classmethod
    def from_arrays(cls, arrays: Statistics) -> "NormalEquations":
        places = {name: name.split("-")[1:] for name in arrays if name.startswith("gram-")}
        tiles = {(int(i), int(j)): arrays[name] for name, (i, j) in places.items()}
        edges, reference, gradient, sums = (
            np.array(fetch(arrays[name])) for name in ("edges", "reference", "gradient", "sums")
        )
        return cls(Symmetric(edges.tolist(), tiles), reference, gradient, *sums.tolist())


def pieces(sweep: Sweep, plan: Plan) -> list[tuple[slice, Sequence[Tile]]]:
    """Return each task's share of the rows and patch of the tiles."""
    return [(share, patch) for share in sweep.shares(plan.shares) for patch in plan.patches]


def reduce_observations(
    sweep: Held[Sweep], tasks: list[tuple[slice, Sequence[Tile]]], reference: Floats, plan: Plan, shelf: Shelf
) -> NormalEquations:
    """Return the statistics of all observations, summed in an order that no timing changes."""
    parts = shelf.map("reduce observations", _reduce, tasks, sweep, reference, plan.edges, plan.batch_entries, shelf)
    terms: dict[Tile, list[Held[Floats]]] = {}
    for part in parts:
        for place, tile in part.gram.tiles.items():
            terms.setdefault(place, []).append(tile)
    several = [place for place in terms if len(terms[place]) > 1]
    sums = shelf.map("sum tiles", _sum_tiles, [terms[place] for place in several], shelf)
    discard(tile for place in several for tile in terms[place])
    tiles = {place: terms[place][0] for place in sorted(terms)} | dict(zip(several, sums, strict=True))
    return NormalEquations(
        Symmetric(plan.edges, tiles),
        reference,
        sum((part.gradient for part in parts), np.zeros(len(reference))),
        sum(part.squares for part in parts),
        sum(part.log_det for part in parts),
    )


def _reduce(
    task: tuple[slice, Sequence[Tile]],
    sweep: Sweep,
    reference: Floats,
    edges: list[int],
    batch: int,
    shelf: Shelf,
) -> NormalEquations:
    share, patch = task
    gram, gradient, squares, log_det = Gram(edges, patch, batch), np.zeros(len(reference)), 0.0, 0.0
    for part in stream_whitened(sweep, share):
        gram.add(part.block, part.weights)
        if (0, 0) in patch:  # one patch of each share sums the vectors
            residuals = part.residuals(reference)
            part.block.add_transposed_times(gradient, part.weights * residuals)
            squares += float(residuals @ residuals)
            log_det += part.log_det
    tiles = {place: shelf.put(tile) for place, tile in gram.finish().items()}
    return NormalEquations(Symmetric(edges, tiles), np.zeros(0), gradient, squares, log_det)


def _sum_tiles(terms: list[Held[Floats]], shelf: Shelf) -> Held[Floats]:
    total = fetch(terms[0]) + fetch(terms[1])
    for term in terms[2:]:
        total += fetch(term)
    return shelf.put(total)
