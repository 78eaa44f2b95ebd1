"""The iterative method: the state method's P = D + γLᵀHᵀR⁻¹HL, applied by streaming H and never formed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from fipsdask.linalg import krylov
from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, as_run, column_dots, cut, fetch, unit_panel
from fipsdask.linalg.blocks import Block, stack_rows
from fipsdask.linalg.convergence import Convergence
from fipsdask.linalg.covariances.roots import Root, unit_diagonal
from fipsdask.linalg.covariances.structures import Diagonal
from fipsdask.linalg.locality import middle_columns
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.operators.matrices import MatrixSize
from fipsdask.model.row_pass import Checked, RowPass
from fipsdask.runtime import tally
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import stream, stream_whitened
from fipsdask.solvers.gaussian.flat import determined_triangle
from fipsdask.solvers.gaussian.iterative.checkpoints import Bookmark
from fipsdask.solvers.gaussian.prior import with_flat
from fipsdask.solvers.gaussian.protocol import (
    LAST_AMPLIFICATION,
    Estimate,
    Solution,
    Solved,
    Solver,
)
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.store.arrays import digest
from fipsdask.store.checkpoints import Arrays
from fipsdask.store.manifest import checksum
from fipsdask.store.unfinished import Steps

EXACT_SIZE = 256  # up to here solving for every column costs no more than an estimate
VARIANCE_DRAWS = 128
TRACE_PROBES = 32
PROBE_SEED = 0x5EED_F1D5
# A flat element has no prior to keep P above the identity, which the error bound needs. Its whitened column is
# made this long instead, so that P stays there even if the other elements explain most of it.
FLAT_SCALE = 30.0
SHARED_ENTRIES = 5e7  # from here one product with H is worth sharing between workers
CORRECTIONS, CORRECTION_TOLERANCE = 6, 1e-5


@dataclass(frozen=True, eq=False)
class IterativeSolution(Solution):
    root: Root  # L
    proper: Floats  # D
    row_pass: ValueOrRef[RowPass]  # with independent errors
    curvature: Floats  # an estimate of diag LᵀHᵀR⁻¹HL
    stop: Convergence
    steps: Steps | None = None  # in which long solves keep their place

    def gram_times(self, panel: Floats) -> Floats:
        return self.gamma * _gram_times(None, fetch(self.row_pass), panel)

    def precision_times(self, panel: Floats, gram_times: krylov.Apply | None = None) -> Floats:
        out = self.root.T @ (gram_times or self.gram_times)(self.root @ panel)
        out += self.proper[:, None] * panel
        return np.ascontiguousarray(out)

    @property
    def diagonal(self) -> Floats:
        return self.proper + self.gamma * self.curvature

    def solve(self, panel: Floats) -> Floats:
        """Return P⁻¹ @ panel."""
        keeper = self.bookmark(panel)
        return krylov.conjugate_gradients(self.precision_times, panel, self.diagonal, self.stop, keeper=keeper)

    def bookmark(self, right: Floats, name: str | None = None) -> Bookmark | None:
        """Return that of a system, which is known by its right-hand side unless it has a name."""
        if self.steps is None:
            return None
        return Bookmark(self.steps, checksum([self.gamma, name or digest(np.ascontiguousarray(right))]))

    def covariance_times(self, panel: Floats) -> Floats:
        return self.root @ self.solve(self.root.T @ panel)

    def kernel_times(self, panel: Floats) -> Floats:
        return self.covariance_times(self.gram_times(panel))

    def prior_noise(self, noise: RandomStreams) -> Floats:
        return self.proper[:, None] * noise.normal("prior", len(self.proper))

    def deviates(self, noise: RandomStreams) -> Floats:
        """Solve the problem with its prior and its observations perturbed by their own errors."""
        right = self.root.T @ _pulled_back(fetch(self.row_pass), noise)
        return self.root @ self.solve(np.sqrt(self.gamma) * right + self.prior_noise(noise))


@dataclass(frozen=True, eq=False)
class IterativeSolver(Solver):
    def to_arrays(self) -> Arrays:
        return {"convergence": np.array([self.convergence.tolerance, self.convergence.max_iterations])}

    def restored(self, arrays: Arrays) -> Self:
        tolerance, iterations = fetch(arrays["convergence"]).tolist()
        return replace(self, convergence=Convergence(tolerance, int(iterations)))

    @cached_property
    def whitened(self) -> tuple[Pass, float]:
        """A pass that is cheap to repeat, and log det R. Blocks not stored in that form are copied to scratch."""
        given = self.data.inputs.row_pass
        if not given.count or self.data.plan.sizes.is_ready_to_iterate:
            return self.data, float(np.log(given.noise.diagonal()).sum())
        shares = self.data.by_shares("whiten observations", _whiten, self.data.scratch)
        blocks, rows, weights, values, log_dets = zip(*(block for share in shares for block in share), strict=True)
        order, weight = np.concatenate(rows), np.concatenate(weights)
        back = np.argsort(order)
        matrix = _OnScratch(blocks, given.edges, given.matrix.shape[1], given.matrix.weight)
        row_pass = RowPass(
            matrix, order, given.edges, (np.concatenate(values) / weight)[back], Diagonal(weight[back] ** -2), None
        )
        return replace(self.data, ready=self.data.scratch.share(row_pass)), sum(log_dets)

    def _summed(self, stage: str, function: Callable[..., Floats], column: Floats) -> Floats:
        """Return the sum of function(share, row_pass, column) over one pass."""
        return sum(self.whitened[0].by_shares(stage, function, column), np.zeros((len(column), 1)))

    @cached_property
    def root(self) -> tuple[Root, Floats, float]:
        """L, D, and the log determinant that whitening the flat elements adds to P's."""
        flat = self.data.inputs.prior_cov.flat
        if not len(flat):
            return *with_flat(self.prior.root, flat), 0.0
        whitening = FLAT_SCALE * np.linalg.inv(determined_triangle(self.data))
        return *with_flat(self.prior.root, flat, whitening), 2 * float(np.linalg.slogdet(whitening)[1])

    @cached_property
    def curvature(self) -> Floats:
        data, width = self.whitened[0], min(self.data.plan.panel, TRACE_PROBES // 2)
        squares = data.scratch.map(
            "precondition", _curvature, _probes(TRACE_PROBES, width), data.row_pass, self.root[0]
        )
        return np.sum(squares, axis=0) / TRACE_PROBES

    def solve(self, gamma: float) -> IterativeSolved:
        (root, proper, _), row_pass = self.root, self.whitened[0].row_pass
        scratch, stop = Scratch(self.data.scratch), self.convergence
        steps = self.data.steps_of("iterations", stop.tolerance)
        solution = IterativeSolution(gamma, np.zeros(0), scratch, root, proper, row_pass, self.curvature, stop, steps)
        # This system has a name, since another cluster rounds its right-hand side differently.
        first = self._iterate(solution, self._pull(solution, np.zeros((len(proper), 1))), "mean")
        step = self._refined(solution, first)
        return IterativeSolved(self, replace(solution, shift=(root @ step)[:, 0]), float(proper @ step[:, 0] ** 2))

    def _pull(self, solution: IterativeSolution, step: Floats) -> Floats:
        """Return the residual of the system for the mean, summed from the observations' own residuals."""
        state = self.data.inputs.prior.values + (solution.root @ step)[:, 0]
        gradient = solution.gamma * self._summed("gradient", _gradient, state)
        return solution.root.T @ gradient - solution.proper[:, None] * step

    def _iterate(self, solution: IterativeSolution, right: Floats, name: str | None = None) -> Floats:
        """Return P⁻¹ right for one column, with every worker's help if H is large."""
        if self.data.plan.sizes.entries < SHARED_ENTRIES:
            return self.data.scratch.call("iterate", _solve_aloud, solution, right, name)

        def gram_times(panel: Floats) -> Floats:
            return solution.gamma * self._summed("iterate", _gram_times, panel)

        return _solve_aloud(solution, right, name, gram_times)

    def _refined(self, solution: IterativeSolution, step: Floats) -> Floats:
        """Correct the step L⁻¹(mean - prior) until it is right in every direction.

        A few very precise observations make up nearly all of its norm under P, so that the tolerance, and
        rounding, say little about what the other observations determine.
        """
        stop = self.convergence
        allowed = krylov.DRIFT * stop.tolerance * max(float(np.linalg.norm(step)), 1.0)
        rough = replace(solution, stop=replace(stop, tolerance=max(stop.tolerance, CORRECTION_TOLERANCE)))
        for _ in range(CORRECTIONS):
            if np.linalg.norm(pull := self._pull(solution, step)) <= allowed:
                return step
            step = step + (correction := self._iterate(rough, pull))
            if np.linalg.norm(correction) <= allowed:
                return step
        raise krylov.ill_conditioned("corrections to the mean do not shrink")


@dataclass(frozen=True, eq=False)
class IterativeSolved(Solved):
    solver: IterativeSolver
    solution: IterativeSolution
    prior_misfit: float

    def sampler(self) -> Callable[[RandomStreams], Floats]:
        return self.solution.deviates

    def _by_probes(self, stage: str, function: Callable[..., Floats], count: int) -> list[Floats]:
        width = min(self.data.plan.panel, max(-(-count // self.data.plan.resources.slots), 8))
        return self.data.scratch.map(stage, function, _probes(count, width), self.solution)

    def variances(self) -> Estimate:
        """Estimate from draws x and the prior draws u behind them.

        x and u - x are independent, with variances Ŝ and B - Ŝ. Each gives an estimate, weighted by its precision.
        """
        if self.data.inputs.shape[1] <= EXACT_SIZE:
            return super().variances()
        kept, lost = np.sum(self._by_probes("variances", _squares, VARIANCE_DRAWS), 0) / VARIANCE_DRAWS
        prior, share = self.data.inputs.prior_cov.matrix.diagonal(), np.zeros(len(kept))
        np.divide(kept, kept + lost, out=share, where=prior > 0)  # of the prior variance that is left
        weight = (1 - share) ** 2 / (share**2 + (1 - share) ** 2)
        value = (weight * kept + (1 - weight) * (prior - lost)).clip(0, self.data.inputs.prior_cov.variances.values)
        return Estimate(value, value * np.sqrt(2 * weight / VARIANCE_DRAWS))

    def dofs(self) -> Estimate:
        if (size := len(self.solution.proper)) <= EXACT_SIZE:
            return Estimate(size - self.solution.proper @ np.diagonal(np.linalg.inv(self._precision())))
        return _mean(self._by_probes("degrees of freedom", _dofs, TRACE_PROBES))

    def log_det(self) -> Estimate:
        noise = self._noise_log_det(self.solver.whitened[1]) - self.solver.root[2]
        if len(self.solution.proper) <= EXACT_SIZE:
            return Estimate(noise + np.linalg.slogdet(self._precision())[1])
        scaled = _mean(self._by_probes("log determinant", _log_det, TRACE_PROBES))
        return Estimate(noise + np.log(self.solution.diagonal).sum() + scaled.value, scaled.error)

    def _precision(self) -> Floats:
        size = len(self.solution.curvature)
        precision = np.hstack(self.data.by_panels("precision", _precision_columns, size, self.solution))
        if precision.size and np.linalg.eigvalsh(unit_diagonal(precision)[1])[0] < 1 / LAST_AMPLIFICATION:
            raise krylov.ill_conditioned("fewer than five digits of the DOFS and the evidence would be left")
        return precision

    def misfit(self) -> float:
        return self._data_misfit() + self.prior_misfit


def _solve_aloud(
    solution: IterativeSolution, right: Floats, name: str | None, gram_times: krylov.Apply | None = None
) -> Floats:
    """Return P⁻¹ right, and say on the way how far it is from converging."""
    apply, keeper = partial(solution.precision_times, gram_times=gram_times), solution.bookmark(right, name)
    try:
        return krylov.conjugate_gradients(
            apply, right, solution.diagonal, solution.stop, tally.report_convergence, keeper
        )
    finally:
        tally.report_convergence("")


def _probes(count: int, width: int) -> list[RandomStreams]:
    return [RandomStreams(PROBE_SEED, some) for some in cut(count, width)]


def _mean(samples: list[Floats]) -> Estimate:
    values = np.concatenate(samples)
    return Estimate(values.mean(), values.std(ddof=1) / np.sqrt(len(values)))


class _OnScratch(Checked):
    def __init__(self, blocks: Sequence[ValueOrRef[Block]], edges: Ints, width: int, weight: MatrixSize) -> None:
        self._blocks, self._edges, self._width, self._weight = blocks, edges, width, weight

    @property
    def bands(self) -> Ints:
        return self._edges

    @property
    def shape(self) -> tuple[int, int]:
        return int(self._edges[-1]), self._width

    @property
    def weight(self) -> MatrixSize:
        return self._weight

    def load_band(self, band: int) -> Block:
        return fetch(self._blocks[band])


def _whiten(
    share: slice, row_pass: RowPass, scratch: Scratch
) -> list[tuple[ValueOrRef[Block], Ints, Floats, Floats, float]]:
    written = []
    for rows, block in stream(row_pass, share):
        parts = list(row_pass.whiten(rows, block))
        white = stack_rows([part.block for part in parts]).compact()
        order = as_run(np.argsort(middle_columns(white.values))) if white.is_sparse else slice(0, white.height)
        own, weights, values = (
            np.concatenate([getattr(p, name) for p in parts])[order] for name in ("rows", "weights", "values")
        )
        written.append((scratch.put(white.take(order)), own, weights, values, sum(part.log_det for part in parts)))
    return written


def _gram_times(share: slice | None, row_pass: RowPass, panel: Floats) -> Floats:
    """Return HᵀR⁻¹H @ panel over a share of the rows, or all."""
    out, panel = np.zeros(panel.shape), np.ascontiguousarray(panel)
    for part in stream_whitened(row_pass, share):
        seen = part.block.times(panel)
        seen *= part.weights[:, None] ** 2
        part.block.add_transposed_times(out, seen)
    return out


def _gradient(share: slice, row_pass: RowPass, state: Floats) -> Floats:
    out = np.zeros(len(state))
    for part in stream_whitened(row_pass, share):
        part.block.add_transposed_times(out, part.weights * part.residuals(state))
    return out[:, None]


def _pulled_back(row_pass: RowPass, noise: RandomStreams) -> Floats:
    """Return draws from N(0, HᵀR⁻¹H)."""
    errors, out = noise.normal("errors", len(row_pass.values)), np.zeros((row_pass.matrix.shape[1], noise.count))
    for part in stream_whitened(row_pass):
        part.block.add_transposed_times(out, part.weights[:, None] * errors[part.rows])
    return out


def _curvature(noise: RandomStreams, row_pass: RowPass, root: Root) -> Floats:
    return np.square(root.T @ _pulled_back(row_pass, noise)).sum(axis=1)


def _squares(noise: RandomStreams, solution: IterativeSolution) -> Floats:
    draws = solution.deviates(noise)
    return np.square([draws, solution.root @ solution.prior_noise(noise) - draws]).sum(axis=2)


def _dofs(noise: RandomStreams, solution: IterativeSolution) -> Floats:
    signs = np.sign(noise.normal("trace", len(solution.curvature)))
    return column_dots(signs, signs - solution.proper[:, None] * solution.solve(signs))


def _log_det(noise: RandomStreams, solution: IterativeSolution) -> Floats:
    scale, signs = solution.diagonal[:, None] ** -0.5, np.sign(noise.normal("trace", len(solution.curvature)))
    return krylov.log_quadrature(lambda panel: scale * solution.precision_times(scale * panel), signs, solution.stop)


def _precision_columns(columns: slice, solution: IterativeSolution) -> Floats:
    return solution.precision_times(unit_panel(len(solution.curvature), columns))
