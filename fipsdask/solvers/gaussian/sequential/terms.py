"""The prior as a sum of terms, each a Markov chain of steps with one correlation between the cells of a step.

Any covariance can be written so, since a term that is no chain is one step that lasts the whole record.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import pandas as pd

from fipsdask.linalg.arrays import Floats, Ints, combine, members, renumber, representatives
from fipsdask.linalg.covariances.composites import BlockDiagonal, Scaled, Separable, Sum
from fipsdask.linalg.covariances.roots import dense_root
from fipsdask.linalg.covariances.structures import CovarianceMatrix, Diagonal
from fipsdask.model import labels
from fipsdask.model.space import Space

type Part = tuple[CovarianceMatrix, Ints]
"""A matrix, and each item's row in it."""

TIME_NAMES = ("time", "t", "step", "date", "hour", "day", "week", "month", "year")


@dataclass(frozen=True, eq=False)
class Clock:
    """When each element of the state holds. That decides the order of the work, and never the result."""

    times: Floats  # ascending. The first is minus infinity, and stands for no time
    ticks: Ints  # each element's place among the times
    blocks: dict[str, slice]  # those that have a time

    @classmethod
    def of(cls, space: Space) -> Clock:
        found = {block: level for block, index in space.blocks.items() if (level := _time_level(index))}
        times = np.unique(np.concatenate([[-np.inf], *(values for _, values in found.values())]))
        ticks = np.zeros(space.size, np.int64)
        for block, (codes, values) in found.items():
            ticks[space.slices[block]] = np.searchsorted(times, values)[codes]
        return cls(times, ticks, {block: space.slices[block] for block in found})


def _time_level(index: pd.Index) -> tuple[Ints, Floats] | None:
    """Return the codes and values of the finest level of dates, or else of numbers that are named like a time."""
    dates, numbers = [], []
    for name in index.names if len(index) else []:
        codes, values = labels.level(index, name)
        values = labels.instants(values.left if isinstance(values, pd.IntervalIndex) else values)
        if values.dtype.kind in "Mm":
            dates.append((codes, values.as_unit("us").asi8.astype(np.float64)))
        elif values.dtype.kind in "fiu" and str(name).lower() in TIME_NAMES:
            numbers.append((codes, values.to_numpy(np.float64)))
    return max(dates or numbers, key=lambda level: len(level[1]), default=None)


@dataclass(frozen=True, eq=False)
class Term:
    """Between two of its elements, the covariance is std · std · exp(-the gaps between their steps) · S[cell, cell]."""

    elements: Ints  # ascending
    std: Floats
    steps: Ints
    cells: Ints
    first: Ints  # the first tick of each step
    last: Ints
    gaps: Floats  # from each step to the one before, in units of the timescale; infinite if they are independent
    widths: Ints  # the count of cells in each step
    across: Sequence[Part]  # whose product is S; none if it is the identity
    is_flat: bool


def cell_root(across: Sequence[Part]) -> Floats:
    """Return L with LLᵀ = S, for a term's `across`."""
    return dense_root(np.asarray(prod(part.entries(codes, codes) for part, codes in across)))


def terms_of(matrix: CovarianceMatrix, flat: Ints, space: Space, clock: Clock) -> list[Term]:
    """Return terms that add up to a prior covariance, and those of its flat elements."""
    starts = np.array([own.start for own in space.slices.values()])
    is_flat = np.zeros(matrix.size)
    is_flat[flat] = 1.0
    terms = []
    for whole, are_flat in [(matrix, False), *[(Diagonal(is_flat), True)] * bool(len(flat))]:
        for elements, std, factors in _products(whole, np.arange(whole.size), np.ones(whole.size), starts):
            for part, codes in factors:
                std = std * np.sqrt(part.variances)[codes] if isinstance(part, Diagonal) else std
            if not std.all():
                kept = np.flatnonzero(std)
                elements, std, factors = elements[kept], std[kept], [(part, codes[kept]) for part, codes in factors]
            if len(elements):
                terms.append(_term(elements, std, factors, clock, are_flat))
    return terms


def _products(
    matrix: CovarianceMatrix, elements: Ints, std: Floats, starts: Ints
) -> Iterator[tuple[Ints, Floats, list[Part]]]:
    """Yield the elements, stds and factors of each product in a sum. `starts` are those of the state's blocks."""
    match matrix:
        case BlockDiagonal():
            for own, part in matrix.placed:
                yield from _products(part, elements[own], std[own], starts)
        case Scaled():
            yield from _products(matrix.parts[0], elements, std * matrix.std, starts)
        case Sum():
            for part in matrix.parts:
                yield from _products(part, elements, std, starts)
        case Separable():
            yield elements, std, list(zip(matrix.parts, matrix.codes, strict=True))
        case Diagonal():  # each block has its own steps
            for block in members(np.searchsorted(starts, elements, "right")):
                yield elements[block], std[block], [(matrix, block)]
        case _:
            yield elements, std, [(matrix, np.arange(matrix.size))]


def _term(elements: Ints, std: Floats, factors: Sequence[Part], clock: Clock, is_flat: bool) -> Term:
    ticks, steps = renumber(clock.ticks[elements], len(clock.times))
    leading, gaps, across = representatives(steps, len(ticks)), np.zeros(len(ticks)), list[Part]()
    gaps[0] = np.inf
    for part, codes in factors:
        if np.array_equal(codes, codes[leading][steps]) and (own := _gaps(part, codes[leading])) is not None:
            gaps[1:] += own
        elif not isinstance(part, Diagonal):
            across.append((part, codes))
        else:
            if np.array_equal(steps, steps[representatives(codes, part.size)][codes]):  # no group crosses a step
                gaps[:], codes = np.inf, _ranks_within(steps, codes)
            across.append((Diagonal(np.ones(codes.max() + 1)), codes))

    # Times with no gap between them are perfectly correlated, and so one step.
    begins = np.flatnonzero(gaps)
    steps, ends = (np.cumsum(gaps > 0) - 1)[steps], np.append(begins[1:], len(ticks)) - 1
    cells, count = combine([codes for _, codes in across] or [np.zeros(len(elements), np.int64)])
    widths, is_white = np.full(len(begins), count), all(isinstance(part, Diagonal) for part, _ in across)
    if is_white and np.isinf(gaps[begins]).all():
        widths[:] = 0
        np.maximum.at(widths, steps, cells + 1)
    by_cell = [] if is_white else [(part, codes[representatives(cells, count)]) for part, codes in across]
    return Term(elements, std, steps, cells, ticks[begins], ticks[ends], gaps[begins], widths, by_cell, is_flat)


def _gaps(part: CovarianceMatrix, codes: Ints) -> Floats | None:
    """Return the gaps between neighbouring rows of a factor, if it is a Markov chain in their order."""
    if isinstance(part, Diagonal):
        changes = np.diff(codes) != 0
        return np.where(changes, np.inf, 0.0) if changes.sum() + 1 == len(np.unique(codes)) else None
    chain = part.chain(codes)
    if chain is None or chain.nugget.any() or (chain.std != 1).any():
        return None
    gaps = np.diff(chain.places)
    return gaps if (gaps >= 0).all() else None


def _ranks_within(steps: Ints, codes: Ints) -> Ints:
    """Return each code's rank among those of its step."""
    joint, count = combine([steps, codes])
    owners = steps[representatives(joint, count)]
    return joint - np.searchsorted(owners, np.arange(owners[-1] + 1))[steps]
