"""What every method provides. Each feature of Posterior and Draws is written once, on top of this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from fipsdask.linalg.arrays import Floats, ValueOrRef, column_dots, cut
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.convergence import Convergence
from fipsdask.linalg.roots import Root
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.linalg.tiles import Lower, TileSource
from fipsdask.model.inputs import Inputs
from fipsdask.model.matrices import identity
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.progress import expect_rows
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import band_limit, staged, stream, stream_whitened
from fipsdask.solvers.gaussian.factorization import cholesky, root_of
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.statistics import sample
from fipsdask.solvers.statistics.checkpoint_keys import whole_key
from fipsdask.store.manifest import checksum
from fipsdask.store.memo import Memo

Statistics = Mapping[str, ValueOrRef[np.ndarray]]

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


@dataclass(eq=False)
class Solver(ABC):
    """One problem under one method, as the client sees it: runs stages, and keeps what no gamma changes."""

    inputs: Inputs
    plan: Plan
    scratch: Scratch
    saved: Statistics | None = None
    convergence: Convergence = field(default_factory=Convergence)
    has_fallback: bool = False  # whether the state method will take over if this one would lose digits
    checkpoints: Path | None = None  # a folder in which work on a stored problem outlives this solver

    @abstractmethod
    def statistics(self) -> Statistics:
        """Return the arrays that, passed back as `saved`, spare the heavy step."""

    @abstractmethod
    def solve(self, gamma: float) -> Solution: ...

    @abstractmethod
    def sampler(self, solution: Any) -> Callable[[RandomStreams], Floats]:
        """Return a function, fit for tasks, that gives a new panel whose columns are draws from N(0, Ŝ)."""

    def draw_unknowns(self, solution: Any, seed: int, count: int) -> Floats:
        """Return the values of the Unknowns in each draw, for the sampler to find in its RandomStreams."""
        return np.zeros((count, 0))

    def draws(self, solution: Any, seed: int, count: int) -> tuple[Callable[[RandomStreams], Floats], Floats]:
        """Return a function, fit for tasks, that gives some of `count` draws of the state, and each one's Unknowns."""
        mean = self.inputs.prior.values + solution.shift
        return partial(_about, mean, self.sampler(solution)), self.draw_unknowns(solution, seed, count)

    @abstractmethod
    def dofs(self, solution: Any) -> Estimate:
        """Return tr A."""

    @abstractmethod
    def log_det(self, solution: Any) -> Estimate:
        """Return log det(HBHᵀ + R / gamma)."""

    @abstractmethod
    def misfit(self, solution: Any) -> float:
        """Return the data plus prior misfit at the mean."""

    def variances(self, solution: Any) -> Estimate:
        """Return diag Ŝ."""
        return Estimate(self.spreads(solution, identity(len(solution.shift)).whole()))

    def spreads(self, solution: Any, weights: Block) -> Floats:
        """Return diag WŜWᵀ."""
        return np.concatenate(self.by_panels("variances", _spreads, weights.height, solution, weights))

    def squares(self, columns: Callable[[Any, slice], Floats], count: int, solution: Any, weights: Block) -> Floats:
        """Return diag WVVᵀWᵀ, for the `count` columns of V. It is the cheaper way where W has more rows than that."""
        width = max(min(self.plan.panel, self.plan.panel * self.plan.panel_height // weights.height), 1)
        panels, hands = cut(count, min(width, -(-count // self.plan.resources.slots))), 4 * self.plan.resources.slots
        dealt = [panels[k::hands] for k in range(min(hands, len(panels)))]
        return sum(self.scratch.map("variances", _squares, dealt, columns, solution, weights), np.zeros(weights.height))

    @cached_property
    def row_pass(self) -> ValueOrRef[RowPass]:
        """The pass over H, ready for tasks."""
        return self.scratch.share(staged(self.inputs.row_pass, band_limit(self.plan.resources), self.scratch))

    @cached_property
    def prior_root(self) -> Root:
        """L with B = LLᵀ."""
        return root_of(self.inputs.prior_cov.matrix, self.scratch)

    @cached_property
    def _key(self) -> str | None:
        return None if self.checkpoints is None else whole_key(self.inputs)

    def memo(self, stage: str, *more: object) -> Memo:
        """Return where a stage keeps its arrays, which depend on the inputs and on `more`."""
        if self.checkpoints is None or self._key is None:
            return Memo()
        return Memo.start(self.checkpoints / stage, checksum([version("fipsdask"), self._key, self.plan.method, more]))

    def factor(self, source: TileSource, edges: list[int], gamma: float, scratch: Scratch, *more: object) -> Lower:
        """Return the Cholesky factor of the method's matrix. The tiles of a large one are checkpoints."""
        memo = self.memo("factor", gamma, edges, more) if edges[-1] >= LONG_FACTORIZATION else Memo()
        return cholesky(source, edges, scratch, memo=memo)

    def by_panels[T](self, stage: str, function: Callable[..., T], count: int, *common: Any) -> list[T]:
        """Return function(columns, *common) for runs of `count` columns that each make a panel."""
        width = min(self.plan.panel, max(-(-count // self.plan.resources.slots), 16))
        return self.scratch.map(stage, function, cut(count, width), *common)

    def by_shares[T](self, stage: str, function: Callable[..., T], *common: Any) -> list[T]:
        """Return function(share, row_pass, *common) for shares that make up one pass over H."""
        shares = self.inputs.row_pass.shares(self.plan.shares)
        expect_rows(stage, self.inputs.shape[0])
        return self.scratch.map(stage, function, shares, self.row_pass, *common)

    def forward_times(self, panel: Floats) -> Floats:
        """Return H @ panel."""
        out = np.zeros((self.inputs.shape[0], panel.shape[1]))
        if parts := self.by_shares("model observations", _forward_times, panel):
            out[self.inputs.row_pass.order] = np.concatenate(parts)
        return out

    @cached_property
    def picked(self) -> sample.Picked:
        """A sample of the rows of H."""
        parts = self.by_shares("sample rows", sample.pick_all, sample.share_of(self.inputs.row_pass))
        return sample.Picked.join(parts, self.inputs.shape[1])

    def data_misfit(self, state: Floats) -> float:
        """Return eᵀR⁻¹e for the residuals e of a state."""
        return sum(self.by_shares("misfit", _data_misfit, state), 0.0)

    def summed_misfit(self, solution: Any) -> float:
        """Return the misfit from a pass over the residuals, in which nothing cancels."""
        return float(
            solution.gamma * self.data_misfit(self.inputs.prior.values + solution.shift) + solution.prior_misfit
        )

    def noise_log_det(self, log_det: float, gamma: float) -> float:
        """Return log det(R / gamma), given log det R."""
        return log_det - self.inputs.shape[0] * float(np.log(gamma))


def _about(mean: Floats, deviates: Callable[[RandomStreams], Floats], noise: RandomStreams) -> Floats:
    panel = deviates(noise)
    panel += mean[:, None]
    return panel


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


def _forward_times(share: slice, row_pass: RowPass, panel: Floats) -> Floats:
    return np.concatenate([block.times(panel) for _, block in stream(row_pass, share)])


def _data_misfit(share: slice, row_pass: RowPass, state: Floats) -> float:
    return sum(float((part.residuals(state) ** 2).sum()) for part in stream_whitened(row_pass, share))
