"""The state method. With B = LLᵀ and G = HᵀR⁻¹H, factor P = D + γLᵀGL = CCᵀ. Then Ŝ = LP⁻¹Lᵀ.

D is the identity, but for a zero at each flat element. B is never inverted, so zero stds and singular kernels need
no care.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from fipsdask.errors import NotPositiveError, SolveError
from fipsdask.linalg.arrays import Floats, ValueOrRef, column_dots, even_edges, fetch, refined, spans, unit_panel
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.roots import Root, times_in_place
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.linalg.structures import Diagonal
from fipsdask.linalg.tiles import Lower, Strips, Symmetric, TileSource, solve_checked
from fipsdask.runtime.resources import in_bytes
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian import square_root
from fipsdask.solvers.gaussian.factorization import root_of
from fipsdask.solvers.gaussian.flat import determined_triangle, diagonal_root, with_flat
from fipsdask.solvers.gaussian.protocol import (
    LAST_AMPLIFICATION,
    SAFE_AMPLIFICATION,
    Estimate,
    Solution,
    Solver,
    Statistics,
)
from fipsdask.solvers.planning.plan import WIDEST_ROOT
from fipsdask.solvers.statistics.normal_equations import NormalEquations
from fipsdask.solvers.statistics.reduction import reduce_observations

# The misfit is a difference of statistics. Below this share of them it is summed from residuals instead.
CANCELLATION = 1e-6
CORRECTIONS = 3


@dataclass(frozen=True, eq=False)
class StateSolution(Solution):
    root: Root  # L
    proper: Floats  # D
    factor: Lower  # C
    gram: Symmetric
    triangle: ValueOrRef[Floats] | None = None  # T with TᵀT = G, in the square-root form
    prior_misfit: float = 0.0
    misfit: float | None = None  # None where it has cancelled

    def spread(self, panel: Floats) -> Floats:
        half = self.factor.solve(self.root.T @ panel, overwrite=True)
        return column_dots(half, half)

    def covariance_times(self, panel: Floats) -> Floats:
        return self.root @ self.factor.solve_both(self.root.T @ panel)

    def kernel_times(self, panel: Floats) -> Floats:
        if self.triangle is None:
            return self.covariance_times(self.gamma * self.gram.times(panel))
        triangle = fetch(self.triangle).reshape(-1, len(self.shift) + 1)[:, :-1]
        # A @ panel is the estimate from the data T @ panel. Each correction regains what P⁻¹ loses of its digits.
        step = np.zeros((self.factor.size, panel.shape[1]))
        for _ in range(1 + CORRECTIONS):
            pull = self.root.T @ (self.gamma * triangle.T @ (triangle @ (panel - self.root @ step)))
            step += self.factor.solve_both(pull - self.proper[:, None] * step)
        return self.root @ step

    def deviates(self, noise: RandomStreams) -> Floats:
        normals = noise.normal("posterior", self.factor.size)
        return times_in_place(self.root, self.factor.solve(normals, transposed=True, overwrite=True))

    def root_columns(self, columns: slice) -> Floats:
        """Return some columns of LC⁻ᵀ, a root of Ŝ."""
        return self.root @ self.factor.solve(unit_panel(self.factor.size, columns), transposed=True, overwrite=True)

    def dofs(self, columns: slice) -> float:
        """Return some columns' part of tr A = tr(I - DP⁻¹)."""
        half = self.factor.solve(unit_panel(self.factor.size, columns), overwrite=True)
        return float((1 - self.proper[columns] * column_dots(half, half)).sum())


