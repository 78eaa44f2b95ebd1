"""The state method on a cluster: by the normal equations, or in square-root form where those lose their digits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fipsdask.errors import NotPositiveError, SolveError
from fipsdask.linalg.arrays import Floats, ValueOrRef, even_edges, fetch, refined, spans
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.covariances.roots import Root
from fipsdask.linalg.covariances.structures import Diagonal
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.linalg.tiles import Lower, Strips, Symmetric, TileSource, solve_checked
from fipsdask.runtime.resources import in_bytes
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.flat import determined_triangle
from fipsdask.solvers.gaussian.protocol import (
    LAST_AMPLIFICATION,
    SAFE_AMPLIFICATION,
    Estimate,
    Solved,
    Solver,
)
from fipsdask.solvers.gaussian.state.solution import StateSolution, factor_by_qr
from fipsdask.solvers.statistics.reduction import reduce_observations
from fipsdask.solvers.statistics.sample import RowSample
from fipsdask.solvers.statistics.triangles import Triangles, task_bytes
from fipsdask.solvers.statistics.values import Statistics
from fipsdask.store.checkpoints import Arrays

# The misfit is a difference of statistics. Below this share of them it is summed from residuals instead.
CANCELLATION = 1e-6


@dataclass(frozen=True, eq=False)
class StateSolver(Solver):
    """Whatever it is not given, it reduces from H. Both must be of one class, and about the prior mean."""

    statistics: Statistics | None = None
    triangles: Triangles | None = None

    @cached_property
    def reduced(self) -> Statistics:
        return self.statistics or reduce_observations(self.data)

    @cached_property
    def _triangles(self) -> Triangles:
        return self.triangles or Triangles.of(self.data)

    @property
    def sample(self) -> RowSample:
        return self.reduced.sample or self.data.sample

    def to_arrays(self) -> Arrays:
        triangles = vars(self).get("_triangles", self.triangles)  # only if some gamma has needed them
        return {**self.reduced.to_arrays(), **({"triangle": triangles.stack} if triangles else {})}

    def restored(self, arrays: Arrays) -> Self:
        statistics = Statistics.from_arrays(arrays)
        triangles = Triangles(arrays["triangle"], statistics.log_det) if statistics and "triangle" in arrays else None
        return replace(self, statistics=statistics, triangles=triangles)

    @cached_property
    def _whitened_gram(self) -> tuple[TileSource, list[int]]:
        """LᵀGL, and the edges of its tiles."""
        (gram,), root, plan, scratch = self.reduced.grams, self.prior.narrow_root[0], self.data.plan, self.data.scratch
        if isinstance(self.prior.covariance.matrix, Diagonal):
            return _ScaledTiles(gram, root.diagonal()), refined(gram.edges, plan.tile)
        columns = spans(refined(gram.edges, plan.panel))
        edges = even_edges(root.shape[1], min(plan.panel, plan.tile))
        with Scratch(scratch) as passing:
            halves = scratch.map("whiten columns", _whiten_columns, columns, gram, root, passing)
            strips = scratch.map("whiten rows", _whiten_rows, spans(edges), halves, root, scratch)
        return Strips(edges, strips).block, even_edges(root.shape[1], plan.tile)

    def solve(self, gamma: float) -> Solved:
        (source, edges), reduced, scratch = self._whitened_gram, self.reduced, Scratch(self.data.scratch)
        root, proper = self.prior.narrow_root
        precision, gradient = _Precision(source, gamma, proper), root.T @ (gamma * reduced.gradients[0])
        try:
            factor = self.factor(precision, edges, gamma, scratch)
            step, _, growth = scratch.call("solve", solve_checked, factor, gradient, precision)
        except NotPositiveError:
            growth = np.inf
        needed = task_bytes(*root.shape)
        has_room = needed <= self.data.plan.resources.task_bytes
        if not growth <= SAFE_AMPLIFICATION and not proper.all():
            determined_triangle(self.data)
        if growth <= (SAFE_AMPLIFICATION if has_room else LAST_AMPLIFICATION):
            squares = gamma * float(reduced.squares[0])
            misfit = squares - float(gradient @ step)
            solution = StateSolution(gamma, root @ step, scratch, root, proper, factor, reduced.grams[0], misfit)
            return StateSolved(self, solution, float(proper @ step**2) if misfit < CANCELLATION * squares else None)
        if not has_room:
            raise SolveError(
                "The normal equations are too ill-conditioned to leave five digits, and the square-root form "
                f"needs {in_bytes(needed)} for one task. Give the workers more memory, or tighten the widest "
                "prior stds and loosen the smallest observation errors."
            )
        stack = self._triangles.stack
        factor, step, misfit = scratch.call("solve by QR", _solve_by_qr, stack, root, proper, gamma, scratch)
        return StateSolved(self, StateSolution(gamma, root @ step, scratch, root, proper, factor, stack, misfit))


@dataclass(frozen=True, eq=False)
class StateSolved(Solved):
    solver: StateSolver
    solution: StateSolution
    prior_misfit: float | None = None  # given where the solution's own misfit has cancelled

    def sampler(self) -> Callable[[RandomStreams], Floats]:
        return self.solution.deviates

    def spreads(self, weights: Block) -> Floats:
        if weights.height <= self.solution.factor.size:
            return super().spreads(weights)
        return self._squares(StateSolution.root_columns, self.solution.factor.size, weights)

    def dofs(self) -> Estimate:
        parts = self.data.by_panels("degrees of freedom", _dofs, self.solution.factor.size, self.solution)
        return Estimate(sum(parts, 0.0))

    def log_det(self) -> Estimate:
        noise = self._noise_log_det(self.solver.reduced.log_det)
        return Estimate(noise + self.data.scratch.call("log determinant", Lower.log_det, self.solution.factor))

    def misfit(self) -> float:
        return self.solution.misfit if self.prior_misfit is None else self._data_misfit() + self.prior_misfit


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


def _solve_by_qr(
    stack: Floats, root: Root, proper: Floats, gamma: float, scratch: Scratch
) -> tuple[Lower, Floats, float]:
    """Return what `factor_by_qr` does for the one triangle in a stack, with C in the scratch folder."""
    lower, step, misfit = factor_by_qr(np.sqrt(gamma) * stack[0], root, proper)
    return Lower(lower.edges, {(0, 0): scratch.put(fetch(lower.tiles[0, 0]))}), step, misfit
