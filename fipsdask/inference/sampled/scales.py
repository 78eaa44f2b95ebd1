"""What the Unknowns do to the errors and the prior, as the logs of factors on their precisions."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from fipsdask.inference.unknowns.density import Density, coordinates
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.covariances.dependence import Variances
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.model.unknown import Parameters
from fipsdask.solvers.statistics.classes import Scaling

STEP = 1e-5  # of a difference


@dataclass(frozen=True, eq=False)
class Scales:
    """The factors are those of the classes of observations, and then those of groups of elements."""

    density: Density  # of the Unknowns' priors
    scalings: tuple[Scaling, Scaling]
    start: Floats  # the point from which peaks are sought
    exponents: Floats | None  # factor x Unknown, if each factor is a product of their powers

    @classmethod
    def of(cls, parameters: Parameters, start: Floats, errors: Scaling, prior: CovarianceMatrix) -> tuple[Scales, Ints]:
        """Also return each element's group: those whose variances change alike. A flat one's never does."""
        groups = Variances.of(prior).classes()
        scalings = errors, Scaling.of(prior, groups)
        each, exponents = [Variances.of(scaling.sample) for scaling in scalings], None
        if not any(variances.is_mixed.any() for variances in each):
            products = [*(variances.products[k] for variances in each for k in variances.which[0]), ()]
            exponents = np.array([[-2.0 * product.count(p) for p in parameters] for product in products])
        point = coordinates(parameters, start)
        scales = cls(Density(parameters, _no_evidence), scalings, point, exponents)
        return scales, np.where(groups < 0, groups.max() + 1, groups)

    @property
    def parameters(self) -> Parameters:
        return self.density.parameters

    @cached_property
    def count(self) -> int:
        return sum(len(scaling.counts) for scaling in self.scalings) + 1

    def logs_of(self, numbers: Floats) -> Floats:
        if self.exponents is not None:
            return np.log(numbers) @ self.exponents.T
        logs = np.zeros((len(numbers), self.count))
        for row, values in zip(logs, map(self.parameters.values, numbers), strict=True):
            row[:-1] = -np.log(np.concatenate([scaling.factors(values) for scaling in self.scalings]))
        return logs

    def logs(self, point: Floats) -> Floats:
        return self.logs_of(self.density.numbers(point[None]))[0] if len(point) else np.zeros(self.count)

    def expand(self, points: Floats) -> tuple[Floats, Floats]:
        """Return for each point the log prior of the Unknowns and then the logs of the factors, and their Jacobian."""
        around = stencil(points)
        every = around.reshape(-1, points.shape[-1])
        rows = np.empty((len(every), 1 + self.count))
        rows[:, 0], rows[:, 1:] = self.density(every), self.logs_of(self.density.numbers(every))
        return differences(rows.reshape(*around.shape[:-1], -1))


def _no_evidence(numbers: Floats) -> Floats:
    return np.zeros((len(numbers), 1))


def stencil(points: Floats) -> Floats:
    """Return rows with a point, a step up each coordinate and a step down each. Many points give one more axis."""
    return points[..., None, :] + _steps(points.shape[-1])


@cache
def _steps(count: int) -> Floats:
    return STEP * np.vstack([np.zeros(count), np.eye(count), -np.eye(count)])


def differences(rows: Floats) -> tuple[Floats, Floats]:
    """Return a function's values and their derivatives, a row for each coordinate, from its rows on a stencil."""
    count = rows.shape[-2] // 2
    return rows[..., 0, :], (rows[..., 1 : count + 1, :] - rows[..., count + 1 :, :]) / (2 * STEP)
