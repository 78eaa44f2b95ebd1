"""What the state is, and how certain that is."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from fipsdask.model.covariances.covariance import Covariance
from fipsdask.model.operators.operator import Operator
from fipsdask.model.vector import Vector
from fipsdask.posterior import aggregates, resolution
from fipsdask.posterior.members.basics import Basics

_DRAW_INSTEAD = "Use quantiles of draws."


class Estimates(Basics):
    """The members of a Posterior that describe the state and the Unknowns."""

    @cached_property
    def median(self) -> Vector:
        """The median of each element, as a Vector. Medians do not add up to totals.

        For a Gaussian posterior it is the mean. With Unknowns it is refused, unless the posterior `is_sampled`.

        Examples
        --------
        >>> posterior.median.values.round(2)
        array([11.97,  9.57])
        """
        values = self._offered(self.inference.median(self.mean.values), "a median in closed form", _DRAW_INSTEAD)
        return Vector(values, self.space)

    @cached_property
    def mode(self) -> Vector:
        """The peak of the density of x, with any Unknowns at their medians, as a Vector. It is no estimate of a total.

        For a Gaussian posterior it is the mean.

        Examples
        --------
        >>> posterior.mode.values.round(2)
        array([11.97,  9.57])
        """
        values = self._offered(self.inference.mode(self.mean.values), "a mode in closed form", _DRAW_INSTEAD)
        return Vector(values, self.space)

    @property
    def variances(self) -> Vector:
        """The variance of each element, which is the diagonal of Ŝ, as a Vector.

        Examples
        --------
        >>> posterior.variances.values.round(2)
        array([0.55, 0.55])
        """
        return Vector(self.inference.variances.value, self.space)

    @property
    def variances_error(self) -> Vector:
        """The Monte Carlo standard error of `variances`, as a Vector.

        It is 0 unless they come from random probes or from chains over the state.

        Examples
        --------
        >>> posterior.variances_error.values
        array([0., 0.])
        """
        return Vector(self.inference.variances.error, self.space)

    def uncertainty(self, W: Operator | None = None) -> pd.DataFrame:
        """Return the std of each aggregate before and after the observations.

        Parameters
        ----------
        W : Operator, optional
            The aggregates. By default they are the state's elements.

        Returns
        -------
        pandas.DataFrame
            The columns are `prior_std`, `posterior_std` and `reduction`, which is 1 - posterior_std / prior_std. Where
            the elements' stds are Monte Carlo estimates, `posterior_std_error` gives their standard error.

        Notes
        -----
        The reduction is NaN where the prior std is 0. A variance that an indefinite covariance makes negative beyond
        rounding gives NaN for its std and the reduction, with a warning on the logger "fipsdask".

        Examples
        --------
        >>> posterior.uncertainty(total).round(2)
                         prior_std  posterior_std  reduction
        block aggregate
        flux  total           2.83           0.78       0.72
        """
        prior, is_definite = self.problem.prior_cov.variances.values, not self.problem.indefinite
        if W is None:
            table = aggregates.uncertainty_table(prior, self.variances.values, np.abs(prior), self.space, is_definite)
            if np.any(error := self.inference.variances.error):
                table["posterior_std_error"] = (error / (2 * table["posterior_std"])).fillna(0.0)
            return self._named(table)
        rows, weights = self._weights(W)
        before, after = aggregates.variances(self.inference, weights)
        bound = replace(weights, values=abs(weights.values)).times(np.sqrt(np.abs(np.nan_to_num(prior, posinf=0)))) ** 2
        return self._named(aggregates.uncertainty_table(before, after, bound, rows, is_definite))

    @property
    def uncertainty_reduction(self) -> float:
        """How much the observations narrow the state as a whole: 1 - √(tr Ŝ / tr B).

        Examples
        --------
        >>> round(posterior.uncertainty_reduction, 2)
        0.63
        """
        before, after = self.problem.prior_cov.variances.values.sum(), self.variances.values.sum()
        return 1 - float(np.sqrt(after / before)) if before > 0 and after >= 0 else np.nan

    def cov(self, W: Operator | None = None) -> Covariance:
        """Return the posterior covariance WŜWᵀ of some aggregates.

        A result that would take over a quarter of the machine's memory is refused.

        Parameters
        ----------
        W : Operator, optional
            The aggregates. By default they are the state's elements.

        Returns
        -------
        Covariance

        Examples
        --------
        >>> posterior.cov().dense().round(2)
        array([[ 0.55, -0.25],
               [-0.25,  0.55]])
        """
        rows, weights = self._weights(W)
        covariance = aggregates.sandwich(self.inference.data, self.inference.covariance, weights, "covariance")
        return Covariance.computed(covariance, rows)

    def correlation(self, W: Operator | None = None) -> pd.DataFrame:
        """Return the posterior correlations between aggregates.

        Near -1, the data tell the sum of two aggregates but not how it is split.

        Parameters
        ----------
        W : Operator, optional
            The aggregates. By default they are the state's elements.

        Returns
        -------
        pandas.DataFrame

        Examples
        --------
        >>> posterior.correlation().loc["flux", "flux"].round(2)
        region  north  south
        region
        north    1.00  -0.44
        south   -0.44   1.00
        """
        covariance = self.cov(W)
        return self._named(resolution.correlation(covariance.dense(), covariance.space))

    @cached_property
    def unknowns(self) -> pd.DataFrame:
        """The posterior mean, std and quantiles of each Unknown, as a DataFrame.

        If a sampler found them, it also has the columns `r_hat` and `effective_size`.

        Examples
        --------
        >>> known, errors = posterior.problem, fd.Independent().with_std(fd.Unknown("sigma", stats.lognorm(0.3)))
        >>> fd.solve(fd.Problem(known.prior, known.prior_cov, known.obs, errors, known.forward)).unknowns.round(1)
                 mean  std  q0.025  q0.5  q0.975
        unknown
        sigma     1.0  0.3     0.5   0.9     1.7
        """
        return self._named(self.inference.unknowns)

    @cached_property
    def best_evidence(self) -> pd.Series:
        """The values of the Unknowns at which the evidence is highest, within their priors' range, as a Series.

        Examples
        --------
        >>> known, errors = posterior.problem, fd.Independent().with_std(fd.Unknown("sigma", stats.lognorm(0.3)))
        >>> inferred = fd.solve(fd.Problem(known.prior, known.prior_cov, known.obs, errors, known.forward))
        >>> inferred.best_evidence.round(1).to_dict()
        {'sigma': 0.6}
        """
        found = self._offered(self.inference.best_evidence, "an evidence in closed form")
        return pd.Series(found, self.problem.parameters.labels, float, "best_evidence")
