"""How far the chains behind a sampled posterior can be trusted."""

import numpy as np
import pandas as pd

from fipsdask.inference.protocol import PosteriorSamples
from fipsdask.linalg.arrays import Floats
from fipsdask.model.operators.operator import Operator
from fipsdask.posterior.members.estimates import Estimates


class Diagnostics(Estimates):
    """The members of a Posterior that describe its chains."""

    @property
    def _samples(self) -> PosteriorSamples:
        if (samples := self.inference.samples) is None:
            raise AttributeError("Only a sampled posterior has chains of its state, and this one is not sampled.")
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
