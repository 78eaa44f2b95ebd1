"""Solves and log determinants from products with a symmetric matrix P whose eigenvalues are at least 1."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import eigh_tridiagonal

from fipsdask.errors import SolveError
from fipsdask.linalg import blas
from fipsdask.linalg.arrays import Floats, column_dots
from fipsdask.linalg.convergence import Convergence
from fipsdask.linalg.subspace import Apply, Subspace, orthonormal

type Measure = Callable[[Floats, Floats], Floats]
"""Gives each column's error, from its residual's squared length and from bᵀx."""

# The residual that CG carries drifts from the true one. The true one may be this many tolerances, up to a limit.
DRIFT, LARGEST_DRIFT = 1000, 1e-2
RESTARTS = 2
FAR = 1e30  # tolerances, which stand for an infinite error
LEADING = 1e-4  # the least share of the largest squared error for which a direction is worth a product now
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


def in_norm(squares: Floats, energy: Floats) -> Floats:
    """Bound a solution's error under P, as a share of its length."""
    return np.sqrt(squares / energy)


def in_stds(squares: Floats, _: Floats, unit: float = 1.0) -> Floats:
    """Bound a solution's error under P, which is that of any total in its posterior stds."""
    return np.sqrt(squares) / unit


def of_std(squares: Floats, energy: Floats) -> Floats:
    """Bound the relative error of √(bᵀP⁻¹b). It is of second order in the residual, so half the digits suffice."""
    return squares / (2 * energy)


@dataclass(frozen=True)
class System:
    """P, and how closely to solve with it. Since P ≥ I, a residual's length bounds the error in the norm of P."""

    apply: Apply
    diagonal: Floats  # an estimate of P's, to precondition with
    stop: Convergence
    measure: Measure = in_norm
    tell: Callable[[str], None] | None = None  # is given the error in words, between iterations

    def errors(self, right: Floats, now: Iterate) -> Floats:
        squares, energy = column_dots(now.residual, now.residual), np.abs(column_dots(right, now.solution))
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(squares == 0, 0.0, self.measure(squares, energy))

    def goes_on(self, right: Floats, now: Iterate) -> bool:
        """Return whether another iteration is needed, and raise if it would be in vain."""
        stop, count, error = self.stop, now.iterations, float(self.errors(right, now).max(initial=0.0))
        if error <= stop.tolerance:
            return False
        if not np.isfinite(column_dots(now.residual, now.residual) + self.diagonal.max()).all():
            raise ill_conditioned("its numbers overflow")
        if count >= stop.max_iterations:
            raise stop.failure(f"its error is {error:.1g} after {count:,} iterations, above {stop.tolerance:g}")
        if self.tell is not None and count:  # the first error is infinite
            self.tell(stop.distance(error, count))
        return True


def conjugate_gradients(
    system: System, right: Floats, subspace: Subspace | None = None, keeper: Keeper | None = None
) -> Iterate:
    """Return P⁻¹ right and its residual, by block CG that searches only outside a subspace which is known already."""
    now = (None if keeper is None else keeper.load()) or _first(right, system.diagonal, subspace)
    (solution, residual, directions, count), diagonal = now, system.diagonal[:, None]
    allowed = min(DRIFT * system.stop.tolerance, max(LARGEST_DRIFT, 2 * system.stop.tolerance))
    for _ in range(1 + RESTARTS):
        while system.goes_on(right, now):
            directions = orthonormal(directions if subspace is None else subspace.conjugate(directions))
            images, count = system.apply(directions), count + 1
            try:
                inverse = np.linalg.inv(directions.T @ images)
            except np.linalg.LinAlgError:
                raise ill_conditioned("its system is singular to within rounding") from None
            steps = inverse @ (directions.T @ residual)
            blas.add_product(solution, directions, steps)
            blas.add_product(residual, images, steps, -1.0)
            if subspace is not None:
                subspace.settle(solution, residual)
            following = residual / diagonal
            blas.add_product(following, directions, inverse @ (images.T @ following), -1.0)
            now = Iterate(solution, residual, directions := following, count)
            if keeper is not None:
                keeper.passed(now)
        np.subtract(right, system.apply(solution), out=residual)
        if (error := system.errors(right, now).max(initial=0.0)) <= allowed:
            if keeper is not None:
                keeper.finished(solution, count)
            return now
        directions = residual / diagonal
    raise ill_conditioned(f"rounding keeps its error at {error:.1g}")


def search(system: System, right: Floats, subspace: Subspace, width: int) -> Iterate | None:
    """Return P⁻¹ right from a subspace that grows by up to `width` directions at a time, or None once it is full.

    Right-hand sides mostly lack the same few directions. So each step adds only what the residuals share most.
    """
    now = _first(right, system.diagonal, subspace)
    while system.goes_on(right, now):
        errors = np.minimum(system.errors(right, now) / system.stop.tolerance, FAR)
        residuals = now.residual[:, errors > 1]
        weighed = residuals * (errors[errors > 1] / np.linalg.norm(residuals, axis=0))
        values, vectors = np.linalg.eigh(weighed.T @ weighed)
        count = min(width, subspace.room, int(np.count_nonzero(values >= LEADING * values[-1])))
        if not count or not subspace.extend(system.apply, weighed @ vectors[:, -count:] / system.diagonal[:, None]):
            return None
        subspace.settle(now.solution, now.residual)
        now = now._replace(iterations=now.iterations + 1)
    return now


def _first(right: Floats, diagonal: Floats, subspace: Subspace | None) -> Iterate:
    solution, residual = np.zeros(right.shape), np.array(right, order="C")
    if subspace is not None:
        subspace.settle(solution, residual)
    return Iterate(solution, residual, residual / diagonal[:, None], 0)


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
