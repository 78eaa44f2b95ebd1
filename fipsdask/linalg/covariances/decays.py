"""Distances along a sphere, and how a correlation decays with distance."""

import numpy as np
from scipy import special

from fipsdask.linalg.arrays import Floats

NEARLY_OPPOSITE = 1.55  # half the angle between two points


def arcs_of(chords: Floats, a: Floats, b: Floats, radius: float) -> Floats:
    """Return the great-circle distances between the points a and b, given their chords."""
    arcs = np.arcsin(np.minimum(chords / (2 * radius), 1.0))
    if arcs.max(initial=0.0) > NEARLY_OPPOSITE:  # where the arcsine loses half of its digits
        *stack, row, column = far = np.nonzero(arcs > NEARLY_OPPOSITE)
        arcs[far] = np.arctan2(chords[far], np.linalg.norm(a[*stack, row] + b[*stack, column], axis=-1))
    arcs *= 2 * radius
    return np.asarray(arcs)


def matern(distance: Floats, nu: float) -> Floats:
    """Return the correlation at some distances in scales, which may be overwritten."""
    correlation = _matern(distance, nu)
    correlation[correlation < 1e-100] = 0.0  # products of these are subnormal, which slows BLAS manyfold
    return correlation


def _matern(distance: Floats, nu: float) -> Floats:
    if np.isinf(nu):
        return np.exp(-0.5 * distance**2)
    if nu == 0.5:
        return np.exp(np.negative(distance, out=distance), out=distance)
    x = np.sqrt(2 * nu) * distance
    if nu in (1.5, 2.5):
        return (1 + x + (x**2 / 3 if nu == 2.5 else 0)) * np.exp(-x)
    with np.errstate(all="ignore"):
        log = (1 - nu) * np.log(2) - special.gammaln(nu) + nu * np.log(x) + np.log(special.kve(nu, x)) - x
    values = np.exp(np.minimum(log, 0.0))
    # The Bessel function overflows only next to zero distance, and gives up only where nothing is left.
    return np.where(np.isfinite(log), values, x < 1)
