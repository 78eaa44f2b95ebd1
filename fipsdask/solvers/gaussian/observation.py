"""The observation method. Factor S = HBHᵀ + R/γ = CCᵀ. Then Ŝ = B - BHᵀS⁻¹HB, and no matrix is n x n.

Flat elements are estimated by generalized least squares under S, which adds a term of low rank to Ŝ.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fipsdask.errors import NotPositiveError, SolveError
from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, column_dots, even_edges, fetch, unit_panel
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.composites import map_leaves
from fipsdask.linalg.quadratic import quadratic_forms
from fipsdask.linalg.roots import Root
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.linalg.structures import STRIP_WIDTH, CovarianceMatrix, Diagonal, Kernel
from fipsdask.linalg.tiles import Lower, solve_checked
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import stream
from fipsdask.solvers.gaussian.factorization import root_of
from fipsdask.solvers.gaussian.flat import check_determined
from fipsdask.solvers.gaussian.prior_in_observations import Signal, signal_covariance
from fipsdask.solvers.gaussian.protocol import (
    LAST_AMPLIFICATION,
    SAFE_AMPLIFICATION,
    Estimate,
    Solution,
    Solver,
    Statistics,
)
from fipsdask.store.arrays import digest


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
            block.add_transposed_times(out, by_observation[row_pass.order[rows]])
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


class ObservationSolver(Solver):
    @cached_property
    def prior(self) -> CovarianceMatrix:
        """B, with the columns of its large kernels computed once for all tasks."""

        def computed(part: CovarianceMatrix) -> CovarianceMatrix:
            if not isinstance(part, Kernel) or part.size <= STRIP_WIDTH or not part.uses_strips:
                return part
            strips = range(len(part.strip_columns))
            return part.with_strips(self.scratch.map("compute kernel", _kernel_strip, strips, part, self.scratch))

        return map_leaves(self.inputs.prior_cov.matrix, computed)

    @cached_property
    def signal(self) -> Signal:
        return signal_covariance(self, self.prior) if self.saved is None else Signal.from_arrays(self.saved)

    def statistics(self) -> Statistics:
        return self.signal.to_arrays()

    def solve(self, gamma: float) -> Solution:
        scratch, order = Scratch(self.scratch), self.signal.order
        total = _Total(self.signal, self.inputs.obs_cov.matrix, gamma)
        try:
            factor = self.factor(total, even_edges(len(order), self.plan.tile), gamma, scratch, digest(order))
        except NotPositiveError as error:
            raise self._too_exact(f"at {self.inputs.obs.space.quote([order[error.position]])}") from None
        flat = self.inputs.prior_cov.flat
        columns = (
            scratch.call("whiten flat elements", _flat_columns, factor, self.row_pass, order, flat)
            if len(flat)
            else None
        )
        if columns is not None:
            check_determined(columns, self.inputs)
        basis, triangle = np.linalg.qr(np.zeros((len(order), 0)) if columns is None else columns)
        unsolved = ObservationSolution(
            gamma, np.zeros(0), scratch, self.prior, self.row_pass, order, factor, flat, basis, triangle
        )
        shift, log_det, misfit, growth = scratch.call("solve", _solve, unsolved, self.inputs.prior.values, total)
        if self.has_fallback:  # Ŝ is a difference, which cancels as far as the signal outweighs the errors
            growth = max(growth, scratch.call("check signal", _signal_to_noise, total))
        if not growth <= (SAFE_AMPLIFICATION if self.has_fallback else LAST_AMPLIFICATION):
            raise self._too_exact("to within rounding")
        return replace(unsolved, shift=shift, log_det=log_det, misfit=misfit)

    def _too_exact(self, where: str) -> SolveError:
        return SolveError(
            f"HBHᵀ + R is singular {where}, so the observation method cannot solve this problem. Use "
            "method='state', or tighten the widest prior stds and loosen the smallest observation errors."
        )

    def sampler(self, solution: ObservationSolution) -> Callable[[RandomStreams], Floats]:
        return _ConditionedDraws(solution, self.prior_root, self.noise_root)

    @cached_property
    def noise_root(self) -> Root:
        return root_of(self.inputs.obs_cov.matrix, self.scratch)

    def spreads(self, solution: ObservationSolution, weights: Block) -> Floats:
        if weights.height <= solution.factor.size:
            return super().spreads(solution, weights)
        before = self.scratch.call("prior variances", quadratic_forms, self.prior, weights.csr(), self.plan.panel)
        explained = self.squares(_explained, solution.factor.size, solution, weights)
        return _with_digits(before, before - explained + self.squares(_added, len(solution.flat), solution, weights))

    def dofs(self, solution: ObservationSolution) -> Estimate:
        noise = self.inputs.obs_cov.matrix
        return Estimate(sum(self.by_panels("degrees of freedom", _dofs, noise.size, solution, noise), 0.0))

    def log_det(self, solution: ObservationSolution) -> Estimate:
        return Estimate(solution.log_det)

    def misfit(self, solution: ObservationSolution) -> float:
        return solution.misfit


@dataclass(frozen=True, eq=False)
class _Total:
    """HBHᵀ + R / gamma."""

    signal: Signal
    noise: CovarianceMatrix
    gamma: float

    def __call__(self, rows: slice, columns: slice) -> Floats | None:
        tile = self.signal.matrix.block(rows, columns)
        down, across = self.signal.order[rows], self.signal.order[columns]
        if not isinstance(self.noise, Diagonal):
            tile += self.noise.entries(down, across) / self.gamma
        elif rows == columns:
            np.einsum("ii->i", tile)[:] += self.noise.variances[down] / self.gamma
        return tile if rows == columns or tile.any() else None


def _kernel_strip(k: int, kernel: Kernel, scratch: Scratch) -> ValueOrRef[Floats]:
    return scratch.put(kernel.strip(k))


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
    diagonal = [np.diagonal(fetch(strip)).copy() for strip in total.signal.matrix.strips]
    return float((total.gamma * np.concatenate(diagonal) / total.noise.diagonal()[total.signal.order]).sum())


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
