"""Statistics in square-root form, for problems whose normal equations would lose too many digits.

The observations reduce by QR to a triangle T with TᵀT = [H d]ᵀR⁻¹[H d]. Triangles merge by QR too (TSQR).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints, ValueOrRef, cut, fetch
from fipsdask.linalg.whitening import Whitened
from fipsdask.model.row_pass import RowPass
from fipsdask.runtime.scratch import Scratch
from fipsdask.runtime.staging import stream_whitened
from fipsdask.solvers.statistics.passes import Pass
from fipsdask.store.checkpoints import Arrays

LEAST_ROWS = 2048  # gathered before a QR


def task_bytes(size: int, root_width: int) -> float:
    """Return the memory that the largest task here needs."""
    side = max(size, root_width) + 1
    return 8.0 * side * (4 * (side + max(side, LEAST_ROWS)) + 2 * side)


class RunningQR:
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
        self._waiting.append(upper_triangle(rows))
        return self._waiting[0]


def upper_triangle(rows: Floats) -> Floats:
    # Householder QR keeps the digits of light rows only if the heavy ones come first.
    rows = rows[np.argsort(-np.abs(rows[:, :-1]).max(axis=1, initial=0.0), kind="stable")]
    return np.asarray(np.linalg.qr(rows, mode="r"))


def augmented(part: Whitened, reference: Floats) -> Iterator[Floats]:
    """Yield whitened rows [H d], dense, a few at a time."""
    residuals = part.residuals(reference)
    for rows in cut(part.block.height, max(len(reference), LEAST_ROWS) // 2):
        yield np.column_stack([part.weights[rows, None] * part.block.take(rows).dense(), residuals[rows]])


@dataclass(frozen=True, eq=False)
class Triangles:
    stack: ValueOrRef[Floats]  # T for each class of observations
    log_det: float  # of R

    @classmethod
    def of(cls, data: Pass, classes: Ints | None = None, count: int = 1) -> Triangles:
        """Return those about the prior mean, from one pass over H."""
        size = data.inputs.shape[1] + 1
        with Scratch(data.scratch) as passing:
            parts = data.by_shares("reduce by QR", _reduce, data.inputs.prior.values, classes, count, passing)
            stack = passing.call("merge triangles", _merge, [stack for stack, _ in parts], (count, size), data.scratch)
        return cls(stack, sum(log_det for _, log_det in parts))

    def to_arrays(self) -> Arrays:
        return {"triangles": self.stack, "log_det": np.array([self.log_det])}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Triangles | None:
        return cls(arrays["triangles"], float(fetch(arrays["log_det"])[0])) if "triangles" in arrays else None


def _reduce(
    share: slice, row_pass: RowPass, reference: Floats, classes: Ints | None, count: int, scratch: Scratch
) -> tuple[ValueOrRef[Floats], float]:
    triangles, log_det = [RunningQR(len(reference) + 1) for _ in range(count)], 0.0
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
        total = RunningQR(size)
        for stack in stacks:
            total.add(fetch(stack)[k])
        merged[k] = total.finish()
    return scratch.put(merged)
