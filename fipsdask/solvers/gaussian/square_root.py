"""The square-root form of the state method, for problems whose normal equations would lose too many digits.

The observations reduce by QR to a triangle T with TᵀT = [H d]ᵀR⁻¹[H d]. Triangles merge by QR too (TSQR).
"""

from collections.abc import Iterator

import numpy as np

from fipsdask.errors import NotPositiveError
from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, cut, fetch
from fipsdask.linalg.roots import Root
from fipsdask.linalg.tiles import Lower
from fipsdask.linalg.whitening import Whitened
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import stream_whitened
from fipsdask.solvers.gaussian.protocol import Solver

LEAST_ROWS = 2048  # gathered before a QR


def task_bytes(size: int, root_width: int) -> float:
    """Return the memory that the largest task here needs."""
    side = max(size, root_width) + 1
    return 8.0 * side * (4 * (side + max(side, LEAST_ROWS)) + 2 * side)


class Triangle:
    """A running QR factorization: the square T with TᵀT = Σ AᵀA over the rows A that were added."""

    def __init__(self, size: int) -> None:
        self._waiting: list[Floats] = [np.zeros((size, size))]
        self._most = size + max(size, LEAST_ROWS) // 2

    def add(self, rows: Floats) -> None:
        self._waiting.append(rows)
        if sum(map(len, self._waiting)) > self._most:
            self.finish()

    def finish(self) -> Floats:
        rows = np.concatenate(self._waiting)
        self._waiting.clear()
        self._waiting.append(_upper(rows))
        return self._waiting[0]


def _upper(rows: Floats) -> Floats:
    # Householder QR keeps the digits of light rows only if the heavy ones come first.
    rows = rows[np.argsort(-np.abs(rows[:, :-1]).max(axis=1, initial=0.0), kind="stable")]
    return np.asarray(np.linalg.qr(rows, mode="r"))


def augmented(part: Whitened, reference: Floats) -> Iterator[Floats]:
    """Yield whitened rows [H d], dense, a few at a time."""
    residuals = part.residuals(reference)
    for rows in cut(part.block.height, max(len(reference), LEAST_ROWS) // 2):
        yield np.column_stack([part.weights[rows, None] * part.block.take(rows).dense(), residuals[rows]])


def reduce_by_class(solver: Solver, classes: Ints | None, count: int) -> tuple[ValueOrRef[Floats], float]:
    """Return a stack with the triangle of each class of observations, and log det R."""
    size = solver.inputs.shape[1] + 1
    with Scratch(solver.scratch) as passing:
        parts = solver.by_shares("reduce by QR", _reduce, solver.inputs.prior.values, classes, count, passing)
        stack = passing.call("merge triangles", _merge, [stack for stack, _ in parts], (count, size), solver.scratch)
    return stack, sum(log_det for _, log_det in parts)


def _reduce(
    share: slice, row_pass: RowPass, reference: Floats, classes: Ints | None, count: int, scratch: Scratch
) -> tuple[ValueOrRef[Floats], float]:
    triangles, log_det = [Triangle(len(reference) + 1) for _ in range(count)], 0.0
    for whole in stream_whitened(row_pass, share):
        log_det += whole.log_det
        for k, part in whole.by_class(classes):
            for rows in augmented(part, reference):
                triangles[k].add(rows)
    return scratch.put(np.array([triangle.finish() for triangle in triangles])), log_det


def _merge(stacks: list[ValueOrRef[Floats]], shape: tuple[int, int], scratch: Scratch) -> ValueOrRef[Floats]:
    count, size = shape
    merged: Floats = np.empty((count, size, size))
    for k in range(count):
        total = Triangle(size)
        for stack in stacks:
            total.add(fetch(stack)[k])
        merged[k] = total.finish()
    return scratch.put(merged)


def factor(rows: Floats, root: Root, proper: Floats) -> tuple[Lower, Floats, float]:
    """Return C, the step L⁻¹(mean - prior) and the misfit, from the QR of [TL, Td; D, 0] for the rows [T, Td]."""
    width = root.shape[1]
    data = np.column_stack([(root.T @ rows[:, :-1].T).T, rows[:, -1]])
    upper = _upper(np.concatenate([data, np.eye(width, width + 1) * proper[:, None]]))
    if not (pivots := np.diagonal(upper)[:-1]).all():
        raise NotPositiveError(int(np.abs(pivots).argmin()))
    upper[:-1] *= np.sign(pivots)[:, None]
    lower = Lower([0, width], {(0, 0): np.ascontiguousarray(upper[:-1, :-1].T)})
    return lower, lower.solve(upper[:-1, -1:], transposed=True)[:, 0], float(upper[-1, -1] ** 2)


def solve(stack: Floats, root: Root, proper: Floats, gamma: float, scratch: Scratch) -> tuple[Lower, Floats, float]:
    """Return what `factor` does for the one triangle in a stack, with C in the scratch folder."""
    lower, step, misfit = factor(np.sqrt(gamma) * stack[0], root, proper)
    return Lower(lower.edges, {(0, 0): scratch.put(fetch(lower.tiles[0, 0]))}), step, misfit
