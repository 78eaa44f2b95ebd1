"""The posterior and the evidence at given values of the Unknowns, computed densely within one task."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fipsdask.linalg import blas, varying
from fipsdask.linalg.arrays import EPSILON, Floats, Ints, ValueOrRef, fetch
from fipsdask.linalg.roots import DenseRoot, Root, dense_root
from fipsdask.linalg.sampling import RandomStreams
from fipsdask.linalg.structures import CovarianceMatrix, Diagonal
from fipsdask.linalg.tiles import Lower, Symmetric, solve_checked
from fipsdask.linalg.varying import Values
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import stream_whitened
from fipsdask.solvers.gaussian import square_root
from fipsdask.solvers.gaussian.flat import diagonal_root, with_flat
from fipsdask.solvers.gaussian.protocol import SAFE_AMPLIFICATION, Solution
from fipsdask.solvers.gaussian.state import StateSolution
from fipsdask.solvers.planning.plan import WIDEST_ROOT
from fipsdask.solvers.unknowns.classes import Scaling

DENSE_PRIOR = 200  # up to here the entries of B are cheaper than its structure
MISFIT_ERROR = 1e-5  # what cancellation may cost the log evidence


@dataclass(frozen=True, eq=False)
class Fit:
    """A conditional posterior. What only some callers need is left as a function."""

    solution: Solution
    misfit: float
    log_det: float  # of HBHᵀ + R / gamma
    sampler: Callable[[], Callable[[RandomStreams], Floats]]
    dofs: Callable[[], float]
    is_accurate: Callable[[], bool]


class Data(ABC):
    """The observations, reduced for given values to [H d]ᵀR⁻¹[H d], or to rows whose Gram matrix that is."""

    is_triangle: bool

    @abstractmethod
    def at(self, values: Values, gamma: float) -> tuple[Floats, float]:
        """Return a new array for R / gamma, and log det(R / gamma)."""


@dataclass(frozen=True, eq=False)
class ByClass(Data):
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
class Reread(Data):
    """For Unknowns that change R in more than scale, so that the rows must be whitened anew."""

    row_pass: ValueOrRef[RowPass]
    noise: CovarianceMatrix
    reference: Floats
    is_triangle: bool

    def at(self, values: Values, gamma: float) -> tuple[Floats, float]:
        row_pass, size = fetch(self.row_pass).with_noise(varying.at(self.noise, values)), len(self.reference) + 1
        triangle, gram, log_det = square_root.Triangle(size), np.zeros((size, size)), 0.0
        for part in stream_whitened(row_pass):
            log_det += part.log_det - part.block.height * np.log(gamma)
            for rows in square_root.augmented(part, self.reference):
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

    def __call__(self, values: Values, gamma: float) -> Fit:
        root, proper = small_root(varying.at(self.prior, values), self.flat)
        reduced, log_det = self.data.at(values, gamma)
        size, width = root.shape
        if self.data.is_triangle:
            factor, step, misfit = square_root.factor(reduced, root, proper)
            gram, triangle = Symmetric([0, size], {}), reduced

            def is_accurate() -> bool:
                return bool((100 * EPSILON) ** 2 * (reduced[:, -1] ** 2).sum() <= max(misfit, 1.0))
        else:
            gram, triangle = Symmetric([0, size], {(0, 0): reduced[:-1, :-1]}), None
            precision, gradient = whitened(reduced[:-1, :-1], root), root.T @ reduced[:-1, -1]
            diagonal = np.diagonal(precision) + proper
            np.fill_diagonal(precision, diagonal)
            blas.cholesky(precision)
            factor = Lower([0, width], {(0, 0): precision})
            step = factor.solve_both(gradient[:, None])[:, 0]
            misfit = float(reduced[-1, -1] - gradient @ step)

            def is_accurate() -> bool:
                growth = solve_checked(factor, gradient, lambda *_: np.diag(diagonal))[2]
                return growth <= SAFE_AMPLIFICATION and 100 * EPSILON * reduced[-1, -1] <= MISFIT_ERROR

        solution = StateSolution(1.0, root @ step, self.scratch, root, proper, factor, gram, triangle)
        return Fit(
            solution,
            misfit,
            log_det + factor.log_det(),
            lambda: solution.deviates,
            lambda: solution.dofs(slice(0, width)),
            is_accurate,
        )


def small_root(prior: CovarianceMatrix, flat: Ints) -> tuple[Root, Floats]:
    """Return L and D as `with_flat` does, by the means that are fastest at this size."""

    def dense(structure: CovarianceMatrix, rows: Ints) -> Floats:
        return dense_root(structure.entries(rows, rows))

    if isinstance(prior, Diagonal):
        std, proper = diagonal_root(prior.variances, flat)
        return np.diag(std) if prior.size <= DENSE_PRIOR else sparse.diags_array(std), proper
    if prior.size > DENSE_PRIOR and prior.root_width <= WIDEST_ROOT * prior.size:
        return with_flat(prior.root(lambda part, rows: DenseRoot(dense(part, rows), len(rows))), flat)
    root, proper = dense(prior, np.arange(prior.size)), np.ones(prior.size)
    # A flat element's row and column of the root are zero, so its own column can take the 1.
    root[flat, flat], proper[flat] = 1.0, 0.0
    return root, proper


def whitened(gram: Floats, root: Root) -> Floats:
    """Return a new array LᵀGL."""
    if isinstance(root, sparse.dia_array):
        out = gram * root.diagonal()
        out *= root.diagonal()[:, None]
        return out
    return np.ascontiguousarray(root.T @ (root.T @ gram).T)
