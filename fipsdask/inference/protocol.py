"""What every inference provides, and what it may. Each member of Posterior is written once, on top of this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from fipsdask.linalg.arrays import Floats, ValueOrRef, cut, fetch
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.unknown import Parameters
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.protocol import Estimate
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.solvers.statistics.sample import RowSample
from fipsdask.store.checkpoints import Arrays
from fipsdask.store.unfinished import Steps
lazy from fipsdask.inference.gaussians import GaussianInference

LAPLACE, INTERPOLATED, ONE_PEAK = "Laplace", "interpolated", "single-peak"  # the approximations
SUMMARY_QUANTILES = (0.025, 0.5, 0.975)
WEIGHED_ENTRIES = 2**22  # of the draws at a time, since a sparse product copies them

type Product = Callable[[Floats], Floats]
"""Multiplies a panel of columns by a matrix. It is fit for tasks."""

type Drawer = Callable[[RandomStreams], Floats]
"""Returns a new panel with a column for each of some draws. It is fit for tasks."""


@dataclass(frozen=True, eq=False)
class PosteriorSamples:
    """The draws that a sampled posterior's moments come from, chain after chain."""

    states: ValueOrRef[Floats]  # draw x element, less their mean
    unknowns: Floats  # draw x Unknown
    r_hat: Floats  # of the elements and then the Unknowns; NaN for an element that cannot vary
    effective_size: Floats
    divergences: int

    def deviations(self, weights: Block) -> Floats:
        """Return W(x - mean): draw x row."""
        return totals_of(fetch(self.states), weights)

    def diagnostics(self, which: slice) -> dict[str, Floats]:
        return {"r_hat": self.r_hat[which], "effective_size": self.effective_size[which]}


@dataclass(frozen=True, eq=False)
class Inference(ABC):
    """The posterior of one problem at one gamma. Making one costs nothing: members are computed when first used."""

    data: Pass
    gamma: float
    is_sampled: ClassVar[bool] = False  # whether it has `samples`, which can be asked without running chains

    def with_gamma(self, gamma: float) -> Self:
        """Return the inference for another gamma, which shares whatever no gamma changes."""
        return replace(self, gamma=gamma)

    @property
    @abstractmethod
    def shift(self) -> Floats:
        """The posterior mean less the prior's."""

    @property
    def mean(self) -> Floats:
        return self.data.inputs.prior.values + self.shift

    @property
    @abstractmethod
    def covariance(self) -> Product:
        """The product with Ŝ."""

    @property
    @abstractmethod
    def variances(self) -> Estimate:
        """diag Ŝ."""

    @abstractmethod
    def spreads(self, weights: Block) -> Floats:
        """Return diag WŜWᵀ."""

    @property
    @abstractmethod
    def misfit(self) -> float:
        """A sum of squares that is near the count of observations if the errors are as stated."""

    @property
    @abstractmethod
    def unknowns(self) -> pd.DataFrame:
        """A row for each Unknown, as `summary` gives."""

    @abstractmethod
    def ranks(self, weights: Block, totals: Floats, numbers: Floats) -> Floats:
        """Return the probability that each row of Wx lies below its total, and then each Unknown below its number."""

    @abstractmethod
    def draws(self, seed: int, count: int) -> tuple[Drawer, Floats]:
        """Return what gives some of `count` draws of the state, and the Unknowns in each."""

    @property
    def approximation(self) -> str | None:
        """The name of what stands in for the exact posterior, if anything does. Chains that converge are exact."""
        return None

    @property
    def kept_draws(self) -> Steps | None:
        """Where chunks of draws are kept if they prove dear."""
        return None

    @property
    def chains(self) -> int:
        """How many chains the draws come from, one after another, in the lengths that `np.array_split` gives."""
        return 1

    @property
    def scratch(self) -> Scratch:
        """What keeps the files that draws read."""
        return self.data.scratch

    @property
    @abstractmethod
    def rows(self) -> RowSample:
        """A sample of the rows of H, from a pass that was made anyway if there was one."""

    @abstractmethod
    def to_arrays(self) -> Arrays:
        """Return the arrays that, passed back to `inference_for`, spare the heavy steps."""

    # The capabilities. Each is None unless the inference has it.

    @property
    def log_evidence(self) -> Estimate | None:
        return None

    @property
    def best_evidence(self) -> Floats | None:
        """The values of the Unknowns at which the evidence is highest."""
        return None

    @property
    def dofs(self) -> Estimate | None:
        """tr A."""
        return None

    @property
    def kernel(self) -> Product | None:
        """The product with the averaging kernel A."""
        return None

    @property
    def holdout(self) -> GaussianInference | None:
        """What groups of observations are held out of, to score their prediction."""
        return None

    @property
    def samples(self) -> PosteriorSamples | None:
        return None

    def median(self, mean: Floats) -> Floats | None:
        """Return each element's median. The mean is given, since a saved one spares a solve."""
        return None

    def mode(self, mean: Floats) -> Floats | None:
        return None


def totals_of(states: Floats, weights: Block) -> Floats:
    """Return Wx for rows of states."""
    runs = cut(len(states), WEIGHED_ENTRIES // weights.width)
    return np.vstack([weights.times(states[some].T).T for some in runs])


def summary(
    parameters: Parameters, mean: Floats, std: Floats, quantiles: Floats, diagnostics: Mapping[str, Floats]
) -> pd.DataFrame:
    """Return the table of the Unknowns, given a row of quantiles for each of `SUMMARY_QUANTILES`."""
    named = {f"q{q}": row for q, row in zip(SUMMARY_QUANTILES, quantiles, strict=True)}
    return pd.DataFrame({"mean": mean, "std": std, **named, **diagnostics}, parameters.labels)
