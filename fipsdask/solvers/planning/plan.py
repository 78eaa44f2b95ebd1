"""A Plan: how a problem will be cut up, and what that is projected to cost."""

from dataclasses import dataclass

import numpy as np

from fipsdask.linalg.arrays import even_edges
from fipsdask.linalg.tiles import Tile, lower_triangle, tile_work
from fipsdask.model import notebook
from fipsdask.runtime.resources import Resources, in_bytes
from fipsdask.solvers.planning.sizes import Sizes

# The state method factors a prior whole where its own root has more than this many columns per element.
WIDEST_ROOT = 1.3


@dataclass(frozen=True)
class ProductPlan:
    """How a matrix-free H is used."""

    count: int  # of products with H or its adjoint: exact if H is formed, and otherwise a guess
    is_formed: bool = True
    directions: int = 0  # the most that iterating keeps
    instead: Plan | None = None  # that takes over from iterating where forming H proves cheaper

    def __str__(self) -> str:
        if self.is_formed:
            return f"{self.count:,}, to check the adjoint and form H"
        guess = f"perhaps {self.count:,}" + " for the mean and some totals" * bool(self.directions)
        if self.instead is None:
            return guess
        return f"{guess}; {min(self.instead.sizes.observations, self.instead.sizes.elements):,} form H, if that is less"


@dataclass(frozen=True)
class ModelRuns:
    """How often a nonlinear model is expected to run."""

    to_mode: int
    in_chains: int
    jacobians: int  # calls of the one that is given

    def __str__(self) -> str:
        draws = f", and {self.in_chains:,} for exact draws" if self.in_chains else " and its Laplace approximation"
        given = f"; {self.jacobians:,} of its jacobian" if self.jacobians else ""
        return f"perhaps {self.to_mode:,} for the mode{draws}{given}"


@dataclass(frozen=True)
class Plan:
    """How a problem will be solved, and what that is projected to cost. `plan` makes one, and it prints as a table.

    Attributes
    ----------
    method : str
        The method that solves the problem.
    disk_bytes : float
        The most scratch space that is in use at once.
    flops : float
        The count of floating-point operations.
    passes : int
        How many times H is read. For the iterative method it is a guess.
    seconds : float
        The projected time.
    panel : int
        The most aggregates or draws that one task handles.

    Examples
    --------
    >>> plan = fd.plan(fd.examples.towers(), workers=2, memory="2GB")
    >>> plan.method, plan.passes
    ('state', 1)
    """

    method: str
    sizes: Sizes
    resources: Resources
    tile: int  # the most rows of a tile of a factor
    panel: int  # the most columns of a panel: aggregates or draws that one task handles
    shares: int  # the runs of rows that a pass over H is dealt into
    task_bytes: float  # the memory of the largest task
    disk_bytes: float  # the most scratch space in use at once
    flops: float
    passes: int  # over H
    seconds: float
    panel_height: int  # the most rows of a panel
    is_iterated: bool = False  # so that its passes are a guess
    gram_tile: int = 1  # the most rows of a tile of HᵀR⁻¹H
    patch_count: int = 1  # the parts in which that is accumulated, each in a pass
    rounds: int = 0  # in which teams of tasks add their tiles up between workers. With none, each task writes its own.
    batch_entries: int = 0  # of sparse rows that are grouped at a time
    products: ProductPlan | None = None  # if H is matrix-free
    runs: ModelRuns | None = None  # if the model is nonlinear

    @property
    def peak_bytes(self) -> float:
        """The most memory that a worker uses.

        Examples
        --------
        >>> bool(plan.peak_bytes < 2e9)
        True
        """
        return self.resources.peak(self.task_bytes)

    @property
    def edges(self) -> list[int]:
        """The boundaries of the tiles of HᵀR⁻¹H."""
        return even_edges(self.sizes.elements, self.gram_tile)

    @property
    def patches(self) -> list[list[Tile]]:
        """The tiles of HᵀR⁻¹H that each pass over H accumulates, in runs of near-equal work."""
        tiles = lower_triangle(len(self.edges) - 1)
        work = np.cumsum([tile_work(tile) for tile in tiles])
        patch_of = (work - 1) * self.patch_count // work[-1]
        return [[tiles[k] for k in np.flatnonzero(patch_of == patch)] for patch in np.unique(patch_of)]

    @property
    def facts(self) -> dict[str, str]:
        """What a reader wants to know, in words."""
        sizes = self.sizes
        facts = {
            "method": self.method,
            "problem": f"{sizes.observations:,} observations, {sizes.elements:,} state elements, "
            f"{in_bytes(sizes.forward_bytes)} of H",
            "cluster": f"{self.resources} each",
            "tiles": f"up to {self.tile:,} on a side; panels of up to {self.panel:,} columns",
            "peak memory": f"{in_bytes(self.peak_bytes)} per worker",
            "scratch disk": in_bytes(self.disk_bytes),
            "work": f"{self.flops:.2g} floating-point operations",
            "passes over H": f"{self.passes:,}" if not self.is_iterated else f"one an iteration, perhaps {self.passes}",
            "time": f"about {duration(self.seconds)}",
        }
        if self.products is not None:
            facts["problem"] = f"{sizes.observations:,} observations, {sizes.elements:,} state elements, matrix-free H"
            facts["time"] += ", and that of the products"
            facts["products"] = str(self.products)
            del facts["passes over H"]
        if self.runs is not None:
            facts["problem"] = f"{sizes.observations:,} observations, {sizes.elements:,} state elements, nonlinear"
            facts["time"] = f"about {duration(self.seconds)}, and that of the model's runs"
            facts["model runs"] = str(self.runs)
            facts.pop("passes over H", None)
        return facts

    def _repr_html_(self) -> str:
        return notebook.table("Plan", self.facts.items())

    def __str__(self) -> str:
        return "\n".join(f"{name:<15}{value}" for name, value in self.facts.items())

    __repr__ = __str__


def duration(seconds: float) -> str:
    unit, size = next(((u, s) for u, s in (("days", 86400), ("h", 3600), ("min", 60)) if seconds >= 2 * s), ("s", 1))
    return f"{max(seconds / size, 1):,.0f} {unit}"
