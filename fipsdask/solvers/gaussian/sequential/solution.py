"""The sequential method's posterior. The variables have the precision P = CCᵀ, so Ŝ = GL P⁻¹ LᵀGᵀ."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, Sparse, ValueOrRef, column_dots, cut, fetch
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.runtime.scratch import discard
from fipsdask.solvers.gaussian.protocol import Estimate, Solution, Solved
from fipsdask.solvers.gaussian.sequential import sweeps
from fipsdask.solvers.gaussian.sequential.factor import Factor, Sums
from fipsdask.solvers.gaussian.state.solver import CANCELLATION

BATCH_ROWS = 256  # of weights that sweep forwards together


@dataclass(frozen=True, eq=False)
class SequentialSolution(Solution):
    factor: Factor

    def covariance_times(self, panel: Floats) -> Floats:
        factor = self.factor.opened()
        return _solved(factor, factor.schedule.variables.from_state(panel))

    def kernel_times(self, panel: Floats) -> Floats:
        factor = self.factor.opened()
        return _solved(factor, factor.rows.gradients(self.gamma, panel))

    def spread(self, panel: Floats) -> Floats:
        factor = self.factor.opened()
        half = sweeps.solve_forwards(factor, factor.schedule.variables.from_state(panel))
        return column_dots(half, half)

    def deviates(self, noise: RandomStreams) -> Floats:
        factor = self.factor.opened()
        variables = factor.schedule.variables
        return variables.to_state(sweeps.solve_backwards(factor, noise.normal("posterior", len(variables))))


def _solved(factor: Factor, gradients: Floats) -> Floats:
    return factor.schedule.variables.to_state(sweeps.solve_backwards(factor, sweeps.solve_forwards(factor, gradients)))


@dataclass(frozen=True, eq=False)
class SequentialSolved(Solved):
    solution: SequentialSolution
    sums: Sums  # over all spans
    found: ValueOrRef[Floats]  # by `sweeps.substitute`

    def sampler(self) -> Callable[[RandomStreams], Floats]:
        return self.solution.deviates

    def log_det(self) -> Estimate:
        return Estimate(self.sums["log_det"])

    def misfit(self) -> float:
        if (misfit := self.sums["squares"] - self.sums["explained"]) >= CANCELLATION * self.sums["squares"]:
            return misfit
        factor = self.solution.factor
        parts = self.data.scratch.map("misfit", _misfit, range(len(factor.keys)), factor, self.found)
        return sum(parts) + factor.schedule.variables.prior_misfit(fetch(self.found)[0])

    @cached_property
    def _inverted(self) -> tuple[Floats, float]:
        return self.data.scratch.call("variances", _variances, self.solution.factor)

    def variances(self) -> Estimate:
        return Estimate(self._inverted[0])

    def dofs(self) -> Estimate:
        return Estimate(self._inverted[1])

    def spreads(self, weights: Block) -> Floats:
        factor, scratch, slots = self.solution.factor, self.data.scratch, self.data.plan.resources.slots
        schedule = factor.schedule
        placed = weights.csr() @ schedule.variables.placement
        out, rows = np.zeros(weights.height), np.flatnonzero(np.diff(placed.indptr))
        if not len(rows):
            return out
        born = np.maximum.reduceat(schedule.variables.births[placed.indices], placed.indptr[rows])
        gone = np.minimum.reduceat(schedule.variables.deaths[placed.indices], placed.indptr[rows])
        # One inversion serves all the rows that lie within a front, and costs as much as sweeping a few fronts of them.
        is_local = born <= gone
        if is_local.sum() > 2 * schedule.sizes.max():
            local = rows[is_local]
            out[local] = scratch.call("variances", _spreads_backwards, factor, placed[local], born[is_local])
            rows, gone = rows[~is_local], gone[~is_local]
        rows = rows[np.argsort(gone, kind="stable")]
        batches = [
            scratch.share(placed[rows[some]]) for some in cut(len(rows), min(BATCH_ROWS, -(-len(rows) // slots)))
        ]
        out[rows] = np.concatenate([[], *scratch.map("variances", _spreads_forwards, batches, factor, self.found)])
        discard(batches)
        return out


def _misfit(span: int, factor: Factor, found: Floats) -> float:
    return factor.rows.misfit(span, factor.gamma, found[0])


def _variances(factor: Factor) -> tuple[Floats, float]:
    factor = factor.opened()
    return sweeps.spreads_backwards(factor, factor.schedule.variables.placement, factor.schedule.element_windows)


def _spreads_backwards(factor: Factor, weights: Sparse, windows: Ints) -> Floats:
    return sweeps.spreads_backwards(factor.opened(), weights, windows)[0]


def _spreads_forwards(weights: ValueOrRef[Sparse], factor: Factor, found: Floats) -> Floats:
    return sweeps.spreads_forwards(factor.opened(), fetch(weights), found[1])
