"""Solves and log determinants from products with a symmetric matrix P whose eigenvalues are at least 1."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import eigh_tridiagonal

from fipsdask.errors import SolveError
from fipsdask.linalg import blas
from fipsdask.linalg.arrays import Floats, column_dots
from fipsdask.linalg.convergence import Convergence

Apply = Callable[[Floats], Floats]

# The residual that CG carries drifts from the true one. The true one may be this many tolerances.
DRIFT = 1000
RESTARTS = 2
DEPENDENT = 1e-14  # the share of the largest squared singular value below which a direction is dropped
QUADRATURE_TOLERANCE = 1e-6


class Iterate(NamedTuple):
    """All that conjugate gradients carry from one iteration to the next."""

    solution: Floats
    residual: Floats
    directions: Floats
    iterations: int


class Keeper(Protocol):
    """What is shown each iterate of a system, and may give one back to go on from."""

    def load(self) -> Iterate | None: ...

    def passed(self, now: Iterate) -> None: ...

    def finished(self, solution: Floats, count: int) -> None: ...


def ill_conditioned(state: str) -> SolveError:
    return SolveError(
        f"The problem is too ill-conditioned for the iterative method: {state}. Tighten the widest prior stds and "
        "loosen the smallest observation errors, or use method='state' or 'observation'."
    )


def conjugate_gradients(
    apply: Apply,
    right: Floats,
    diagonal: Floats,
    stop: Convergence,
    tell: Callable[[str], None] | None = None,
    keeper: Keeper | None = None,
) -> Floats:
    """Return P⁻¹ right by block CG, preconditioned with an estimate of P's diagonal.

    Since P ≥ I, the residual's length bounds the error in the norm of P, which counts in posterior stds.
    `tell` is given that error in words, between iterations.
    """
    kept = None if keeper is None else keeper.load()
    solution, residual, directions, count = kept or _first(right, diagonal)

    def error() -> float:
        squares, energy = column_dots(residual, residual), np.abs(column_dots(right, solution))
        with np.errstate(divide="ignore"):
            return float(np.sqrt(squares[squares != 0] / energy[squares != 0]).max(initial=0.0))

    for _ in range(1 + RESTARTS):
        while not error() <= stop.tolerance:
            if not np.isfinite(column_dots(residual, residual) + diagonal.max()).all():
                raise ill_conditioned("its numbers overflow")
            if count >= stop.max_iterations:
                raise stop.failure(f"its error is {error():.1g} after {count:,} iterations, above {stop.tolerance:g}")
            if tell is not None and count:  # the first error is infinite
                tell(stop.distance(error(), count))
            directions, count = _orthonormal(directions), count + 1
            images = apply(directions)
            try:
                inverse = np.linalg.inv(directions.T @ images)
            except np.linalg.LinAlgError:
                raise ill_conditioned("its system is singular to within rounding") from None
            steps = inverse @ (directions.T @ residual)
            blas.add_product(solution, directions, steps)
            blas.add_product(residual, images, steps, -1.0)
            following = residual / diagonal[:, None]
            blas.add_product(following, directions, inverse @ (images.T @ following), -1.0)
            directions = following
            if keeper is not None:
                keeper.passed(Iterate(solution, residual, directions, count))
        np.subtract(right, apply(solution), out=residual)
        if error() <= DRIFT * stop.tolerance:
            if keeper is not None:
                keeper.finished(solution, count)
            return solution
        directions = residual / diagonal[:, None]
    raise ill_conditioned(f"rounding keeps its error at {error():.1g}")


def _first(right: Floats, diagonal: Floats) -> Iterate:
    residual = np.array(right, order="C")
    return Iterate(np.zeros(right.shape), residual, residual / diagonal[:, None], 0)


def _orthonormal(panel: Floats) -> Floats:
    """Return a basis of a panel's columns, without those that have become dependent."""
    gram = panel.T @ panel
    lengths = np.sqrt(np.diagonal(gram))
    scale = 1 / np.where(lengths > 0, lengths, 1.0)
    values, vectors = np.linalg.eigh(scale[:, None] * gram * scale)
    kept = values > DEPENDENT * values[-1]
    return panel @ (scale[:, None] * vectors[:, kept] / np.sqrt(values[kept]))


def log_quadrature(apply: Apply, probes: Floats, stop: Convergence) -> Floats:
    """Return zᵀ log(M) z for each probe z, by Lanczos quadrature on a positive definite M."""
    squares = column_dots(probes, probes)
    current, previous = probes / np.sqrt(squares), np.zeros(probes.shape)
    alphas, betas, last, check = [], [np.zeros(len(squares))], np.full(len(squares), np.inf), 8
    for count in range(1, stop.max_iterations + 1):
        following = apply(current) - betas[-1] * previous
        alphas.append(column_dots(current, following))
        following -= alphas[-1] * current
        betas.append(np.sqrt(column_dots(following, following)))
        previous, current = current, following / np.where(betas[-1] > 0, betas[-1], 1.0)
        if count == check:
            tridiagonals = zip(np.transpose(alphas), np.transpose(betas[1:-1]), strict=True)
            estimate = np.array([_first_log(*tridiagonal) for tridiagonal in tridiagonals])
            if np.abs(estimate - last).max() <= QUADRATURE_TOLERANCE:
                return squares * estimate
            last, check = estimate, check + max(8, check // 4)
    raise stop.failure(f"the log determinant still moves after {stop.max_iterations:,} iterations")


def _first_log(diagonal: Floats, beside: Floats) -> float:
    values, vectors = eigh_tridiagonal(diagonal, beside)
    return float(vectors[0] ** 2 @ np.log(np.where(values > 0, values, 1.0)))
