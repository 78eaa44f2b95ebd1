"""Posterior: everything that a solved problem can say, whichever inference solved it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import islice
from numbers import Real

import numpy as np
import pandas as pd

from fipsdask import limits
from fipsdask.draws.chunks import default_chunk
from fipsdask.draws.draws import Draws, generate
from fipsdask.errors import InputError
from fipsdask.inference.kept_draws import resumable_draws
from fipsdask.model import notebook
from fipsdask.posterior import checks
from fipsdask.posterior.members.diagnostics import Diagnostics
from fipsdask.posterior.members.estimates import Estimates
from fipsdask.posterior.members.fit import Fit
from fipsdask.posterior.members.information import Information
from fipsdask.store.manifest import Location
from fipsdask.store.posterior import Saved, save_posterior

REVISION = "revision"  # the statistic that tells a saved posterior with Unknowns from one that needs `migration`


def checked_gamma(gamma: float) -> float:
    if not isinstance(gamma, Real) or not 0 < float(gamma) < np.inf:
        raise InputError(f"gamma divides the observation error covariance, so it must be above 0, not {gamma!r}.")
    return float(gamma)


class Posterior(Diagnostics, Information, Fit, Estimates):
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
        named = f"{self.approximation} approximation, " if self.approximation else ""
        named += f"nonlinearity={self.nonlinearity:.2g}, " if self.is_laplace else ""
        return f"Posterior({named}method={self.method!r}, gamma={self.gamma:g}, problem={self.problem})"
