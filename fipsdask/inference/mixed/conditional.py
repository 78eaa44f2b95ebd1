"""The posterior and the evidence at given values of the Unknowns, computed densely within one task."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fipsdask.inference.protocol import Drawer
from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, fetch
from fipsdask.linalg.covariances import varying
from fipsdask.linalg.covariances.structures import CovarianceMatrix
from fipsdask.linalg.covariances.varying import Values
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import stream_whitened
from fipsdask.solvers.gaussian.protocol import Solution
from fipsdask.solvers.gaussian.state.dense import solve_in_task
from fipsdask.solvers.statistics.classes import Scaling
from fipsdask.solvers.statistics.triangles import RunningQR, augmented


@dataclass(frozen=True, eq=False)
class Conditional:
    """The posterior at given values. What only some callers need is left as a function."""

    solution: Solution
    misfit: float
    log_det: float  # of HBHᵀ + R / gamma
    sampler: Callable[[], Drawer]
    dofs: Callable[[], float]
    is_accurate: Callable[[], bool]


type Data = ByClass | Reread
"""The observations. `at` gives log det(R / gamma) and a new [H d]ᵀ(R / gamma)⁻¹[H d], or rows with that Gram matrix."""


@dataclass(frozen=True, eq=False)
class ByClass:
    stack: ValueOrRef[Floats]  # one matrix for each class, where every Unknown is 1
    log_det: float
    scaling: Scaling
    is_triangle: bool

    def weights(self, values: Values, gamma: float) -> tuple[Floats, float]:
        weights = gamma / self.scaling.factors(values)
        return weights, self.log_det - float(self.scaling.counts @ np.log(weights))

    def at(self, values: Values, gamma: float) -> tuple[Floats, float]:
        stack, (weights, log_det) = fetch(self.stack), self.weights(values, gamma)
        if self.is_triangle:
            return (np.sqrt(weights)[:, None, None] * stack).reshape(-1, stack.shape[2]), log_det
        return (weights @ stack.reshape(len(stack), -1)).reshape(stack.shape[1:]), log_det


@dataclass(frozen=True, eq=False)
class Reread:
    """For Unknowns that change R in more than scale, so that the rows must be whitened anew."""

    row_pass: ValueOrRef[RowPass]
    noise: CovarianceMatrix
    reference: Floats
    is_triangle: bool

    def at(self, values: Values, gamma: float) -> tuple[Floats, float]:
        row_pass, size = fetch(self.row_pass).with_noise(varying.at(self.noise, values)), len(self.reference) + 1
        triangle, gram, log_det = RunningQR(size), np.zeros((size, size)), 0.0
        for part in stream_whitened(row_pass):
            log_det += part.log_det - part.block.height * np.log(gamma)
            for rows in augmented(part, self.reference):
                if self.is_triangle:
                    triangle.add(np.sqrt(gamma) * rows)
                else:
                    gram += gamma * (rows.T @ rows)
        return triangle.finish() if self.is_triangle else gram, log_det


@dataclass(frozen=True, eq=False)
class Factoring:
    """The state method on one tile: a factorization for each set of values."""

    data: Data
    prior: CovarianceMatrix
    flat: Ints
    scratch: Scratch

    def __call__(self, values: Values, gamma: float) -> Conditional:
        (reduced, log_det), prior = self.data.at(values, gamma), varying.at(self.prior, values)
        solution, is_accurate = solve_in_task(reduced, self.data.is_triangle, prior, self.flat, self.scratch)
        assert solution.misfit is not None
        log_det += solution.factor.log_det()
        return Conditional(solution, solution.misfit, log_det, lambda: solution.deviates, solution.dofs, is_accurate)
