"""The directions that conjugate gradients have searched, kept so that no later solve pays for them again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any, Self

import numpy as np

from fipsdask.errors import SolveError
from fipsdask.linalg import blas
from fipsdask.linalg.arrays import Floats

Apply = Callable[[Floats], Floats]

DEPENDENT = 1e-14  # the share of the largest squared singular value below which a direction is dropped
LARGEST_MISMATCH = 1e-2  # between uᵀ(Pv) and vᵀ(Pu), for directions of unit length under P


def inexact(state: str) -> SolveError:
    return SolveError(
        f"The products with H are too inexact for this problem: {state}. Run the model in float64, or tighten the "
        "widest prior stds and loosen the smallest observation errors."
    )


class Subspace:
    """Directions W with WᵀPW = I, and their images PW, for P = D + γG at any gamma.

    The part of P⁻¹b that lies within them is WWᵀb, and takes no product with P. There are at most `capacity`.
    """

    def __init__(self, proper: Floats, capacity: int, gamma: float = 1.0) -> None:
        self.proper, self.capacity, self.gamma = proper, min(capacity, len(proper)), gamma
        self.size, self._rows, self._lock = 0, np.empty((2, 0, len(proper))), RLock()

    @property
    def room(self) -> int:
        return self.capacity - self.size

    @property
    def directions(self) -> Floats:
        """Wᵀ."""
        return self._rows[0, : self.size]

    @property
    def images(self) -> Floats:
        """(PW)ᵀ."""
        return self._rows[1, : self.size]

    @contextmanager
    def at(self, gamma: float) -> Iterator[Self]:
        """Lend it, for one gamma, to one thread at a time."""
        with self._lock:
            if gamma != self.gamma:
                prior = self.directions * self.proper
                directions, images = self.directions.T, (prior + gamma / self.gamma * (self.images - prior)).T
                self.size, self.gamma, self._rows = 0, gamma, self._rows[:, :0]
                self._append(directions, images, _normalizer(directions.T @ images))
            yield self

    def settle(self, solution: Floats, residual: Floats) -> None:
        """Move a solution to the best that these directions reach, and its residual with it."""
        if self.size:
            steps = self.directions @ residual
            blas.add_product(solution, self.directions.T, steps)
            blas.add_product(residual, self.images.T, steps, -1.0)

    def conjugate(self, panel: Floats) -> Floats:
        """Return the part of each column that is orthogonal under P to these directions."""
        return panel - self.directions.T @ (self.images @ panel)

    def extend(self, apply: Apply, panel: Floats) -> int:
        """Add what is new in a panel's columns, at one product each, and return how many directions that gave."""
        # Orthogonalizing before the product, and twice, keeps the rounding of a large image out of a small one.
        directions = orthonormal(self.conjugate(panel))
        directions = self.conjugate(directions)
        images = apply(directions)
        normalizer, overlap = _normalizer(directions.T @ images), self.directions @ images
        if not (mismatch := float(np.abs(overlap @ normalizer).max(initial=0.0))) <= LARGEST_MISMATCH:
            raise inexact(f"two ways to compute one number differ by {mismatch:.1g} of its scale")
        directions, images = directions - self.directions.T @ overlap, images - self.images.T @ overlap
        return self._append(directions, images, _normalizer(directions.T @ images))

    def deflated(self, apply: Apply) -> tuple[Apply, float]:
        """Return the product with a matrix M that is P but for these directions, and log det P - log det M."""
        basis, triangle = np.linalg.qr(self.directions.T)
        images, lengths = self.images, np.abs(np.diagonal(triangle))

        def times(panel: Floats) -> Floats:
            return apply(panel) - images.T @ (images @ panel) + basis @ (basis.T @ panel)

        return times, -2 * float(np.log(lengths).sum())

    def _append(self, directions: Floats, images: Floats, normalizer: Floats) -> int:
        count = normalizer.shape[1]
        if (size := self.size + count) > self._rows.shape[1]:
            rows = np.empty((2, min(2 * size, self.capacity), len(self.proper)))
            rows[:, : self.size] = self._rows[:, : self.size]
            self._rows = rows
        if count:
            self._rows[0, self.size : size] = normalizer.T @ directions.T
            self._rows[1, self.size : size] = normalizer.T @ images.T
        self.size = size
        return count

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rows": self._rows[:, : self.size].copy(), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=RLock())


def orthonormal(panel: Floats) -> Floats:
    """Return a basis of a panel's columns, without those that have become dependent."""
    return panel @ _normalizer(panel.T @ panel)


def _normalizer(gram: Floats) -> Floats:
    """Return N with Nᵀ gram N = I, with as many columns as `gram` has independent ones."""
    squares = np.diagonal(gram)
    scale = np.where(squares > 0, squares, np.inf) ** -0.5
    values, vectors = np.linalg.eigh(scale[:, None] * (gram + gram.T) / 2 * scale)
    kept = values > DEPENDENT * values.max(initial=0.0)
    return scale[:, None] * vectors[:, kept] / np.sqrt(values[kept])
