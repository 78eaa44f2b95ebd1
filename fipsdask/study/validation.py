"""Observations that are modelled but not fitted: their series before and after the fit, and their scores."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from fipsdask.draws.draws import Draws
from fipsdask.draws.summary import summarize
from fipsdask.linalg.arrays import Floats
from fipsdask.model.covariances.covariance import Covariance
from fipsdask.model.operators.matrices import Array
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import BLOCK, Space
from fipsdask.model.vector import Vector
from fipsdask.posterior.posterior import Posterior

STAGES = ("prior", "posterior")
ENDS = (0.025, 0.975)
DRAWS, MOST_SOLVES = 1000, 500  # the second is what exact intervals may take in the iterative method


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The observations that a study models but does not fit, as `Study.held_out` gives them.

    Attributes
    ----------
    obs, obs_cov, forward, offset
        As a `Problem` has them, on the state of the study's problem.
    rows : pandas.DataFrame
        What else is known of each observation, such as its `units`, and the `begin` and `end` of its period.

    Examples
    --------
    >>> study = fd.Study(fd.examples.study_settings())
    >>> held_out, posterior = study.held_out(), fd.solve(study.problem())
    """

    obs: Vector
    obs_cov: Covariance
    forward: Operator
    offset: Vector
    rows: pd.DataFrame

    def series(self, posterior: Posterior, count: int = DRAWS, seed: int = 0) -> pd.DataFrame:
        """Return each observation beside what the prior and the posterior predict for it.

        Parameters
        ----------
        posterior : Posterior
            That of the study's problem.
        count, seed : int, optional
            The count and the seed of the draws that give the intervals, unless the posterior is Gaussian, where they
            are exact.

        Returns
        -------
        pandas.DataFrame
            `observed`, and for each of "prior" and "posterior" its `_mean`, `_std`, and the ends `_low` and `_high`
            of its 95% interval. The last three include the observation's error, and are NaN for an improper prior.

        Examples
        --------
        >>> series = held_out.series(posterior)
        >>> series[["observed", "prior_mean", "posterior_mean"]].iloc[0].round().to_dict()
        {'observed': 1939.0, 'prior_mean': 1930.0, 'posterior_mean': 1938.0}
        """
        problem = posterior.problem
        before, flat = problem.prior.values.copy(), problem.prior_cov.flat
        before[flat] = posterior.mean.values[flat]  # a flat prior has no mean of its own
        modelled = self.forward.on(self.obs.space, posterior.space, "the held-out rows", "", "the posterior")
        means = modelled.times(np.column_stack([before, posterior.mean.values])) + self.offset.values[:, None]
        if _is_exact(posterior, len(self.obs)):
            spreads = [_normal(mean, std) for mean, std in zip(means.T, self._stds(posterior), strict=True)]
        else:
            prior = None if problem.improper else _prior_draws(posterior, count, seed)
            spreads = [self._drawn(own) for own in (prior, posterior.draws(count, seed))]
        columns = {"observed": self.obs.values}
        for stage, mean, (std, low, high) in zip(STAGES, means.T, spreads, strict=True):
            columns |= {f"{stage}_mean": mean, f"{stage}_std": std, f"{stage}_low": low, f"{stage}_high": high}
        return pd.DataFrame(columns, self.obs.space.index)

    @staticmethod
    def scores(series: pd.DataFrame) -> pd.DataFrame:
        """Return how well the prior and the posterior predict each site.

        Parameters
        ----------
        series : pandas.DataFrame
            The result of `series`.

        Returns
        -------
        pandas.DataFrame
            For each gas and site, its `count` and four scores of "prior" and of "posterior". They are `_bias` (modelled
            less observed), `_rmse`, `_correlation`, and `_coverage`: the share of the observations that lie within
            their 95% intervals.

        Examples
        --------
        >>> held_out.scores(series)[["count", "prior_rmse", "posterior_rmse"]].round(1)
                     count  prior_rmse  posterior_rmse
        block site
        ch4   Coast     16        12.7             1.4
        """
        return series.groupby([BLOCK, "site"], sort=False).apply(_scores).astype({"count": int})

    def _stds(self, posterior: Posterior) -> Floats:
        """Return the stds of the predictions, the prior's and then the posterior's."""
        found = []
        for _, block in self.forward.matrix.blocks():
            W = Operator(Array.of(block), Space({"rows": pd.RangeIndex(block.height)}), self.forward.cols)
            found.append(posterior.uncertainty(W)[["prior_std", "posterior_std"]].to_numpy().T)
        stds = np.hypot(np.hstack(found), np.sqrt(self.obs_cov.variances.values / posterior.gamma))
        return np.where(np.isinf(stds), np.nan, stds)

    def _drawn(self, states: Draws | None) -> Floats:
        if states is None:
            return np.full((3, len(self.obs)), np.nan)
        predicted = states.predict(self.forward, self.obs_cov, self.offset).data
        summary = summarize(xr.DataArray(predicted, dims=("draw", "row")), ENDS)
        return np.vstack([summary["std"], summary["quantiles"].transpose("quantile", "row")])


def _is_exact(posterior: Posterior, rows: int) -> bool:
    is_gaussian = not posterior.problem.parameters and not posterior.is_sampled
    return is_gaussian and (posterior.method != "iterative" or rows <= MOST_SOLVES)


def _prior_draws(posterior: Posterior, count: int, seed: int) -> Draws:
    drawn = posterior.problem.draws(count, seed, workdir=posterior.inference.data.scratch.folder)
    drawn.origin = replace(drawn.origin, gamma=posterior.gamma)
    return drawn


def _normal(mean: Floats, std: Floats) -> Floats:
    return np.vstack([std, *(mean + special.ndtri(end) * std for end in ENDS)])


def _scores(own: pd.DataFrame) -> pd.Series:
    observed, found = own["observed"], {"count": float(len(own))}
    for stage in STAGES:
        modelled, low, high = (own[f"{stage}_{name}"] for name in ("mean", "low", "high"))
        errors, varies = modelled - observed, min(observed.nunique(), modelled.nunique()) > 1
        found |= {
            f"{stage}_bias": errors.mean(),
            f"{stage}_rmse": np.sqrt((errors**2).mean()),
            f"{stage}_correlation": modelled.corr(observed) if varies else np.nan,
            f"{stage}_coverage": observed.between(low, high).mean() if low.notna().all() else np.nan,
        }
    return pd.Series(found)
