"""What the Unknowns do to the errors and the prior, as the logs of factors on their precisions."""

from dataclasses import dataclass, replace

import numpy as np

from fipsdask.linalg import composites, varying
from fipsdask.linalg.arrays import Floats, Ints, representatives
from fipsdask.linalg.structures import Structure
from fipsdask.model.unknown import Parameters
from fipsdask.solvers.unknowns.classes import Scaling
from fipsdask.solvers.unknowns.density import Density

STEP = 1e-5  # of a difference


@dataclass(frozen=True, eq=False)
class Scales:
    """The factors are those of the classes of observations, and then those of groups of elements."""

    density: Density  # of the Unknowns' priors
    scalings: tuple[Scaling, Scaling]
    exponents: Floats | None = None  # factor x Unknown, if each factor is a product of their powers

    @classmethod
    def of(cls, parameters: Parameters, errors: Scaling, prior: Structure) -> tuple["Scales", Ints]:
        """Also return each element's group: those whose variances change alike. A flat one's never does."""
        trial, variances = np.random.default_rng(0).uniform(1.5, 4, (1, len(parameters))), prior.diagonal()
        proper = np.flatnonzero(variances)
        ratios = varying.at(prior, parameters.values(trial[0])).diagonal()[proper] / variances[proper]
        distinct, own = np.unique(np.log(ratios).round(10), return_inverse=True)
        groups = np.full(len(variances), len(distinct))
        groups[proper] = own
        sample = composites.submatrix(prior, proper[representatives(own, len(distinct))])
        scales = cls(Density(parameters, _no_evidence), (errors, Scaling(sample, np.bincount(own))))
        exponents = scales.logs_of(np.exp(np.eye(len(parameters)))).T
        is_power = np.allclose(np.log(trial) @ exponents.T, scales.logs_of(trial), rtol=1e-10, atol=1e-10)
        return replace(scales, exponents=exponents) if is_power else scales, groups

    @property
    def parameters(self) -> Parameters:
        return self.density.parameters

    @property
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

    def expand(self, point: Floats) -> tuple[Floats, Floats]:
        """Return the log prior of the Unknowns and then the logs of the factors, and their Jacobian."""
        points = stencil(point)
        return differences(np.column_stack([self.density(points), self.logs_of(self.density.numbers(points))]))


def _no_evidence(numbers: Floats) -> Floats:
    return np.zeros((len(numbers), 1))


def stencil(point: Floats) -> Floats:
    steps = STEP * np.eye(len(point))
    return np.vstack([point, point + steps, point - steps])


def differences(rows: Floats) -> tuple[Floats, Floats]:
    """Return a function's value and its derivatives, a row for each coordinate, from its values on a stencil."""
    up, down = np.split(rows[1:], 2)
    return rows[0], (up - down) / (2 * STEP)
