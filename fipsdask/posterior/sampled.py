"""The posterior of a problem with a Lognormal block."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from fipsdask.linalg.arrays import Floats, fetch
from fipsdask.model.operator import Operator
from fipsdask.model.vector import Vector
from fipsdask.posterior.posterior import Posterior
from fipsdask.solvers.lognormal.solver import LognormalSolver, not_gaussian
from fipsdask.solvers.unknowns.solver import SUMMARY_QUANTILES


class SampledPosterior(Posterior):
    """Every moment comes from chains, and so has a Monte Carlo error."""

    _solver: LognormalSolver

    @property
    def median(self) -> Vector:
        """Each element's median. For a lognormal one it lies below the mean, and medians do not add up."""
        return Vector(self.mean.values + np.median(fetch(self._solution.states), axis=0), self.space)

    @cached_property
    def mode(self) -> Vector:
        """The peak of the density of x, with any Unknowns at their medians. It is no estimate of a total."""
        return Vector(self._solver.mode(self._solution, self.mean.values), self.space)

    @property
    def diagnostics(self) -> pd.DataFrame:
        """Each element's `r_hat`, `effective_size` and `mean_error`."""
        table = pd.DataFrame(self._chains(slice(self.space.size)), self.space.index)
        return table.assign(mean_error=np.sqrt(self.variances.values / table["effective_size"].fillna(np.inf)))

    def _chains(self, which: slice) -> dict[str, Floats]:
        return {name: getattr(self._solution, name)[which] for name in ("r_hat", "effective_size")}

    @property
    def divergences(self) -> int:
        """How many of the chains' steps diverged."""
        return int(self._solution.divergences)

    def deviations(self, W: Operator) -> Floats:
        """Return W(x - mean) for each of the draws that the moments come from, chain after chain: draw x row."""
        return self._weights(W)[1].times(fetch(self._solution.states).T).T

    @cached_property
    def unknowns(self) -> pd.DataFrame:
        values = self._solution.unknowns
        columns = {"mean": values.mean(axis=0), "std": values.std(axis=0, ddof=1)}
        columns |= {f"q{q}": np.quantile(values, q, axis=0) for q in SUMMARY_QUANTILES}
        return pd.DataFrame(columns | self._chains(slice(self.space.size, None)), self.problem.parameters.labels)

    def averaging_kernel(self, W: Operator | None = None) -> NoReturn:
        not_gaussian("an averaging kernel")

    @cached_property
    def best_evidence(self) -> NoReturn:
        not_gaussian("an evidence in closed form")

    def gamma_sweep(self, gammas: Iterable[float]) -> NoReturn:
        not_gaussian("an evidence in closed form")

    def cross_validate(self, by: Any = None) -> NoReturn:
        not_gaussian("held-out scores in closed form")
