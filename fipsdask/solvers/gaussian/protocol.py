"""What every method provides: a Solver, which gives a Solved for each gamma, whose Solution goes to tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np

from fipsdask.linalg.arrays import Floats, column_dots, cut
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.convergence import Convergence
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.linalg.tiles import Lower, TileSource
from fipsdask.model.operators.matrices import identity
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.factorization import cholesky
from fipsdask.solvers.gaussian.prior import Prior
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.solvers.statistics.sample import RowSample
from fipsdask.store.checkpoints import NO_CHECKPOINTS, Arrays

# How much rounding errors may grow in a factorization. The first leaves eight digits. The second leaves five,
# and is accepted only where no better way fits.
SAFE_AMPLIFICATION = 1e8
LAST_AMPLIFICATION = 1e11
LONG_FACTORIZATION = 10_000  # rows


@dataclass(frozen=True)
class Estimate:
    """A value and its Monte Carlo standard error, which is zero if the value is exact."""

    value: Any
    error: Any = 0.0


@dataclass(frozen=True, eq=False)
class Solution(ABC):
    """The posterior for one gamma, as tasks see it: small, picklable, and applied to panels of columns."""

    gamma: float
    shift: Floats  # the posterior mean less the prior's
    scratch: Scratch  # keeps the files that it refers to

    @abstractmethod
    def covariance_times(self, panel: Floats) -> Floats:
        """Return Ŝ @ panel."""

    @abstractmethod
    def kernel_times(self, panel: Floats) -> Floats:
        """Return A @ panel, where A = ŜHᵀR⁻¹H is the averaging kernel."""

    def spread(self, panel: Floats) -> Floats:
        """Return diag(panelᵀ Ŝ panel)."""
        return column_dots(panel, self.covariance_times(panel))


@dataclass(frozen=True, eq=False)
class Solver(ABC):
    """One problem under one method. What no gamma changes, it computes when first needed, and keeps."""

    data: Pass
    prior: Prior
    _: KW_ONLY
    convergence: Convergence = field(default_factory=Convergence)
    has_fallback: bool = False  # whether another method will take over if this one would lose digits

    @abstractmethod
    def solve(self, gamma: float) -> Solved:
        """Return the posterior for the errors R / gamma."""

    @abstractmethod
    def to_arrays(self) -> Arrays:
        """Return what a saved posterior keeps to spare the heavy step."""

    @abstractmethod
    def restored(self, arrays: Arrays) -> Self:
        """Return a solver that starts from what `to_arrays` gave."""

    def with_errors(self, data: Pass) -> Self:
        """Return a solver for the same H and B under another R, which shares the work that R does not enter."""
        return type(self)(data, self.prior, convergence=self.convergence, has_fallback=self.has_fallback)

    @property
    def sample(self) -> RowSample:
        return self.data.sample

    def factor(self, source: TileSource, edges: list[int], gamma: float, scratch: Scratch, *more: object) -> Lower:
        """Return the Cholesky factor of the method's matrix. The tiles of a large one are checkpoints."""
        is_long = edges[-1] >= LONG_FACTORIZATION
        kept = self.data.checkpoints_of("factor", gamma, edges, more) if is_long else NO_CHECKPOINTS
        return cholesky(source, edges, scratch, kept=kept, slots=self.data.plan.resources.slots)


@dataclass(frozen=True, eq=False)
class Solved(ABC):
    """The posterior for one gamma, as the client sees it: each member runs a stage."""

    solver: Solver
    solution: Solution

    @property
    def data(self) -> Pass:
        return self.solver.data

    @abstractmethod
    def sampler(self) -> Callable[[RandomStreams], Floats]:
        """Return a function, fit for tasks, that gives a new panel whose columns are draws from N(0, Ŝ)."""

    @abstractmethod
    def dofs(self) -> Estimate:
        """Return tr A."""

    @abstractmethod
    def log_det(self) -> Estimate:
        """Return log det(HBHᵀ + R / gamma)."""

    @abstractmethod
    def misfit(self) -> float:
        """Return the data plus prior misfit at the mean."""

    def variances(self) -> Estimate:
        """Return diag Ŝ."""
        return Estimate(self.spreads(identity(len(self.solution.shift)).whole()))

    def spreads(self, weights: Block) -> Floats:
        """Return diag WŜWᵀ."""
        return spreads(self.data, self.solution, weights)

    def _squares(self, columns: Callable[[Any, slice], Floats], count: int, weights: Block) -> Floats:
        """Return diag WVVᵀWᵀ, for the `count` columns of V. It is the cheaper way where W has more rows than that."""
        plan, scratch = self.data.plan, self.data.scratch
        width = max(min(plan.panel, plan.panel * plan.panel_height // weights.height), 1)
        panels, hands = cut(count, min(width, -(-count // plan.resources.slots))), 4 * plan.resources.slots
        dealt = [panels[k::hands] for k in range(min(hands, len(panels)))]
        return sum(scratch.map("variances", _squares, dealt, columns, self.solution, weights), np.zeros(weights.height))

    def _data_misfit(self) -> float:
        """Return the data's part of the misfit from a pass over the residuals, in which nothing cancels."""
        return self.solution.gamma * self.data.misfit(self.data.inputs.prior.values + self.solution.shift)

    def _noise_log_det(self, log_det: float) -> float:
        """Return log det(R / gamma), given log det R."""
        return log_det - self.data.inputs.shape[0] * float(np.log(self.solution.gamma))


def spreads(data: Pass, solution: Solution, weights: Block) -> Floats:
    """Return diag WŜWᵀ, a panel of W's rows at a time."""
    return np.concatenate(data.by_panels("variances", _spreads, weights.height, solution, weights))


def _spreads(rows: slice, solution: Solution, weights: Block) -> Floats:
    return solution.spread(weights.take(rows).csr().astype(np.float64).T.toarray(order="C"))


def _squares(
    panels: list[slice], columns: Callable[[Any, slice], Floats], solution: Solution, weights: Block
) -> Floats:
    total = np.zeros(weights.height)
    for panel in panels:
        seen = weights.times(columns(solution, panel)).T
        total += column_dots(seen, seen)
        del seen
    return total
