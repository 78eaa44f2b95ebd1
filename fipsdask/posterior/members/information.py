"""What the observations determine, and what others would."""

from functools import cached_property
from typing import Any

import pandas as pd

from fipsdask.model.operators.operator import Operator
from fipsdask.posterior import aggregates, resolution
from fipsdask.posterior.members.basics import Basics
from fipsdask.posterior.network.candidates import Candidates
from fipsdask.posterior.network.worth import worth
from fipsdask.solvers.gaussian.protocol import Estimate


class Information(Basics):
    """The members of a Posterior that judge the network of observations."""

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
