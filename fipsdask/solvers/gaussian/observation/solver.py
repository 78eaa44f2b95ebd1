"""The observation method. Factor S = HBHᵀ + R/γ = CCᵀ. Then Ŝ = B - BHᵀS⁻¹HB, and no matrix is n x n.

Flat elements are estimated by generalized least squares under S, which adds a term of low rank to Ŝ.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fipsdask.errors import NotPositiveError, SolveError
from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, column_dots, even_edges, fetch, unit_panel
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.covariances.roots import Root
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal
from fipsdask.linalg.quadratic import quadratic_forms
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.linalg.tiles import Lower, solve_checked
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import stream
from fipsdask.solvers.gaussian.factorization import root_of
from fipsdask.solvers.gaussian.flat import check_determined
from fipsdask.solvers.gaussian.observation.modeled_covariance import ModeledCovariance, modeled_covariance
from fipsdask.solvers.gaussian.protocol import (
    LAST_AMPLIFICATION,
    SAFE_AMPLIFICATION,
    Estimate,
    Solution,
    Solved,
    Solver,
)
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.store.arrays import digest
from fipsdask.store.checkpoints import Arrays


@dataclass(frozen=True, eq=False)
class ObservationSolution(Solution):
    prior: CovarianceMatrix  # B
    row_pass: ValueOrRef[RowPass]
    order: Ints  # the observation in each row of S
    factor: Lower
    flat: Ints
    basis: Floats  # U, and
    triangle: Floats  # T, with UT = C⁻¹X for the flat columns X of H
    log_det: float = 0.0
    misfit: float = 0.0

    def observe(self, panel: Floats) -> Floats:
        """Return H @ panel, in the order of S."""
        row_pass, out = fetch(self.row_pass), np.empty((len(self.order), panel.shape[1]))
        panel = np.ascontiguousarray(panel)
        for rows, block in stream(row_pass):
            out[row_pass.order[rows]] = block.times(panel)
        return out[self.order]

    def spread_back(self, panel: Floats) -> Floats:
        """Return BHᵀ @ panel, for a panel in the order of S."""
        row_pass, by_observation = fetch(self.row_pass), _unsorted(panel, self.order)
        out = np.zeros((self.prior.size, panel.shape[1]))
        for rows, block in stream(row_pass):
            weights = by_observation[row_pass.order[rows]]
            if weights.any():  # the inverse of the factor is triangular, which leaves half of the blocks idle
                block.add_transposed_times(out, weights)
        return self.prior.times(out)

    def _halves(self, seen: Floats, on_flat: Floats | None) -> tuple[Floats, Floats]:
        """Return h = C⁻¹ seen and t = Uᵀh - T⁻ᵀ on_flat."""
        half = self.factor.solve(seen)
        along = self.basis.T @ half
        if on_flat is not None and len(self.flat):
            along -= np.linalg.solve(self.triangle.T, on_flat)
        return half, along

    def estimate(self, seen: Floats, on_flat: Floats | None = None) -> Floats:
        """Return the states that observations `seen` would give, where the prior mean is zero."""
        half, along = self._halves(seen, on_flat)
        out = self.spread_back(self.factor.solve(half - self.basis @ along, transposed=True, overwrite=True))
        out[self.flat] = np.linalg.solve(self.triangle, along)
        return out

    def kernel_times(self, panel: Floats) -> Floats:
        return self.estimate(self.observe(panel))

    def covariance_times(self, panel: Floats) -> Floats:
        out = self.prior.times(panel)
        before = column_dots(panel, out)
        out -= self.estimate(self.observe(out), panel[self.flat])
        _with_digits(before, column_dots(panel, out))
        return out

    def spread(self, panel: Floats) -> Floats:
        before = self.prior.times(panel)
        half, along = self._halves(self.observe(before), panel[self.flat])
        variances = column_dots(panel, before)
        return _with_digits(variances, variances - column_dots(half, half) + column_dots(along, along))


def _with_digits(before: Floats, after: Floats) -> Floats:
    """Return posterior variances, unless subtracting them from the prior's has cancelled their digits."""
    if ((before > 0) & (after * LAST_AMPLIFICATION < before)).any():
        raise SolveError(
            f"The observations reduce a variance more than {LAST_AMPLIFICATION:g} times, which the observation "
            "method cannot resolve. Use Flat() in place of a very wide prior, or method='state'."
        )
    return after


