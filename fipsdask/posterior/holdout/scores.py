"""What is reported of the prediction of one group."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fipsdask.linalg.arrays import Floats, offsets


class Scores(NamedTuple):
    log_density: float
    rmse: float
    bias: float
    reduced_chi2: float
    log_density_error: float

    @classmethod
    def of(cls, errors: Floats, sizes: Sequence[int], log_density: Any, chi2: Any, error: Any) -> list[Scores]:
        """Score consecutive groups, given observed less predicted values, and the log density's Monte Carlo error."""
        squares, sums = np.add.reduceat([errors**2, errors], offsets(sizes)[:-1], axis=1) / sizes
        rows = np.column_stack([log_density, np.sqrt(squares), -sums, np.divide(chi2, sizes), error])
        return list(map(cls._make, rows.tolist()))
