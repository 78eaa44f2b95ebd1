"""What is reported of the prediction of one group."""

from typing import NamedTuple

import numpy as np

from fipsdask.linalg.arrays import Floats


class Scores(NamedTuple):
    log_density: float
    rmse: float
    bias: float
    reduced_chi2: float
    log_density_error: float

    @classmethod
    def of(cls, errors: Floats, log_density: float, chi2: float, error: float) -> "Scores":
        """Take the errors as observed less predicted values, and the Monte Carlo error of the log density."""
        return cls(log_density, float(np.sqrt(np.mean(errors**2))), -float(errors.mean()), chi2 / len(errors), error)


def log_gaussian(chi2: Floats | float, log_det: Floats | float, count: int) -> Floats:
    return -0.5 * (chi2 + log_det + count * np.log(2 * np.pi))