def _unsorted(panel: Floats, order: Ints) -> Floats:
    out = np.empty(panel.shape)
    out[order] = panel
    return out


@dataclass(frozen=True, eq=False)
class _ConditionedDraws:
    """A prior draw u, less what observing Hu + e would reveal of it, is a draw from N(0, Ŝ)."""

    solution: ObservationSolution
    prior_root: Root
    noise_root: Root

    def __call__(self, noise: RandomStreams) -> Floats:
        solution = self.solution
        draws = self.prior_root @ noise.normal("prior", self.prior_root.shape[1])
        errors = self.noise_root @ noise.normal("errors", self.noise_root.shape[1])
        seen = solution.observe(draws) + errors[solution.order] / np.sqrt(solution.gamma)
        draws -= solution.estimate(seen)
        return draws


@dataclass(frozen=True, eq=False)
class ObservationSolver(Solver):
    covariance: ModeledCovariance | None = None  # if it need not be computed from H

    @cached_property
    def modeled(self) -> ModeledCovariance:
        return self.covariance or modeled_covariance(self.data, self.prior.matrix)

    @cached_property
    def noise_root(self) -> Root:
        return root_of(self.data.inputs.obs_cov.matrix, self.data.scratch)

    def to_arrays(self) -> Arrays:
        return self.modeled.to_arrays()

    def restored(self, arrays: Arrays) -> Self:
        return replace(self, covariance=ModeledCovariance.from_arrays(arrays) if arrays else None)

    def with_errors(self, data: Pass) -> Self:
        return replace(self, data=data, covariance=self.modeled)

    def solve(self, gamma: float) -> ObservationSolved:
        inputs, scratch, order = self.data.inputs, Scratch(self.data.scratch), self.modeled.order
        total = _Total(self.modeled, inputs.obs_cov.matrix, gamma)
        try:
            factor = self.factor(total, even_edges(len(order), self.data.plan.tile), gamma, scratch, digest(order))
        except NotPositiveError as error:
            raise _too_exact(f"at {inputs.obs.space.quote([order[error.position]])}") from None
        row_pass, flat = self.data.row_pass, self.prior.covariance.flat
        columns: Floats = np.zeros((len(order), 0))
        if len(flat):
            columns = scratch.call("whiten flat elements", _flat_columns, factor, row_pass, order, flat)
            check_determined(columns, inputs)
        basis, triangle = np.linalg.qr(columns)
        unsolved = ObservationSolution(
            gamma, np.zeros(0), scratch, self.prior.matrix, row_pass, order, factor, flat, basis, triangle
        )
        shift, log_det, misfit, growth = scratch.call("solve", _solve, unsolved, inputs.prior.values, total)
        if self.has_fallback:  # Ŝ is a difference, which cancels as far as the signal outweighs the errors
            growth = max(growth, scratch.call("check signal", _signal_to_noise, total))
        if not growth <= (SAFE_AMPLIFICATION if self.has_fallback else LAST_AMPLIFICATION):
            raise _too_exact("to within rounding")
        return ObservationSolved(self, replace(unsolved, shift=shift, log_det=log_det, misfit=misfit))


def _too_exact(where: str) -> SolveError:
    return SolveError(
        f"HBHᵀ + R is singular {where}, so the observation method cannot solve this problem. Use "
        "method='state', or tighten the widest prior stds and loosen the smallest observation errors."
    )


