"""The covariance of x, where log x has a given one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import special
lazy from scipy.stats import qmc

from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.linalg.covariances import composites, varying
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal
from fipsdask.model.unknown import Parameter, Parameters

NODES = {0: 1, 1: 20, 2: 10}  # along each Unknown
SCATTERED_NODES = 256  # for more Unknowns


@dataclass(frozen=True, eq=False)
class Exponentiated(CovarianceMatrix):
    """mean meanᵀ (exp(B) - 1), averaged over several B."""

    logs: Sequence[CovarianceMatrix]
    weights: Floats
    mean: Floats

    @property
    def size(self) -> int:
        return len(self.mean)

    def diagonal(self) -> Floats:
        return self.mean**2 * (self.weights @ [np.expm1(each.diagonal()) for each in self.logs])

    def entries(self, rows: Ints, columns: Ints) -> Floats:
        terms = (
            weight * np.expm1(each.entries(rows, columns)) for weight, each in zip(self.weights, self.logs, strict=True)
        )
        return self.mean[rows][..., None] * sum(terms) * self.mean[columns][..., None, :]

    def groups(self) -> Ints:
        return self.logs[0].groups()


def exponentiated(logs: CovarianceMatrix, mean: Floats) -> tuple[CovarianceMatrix, np.ndarray]:
    """Return the covariance of x, averaged over its Unknowns' priors, and the elements of infinite variance.

    At those, the matrix is zero.
    """
    parameters = Parameters(varying.keys_of(logs))
    is_infinite = np.zeros(logs.size, bool)
    for parameter in parameters:
        is_infinite |= _overwhelms(parameter, parameters, logs)
    if is_infinite.all():
        return Diagonal(np.zeros(logs.size)), is_infinite
    finite, weights = over_unknowns(logs)
    return Exponentiated([composites.scaled(each, 1.0 - is_infinite) for each in finite], weights, mean), is_infinite


def over_unknowns(matrix: CovarianceMatrix) -> tuple[list[CovarianceMatrix], Floats]:
    """Return the matrix at the nodes of a quadrature over its Unknowns' priors, and their weights."""
    parameters = Parameters(varying.keys_of(matrix))
    shares, weights = _nodes(len(parameters))
    numbers = np.array([each.unknown.quantile(own) for each, own in zip(parameters, shares.T, strict=True)])
    rows = numbers.reshape(len(parameters), len(weights)).T
    return [varying.at(matrix, parameters.values(row)) for row in rows], weights


def _overwhelms(parameter: Parameter, parameters: Parameters, logs: CovarianceMatrix) -> np.ndarray:
    """Return where the exponential of a variance outgrows the tail of an Unknown's prior."""
    if np.isfinite(parameter.unknown.bounds[1]):
        return np.zeros(logs.size, bool)
    values, far = (
        {each: float(each.unknown.quantile(0.5)) for each in parameters},
        1e3 * parameter.unknown.quantile(0.999),
    )
    near, beyond = (varying.at(logs, values | {parameter: float(at)}).diagonal() for at in (far / 2, far))
    return beyond - near >= max(-np.diff(parameter.unknown.log_density(np.array([far / 2, far])))[0], 1.0)


def _nodes(count: int) -> tuple[Floats, Floats]:
    """Return points in the unit cube, and their weights. Gauss-Hermite points reach far into the tails."""
    if count not in NODES:
        return qmc.Sobol(count, rng=0).random(SCATTERED_NODES), np.full(SCATTERED_NODES, 1 / SCATTERED_NODES)
    points, weights = np.polynomial.hermite_e.hermegauss(NODES[count])
    grid = np.array(list(product(range(len(points)), repeat=count)), int)
    return special.ndtr(points)[grid], (weights / weights.sum())[grid].prod(axis=1)
