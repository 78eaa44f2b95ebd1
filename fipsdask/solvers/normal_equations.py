"""The one pass of the state method: reduce the observations to statistics that add over blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fipsdask.linalg.arrays import Buffers, Floats, Held, Ints, fetch
from fipsdask.linalg.gram import Gram
from fipsdask.linalg.tiles import Symmetric, Tile
from fipsdask.model.sweep import Sweep
from fipsdask.runtime.shelf import Shelf, discard
from fipsdask.runtime.staging import stream_whitened
from fipsdask.solvers.plan import Plan
from fipsdask.solvers.protocol import Solver, Statistics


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


def reduce_observations(solver: Solver) -> NormalEquations:
    """Return the statistics of all observations."""
    return reduce_by_class(solver, None, 1)[0]


def reduce_by_class(solver: Solver, classes: Ints | None, count: int) -> list[NormalEquations]:
    """Return the statistics of each class of observations, summed in an order that no timing changes.

    Only the sum of their log determinants has a meaning.
    """
    reference, plan, shelf = solver.inputs.prior.values, solver.plan, solver.shelf
    setting = _Pass(reference, plan.edges, plan.batch_entries // count, classes, count, shelf)
    done = shelf.map("reduce observations", _reduce, pieces(solver.inputs.sweep, plan), solver.sweep, setting)
    nothing = NormalEquations(Symmetric(plan.edges, {}), reference, np.zeros(len(reference)), 0.0, 0.0)
    totals = [_sum([nothing, *(parts[k] for parts in done)], np.ones(len(done) + 1), shelf) for k in range(count)]
    kept = {id(tile) for total in totals for tile in total.gram.tiles.values()}
    discard(tile for parts in done for part in parts for tile in part.gram.tiles.values() if id(tile) not in kept)
    return totals


def weighted_sum(classes: list[NormalEquations], weights: Floats, counts: Ints, shelf: Shelf) -> NormalEquations:
    """Return the statistics for an R that is divided by a weight in each class of `counts` observations."""
    total = _sum(classes, weights, shelf)
    return replace(total, log_det=total.log_det - float(counts @ np.log(weights)))


def _sum(parts: list[NormalEquations], weights: Floats, shelf: Shelf) -> NormalEquations:
    terms: dict[Tile, list[tuple[float, Held[Floats]]]] = {}
    for weight, part in zip(weights.tolist(), parts, strict=True):
        for place, tile in part.gram.tiles.items():
            terms.setdefault(place, []).append((weight, tile))
    changed = [place for place, own in terms.items() if len(own) > 1 or own[0][0] != 1]
    sums = shelf.map("sum tiles", _sum_tiles, [terms[place] for place in changed], shelf)
    tiles = {place: terms[place][0][1] for place in sorted(terms)} | dict(zip(changed, sums, strict=True))
    return NormalEquations(
        Symmetric(parts[0].gram.edges, tiles),
        parts[0].reference,
        sum((weight * part.gradient for weight, part in zip(weights, parts, strict=True)), np.zeros(1)),
        float(weights @ [part.squares for part in parts]),
        sum(part.log_det for part in parts),
    )


@dataclass(frozen=True, eq=False)
class _Pass:
    reference: Floats
    edges: list[int]
    batch_entries: int
    classes: Ints | None
    count: int
    shelf: Shelf


def _reduce(task: tuple[slice, Sequence[Tile]], sweep: Sweep, setting: _Pass) -> list[NormalEquations]:
    (share, patch), buffer, reference = task, Buffers(), setting.reference
    grams = [Gram(setting.edges, patch, setting.batch_entries, buffer) for _ in range(setting.count)]
    gradients, sums = np.zeros((setting.count, len(reference))), np.zeros((setting.count, 2))
    for whole in stream_whitened(sweep, share):
        for k, part in whole.by_class(setting.classes):
            grams[k].add(part.block, part.weights)
            if (0, 0) in patch:  # one patch of each share sums the vectors
                residuals = part.residuals(reference)
                part.block.add_transposed_times(gradients[k], part.weights * residuals)
                sums[k] += residuals @ residuals, part.log_det
    shelved = [{place: setting.shelf.put(tile) for place, tile in gram.finish().items()} for gram in grams]
    return [
        NormalEquations(Symmetric(setting.edges, tiles), np.zeros(0), gradient, *own.tolist())
        for tiles, gradient, own in zip(shelved, gradients, sums, strict=True)
    ]


def _sum_tiles(terms: list[tuple[float, Held[Floats]]], shelf: Shelf) -> Held[Floats]:
    total = terms[0][0] * fetch(terms[0][1])
    for weight, term in terms[1:]:
        total += fetch(term) if weight == 1 else weight * fetch(term)
    return shelf.put(total)
