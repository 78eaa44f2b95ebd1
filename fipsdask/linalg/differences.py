"""Derivatives by finite differences, with steps that find their own scale.

A step that is too long errs by about (bend / change)², and one that is too short by noise / change. Here `change` and
`bend` are the lengths of the first and second differences. Each try moves the step towards the balance of the two.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fipsdask.linalg.arrays import EPSILON, Floats

FIRST_STEP = 2.0**-17  # of a number's size: near the cube root of the rounding error
GOOD_ENOUGH = 1e-9  # the relative error of a derivative
LEAP, MOST_TRIES = 2.0**12, 8
ROUGHEST = 1e-5  # the share of a function's values that may be noise, as from single precision or an inner iteration

type Line = Callable[[float], Floats]
"""Returns a function's values at some distance along a direction, with NaN where it has none."""


class Difference(NamedTuple):
    step: float
    slope: Floats
    change: float
    bend: float

    def error(self, noise: float) -> float:
        return (self.bend / self.change) ** 2 + noise / self.change if self.change > self.bend / 1e100 else np.inf


def power_of_two[T: (float, Floats)](size: T) -> T:
    """Return the nearest one. Adding it to a larger number loses nothing to rounding."""
    return 2.0 ** np.round(np.log2(size))


def difference(line: Line, centre: Floats, weights: Floats, step: float) -> Difference | None:
    """Return the central difference, or a one-sided one of the same order where the other side has no values."""
    up, down = line(step) - centre, line(-step) - centre
    change, bend = (up - down) / 2, up + down
    for side, near in ((1, up), (-1, down)):
        if not np.isfinite(bend).all() and np.isfinite(near).all():
            bend = line(2 * side * step) - centre - 2 * near
            change = side * (near - bend / 2)
    lengths = [float(np.linalg.norm(weights * each)) for each in (change, bend)]
    return Difference(step, change / step, *lengths) if np.isfinite(lengths).all() else None


def best_difference(line: Line, centre: Floats, weights: Floats, step: float, longest: float) -> Difference | None:
    """Return the most accurate difference, or None if there are no values on either side. `weights` scale the rows."""
    size = float(np.linalg.norm(weights * centre))
    noise, best, tried = EPSILON * size, None, dict[float, Difference]()
    for _ in range(MOST_TRIES):
        if (step := float(power_of_two(min(step, longest)))) in tried:
            break
        if (found := difference(line, centre, weights, step)) is None:
            if best is not None:
                break
            step /= LEAP
            continue
        # A smooth function's bend falls as the square of the step. One that does not is noise.
        is_rough = best is not None and step < best.step and best.bend < ROUGHEST * size
        if best is not None and is_rough and (not found.change or found.bend / step > best.bend / best.step):
            noise = max(noise, found.bend or best.bend)
        tried[step] = found
        best = min(reversed(tried.values()), key=lambda each: each.error(noise))
        if best.error(noise) <= GOOD_ENOUGH:
            break
        step = best.step * _stretch(best, noise)
    # Where no step shows a change, the first says the least about places far away.
    return best if best is None or best.change else next(iter(tried.values()))


def _stretch(found: Difference, noise: float) -> float:
    """Return the factor on the step that would balance the two errors."""
    if not found.change:
        return 1 / LEAP if found.bend > noise else LEAP
    bend = max(found.bend, noise)
    balanced = np.cbrt(noise / bend * found.change / bend / 2)
    return float(np.clip(balanced, 1 / LEAP, LEAP))
