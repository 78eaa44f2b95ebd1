"""The posterior density of the Unknowns, in coordinates without bounds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from fipsdask.errors import InputError
from fipsdask.inference.unknowns.peaks import REACH, Peak
from fipsdask.linalg.arrays import Floats
from fipsdask.model.unknown import Parameter, Parameters

type Evaluate = Callable[[Floats], Floats]
"""Takes a row of values per point. Returns a row per point: the log evidence, the misfit, and the mean's shift."""

STEP = 1e-3  # of a difference, in log units

# Where, from the peak, the tail of a number with a flat prior is looked at. A kernel levels off only when its
# scale dwarfs every distance, while far above a std's peak rounding takes over.
STD_TAIL = np.arange(-14.0, 9, 2)
SCALE_TAIL = np.array([25.0, 27.0])


def coordinates(parameters: Parameters, numbers: Floats) -> Floats:
    """Return the log of each number's distance from its lower bound, or its logit between two bounds."""
    low, high = parameters.bounds
    return np.log(numbers - low) - np.log(np.where(np.isinf(high), 1.0, high - numbers))


@dataclass(frozen=True, eq=False)
class Density:
    """A function of points, which are the `coordinates` of the Unknowns' numbers."""

    parameters: Parameters
    evaluate: Evaluate
    slopes: Callable[[Floats], Floats] | None = None  # rows of the log evidence and its gradient in the numbers' logs
    has_priors: bool = True  # without them it is the evidence alone

    @cached_property
    def _are_open(self) -> bool:
        """Whether no number has an upper bound, which spares samplers some work in every step."""
        return bool(np.isinf(self.parameters.bounds[1]).all())

    def numbers(self, points: Floats) -> Floats:
        low, high = self.parameters.bounds
        if self._are_open:
            return low + np.exp(np.minimum(np.maximum(points, -300), 300))
        is_open = np.isinf(high)
        width = np.where(is_open, 1.0, high - low)
        return low + width * np.where(is_open, np.exp(points.clip(-300, 300)), special.expit(points))

    def _log_priors(self, points: Floats) -> Floats:
        """Return the log prior density of each coordinate."""
        if not self.has_priors:
            return np.zeros(points.shape)
        (low, high), stretches = self.parameters.bounds, points
        if not self._are_open:
            bounded = np.log(high - low) + special.log_expit(points) + special.log_expit(-points)
            stretches = np.where(np.isinf(high), points, bounded)
        with np.errstate(all="ignore"):
            return self.parameters.log_priors(self.numbers(points)) + stretches

    def _heights(self, evidences: Floats, log_priors: Floats) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            heights = evidences + log_priors.sum(axis=1)
        return np.where(np.isnan(heights), -np.inf, heights)

    def rows(self, points: Floats) -> Floats:
        """Return the rows of `evaluate`, with the log posterior density in the place of the log evidence."""
        rows = self.evaluate(self.numbers(points))
        rows[:, 0] = self._heights(rows[:, 0], self._log_priors(points))
        return rows

    def __call__(self, points: Floats) -> Floats:
        return self.rows(points)[:, 0].copy()

    def with_gradients(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the log density at each point and its gradient there, which takes differences without `slopes`."""
        size = points.shape[1]
        with np.errstate(all="ignore"):
            if self.slopes is None:
                stencil = points[:, None] + STEP * np.vstack([np.zeros(size), np.eye(size), -np.eye(size)])
                heights = self(stencil.reshape(-1, size)).reshape(len(points), -1)
                return heights[:, 0], (heights[:, 1 : size + 1] - heights[:, size + 1 :]) / (2 * STEP)
            # Each number and its prior depend on one coordinate alone, so three values give all their slopes.
            beside = np.array([points - STEP, points, points + STEP])
            numbers, priors = self.numbers(beside), self._log_priors(beside)
            found = self.slopes(numbers[1])
            rises = found[:, 1:] * np.log(numbers[2] / numbers[0]) + priors[2] - priors[0]
            return self._heights(found[:, 0], priors[1]), rises / (2 * STEP)

    def improper(self, which: list[int], how: str) -> InputError:
        names = ", ".join(repr(str(self.parameters[k])) for k in which)
        return InputError(
            f"The posterior of the Unknown {names} does not integrate: it does not fall off {how}. "
            "Give it a proper prior that does, such as scipy.stats.lognorm(1, scale=s)."
        )


def check_integrable(density: Density, peak: Peak, start: Floats, scales: list[Parameter]) -> None:
    """Refuse a posterior that has no peak, or that a flat prior leaves level towards infinity.

    Far out, the log density falls by a whole number per log unit: the directions that the number governs and
    the data see, less one.
    """
    for k in np.flatnonzero(np.abs(peak.centre - start) > REACH - 10).tolist():
        raise density.improper([k], "towards zero" if peak.centre[k] < start[k] else "towards infinity")
    flat = [k for k, parameter in enumerate(density.parameters) if parameter.unknown.is_flat]
    stds = [k for k in flat if density.parameters[k] not in scales]
    for which in [[k] for k in flat] + [stds] * (len(stds) > 1):
        ray = STD_TAIL if which[0] in stds else SCALE_TAIL
        with np.errstate(invalid="ignore"):
            slopes = np.diff(density(peak.centre + np.outer(ray, np.isin(range(len(peak.centre)), which)))) / 2
        if slopes[-1] > -0.5 or np.convolve(np.abs(slopes) < 0.05, np.ones(3)).max() == 3:
            raise density.improper(which, "towards infinity")
