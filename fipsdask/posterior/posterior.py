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
    """The distribution of the state given the observations, with the mean `mean` and the covariance Ŝ, from `solve`.

    Beyond the mean, each member is computed when first asked for, on the client that is current then.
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
        return Vector(self.inference.mean if self._mean is None else self._mean, self.space)

    @property
    def space(self) -> Space:
        return self.problem.prior.space

    @property
    def plan(self) -> Plan:
        return self.inference.data.plan

    @property
    def method(self) -> str:
        return self.plan.method

    @cached_property
    def median(self) -> Vector:
        """Each element's median: the mean if Gaussian, and below it if lognormal. Medians do not add up."""
        values = self._offered(self.inference.median(self.mean.values), "a median in closed form", _DRAW_INSTEAD)
        return Vector(values, self.space)

    @cached_property
    def mode(self) -> Vector:
        """The peak of the density of x, with any Unknowns at their medians. It is no estimate of a total."""
        values = self._offered(self.inference.mode(self.mean.values), "a mode in closed form", _DRAW_INSTEAD)
        return Vector(values, self.space)

    @property
    def variances(self) -> Vector:
        """The diagonal of Ŝ."""
        return Vector(self.inference.variances.value, self.space)

    @property
    def variances_error(self) -> Vector:
        """The Monte Carlo standard error of `variances`. It is 0 unless they are iterated or sampled."""
        return Vector(self.inference.variances.error, self.space)

    def cov(self, W: Operator | None = None) -> Covariance:
        """Return WŜWᵀ, the covariance of aggregates: by default, of the state's elements."""
        rows, weights = self._weights(W)
        covariance = aggregates.sandwich(self.inference.data, self.inference.covariance, weights, "covariance")
        return Covariance.computed(covariance, rows)

    def correlation(self, W: Operator | None = None) -> pd.DataFrame:
        """Return the correlations between aggregates. Near -1, the data know the sum of two but not its split."""
        covariance = self.cov(W)
        return resolution.correlation(covariance.dense(), covariance.space)

    def averaging_kernel(self, W: Operator | None = None) -> Operator:
        """Return WAW⁺: how the estimate of each aggregate (a row) responds to the truth of each (a column)."""
        (rows, weights), times = self._weights(W), self._offered(self.inference.kernel, "an averaging kernel")
        kernel = aggregates.sandwich(self.inference.data, times, weights, "kernel")
        return Operator(kernel if W is None else aggregates.times_pseudoinverse(kernel, weights), rows, rows)

    def uncertainty(self, W: Operator | None = None) -> pd.DataFrame:
        """Return `prior_std`, `posterior_std` and `reduction` for each row of W: by default, each element.

        The reduction is 1 - posterior_std / prior_std, and NaN where the prior std is 0. A variance that an
        indefinite covariance makes negative gives NaN and a logged warning. Raises TypeError if W is not an
        Operator, and ValueError if its columns are not the state's labels. Where the elements' stds are Monte
        Carlo estimates, a fourth column `posterior_std_error` gives their standard error.
        """
        prior, is_definite = self.problem.prior_cov.variances.values, not self.problem.indefinite
        if W is None:
            table = aggregates.uncertainty_table(prior, self.variances.values, np.abs(prior), self.space, is_definite)
            if np.any(error := self.inference.variances.error):
                table["posterior_std_error"] = (error / (2 * table["posterior_std"])).fillna(0.0)
            return table
        rows, weights = self._weights(W)
        before, after = aggregates.variances(self.inference, weights)
        bound = replace(weights, values=abs(weights.values)).times(np.sqrt(np.abs(np.nan_to_num(prior, posinf=0)))) ** 2
        return aggregates.uncertainty_table(before, after, bound, rows, is_definite)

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
        """The degrees of freedom for signal, tr A."""
        return float(self._dofs.value)

    @property
    def dofs_error(self) -> float:
        """The Monte Carlo standard error of `dofs`."""
        return float(self._dofs.error)

    @cached_property
    def dofs_by_block(self) -> pd.Series:
        """Each block's part of `dofs`. Any Monte Carlo error of `dofs` falls on the largest block."""
        kernel = self._offered(self.inference.kernel, "degrees of freedom for signal")
        return resolution.dofs_by_block(self.inference.data, kernel, self.dofs)

    @property
    def reduced_chi2(self) -> float:
        """The data plus prior misfit at the mean, per observation. It is near 1 if the errors are as stated.

        For a sampled posterior it is the data's misfit alone, averaged over the draws. Under `StudentT` errors each
        squared residual is multiplied by its weight.
        """
        return self.inference.misfit / len(self.problem.obs) if len(self.problem.obs) else np.nan

    @property
    def _log_evidence(self) -> Estimate:
        return self._offered(self.inference.log_evidence, "an evidence in closed form")

    @property
    def log_evidence(self) -> float:
        """log p(y), the density of the observations under the prior. A flat prior counts as a density of 1."""
        return float(self._log_evidence.value)

    @property
    def log_evidence_error(self) -> float:
        """The Monte Carlo standard error of `log_evidence`."""
        return float(self._log_evidence.error)

    @property
    def uncertainty_reduction(self) -> float:
        """1 - √(tr Ŝ / tr B)."""
        before, after = self.problem.prior_cov.variances.values.sum(), self.variances.values.sum()
        return 1 - float(np.sqrt(after / before)) if before > 0 and after >= 0 else np.nan

    @cached_property
    def sample(self) -> ObservationSample:
        """Observations spread evenly over the problem: all of a small one, and at most about 20,000."""
        with self.problem.naming_faults():
            picked = self.inference.rows
        rows, observed = self.problem.row_pass.order[picked.places], self.problem.obs.space
        block = picked.take(np.argsort(rows)).block
        space = observed.where(np.bincount(rows, minlength=observed.size) > 0)
        return ObservationSample(np.sort(rows), Operator(matrices.Array.of(block), space, self.space))

    @cached_property
    def _modeled(self) -> Floats:
        states = np.column_stack([self.mean.values, self.problem.prior.values])
        if share_of(self.problem.row_pass) == 1 and len(self.sample.rows) == len(self.problem.obs):
            modeled = self.sample.forward.matrix.times(states)
        else:
            with self.problem.naming_faults():
                modeled = self.inference.data.forward_times(states)
        return modeled if self.problem.offset is None else modeled + self.problem.offset.values[:, None]

    @property
    def modeled_obs(self) -> Vector:
        """H mean + offset. It takes a pass over H, which gives `prior_modeled_obs` too."""
        return Vector(self._modeled[:, 0], self.problem.obs.space)

    @property
    def prior_modeled_obs(self) -> Vector:
        """H prior + offset."""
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
        """Each Unknown's posterior mean, std and quantiles; from a sampler also its R-hat and effective size."""
        return self.inference.unknowns

    @cached_property
    def best_evidence(self) -> pd.Series:
        """The values of the Unknowns at which the evidence is highest, within the range of their priors."""
        found = self._offered(self.inference.best_evidence, "an evidence in closed form")
        return pd.Series(found, self.problem.parameters.labels, float, "best_evidence")

    @property
    def is_sampled(self) -> bool:
        """Whether the moments come from chains, as with a Lognormal block, and so have Monte Carlo errors."""
        return self.inference.is_sampled

    @property
    def _samples(self) -> PosteriorSamples:
        if (samples := self.inference.samples) is None:
            raise AttributeError("Only a sampled posterior has chains of its state, and this one's moments are exact.")
        return samples

    @property
    def diagnostics(self) -> pd.DataFrame:
        """Each element's `r_hat`, `effective_size` and `mean_error`, if the posterior `is_sampled`."""
        table = pd.DataFrame(self._samples.diagnostics(slice(self.space.size)), self.space.index)
        return table.assign(mean_error=np.sqrt(self.variances.values / table["effective_size"].fillna(np.inf)))

    @property
    def divergences(self) -> int:
        """How many of the chains' steps diverged."""
        return self._samples.divergences

    def deviations(self, W: Operator) -> Floats:
        """Return W(x - mean) for each of the draws that the moments come from, chain after chain: draw x row."""
        return self._samples.deviations(self._weights(W)[1])

    def gamma_sweep(self, gammas: Iterable[float]) -> pd.DataFrame:
        """Return the evidence, chi-squared and DOFS for each gamma, with their errors if they are estimates."""
        names, errors = ["log_evidence", "reduced_chi2", "dofs"], ["log_evidence_error", "dofs_error"]
        index = pd.Index(list(islice(gammas, limits.GAMMAS + 1)), float, name="gamma")
        if len(index) > limits.GAMMAS:
            raise InputError(f"A sweep takes at most {limits.GAMMAS:,} gammas. Give fewer.")
        posteriors = (Posterior(self.problem, self.inference.with_gamma(checked_gamma(gamma))) for gamma in index)
        rows = [[getattr(each, name) for name in names + errors] for each in posteriors]
        table = pd.DataFrame(rows, index, names + errors)
        return table if table[errors].any(axis=None) else table[names]

    def with_gamma(self, gamma: float) -> Posterior:
        """Return the posterior for another gamma (not a factor on this one's), reusing the heavy step."""
        inference = self.inference.with_gamma(checked_gamma(gamma))
        return Posterior(self.problem, inference, inference.mean)

    def draws(self, count: int, seed: int | None = None, chunk: int | None = None) -> Draws:
        """Return lazy draws, made `chunk` to a task. A seed gives the same draws for any chunk and cluster."""
        if chunk is None:
            chunk = default_chunk(count, self.plan.panel, self.plan.resources.slots)
        own = self.inference
        source = own.draws if seed is None else partial(resumable_draws, own)  # no later call has the same entropy
        return generate(source, self.problem, count, seed, chunk, own.scratch, self.gamma, own.chains)

    def cross_validate(self, by: Any = None) -> pd.DataFrame:
        """Return how well the other observations predict each group, as solving without the group would.

        `by` is as in `aggregate.sum`, on the observations; without it, each observation is a group. The columns
        are `count`, `log_density`, `rmse`, `bias` (predicted less observed), `reduced_chi2`, and the `replication`
        that the scores stand for. Where a log density is an estimate, `log_density_error` gives its standard error.
        A sampled posterior reweights its draws where that can be trusted, and otherwise is sampled again.
        """
        own = self.inference
        whole = own if isinstance(own, SampledInference) else self._offered(own.holdout, "held-out scores")
        with self.problem.naming_faults():
            return cross_validate(self.problem, whole, by)

    def worth(self, W: Operator, by: Any = None) -> pd.DataFrame:
        """Return the posterior std of each row of W (a column) without each group of observations (a row).

        `by` is as in `cross_validate`. A std is infinite if it rests on a flat element that only the group sees.
        With Unknowns, each group takes a solve, since they too are inferred without it.
        """
        with self.problem.naming_faults():
            return worth(self.problem, self.inference, *self._weights(W), by)

    def candidates(
        self, W: Operator, forward: Operator, obs_cov: Any, by: Any = None, prior_cov: Any = None
    ) -> pd.DataFrame:
        """Return the posterior std of each row of W (a column) with each group of new observations (a row).

        Parameters
        ----------
        forward, obs_cov
            The new rows of H, and their errors. These are independent of the problem's, and divided by `gamma`.
        by
            The groups, as in `aggregate.sum`, on the rows of `forward`. Without it, each row is a group.
        prior_cov
            The prior of any blocks of `forward`'s columns that the state lacks, such as the offsets of new sites.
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
        """Choose up to `count` of the `candidates` in turn, each time the one that lowers W's summed variance most.

        The result has a row for each, in the order chosen, with the stds that it and those before it reach.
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
        """Compare statistics of the observations with those of `count` replications, as `fipsdask.check` does.

        The replications are new data from the existing groups, or with `prior`, from a new population.
        """
        if prior:
            drawn = self.problem.draws(count, seed, workdir=self.inference.data.scratch.folder)
            drawn.origin = replace(drawn.origin, gamma=self.gamma)
        else:
            drawn = self.draws(count, seed)
        return checks.check(drawn.predict(), statistic, level=level, block=block)

    def to_zarr(self, path: Location, overwrite: bool = False) -> None:
        """Save the posterior and its problem. It refers to H if that is in a problem store, and copies it if not."""
        statistics = dict(self.inference.to_arrays())
        if self.problem.parameters and self._is_confirmed:
            statistics[REVISION] = np.array([1])
        saved = Saved(self.method, self.gamma, self.mean.values, statistics)
        save_posterior(self.problem, saved, path, overwrite)

    def _repr_html_(self) -> str:
        facts = {"method": self.method, "gamma": f"{self.gamma:g}"}
        return notebook.sizes("Posterior", {"state": self.space.blocks, "obs": self.problem.obs.space.blocks}, facts)

    def __repr__(self) -> str:
        return f"Posterior(method={self.method!r}, gamma={self.gamma:g}, problem={self.problem})"