class StateSolver(Solver):
    @cached_property
    def equations(self) -> NormalEquations:
        if self.saved is not None:
            return NormalEquations.from_arrays(self.saved)
        return reduce_observations(self)

    @cached_property
    def triangle(self) -> ValueOrRef[Floats]:
        if self.saved is not None and "triangle" in self.saved:
            return self.saved["triangle"]
        return square_root.reduce_by_class(self, None, 1)[0]

    def statistics(self) -> Statistics:
        triangle = vars(self).get("triangle", (self.saved or {}).get("triangle"))
        return {**self.equations.to_arrays(), **({} if triangle is None else {"triangle": triangle})}

    @cached_property
    def root(self) -> tuple[Root, Floats]:
        """L and D."""
        prior = self.inputs.prior_cov
        if isinstance(prior.matrix, Diagonal):
            std, proper = diagonal_root(prior.matrix.variances, prior.flat)
            return sparse.diags_array(std, format="csr"), proper
        return with_flat(root_of(prior.matrix, self.scratch, WIDEST_ROOT * prior.space.size), prior.flat)

    @cached_property
    def whitened_gram(self) -> tuple[TileSource, list[int]]:
        """LᵀGL, and the edges of its tiles."""
        gram, root, prior = self.equations.gram, self.root[0], self.inputs.prior_cov.matrix
        if isinstance(prior, Diagonal):
            return _ScaledTiles(gram, root.diagonal()), refined(gram.edges, self.plan.tile)
        columns = spans(refined(gram.edges, self.plan.panel))
        edges = even_edges(root.shape[1], min(self.plan.panel, self.plan.tile))
        with Scratch(self.scratch) as passing:
            halves = self.scratch.map("whiten columns", _whiten_columns, columns, gram, root, passing)
            strips = self.scratch.map("whiten rows", _whiten_rows, spans(edges), halves, root, self.scratch)
        return Strips(edges, strips).block, even_edges(root.shape[1], self.plan.tile)

    def solve(self, gamma: float) -> Solution:
        (source, edges), equations, scratch = self.whitened_gram, self.equations, Scratch(self.scratch)
        root, proper = self.root
        precision, gradient = _Precision(source, gamma, proper), root.T @ (gamma * equations.gradient)
        try:
            factor = self.factor(precision, edges, gamma, scratch)
            step, _, growth = scratch.call("solve", solve_checked, factor, gradient, precision)
        except NotPositiveError:
            growth = np.inf
        needed = square_root.task_bytes(*root.shape)
        if not growth <= SAFE_AMPLIFICATION and not proper.all():
            determined_triangle(self)
        if growth <= (SAFE_AMPLIFICATION if needed <= self.plan.resources.task_bytes else LAST_AMPLIFICATION):
            squares, triangle = gamma * equations.squares, None
            misfit: float | None = squares - float(gradient @ step)
            if squares - gradient @ step < CANCELLATION * squares:
                misfit = None
        elif needed <= self.plan.resources.task_bytes:
            triangle = self.triangle
            factor, step, misfit = scratch.call(
                "solve by QR", square_root.solve, triangle, root, proper, gamma, scratch
            )
        else:
            raise SolveError(
                "The normal equations are too ill-conditioned to leave five digits, and the square-root form "
                f"needs {in_bytes(needed)} for one task. Give the workers more memory, or tighten the widest "
                "prior stds and loosen the smallest observation errors."
            )
        prior_misfit = float(proper @ step**2)
        return StateSolution(
            gamma, root @ step, scratch, root, proper, factor, equations.gram, triangle, prior_misfit, misfit
        )

    def sampler(self, solution: StateSolution) -> Callable[[RandomStreams], Floats]:
        return solution.deviates

    def spreads(self, solution: StateSolution, weights: Block) -> Floats:
        if weights.height <= solution.factor.size:
            return super().spreads(solution, weights)
        return self.squares(StateSolution.root_columns, solution.factor.size, solution, weights)

    def dofs(self, solution: StateSolution) -> Estimate:
        return Estimate(sum(self.by_panels("degrees of freedom", _dofs, solution.factor.size, solution), 0.0))

    def log_det(self, solution: StateSolution) -> Estimate:
        noise = self.noise_log_det(self.equations.log_det, solution.gamma)
        return Estimate(noise + self.scratch.call("log determinant", Lower.log_det, solution.factor))

    def misfit(self, solution: StateSolution) -> float:
        return self.summed_misfit(solution) if solution.misfit is None else solution.misfit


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
    """D + gamma * source."""

    source: TileSource
    gamma: float
    proper: Floats

    def __call__(self, rows: slice, columns: slice) -> Floats | None:
        tile = self.source(rows, columns)
        if tile is None:
            return np.diag(self.proper[rows]) if rows == columns else None
        if self.gamma != 1:
            tile *= self.gamma
        if rows == columns:
            np.einsum("ii->i", tile)[:] += self.proper[rows]
        return tile


def _whiten_columns(columns: slice, gram: Symmetric, root: Root, scratch: Scratch) -> ValueOrRef[Floats]:
    return scratch.put(np.ascontiguousarray(root.T @ gram.columns(columns)))


def _whiten_rows(rows: slice, halves: list[ValueOrRef[Floats]], root: Root, scratch: Scratch) -> ValueOrRef[Floats]:
    panel, start = np.empty((root.shape[0], rows.stop - rows.start)), 0
    for half in map(fetch, halves):
        panel[start : start + half.shape[1]] = half[rows].T
        start += half.shape[1]
    return scratch.put(np.ascontiguousarray((root.T @ panel)[rows.start :]))


def _dofs(columns: slice, solution: StateSolution) -> float:
    return solution.dofs(columns)
