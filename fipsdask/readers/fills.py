"""The numbers that files write in place of a missing value, whether or not they declare them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fipsdask.linalg.arrays import Floats

FILLS = (-99, -99.9, -99.99, -999, -999.9, -999.99, -999.999, -9999, -9999.9, -9999.99, -9999.999, -99999, -999999)
HUGE = 9e19  # above which lie the fills 1e20, 1e34 and NetCDF's own


def without_fills(values: Floats, others: Sequence[str] = ()) -> Floats:
    """Return NaN in place of the usual fill values, and of some `others`. Infinities stay."""
    if not others and max(FILLS) < values.min(initial=0) and values.max(initial=0) < HUGE:
        return values
    is_huge = np.isfinite(values) & (np.abs(values) >= HUGE)
    return np.where(is_huge | are_near(values, [*FILLS, *others]), np.nan, values)


def are_near(numbers: Floats | pd.Series, targets: Sequence[float | str]) -> np.ndarray:
    """Compare in single precision, in which NetCDF files hold their heights and fills, but whole numbers exactly."""
    wanted = pd.to_numeric(pd.Series(targets, dtype=object), errors="coerce").dropna().to_numpy(np.float64)
    with np.errstate(over="ignore"):
        return np.isin(np.asarray(numbers, np.float64), [*wanted, *wanted.astype(np.float32)])
