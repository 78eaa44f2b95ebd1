"""Refuse a grid, a state or a table that is too large, from its size alone and before any of it is made."""

import numpy as np
from distributed.system import MEMORY_LIMIT

from fipsdask import limits
from fipsdask.errors import InputError
from fipsdask.readers.gridded.grid import Grid
from fipsdask.runtime.resources import in_bytes
from fipsdask.study.footprints.recipe import Recipe
from fipsdask.study.steps import Period, Steps

LEAST_BYTES = 64  # that the run's own process holds for each cell, element or weight


def check_count(count: float, most: int, what: str, remedy: str) -> None:
    """Refuse a count of things that is above its limit, or above what this machine can hold."""
    limits.check(count, most, what, remedy)
    if count * LEAST_BYTES > MEMORY_LIMIT:
        raise InputError(
            f"{what} is {int(count):,}, but the limit for this machine's {in_bytes(MEMORY_LIMIT)} of memory is "
            f"{MEMORY_LIMIT // LEAST_BYTES:,}. {remedy}"
        )


def check_extent(grid: Grid, extent: list[float]) -> None:
    cells = 1.0
    for edges, (low, high), globe in zip(grid.edges, (extent[:2], extent[2:]), (180, 360), strict=True):
        if grid.is_spherical:  # where the same place may be written 360 degrees away
            span = min(max(high - low, float(np.ptp(edges))), globe)
        else:
            span = min(max(high, edges[-1]) - min(low, edges[0]), 1e15)
        cells *= span / float(np.diff(edges).mean())
    check_count(cells, limits.CELLS, "The count of cells that 'extent' gives", "Narrow the extent.")


def check_state(recipe: Recipe, seen: np.ndarray) -> None:
    """The state has the steps of the period, and those of the times that footprints have `seen`."""
    earliest = np.append(seen, recipe.period.start).min()
    span = Period(earliest, recipe.period.end)
    count, elements = len(recipe.steps.over(span)), sum(sector.count for sector in recipe.sectors)
    what, remedy = f"The count of steps from {span}", "Give a longer 'step' under [state], or a shorter period."
    limits.check(count, limits.STEPS, what, remedy)
    what = f"The size of a state of {elements:,} elements in each of {count:,} steps"
    remedy = "Give a longer 'step' under [state], or give the sectors 'coarsen' or a 'basis'."
    check_count(count * elements, limits.ELEMENTS, what, remedy)


def check_table(periods: Steps, whole: Period, weights: int) -> None:
    """Each of a table's periods has at least that many `weights`."""
    count, remedy = len(periods.over(whole)), "Give a longer 'frequency'."
    limits.check(count, limits.STEPS, f"The count of periods from {whole}", remedy)
    check_count(count * weights, limits.ELEMENTS, f"The count of weights in a table of {count:,} periods", remedy)
