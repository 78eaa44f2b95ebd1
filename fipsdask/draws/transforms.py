"""Between draws of lognormal or bounded elements and the Gaussian deviates behind them."""

from dataclasses import dataclass

import numpy as np

from fipsdask.linalg import truncated
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.covariances import varying
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.model.unknown import Parameters


def _variances(covariance: CovarianceMatrix, parameters: Parameters, noise: RandomStreams) -> Floats:
    """Return a column for each draw, or one for all."""
    varies = bool(varying.keys_of(covariance))
    each = [varying.at(covariance, parameters.values(row)) for row in noise.unknowns if varies]
    return np.column_stack([own.diagonal() for own in each or [covariance]])


@dataclass(frozen=True, eq=False)
class Cut:
    """Bounded elements that are independent."""

    rows: Ints
    centre: Floats
    covariance: CovarianceMatrix  # before the cut
    parameters: Parameters
    bounds: Floats

    def states(self, deviates: Floats, noise: RandomStreams) -> Floats:
        std = np.sqrt(_variances(self.covariance, self.parameters, noise))
        centre, bounds, unit = self.centre[:, None], self.bounds[..., None], np.where(std > 0, std, 1.0)
        cut = truncated.QuantileMap.between(*(bounds - centre) / unit).at(deviates / unit)
        return np.clip(centre + std * cut.values, *bounds)


@dataclass(frozen=True, eq=False)
class Logs:
    rows: Ints
    mean: Floats  # of x
    covariance: CovarianceMatrix  # of log x
    parameters: Parameters

    def _centres(self, noise: RandomStreams) -> Floats:
        """Return the mean of log x, which lies half a variance below the log of the mean."""
        return np.log(self.mean)[:, None] - _variances(self.covariance, self.parameters, noise) / 2

    def states(self, deviates: Floats, noise: RandomStreams) -> Floats:
        return np.exp(self._centres(noise) + deviates)

    def deviates(self, states: Floats, noise: RandomStreams) -> Floats:
        return np.log(states) - self._centres(noise)
