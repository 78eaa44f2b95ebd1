"""The square-root form of the state method, for problems whose normal equations would lose too many digits.

The observations reduce by QR to a triangle T with TᵀT = [H d]ᵀR⁻¹[H d]. Triangles merge by QR too (TSQR).
"""

import numpy as np

from fipsdask.linalg.arrays import Floats, Held, cut, fetch
from fipsdask.linalg.roots import Root
from fipsdask.linalg.tiles import Lower
from fipsdask.model.sweep import Sweep
from fipsdask.runtime.shelf import Shelf
from fipsdask.runtime.staging import stream_whitened

LEAST_ROWS = 2048  # gathered before a QR


def task_bytes(size: int, root_width: int) -> float:
    """Return the memory that the largest task here needs."""
    side = max(size, root_width) + 1
    return 8.0 * side * (4 * (side + max(side, LEAST_ROWS)) + 2 * side)


def _triangle(parts: list[Floats]) -> Floats:
    rows = np.concatenate(parts)
    parts.clear()
    # Householder QR keeps the digits of light rows only if the heavy ones come first.
    rows = rows[np.argsort(-np.abs(rows[:, :-1]).max(axis=1, initial=0.0), kind="stable")]
    return np.asarray(np.linalg.qr(rows, mode="r"))


def reduce_rows(share: slice, sweep: Sweep, reference: Floats, shelf: Shelf) -> Held[Floats]:
    """Return the triangle of a share of the observations."""
    size = len(reference) + 1
    batch = max(size, LEAST_ROWS) // 2
    waiting: list[Floats] = [np.zeros((size, size))]
    for part in stream_whitened(sweep, share):
        residuals = part.residuals(reference)
        for rows in cut(part.block.height, batch):
            waiting.append(np.column_stack([part.weights[rows, None] * part.block.take(rows).dense(), residuals[rows]]))
            if sum(map(len, waiting)) > size + batch:
                waiting = [_triangle(waiting)]
    return shelf.put(_triangle(waiting))


def merge(triangles: list[Held[Floats]], shelf: Shelf) -> Held[Floats]:
    total = fetch(triangles[0])
    for triangle in triangles[1:]:
        total = _triangle([total, fetch(triangle)])
    return shelf.put(total)


def solve(triangle: Floats, root: Root, gamma: float, shelf: Shelf) -> tuple[Lower, Floats, float, float]:
    """Return C, the step L⁻¹(mean - prior), log det P and the misfit, from the QR of [√γ TL, √γ Td; I, 0]."""
    width = root.shape[1]
    data = np.sqrt(gamma) * np.column_stack([(root.T @ triangle[:, :-1].T).T, triangle[:, -1]])
    upper = _triangle([data, np.eye(width, width + 1)])
    upper *= np.where(np.diagonal(upper) < 0, -1.0, 1.0)[:, None]
    factor = Lower([0, width], {(0, 0): shelf.put(np.ascontiguousarray(upper[:width, :width].T))})
    step = factor.solve(upper[:width, width:], transposed=True)[:, 0]
    return factor, step, factor.log_det(), float(upper[width, width] ** 2)
