"""The leading eigenvectors of a positive semidefinite matrix, from its products with random panels."""

from collections.abc import Callable

import numpy as np

from fipsdask.linalg.arrays import Floats

FIRST_RANK = 32
WHOLE = 8  # times the rank, up to which forming the whole matrix costs little more than ranks that keep doubling
MARGIN = 4  # how far the least value found must lie below those that are wanted, since the last ones come out low


def leading(times: Callable[[Floats], Floats], start: Floats, least: float, most: int) -> tuple[Floats, Floats]:
    """Return values, ascending, and orthonormal columns W, such that Wᵀ times(W) is diagonal with those values.

    There are at most `most`, and otherwise they reach well below `least`. The columns of `start`, which may be none,
    are a guess at them.
    """
    rng, size, images = np.random.default_rng(0), len(start), None
    rank = start.shape[1] or min(FIRST_RANK, most)
    while True:
        if size <= min(most, WHOLE * rank):
            rank, basis = size, np.eye(size)
        else:
            images = times(start) if images is None else images
            probes = rng.standard_normal((size, rank - images.shape[1]))
            basis = np.linalg.qr(np.hstack([images, times(probes)]))[0]
        images = times(basis)
        values, turn = np.linalg.eigh(basis.T @ images)
        if values[0] < least / MARGIN or rank >= most:
            return values, basis @ turn
        rank = min(2 * rank, most)
