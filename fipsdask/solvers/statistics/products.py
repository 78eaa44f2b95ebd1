"""A problem whose H is a model, as the iterative method sees it: by products, and by rows only once H is formed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, cut, fetch
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.conditioning import precision_times
from fipsdask.linalg.covariances.roots import Root
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.products import Products
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.solvers.statistics.sample import RowSample, pick, share_of

SAMPLED_ROWS = 100  # at a product each


@dataclass(frozen=True, eq=False)
class Weighed:
    """H and R⁻¹, applied to whole vectors of observations."""

    forward: Products
    noise: CovarianceMatrix
    groups: Ints | None  # of correlated observations, in `order`
    order: Ints
    noise_root: Root

    def gradient(self, residuals: Floats) -> Floats:
        """Return HᵀR⁻¹ @ residuals."""
        weighed = np.empty(residuals.shape)
        weighed[self.order] = precision_times(self.noise, self.order, self.groups, residuals[self.order])
        return self.forward.transposed_times(weighed)

    def errors(self, noise: RandomStreams) -> Floats:
        """Return draws from N(0, R)."""
        return self.noise_root @ noise.normal("errors", self.noise_root.shape[1])

    def gram_times(self, panel: Floats) -> Floats:
        return self.gradient(self.forward.times(panel))

    def pulled_back(self, noise: RandomStreams) -> Floats:
        return self.gradient(self.errors(noise))


@dataclass(frozen=True, eq=False)
class ProductPass(Pass):
    @property
    def forward(self) -> Products:
        matrix = self.inputs.forward.matrix
        assert isinstance(matrix, Products)
        return matrix

    @cached_property
    def row_pass(self) -> ValueOrRef[RowPass]:
        """Each pass would take a product for every row, so H is formed for the first."""
        self.forward.form()
        return self.scratch.share(self.inputs.row_pass)

    def by_panels[T](self, stage: str, function: Callable[..., T], count: int, *common: Any) -> list[T]:
        """Take the panels in turn in this process, so that each reuses the last one's work. Products are the tasks."""
        self.forward.expect(2 * count)
        return [function(columns, *map(fetch, common)) for columns in cut(count, self.plan.panel)]

    def forward_times(self, panel: Floats) -> Floats:
        return self.forward.times(panel)

    def misfit(self, state: Floats) -> float:
        residuals = self.inputs.row_pass.values[:, None] - self.forward.times(state[:, None])
        return float(np.square(self.whiten(residuals)[0]).sum())

    def whiten(self, panel: Floats) -> tuple[Floats, float]:
        """Return K⁻¹ @ panel with its rows in any order, where KKᵀ = R, and log det R."""
        rows = self.inputs.row_pass
        parts = list(rows.whiten(slice(0, len(panel)), Block.of(panel[rows.order])))
        white = [part.weights[:, None] * part.block.dense() for part in parts]
        return np.vstack([panel[:0], *white]), sum(part.log_det for part in parts)

    @cached_property
    def sample(self) -> RowSample:
        rows, (m, n) = self.inputs.row_pass, self.inputs.shape
        share = min(share_of(rows), 1.0 if self.forward.formed else SAMPLED_ROWS / max(m, 1))
        picked = pick(slice(0, m), Block.zeros(m, n), share)
        if not len(picked.places):
            return picked
        return RowSample(picked.places, picked.ranks, [self.forward.read(rows.order[picked.places], {})])
