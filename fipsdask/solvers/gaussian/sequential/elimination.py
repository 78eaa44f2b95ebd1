"""The arithmetic of the factorization P = CCᵀ for one span: widen the front, add a window to it, and eliminate."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from itertools import combinations_with_replacement

import numpy as np

from fipsdask.errors import NotPositiveError, SolveError
from fipsdask.linalg import blas
from fipsdask.linalg.arrays import Buffers, Floats, Ints, offsets, spans
from fipsdask.solvers.gaussian.sequential.assembly import Share
from fipsdask.solvers.gaussian.sequential.schedule import Front, Schedule
from fipsdask.solvers.gaussian.sequential.variables import Variables

# Beside each row of a front stand the gradient, random probes that measure the growth of rounding errors, and
# P's own diagonal, which elimination leaves alone.
PROBES = 3
SIDES = PROBES + 2
SLACK = 2  # the side of the buffer along whose diagonal the front slides, in fronts
MOST_RUNS = 12  # that are quicker to copy block by block than by indexing


class LostDigitsError(SolveError):
    """Rounding has spoilt the factorization."""


def by_window(schedule: Schedule, span: int, columns: Floats) -> Iterator[tuple[Front, Floats]]:
    """Yield each of a span's fronts with its columns of C, which lie end to end in one array."""
    windows = schedule.spans[span]
    runs = spans(offsets(schedule.sizes[windows] * schedule.counts[windows]))
    for front, run in zip(schedule.fronts(span), runs, strict=True):
        yield front, columns[run].reshape(len(front.variables), front.count)


def eliminate(
    schedule: Schedule, span: int, shares: Sequence[Share], before: Floats, buffers: Buffers, helper: Executor
) -> tuple[dict[str, Floats], dict[str, float]]:
    """Return a span's arrays and sums, given the array "left" of the span before.

    "columns" are those of C, "halves" the sides of the eliminated variables after C⁻¹, and "left" the lower triangle
    of the last front's remainder, beside its sides. The columns are overwritten two spans later.
    """
    sizes, counts = schedule.sizes[schedule.spans[span]], schedule.counts[schedule.spans[span]]
    halves, log_det, side = [], sum(share.log_det for share in shares), SLACK * int(sizes.max())
    columns, buffer = buffers(f"columns {span % 2}", (int(sizes @ counts),)), buffers("front", (side, side))
    matrix, sides, start = before[:, :-SIDES], before[:, -SIDES:], len(buffer)
    for (front, block), share in zip(by_window(schedule, span, columns), shares, strict=True):
        size, count, kept = len(front.variables), front.count, front.carried
        if start + size > len(buffer) or (len(kept) and kept[-1] >= len(kept)):
            matrix, start = _widened(matrix, kept, buffer[:size, :size]), 0
        else:
            matrix = buffer[start : start + size, start : start + size]
            matrix[len(kept) :] = 0.0
        sides, earlier = np.zeros((size, SIDES)), sides
        sides[kept] = earlier
        log_det += _add_prior(matrix, sides, front, schedule.variables)
        sides[:, 0] += share.gradient
        sides[:, -1] += share.diagonal
        if share.gram is not None:
            matrix += share.gram
        rows = share.rows[0] if len(share.rows) == 1 else np.concatenate([np.zeros((0, size)), *share.rows])
        _fill_columns(block, matrix, rows, int(kept.max(initial=-1)) + 1, helper)

        pivot, below, half = block[:count], block[count:], sides[:count, :-1]
        half[:, 1:] += np.sqrt(sides[:count, -1:]) * np.random.default_rng(front.window).normal(size=(count, PROBES))
        blas.solve_lower(pivot, half)
        sides[count:, :-1] -= below @ half
        log_det += 2 * float(np.log(np.diagonal(pivot)).sum())
        halves.append(sides[:count].copy())
        matrix, sides, start = matrix[count:, count:], sides[count:], start + count
    arrays = {"columns": columns, "halves": np.concatenate(halves), "left": np.hstack([matrix, sides])}
    explained, *probed = (arrays["halves"][:, :-1] ** 2).sum(axis=0).tolist()
    squares = sum(share.squares for share in shares)
    return arrays, {"log_det": log_det, "squares": squares, "explained": explained, "probed": sum(probed)}


