"""A posterior as weighted Gaussians: one for each node of its Unknowns, or a single one if it has none."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from fipsdask.inference.protocol import Drawer, Inference, Product
from fipsdask.linalg.arrays import Floats, Ints, inverse_order
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.protocol import Estimate, Solution


@dataclass(frozen=True, eq=False)
class Components:
    """Fit for tasks."""

    nodes: Floats  # values of the Unknowns
    weights: Floats
    solutions: Callable[[], Iterable[Solution]]  # gives the conditional posterior at each node
    rim: Ints | None = None  # the outer nodes of a lattice, or None if the nodes are a sampler's


class GaussianInference(Inference):
    """An inference that is Gaussian at any values of the Unknowns, so that most capabilities have a closed form."""

    @property
    @abstractmethod
    def solution(self) -> Solution:
        """The whole posterior, as tasks see it."""

    @property
    @abstractmethod
    def components(self) -> Components: ...

    @property
    @abstractmethod
    def shifts(self) -> Floats:
        """Each component's mean less the prior's."""

    @property
    @abstractmethod
    def log_evidence(self) -> Estimate: ...

    @abstractmethod
    def without_each(self, groups: Sequence[Ints]) -> Iterator[Self]:
        """Yield the inference from all observations but each group. An Unknown that those do not see has its prior."""

    @abstractmethod
    def misfit_over(self, other: Components) -> float:
        """Return the misfit, averaged over the Unknowns as another posterior has them."""

    @property
    def shift(self) -> Floats:
        return self.solution.shift

    @property
    def scratch(self) -> Scratch:
        return self.solution.scratch

    @property
    def covariance(self) -> Product:
        return self.solution.covariance_times

    @property
    def kernel(self) -> Product:
        return self.solution.kernel_times

    @property
    def holdout(self) -> Self:
        return self

    def ranks(self, weights: Block, totals: Floats, numbers: Floats) -> Floats:
        shifts = totals - weights.times(self.data.inputs.prior.values)
        return np.concatenate(self.data.by_panels("rank truths", _ranks, len(totals), self.components, weights, shifts))

    def other_rows(self, rows: Ints) -> Ints:
        return np.delete(np.arange(self.data.inputs.shape[0]), rows)


def correlated_rows(row_pass: RowPass) -> Ints:
    """Return each observation's group of correlated errors."""
    return row_pass.order if row_pass.groups is None else row_pass.groups[inverse_order(row_pass.order)]


def about(mean: Floats, deviates: Drawer, noise: RandomStreams) -> Floats:
    panel = deviates(noise)
    panel += mean[:, None]
    return panel


def log_gaussian[T: (Floats, float)](chi2: T, log_det: T | float, count: int) -> T:
    constant = count * float(np.log(2 * np.pi))
    return -0.5 * (chi2 + log_det + constant)


def gaussian_ranks(errors: Floats, variances: Floats) -> Floats:
    """Return the ranks of truths that lie `errors` above Gaussians' means. One that is known exactly is central."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return special.ndtr(np.where(errors == 0, 0.0, errors / np.sqrt(np.maximum(variances, 0.0))))


def _ranks(rows: slice, components: Components, weights: Block, shifts: Floats) -> Floats:
    panel = weights.take(rows).dense().T
    each = [gaussian_ranks(shifts[rows] - one.shift @ panel, one.spread(panel)) for one in components.solutions()]
    return components.weights @ each
