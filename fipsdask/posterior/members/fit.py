"""How well the model explains the observations."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.inference.nonlinear.laplace import LaplaceInference
from fipsdask.inference.sampled.inference import SampledInference
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.model.operators import matrices
from fipsdask.model.operators.operator import Operator
from fipsdask.model.vector import Vector
from fipsdask.posterior.holdout.table import cross_validate
from fipsdask.posterior.members.basics import Basics
from fipsdask.posterior.residuals import weights_and_pulls
from fipsdask.solvers.gaussian.protocol import Estimate
from fipsdask.solvers.statistics.sample import share_of


@dataclass(frozen=True)
class ObservationSample:
    """Some of the observations, with their rows of H in memory."""

    rows: Ints  # their positions in `problem.obs`, ascending
    forward: Operator


class Fit(Basics):
    """The members of a Posterior that compare it with the observations."""

    @property
    def modeled_obs(self) -> Vector:
        """The observations as the posterior mean models them, Hx̂ + c, as a Vector.

        It takes one more pass over H, unless `sample` holds every row. That pass gives `prior_modeled_obs` too.

        Examples
        --------
        >>> posterior.modeled_obs.values.round(2)
        array([11.97,  9.57, 21.54])
        """
        return Vector(self._modeled[:, 0], self.problem.obs.space)

    @property
    def prior_modeled_obs(self) -> Vector:
        """The observations as the prior mean models them, Hx₀ + c, as a Vector.

        Examples
        --------
        >>> posterior.prior_modeled_obs.values
        array([10., 10., 20.])
        """
        return Vector(self._modeled[:, 1], self.problem.obs.space)

    @cached_property
    def _modeled(self) -> Floats:
        states = np.column_stack([self.mean.values, self.problem.prior.values])
        is_at_hand = self.plan.products is None and self.plan.runs is None and share_of(self.problem.row_pass) == 1
        if is_at_hand and len(self.sample.rows) == len(self.problem.obs):
            modeled = self.sample.forward.matrix.times(states)
        else:
            with self.problem.naming_faults():
                modeled = self.inference.data.forward_times(states)
        return modeled if self.problem.offset is None else modeled + self.problem.offset.values[:, None]

    @cached_property
    def sample(self) -> ObservationSample:
        """Observations spread evenly over the problem: all of a small one, and at most about 20,000.

        Its `rows` are their positions in ``problem.obs``, and its `forward` holds their rows of H in memory.

        Examples
        --------
        >>> posterior.sample.rows
        array([0, 1, 2])
        """
        if self.plan.runs is not None:  # a function gives all of its rows at once
            return ObservationSample(np.arange(len(self.problem.obs)), self.problem.forward)
        with self.problem.naming_faults():
            picked = self.inference.rows
        rows, observed = self.problem.row_pass.order[picked.places], self.problem.obs.space
        block = picked.take(np.argsort(rows)).block
        space = observed.where(np.bincount(rows, minlength=observed.size) > 0)
        return ObservationSample(np.sort(rows), Operator(matrices.Array.of(block), space, self.space))

    @cached_property
    def observation_weights(self) -> Vector:
        """How much each observation counted, relative to a Gaussian error whose std is its scale.

        Under `StudentT` errors it is the posterior mean of (df + 1) / (df + e²/s²), for the error e and the scale s.
        That is 1 on average, and near 0 for an outlier. Under Gaussian errors it is 1.

        Examples
        --------
        >>> posterior.observation_weights.values
        array([1., 1., 1.])
        """
        if (df := self.problem.obs_cov.df) is None:
            return Vector(1.0, self.problem.obs.space)
        with self.problem.naming_faults():
            return Vector(np.where(np.isinf(df), 1.0, weights_and_pulls(self.inference)[0]), self.problem.obs.space)

    @property
    def reduced_chi2(self) -> float:
        r"""The misfit per observation, which is near 1 if the errors are as stated.

        For m observations with the residuals r = y - Hx̂ - c, it is

        .. math:: \left( \gamma \, r^T R^{-1} r + (\hat x - x_0)^T B^{-1} (\hat x - x_0) \right) / m

        For a sampled posterior it is the misfit of the data alone, averaged over the draws. Under `StudentT` errors
        each squared residual is multiplied by its weight. Without observations it is NaN.

        Examples
        --------
        >>> round(posterior.reduced_chi2, 2)
        0.52
        """
        return self.inference.misfit / len(self.problem.obs) if len(self.problem.obs) else np.nan

    @property
    def _log_evidence(self) -> Estimate:
        return self._offered(self.inference.log_evidence, "an evidence in closed form")

    @property
    def log_evidence(self) -> float:
        r"""The log of the density of the observations under the prior. Of two models, the data favour the higher.

        .. math:: \log p(y) = \log N(y; \; H x_0 + c, \; H B H^T + R / \gamma)

        It is integrated over any Unknowns, and a flat prior counts as a density of 1.

        Examples
        --------
        >>> round(posterior.log_evidence, 2)
        -5.62
        """
        return float(self._log_evidence.value)

    @property
    def log_evidence_error(self) -> float:
        """The Monte Carlo standard error of `log_evidence`. It is 0 where that is exact.

        Examples
        --------
        >>> posterior.log_evidence_error
        0.0
        """
        return float(self._log_evidence.error)

    def cross_validate(self, by: Any = None) -> pd.DataFrame:
        """Return how well the other observations predict each group, as solving without the group would.

        A sampled posterior reweights its draws where that can be trusted, and otherwise is sampled again.

        Parameters
        ----------
        by : optional
            The groups of observations, in any form that `aggregate.sum` takes. By default each observation is one.

        Returns
        -------
        pandas.DataFrame
            It has a row for each group. The columns are its `count`, the `log_density` of the group given the rest, the
            `rmse` and `bias` of the predicted less the observed values, the `reduced_chi2`, and the `replication` that
            the scores stand for. Where a log density is an estimate, `log_density_error` gives its standard error.

        Examples
        --------
        >>> posterior.cross_validate(by="site")[["bias", "reduced_chi2"]].round(2)
                     bias  reduced_chi2
        block site
        ch4   coast  1.28          0.73
              hill  -0.07          0.00
              town  -1.20          0.55
        """
        own = self.inference.linear if isinstance(self.inference, LaplaceInference) else self.inference
        whole = own if isinstance(own, SampledInference) else self._offered(own.holdout, "held-out scores")
        with self.problem.naming_faults():
            return self._named(cross_validate(self.problem, whole, by))