def _fill_columns(block: Floats, matrix: Floats, rows: Floats, old: int, helper: Executor) -> None:
    """Set `block` to the first columns of the factor of matrix + rowsᵀrows, and leave the remainder in `matrix`.

    The variables from `old` on are newborn. If only a few rows tie them to the eliminated ones, their part of the
    factor has a low rank, which spares a quarter of the work. The `helper` makes that part beside the rest.
    """
    size, count = block.shape
    if old < count or 2 * len(rows) > count or matrix[old:, :count].any():
        old = size
    blas.add_gram(matrix[:old, :old], rows[:, :old])
    block[:old] = matrix[:old, :count]
    pivot, below = block[:count], block[count:old]
    try:
        blas.cholesky(pivot)
    except NotPositiveError:
        raise LostDigitsError from None
    blas.solve_lower(pivot, below, transposed=True, on_right=True)
    newborn = helper.submit(_fill_newborn, block, matrix, rows, old) if old < size else None
    blas.add_gram(matrix[count:old, count:old], below.T, factor=-1.0)
    if newborn is not None and newborn.cancel():  # no core was free to begin it
        _fill_newborn(block, matrix, rows, old)
    elif newborn is not None:
        newborn.result()


def _fill_newborn(block: Floats, matrix: Floats, rows: Floats, old: int) -> None:
    """Finish `block` and `matrix` from row `old` on, where only `rows` tie the variables to the eliminated ones."""
    count = block.shape[1]
    seen, rest, newborn = rows[:, :count].copy(), rows[:, count:].copy(), rows[:, old:].T
    blas.solve_lower(block[:count], seen, transposed=True, on_right=True)
    blas.add_product(block[old:], newborn, seen, keep=0.0)
    blas.add_product(rest[:, : old - count], seen, block[count:old].T, factor=-1.0)
    blas.add_product(rest[:, old - count :], seen @ seen.T, newborn.T, factor=-1.0)
    blas.add_product(matrix[old:, count:], newborn, rest)


def _widened(matrix: Floats, places: Ints, out: Floats) -> Floats:
    """Fill `out` with zeros, and with a matrix's lower triangle at some ascending places."""
    matrix = matrix.copy() if np.may_share_memory(matrix, out) else matrix
    out[np.count_nonzero(places == np.arange(len(places))) :] = 0.0  # the rows before are all filled below
    runs = spans([*np.flatnonzero(np.diff(places, prepend=-2) > 1), len(places)])
    if len(runs) > MOST_RUNS:
        out[np.ix_(places, places)] = matrix
        return out
    moves = [(run, slice(places[run.start], places[run.stop - 1] + 1)) for run in runs]
    for (columns, new_columns), (rows, new_rows) in combinations_with_replacement(moves, 2):
        out[new_rows, new_columns] = matrix[rows, columns]
    return out


def _add_prior(matrix: Floats, sides: Floats, front: Front, variables: Variables) -> float:
    """Add weight · (u - decay · parent)² for the newborn variables. Return the log determinant of their noise."""
    own, parents, decays, weights = prior_links(front, variables)
    diagonal = np.bincount(parents, weights * decays**2, len(matrix)).astype(np.float64)
    diagonal[own] += weights
    matrix[np.maximum(own, parents), np.minimum(own, parents)] -= weights * decays
    matrix[np.diag_indices(len(matrix))] += diagonal
    sides[:, -1] += diagonal
    return -float(np.log(weights[weights > 0]).sum())


def prior_links(front: Front, variables: Variables) -> tuple[Ints, Ints, Floats, Floats]:
    """Return the positions of a front's newborn variables and of their parents, and their decays and weights."""
    own = np.flatnonzero(variables.births[front.variables] == front.window)
    born = front.variables[own]
    return own, front.locate(variables.parents[born]), variables.decays[born], variables.weights[born]