@dataclass(frozen=True, eq=False)
class ObservationSolved(Solved):
    solver: ObservationSolver
    solution: ObservationSolution

    def sampler(self) -> Callable[[RandomStreams], Floats]:
        return _ConditionedDraws(self.solution, self.solver.prior.root, self.solver.noise_root)

    def spreads(self, weights: Block) -> Floats:
        solution, data = self.solution, self.data
        if weights.height <= solution.factor.size:
            return super().spreads(weights)
        before = data.scratch.call("prior variances", quadratic_forms, solution.prior, weights.csr(), data.plan.panel)
        explained = self._squares(_explained, solution.factor.size, weights)
        return _with_digits(before, before - explained + self._squares(_added, len(solution.flat), weights))

    def dofs(self) -> Estimate:
        noise = self.data.inputs.obs_cov.matrix
        return Estimate(sum(self.data.by_panels("degrees of freedom", _dofs, noise.size, self.solution, noise), 0.0))

    def log_det(self) -> Estimate:
        return Estimate(self.solution.log_det)

    def misfit(self) -> float:
        return self.solution.misfit


@dataclass(frozen=True, eq=False)
class _Total:
    """HBHᵀ + R / gamma."""

    modeled: ModeledCovariance
    noise: CovarianceMatrix
    gamma: float

    def __call__(self, rows: slice, columns: slice) -> Floats | None:
        tile = self.modeled.matrix.block(rows, columns)
        down, across = self.modeled.order[rows], self.modeled.order[columns]
        if not isinstance(self.noise, Diagonal):
            tile += self.noise.entries(down, across) / self.gamma
        elif rows == columns:
            np.einsum("ii->i", tile)[:] += self.noise.variances[down] / self.gamma
        return tile if rows == columns or tile.any() else None


def _solve(solution: ObservationSolution, prior: Floats, total: _Total) -> tuple[Floats, float, float, float]:
    innovation = fetch(solution.row_pass).values[solution.order] - solution.observe(prior[:, None])[:, 0]
    _, log_det, growth = solve_checked(solution.factor, innovation, total)
    half = solution.factor.solve(innovation[:, None])
    half -= solution.basis @ (solution.basis.T @ half)
    log_det += 2 * float(np.log(np.abs(np.diagonal(solution.triangle))).sum())
    return solution.estimate(innovation[:, None])[:, 0], log_det, float((half**2).sum()), growth


def _flat_columns(factor: Lower, row_pass: RowPass, order: Ints, flat: Ints) -> Floats:
    columns = np.empty((len(order), len(flat)))
    for rows, block in stream(row_pass):
        columns[row_pass.order[rows]] = block.pick(flat)
    return factor.solve(columns[order], overwrite=True)


def _signal_to_noise(total: _Total) -> float:
    diagonal = [np.diagonal(fetch(strip)).copy() for strip in total.modeled.matrix.strips]
    return float((total.gamma * np.concatenate(diagonal) / total.noise.diagonal()[total.modeled.order]).sum())


def _explained(solution: ObservationSolution, columns: slice) -> Floats:
    """Return some columns of BHᵀC⁻ᵀ, a root of what the observations take from B."""
    return solution.spread_back(solution.factor.solve(unit_panel(solution.factor.size, columns), transposed=True))


def _added(solution: ObservationSolution, columns: slice) -> Floats:
    """Return some columns of a root of what the flat elements add to Ŝ."""
    root = solution.spread_back(solution.factor.solve(solution.basis[:, columns], transposed=True))
    root[solution.flat] = np.linalg.solve(solution.triangle, unit_panel(len(solution.flat), columns))
    return root


def _dofs(columns: slice, solution: ObservationSolution, noise: CovarianceMatrix) -> float:
    projected = unit_panel(noise.size, columns) - solution.basis @ solution.basis[columns].T
    half = _unsorted(solution.factor.solve(projected, transposed=True), solution.order)
    return float((1 - column_dots(half, noise.times(half)) / solution.gamma).sum())
