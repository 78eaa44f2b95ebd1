"""The standard normal, cut off below `low` and above `high`. Either may be infinite, or far out in a tail."""

import numpy as np
from scipy import special

from fipsdask.linalg.arrays import Floats


def log_mass(low: Floats, high: Floats) -> Floats:
    """Return log(Φ(high) - Φ(low))."""
    # By symmetry the interval is moved into the lower tail, where Φ keeps its digits.
    inner, outer = special.log_ndtr(np.minimum(high, -low)), special.log_ndtr(np.minimum(low, -high))
    in_tail = inner + np.log(-np.expm1(outer - inner))
    across = (special.erf(high / 2**0.5) - special.erf(low / 2**0.5)) / 2
    is_across = (low <= 0) & (high >= 0)
    return np.where(is_across, np.log(np.where(is_across, across, 1.0)), in_tail)


def mass_elasticity(low: Floats, high: Floats) -> Floats:
    """Return d log(mass)/d log(std), for a Gaussian whose bounds stay where they are."""
    scale = log_mass(low, high) + 0.5 * np.log(2 * np.pi)
    at_low, at_high = (np.where(np.isinf(end), 0.0, end) * np.exp(-0.5 * end**2 - scale) for end in (low, high))
    return at_low - at_high
