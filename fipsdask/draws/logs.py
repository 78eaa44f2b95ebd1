"""Between draws of lognormal elements and the Gaussian deviates behind them."""

from dataclasses import dataclass

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.covariances import varying
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.unknown import Parameters


@dataclass(frozen=True, eq=False)
class Logs:
    rows: Ints
    mean: Floats  # of x
    covariance: CovarianceMatrix  # of log x
    parameters: Parameters

    def _centres(self, noise: RandomStreams) -> Floats:
        """Return the mean of log x, which lies half a variance below the log of the mean."""
        varies = bool(varying.keys_of(self.covariance))
        each = [varying.at(self.covariance, self.parameters.values(row)) for row in noise.unknowns if varies]
        return np.log(self.mean)[:, None] - np.column_stack([own.diagonal() for own in each or [self.covariance]]) / 2

    def states(self, deviates: Floats, noise: RandomStreams) -> Floats:
        return np.exp(self._centres(noise) + deviates)

    def deviates(self, states: Floats, noise: RandomStreams) -> Floats:
        return np.log(states) - self._centres(noise)
