"""Posterior: everything that a solved problem can say, whichever inference solved it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from fipsdask import limits
from fipsdask.draws.chunks import default_chunk
from fipsdask.draws.draws import Draws, generate
from fipsdask.errors import InputError, NotGaussianError
from fipsdask.inference.kept_draws import resumable_draws
from fipsdask.inference.nonlinear.laplace import LaplaceInference
from fipsdask.inference.protocol import Inference, PosteriorSamples
from fipsdask.inference.sampled.inference import SampledInference
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.blocks import Block
from fipsdask.model import notebook
from fipsdask.model.covariances.covariance import Covariance
from fipsdask.model.operators import matrices
from fipsdask.model.operators.operator import Operator, aggregation
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector
from fipsdask.posterior import aggregates, checks, resolution
from fipsdask.posterior.holdout.table import cross_validate
from fipsdask.posterior.network.candidates import Candidates
from fipsdask.posterior.network.worth import worth
from fipsdask.posterior.residuals import weights_and_pulls
from fipsdask.problem import Problem
from fipsdask.runtime.products import Products
from fipsdask.solvers.gaussian.protocol import Estimate
from fipsdask.solvers.planning.plan import Plan
from fipsdask.solvers.statistics.sample import share_of
from fipsdask.store.manifest import Location
from fipsdask.store.posterior import Saved, save_posterior

REVISION = "revision"  # the statistic that tells a saved posterior with Unknowns from one that needs `migration`
_CHECK_INSTEAD = "Use uncertainty(W) for what the data add, and check(...) for how well the model fits."
_DRAW_INSTEAD = "Use quantiles of draws."


def checked_gamma(gamma: float) -> float:
    if not isinstance(gamma, Real) or not 0 < float(gamma) < np.inf:
        raise InputError(f"gamma divides the observation error covariance, so it must be above 0, not {gamma!r}.")
    return float(gamma)


@dataclass(frozen=True)
class ObservationSample:
    """Some of the observations, with their rows of H in memory."""

    rows: Ints  # their positions in `problem.obs`, ascending
    forward: Operator


class Posterior:
    """What is known of the state after the observations, as `solve` and `open_posterior` give it.

    Its mean is x̂ and its covariance is Ŝ. Beyond the mean, each member is computed when you first ask for it, on the
    Dask client that is current then. With Unknowns, the members describe the whole posterior, and so include their
    spread.

    Many members take an aggregation W, such as `aggregate.sum` gives. It is an Operator on the labels of the state that
    fits in memory. Another type is a `TypeError`, and other labels are an `InputError`.

    Attributes
    ----------
    problem : Problem
        The problem that was solved.
    gamma : float
        The number that R was divided by.

    Examples
    --------
    >>> posterior = fd.solve(fd.examples.two_regions())
    >>> total = fd.aggregate.sum(posterior.space)
    >>> (total @ posterior.mean).values.round(2)
    array([21.54])
    """

    def __init__(
        self, problem: Problem, inference: Inference, mean: Floats | None = None, is_confirmed: bool = True
    ) -> None:
        self.problem, self.inference, self.gamma, self._mean = problem, inference, inference.gamma, mean
        self._is_confirmed = is_confirmed  # unless an earlier version saved the mean, and it could not be checked

    def _offered[T](self, capability: T | None, member: str, advice: str = _CHECK_INSTEAD) -> T:
        """Return a capability of the inference, or say that it lacks it."""
        if capability is None:
            why = "this one is sampled" if self.is_sampled else "this one is a mixture over its Unknowns"
            raise NotGaussianError(f"Only a Gaussian posterior has {member}, and {why}. {advice}")
        return capability

    @cached_property
    def mean(self) -> Vector:
        """The posterior mean x̂, as a Vector. It is the estimate that adds up to totals.

        Examples
        --------
        >>> posterior.mean["flux"].round(2).to_dict()
        {'north': 11.97, 'south': 9.57}
        """
        return Vector(self.inference.mean if self._mean is None else self._mean, self.space)

    @property
    def space(self) -> Space:
        """The labels of the state.

        Examples
        --------
        >>> posterior.space
        Space(flux: 2 by region)
        """
        return self.problem.prior.space

    @property
    def plan(self) -> Plan:
        """The `Plan` by which the problem was solved.

        Examples
        --------
        >>> posterior.plan.passes
        1
        """
        return self.inference.data.plan

    @property
    def method(self) -> str:
        """The name of the method that solved the problem.

        Examples
        --------
        >>> posterior.method
        'state'
        """
        return self.plan.method

    @property
    def products(self) -> int:
        """How many products with a matrix-free H or its adjoint this solve has taken so far, or 0 if H is stored.

        The count includes the check of the adjoint, and everything that was asked of this posterior, of its draws
        and of those that `with_gamma` made from it.
        """
        forward = self.problem.forward.matrix
        return forward.count if isinstance(forward, Products) else 0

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

        For a Gaussian posterior it is the mean. With Unknowns it is refused, unless the posterior `is_sampled`.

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
        """The Monte Carlo standard error of `variances`, as a Vector. It is 0 where they are exact.

        Examples
        --------
        >>> posterior.variances_error.values
        array([0., 0.])
        """
        return Vector(self.inference.variances.error, self.space)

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
        return resolution.correlation(covariance.dense(), covariance.space)

    def averaging_kernel(self, W: Operator | None = None) -> Operator:
        r"""Return how the estimate of each aggregate responds to the truth of each.

        It is the identity where the data decide, and zero where the prior does. With W⁺ for the pseudoinverse:

        .. math:: W A W^+, \qquad A = \gamma \hat S H^T R^{-1} H

        A result that would take over a quarter of the machine's memory is refused.

        Parameters
        ----------
        W : Operator, optional
            The aggregates. By default they are the state's elements.

        Returns
        -------
        Operator
            It has a row for each estimate, and a column for each truth.

        Examples
        --------
        >>> posterior.averaging_kernel().dense().round(2)
        array([[0.86, 0.06],
               [0.06, 0.86]])
        """
        (rows, weights), times = self._weights(W), self._offered(self.inference.kernel, "an averaging kernel")
        kernel = aggregates.sandwich(self.inference.data, times, weights, "kernel")
        return Operator(kernel if W is None else aggregates.times_pseudoinverse(kernel, weights), rows, rows)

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

    def _named(self, table: pd.DataFrame) -> pd.DataFrame:
        table.attrs |= self._attrs
        return table

    @property
    def _attrs(self) -> dict[str, str]:
        return {"approximation": "Laplace"} if self.is_laplace else {}

    def _weights(self, W: Operator | None) -> tuple[Space, Block]:
        if W is None:
            return self.space, matrices.identity(self.space.size).whole()
        W = aggregation(W, self.space)
        return W.rows, W.matrix.whole()

    @property
    def _dofs(self) -> Estimate:
        return self._offered(self.inference.dofs, "degrees of freedom for signal")

    @property
    def dofs(self) -> float:
        """The degrees of freedom for signal: how many independent numbers the data have determined.

        It is the trace of the `averaging_kernel`.

        Examples
        --------
        >>> round(posterior.dofs, 2)
        1.72
        """
        return float(self._dofs.value)

    @property
    def dofs_error(self) -> float:
        """The Monte Carlo standard error of `dofs`. It is 0 where that is exact.

        Examples
        --------
        >>> posterior.dofs_error
        0.0
        """
        return float(self._dofs.error)

    @cached_property
    def dofs_by_block(self) -> pd.Series:
        """Each block's part of `dofs`, as a Series. Any Monte Carlo error of `dofs` falls on the largest block.

        Examples
        --------
        >>> posterior.dofs_by_block.round(2).to_dict()
        {'flux': 1.72}
        """
        kernel = self._offered(self.inference.kernel, "degrees of freedom for signal")
        return resolution.dofs_by_block(self.inference.data, kernel, self.dofs)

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
    def _modeled(self) -> Floats:
        states = np.column_stack([self.mean.values, self.problem.prior.values])
        is_at_hand = self.plan.products is None and share_of(self.problem.row_pass) == 1
        if is_at_hand and len(self.sample.rows) == len(self.problem.obs):
            modeled = self.sample.forward.matrix.times(states)
        else:
            with self.problem.naming_faults():
                modeled = self.inference.data.forward_times(states)
        return modeled if self.problem.offset is None else modeled + self.problem.offset.values[:, None]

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
    def observation_weights(self) -> Vector:
        """How much each observation counted, relative to a Gaussian error whose std is its scale.

        Under `StudentT` errors it is the posterior mean of (df + 1) / (df + e²/s²), for the error e and the scale s.
        That is 1 on average, and near 0 for an outlier. Under Gaussian errors it is 1.
        """
        if (df := self.problem.obs_cov.df) is None:
            return Vector(1.0, self.problem.obs.space)
        with self.problem.naming_faults():
            return Vector(np.where(np.isinf(df), 1.0, weights_and_pulls(self.inference)[0]), self.problem.obs.space)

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
        return self.inference.unknowns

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

    @property
    def is_sampled(self) -> bool:
        """Whether the moments come from chains, as with a `Lognormal` block, and so have Monte Carlo errors.

        Such a posterior raises `NotGaussianError` for the members that need a Gaussian one, such as `dofs`.

        Examples
        --------
        >>> posterior.is_sampled
        False
        """
        return self.inference.is_sampled

    @property
    def is_laplace(self) -> bool:
        """Whether a `Nonlinear` model is replaced by its tangent at the mode, as ``solve(problem, sample=False)`` does.

        The mode is then exact, but the mean, the stds and the draws are approximate. See `nonlinearity`.

        Examples
        --------
        >>> posterior.is_laplace
        False
        """
        return isinstance(self.inference, LaplaceInference)

    @property
    def nonlinearity(self) -> float:
        """How far a Laplace result is from the true posterior. It is 0 for any other result.

        It is the std of log(true density / approximate density) over 32 draws, and infinite if the model fails at
        one. To first order, no mean is wrong by more than this many posterior stds. Above 0.5, `solve` logs a warning.

        Examples
        --------
        >>> posterior.nonlinearity
        0.0
        """
        return self.inference.nonlinearity if isinstance(self.inference, LaplaceInference) else 0.0

    @property
    def _samples(self) -> PosteriorSamples:
        if (samples := self.inference.samples) is None:
            raise AttributeError("Only a sampled posterior has chains of its state, and this one's moments are exact.")
        return samples

    @property
    def diagnostics(self) -> pd.DataFrame:
        """How well the chains have converged: each element's `r_hat`, `effective_size` and `mean_error`.

        It is an `AttributeError` unless the posterior `is_sampled`. So are `divergences` and `deviations`.

        Examples
        --------
        >>> known, positive = posterior.problem, fd.Lognormal(fd.Independent().with_std(0.2))
        >>> problem = fd.Problem(known.prior, positive, known.obs, known.obs_cov, known.forward)
        >>> sampled = fd.solve(problem, effective_size=100)
        >>> bool(sampled.diagnostics["r_hat"].max() < 1.05)
        True
        """
        table = pd.DataFrame(self._samples.diagnostics(slice(self.space.size)), self.space.index)
        return table.assign(mean_error=np.sqrt(self.variances.values / table["effective_size"].fillna(np.inf)))

    @property
    def divergences(self) -> int:
        """How many of the chains' steps diverged. Such steps show that the sampler could not follow the posterior.

        Examples
        --------
        With the `sampled` posterior of the example of `diagnostics`:

        >>> sampled.divergences
        0
        """
        return self._samples.divergences

    def deviations(self, W: Operator) -> Floats:
        """Return W(x - x̂) in each of the draws that a sampled posterior's moments come from.

        Parameters
        ----------
        W : Operator
            The aggregates.

        Returns
        -------
        numpy.ndarray
            It has a row for each draw, chain after chain, and a column for each aggregate.

        Examples
        --------
        With the `sampled` posterior of the example of `diagnostics`:

        >>> sampled.deviations(total).shape[1]
        1
        """
        return self._samples.deviations(self._weights(W)[1])

    def gamma_sweep(self, gammas: Iterable[float]) -> pd.DataFrame:
        """Return the evidence, the misfit and the DOFS for each of several gammas, to help in choosing one.

        Parameters
        ----------
        gammas : iterable of float
            The numbers to divide R by.

        Returns
        -------
        pandas.DataFrame
            It has a row for each gamma. If the figures are estimates, their errors are columns too.

        Examples
        --------
        >>> posterior.gamma_sweep([0.5, 1, 2]).round(2)
               log_evidence  reduced_chi2  dofs
        gamma
        0.5           -5.93          0.40  1.52
        1.0           -5.62          0.52  1.72
        2.0           -5.43          0.67  1.85
        """
        names, errors = ["log_evidence", "reduced_chi2", "dofs"], ["log_evidence_error", "dofs_error"]
        index = pd.Index(list(islice(gammas, limits.GAMMAS + 1)), float, name="gamma")
        if len(index) > limits.GAMMAS:
            raise InputError(f"A sweep takes at most {limits.GAMMAS:,} gammas. Give fewer.")
        posteriors = (Posterior(self.problem, self.inference.with_gamma(checked_gamma(gamma))) for gamma in index)
        rows = [[getattr(each, name) for name in names + errors] for each in posteriors]
        table = pd.DataFrame(rows, index, names + errors)
        return table if table[errors].any(axis=None) else table[names]

    def with_gamma(self, gamma: float) -> Posterior:
        """Return the posterior for another gamma, reusing what was computed.

        Parameters
        ----------
        gamma : float
            The number to divide R by. It replaces this posterior's gamma, and does not multiply it.

        Returns
        -------
        Posterior

        Examples
        --------
        >>> posterior.with_gamma(0.1).mean.values.round(2)
        array([10.88, 10.03])
        """
        inference = self.inference.with_gamma(checked_gamma(gamma))
        return Posterior(self.problem, inference, inference.mean)

    def draws(self, count: int, seed: int | None = None, chunk: int | None = None) -> Draws:
        """Return lazy draws from the posterior, which give quantiles and the distribution of any function of the state.

        Parameters
        ----------
        count : int
            How many draws to make.
        seed : int, optional
            For a given method, a seed gives the same draws on any cluster and in any chunks. Where the posterior
            `is_sampled`, a cluster of another size gives other draws from the same posterior.
        chunk : int, optional
            How many draws one task makes. By default the plan decides.

        Returns
        -------
        Draws

        Examples
        --------
        >>> (total @ posterior.draws(1000, seed=1)).quantile([0.025, 0.975]).round().to_numpy()
        array([[20., 23.]])
        """
        if chunk is None:
            chunk = default_chunk(count, self.plan.panel, self.plan.resources.slots)
        own = self.inference
        source = own.draws if seed is None else partial(resumable_draws, own)  # no later call has the same entropy
        return generate(source, self.problem, count, seed, chunk, own.scratch, self.gamma, own.chains, self._attrs)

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
            return cross_validate(self.problem, whole, by)

    def worth(self, W: Operator, by: Any = None) -> pd.DataFrame:
        """Return how uncertain some aggregates would be without each group of observations.

        With Unknowns, each group takes a solve, since they too are inferred without it.

        Parameters
        ----------
        W : Operator
            The aggregates.
        by : optional
            The groups of observations, in any form that `aggregate.sum` takes. By default each observation is one.

        Returns
        -------
        pandas.DataFrame
            The posterior stds, with a row for each group that is left out and a column for each aggregate. A std is
            infinite if it rests on a flat element that only the group sees.

        Examples
        --------
        >>> posterior.worth(total, by="site").loc["ch4", "flux"].round(2)
        aggregate  total
        site
        coast       0.91
        hill        0.91
        town        1.26
        """
        with self.problem.naming_faults():
            return worth(self.problem, self.inference, *self._weights(W), by)

    def candidates(
        self, W: Operator, forward: Operator, obs_cov: Any, by: Any = None, prior_cov: Any = None
    ) -> pd.DataFrame:
        """Return how uncertain some aggregates would be with each group of new observations.

        The answer does not depend on the values that would be observed, so a new site needs only its rows of H.

        Parameters
        ----------
        W : Operator
            The aggregates.
        forward : Operator
            The new rows of H.
        obs_cov : covariance model
            Their errors. These are independent of the problem's own, and are divided by `gamma`.
        by : optional
            The groups of new rows, in any form that `aggregate.sum` takes. By default each row is one.
        prior_cov : covariance model, optional
            The prior of any blocks of `forward`'s columns that the state lacks, such as the offsets of new sites.

        Returns
        -------
        pandas.DataFrame
            The posterior stds, with a row for each group that is added and a column for each aggregate.

        Examples
        --------
        >>> sites = fd.Space({"ch4": pd.Index(["dune", "fen"], name="site")})
        >>> new = fd.Operator(np.array([[2.0, 0.0], [1.0, 1.0]]), sites, posterior.space)
        >>> posterior.candidates(total, new, fd.Independent(), by="site").loc["ch4", "flux"].round(2)
        aggregate  total
        site
        dune        0.71
        fen         0.62
        """
        return Candidates.of(self.inference, self.problem, self._weights(W), forward, obs_cov, by, prior_cov).each()

    def design(
        self,
        W: Operator,
        forward: Operator,
        obs_cov: Any,
        by: Any = None,
        count: int | None = None,
        prior_cov: Any = None,
    ) -> pd.DataFrame:
        """Choose among groups of new observations, such as sites that could be built.

        It chooses one at a time, each time the one that lowers the sum of the aggregates' variances most. It does not
        try every combination.

        Parameters
        ----------
        W, forward, obs_cov, by, prior_cov
            The aggregates and the new observations, as for `candidates`.
        count : int, optional
            The most groups to choose. By default all are ranked.

        Returns
        -------
        pandas.DataFrame
            It has a row for each group in the order chosen, with the stds that it and those before it reach.

        Examples
        --------
        With the `new` rows of the example of `candidates`:

        >>> posterior.design(total, new, fd.Independent(), by="site").loc["ch4", "flux"].round(2)
        aggregate  total
        site
        fen         0.62
        dune        0.58
        """
        offered = Candidates.of(self.inference, self.problem, self._weights(W), forward, obs_cov, by, prior_cov)
        return offered.design(count)

    def check(
        self,
        statistic: checks.Statistics,
        count: int = 1000,
        seed: int | None = None,
        *,
        prior: bool = False,
        level: float = 0.95,
        block: str | None = None,
    ) -> pd.DataFrame:
        """Compare statistics of the observations with those of observations that the model simulates.

        Parameters
        ----------
        statistic : str, function, or a list or dict of these
            "mean", "std", "min", "max" or a function, as for `fipsdask.check`.
        count : int, default 1000
            How many sets of observations to simulate.
        seed : int, optional
            A seed, which makes the result repeatable.
        prior : bool, default False
            Whether to simulate from the prior, which must be proper. Otherwise they come from the posterior.
        level : float, default 0.95
            The probability of the central interval.
        block : str, optional
            The block of observations to check. By default each is checked by itself.

        Returns
        -------
        pandas.DataFrame
            The table of `fipsdask.check`. A `tail_probability` near 0 or 1 is a misfit.

        Examples
        --------
        >>> posterior.check("max", seed=1)[["observed", "mean", "tail_probability"]].round(1)
                         observed  mean  tail_probability
        block statistic
        ch4   max            22.0  21.5               0.4
        """
        if prior:
            drawn = self.problem.draws(count, seed, workdir=self.inference.data.scratch.folder)
            drawn.origin = replace(drawn.origin, gamma=self.gamma)
        else:
            drawn = self.draws(count, seed)
        return checks.check(drawn.predict(), statistic, level=level, block=block)

    def to_zarr(self, path: Location, overwrite: bool = False) -> None:
        """Save the posterior with its problem, for `open_posterior`.

        If H is in a problem's store, the posterior refers to it there. Otherwise H is copied.

        Parameters
        ----------
        path : path or str
            A folder, or "s3://bucket/path".
        overwrite : bool, default False
            Whether to replace a posterior that is stored there.

        Examples
        --------
        >>> posterior.to_zarr("posterior.zarr")
        """
        statistics = dict(self.inference.to_arrays())
        if self.problem.parameters and self._is_confirmed:
            statistics[REVISION] = np.array([1])
        saved = Saved(self.method, self.gamma, self.mean.values, statistics)
        save_posterior(self.problem, saved, path, overwrite)

    def _repr_html_(self) -> str:
        facts = {"method": self.method, "gamma": f"{self.gamma:g}"} | self._attrs
        return notebook.sizes("Posterior", {"state": self.space.blocks, "obs": self.problem.obs.space.blocks}, facts)

    def __repr__(self) -> str:
        laplace = f"Laplace approximation, nonlinearity={self.nonlinearity:.2g}, " if self.is_laplace else ""
        return f"Posterior({laplace}method={self.method!r}, gamma={self.gamma:g}, problem={self.problem})"
