"""The state method. With B = LLᵀ and G = HᵀR⁻¹H, factor P = I + γLᵀGL = CCᵀ. Then Ŝ = LP⁻¹Lᵀ.

B is never inverted, so zero stds and singular kernels need no care.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fipsdask.errors import NotPositiveError, SolveError
from fipsdask.linalg.arrays import Floats, Held, column_dots, even_edges, fetch, refined, spans, unit_panel
from fipsdask.linalg.roots import Root
from fipsdask.linalg.sampling import Noise
from fipsdask.linalg.structures import Diagonal
from fipsdask.linalg.tiles import Lower, Strips, Symmetric, TileSource, solve_checked
from fipsdask.runtime.resources import in_bytes
from fipsdask.runtime.shelf import Shelf
from fipsdask.solvers import square_root
from fipsdask.solvers.factorization import cholesky, root_of
from fipsdask.solvers.normal_equations import NormalEquations, pieces, reduce_observations
from fipsdask.solvers.plan import WIDEST_ROOT
from fipsdask.solvers.protocol import LAST_AMPLIFICATION, SAFE_AMPLIFICATION, Estimate, Solution, Solver, Statistics

# The misfit is a difference of statistics. Below this share of them it is summed from residuals instead.
CANCELLATION = 1e-6


@dataclass(frozen=True, eq=False)
class StateSolution(Solution):
    root: Root  # L
    factor: Lower  # C
    gram: Symmetric
    log_det: float  # of P
    prior_misfit: float
    misfit: float | None  # None where it has cancelled
    triangle: Held[Floats] | None = None  # T with TᵀT = G, in the square-root form

    def spread(self, panel: Floats) -> Floats:
        half = self.factor.solve(self.root.T @ panel, overwrite=True)
        return column_dots(half, half)

    def covariance_times(self, panel: Floats) -> Floats:
        return self.root @ self.factor.solve_both(self.root.T @ panel)

    def kernel_times(self, panel: Floats) -> Floats:
        if self.triangle is None:
            return self.covariance_times(self.gamma * self.gram.times(panel))
        triangle = fetch(self.triangle)[:, :-1]
        orthogonal = self.factor.solve(self.root.T @ triangle.T)
        return self.root @ self.factor.solve(self.gamma * orthogonal @ (triangle @ panel), transposed=True)

    def deviates(self, noise: Noise) -> Floats:
        normals = noise.normal("posterior", self.factor.size)
        return self.root @ self.factor.solve(normals, transposed=True, overwrite=True)


class StateSolver(Solver):
    @cached_property
    def equations(self) -> NormalEquations:
        if self.saved is not None:
            return NormalEquations.from_arrays(self.saved)
        tasks = pieces(self.inputs.sweep, self.plan)
        return reduce_observations(self.sweep, tasks, self.inputs.prior.values, self.plan, self.shelf)

    @cached_property
    def triangle(self) -> Held[Floats]:
        if self.saved is not None and "triangle" in self.saved:
            return self.saved["triangle"]
        parts = self.by_shares("reduce by QR", square_root.reduce_rows, self.inputs.prior.values, self.shelf)
        return self.shelf.call("merge triangles", square_root.merge, parts, self.shelf)

    def statistics(self) -> Statistics:
        triangle = vars(self).get("triangle", (self.saved or {}).get("triangle"))
        return {**self.equations.to_arrays(), **({} if triangle is None else {"triangle": triangle})}

    @cached_property
    def prior_root(self) -> Root:
        return root_of(self.inputs.prior_cov.matrix, self.shelf, WIDEST_ROOT * len(self.inputs.prior))

    @cached_property
    def whitened_gram(self) -> tuple[TileSource, list[int]]:
        """LᵀGL, and the edges of its tiles."""
        gram, root, prior = self.equations.gram, self.prior_root, self.inputs.prior_cov.matrix
        if isinstance(prior, Diagonal):
            return _ScaledTiles(gram, np.sqrt(prior.variances)), refined(gram.edges, self.plan.tile)
        columns = spans(refined(gram.edges, self.plan.panel))
        edges = even_edges(root.shape[1], min(self.plan.panel, self.plan.tile))
        with Shelf(self.shelf) as passing:
            halves = self.shelf.map("whiten columns", _whiten_columns, columns, gram, root, passing)
            strips = self.shelf.map("whiten rows", _whiten_rows, spans(edges), halves, root, self.shelf)
        return Strips(edges, strips).block, even_edges(root.shape[1], self.plan.tile)

    def solve(self, gamma: float) -> Solution:
        (source, edges), equations, shelf = self.whitened_gram, self.equations, Shelf(self.shelf)
        precision, gradient = _Precision(source, gamma), self.prior_root.T @ (gamma * equations.gradient)
        try:
            factor = cholesky(precision, edges, shelf)
            step, log_det, growth = shelf.call("solve", solve_checked, factor, gradient, precision)
        except NotPositiveError:
            growth = np.inf
        needed = square_root.task_bytes(len(self.inputs.prior), edges[-1])
        if growth <= (SAFE_AMPLIFICATION if needed <= self.plan.resources.task_bytes else LAST_AMPLIFICATION):
            squares, triangle = gamma * equations.squares, None
            misfit: float | None = squares - float(gradient @ step)
            if squares - gradient @ step < CANCELLATION * squares:
                misfit = None
        elif needed <= self.plan.resources.task_bytes:
            triangle = self.triangle
            factor, step, log_det, misfit = shelf.call(
                "solve by QR", square_root.solve, triangle, self.prior_root, gamma, shelf
            )
        else:
            raise SolveError(
                "The normal equations are too ill-conditioned to leave five digits, and the square-root form "
                f"needs {in_bytes(needed)} for one task. Give the workers more memory, or tighten the widest "
                "prior stds and loosen the smallest observation errors."
            )
        shift, root = self.prior_root @ step, self.prior_root
        return StateSolution(
            gamma, shift, shelf, root, factor, equations.gram, log_det, float(step @ step), misfit, triangle
        )

    def sampler(self, solution: StateSolution) -> Callable[[Noise], Floats]:
        return solution.deviates

    def dofs(self, solution: StateSolution) -> Estimate:
        return Estimate(sum(self.by_panels("degrees of freedom", _dofs, solution.factor.size, solution.factor), 0.0))

    def log_det(self, solution: StateSolution) -> Estimate:
        return Estimate(self.equations.log_det - self.inputs.shape[0] * np.log(solution.gamma) + solution.log_det)

    def misfit(self, solution: StateSolution) -> float:
        if solution.misfit is not None:
            return solution.misfit
        return solution.gamma * self.data_misfit(self.inputs.prior.values + solution.shift) + solution.prior_misfit


@dataclass(frozen=True, eq=False)
class _ScaledTiles:
    gram: Symmetric
    std: Floats

    def __call__(self, rows: slice, columns: slice) -> Floats | None:
        if (tile := self.gram.block(rows, columns)) is None:
            return None
        tile = tile * self.std[rows, None]
        tile *= self.std[columns]
        return tile


@dataclass(frozen=True, eq=False)
class _Precision:
    """I + gamma * source."""

    source: TileSource
    gamma: float

    def __call__(self, rows: slice, columns: slice) -> Floats | None:
        tile = self.source(rows, columns)
        if tile is None:
            return np.eye(rows.stop - rows.start) if rows == columns else None
        if self.gamma != 1:
            tile *= self.gamma
        if rows == columns:
            np.einsum("ii->i", tile)[:] += 1.0
        return tile


def _whiten_columns(columns: slice, gram: Symmetric, root: Root, shelf: Shelf) -> Held[Floats]:
    return shelf.put(np.ascontiguousarray(root.T @ gram.columns(columns)))


def _whiten_rows(rows: slice, halves: list[Held[Floats]], root: Root, shelf: Shelf) -> Held[Floats]:
    panel, start = np.empty((root.shape[0], rows.stop - rows.start)), 0
    for half in map(fetch, halves):
        panel[start : start + half.shape[1]] = half[rows].T
        start += half.shape[1]
    return shelf.put(np.ascontiguousarray((root.T @ panel)[rows.start :]))


def _dofs(columns: slice, factor: Lower) -> float:
    half = factor.solve(unit_panel(factor.size, columns), overwrite=True)
    return float((1 - column_dots(half, half)).sum())
