"""Which of an inventory's fluxes each layer of a footprint meets."""

import numpy as np

from fipsdask.durations import DAY, HOUR, Months
from fipsdask.linalg.arrays import Floats, Ints, Sparse
from fipsdask.readers.footprint_files.layers import Spans
from fipsdask.readers.gridded.timeline import Timeline
from fipsdask.study.fluxes.inventory import Inventory
from fipsdask.study.steps import SECOND, Period, Steps

MONTHS = Steps.of(Months(1))


def has_daily_cycle(inventory: Inventory) -> bool:
    """Whether the inventory can have one, since it has steps shorter than a day."""
    return bool(_is_short(inventory.timeline).any())


def _is_short(line: Timeline) -> np.ndarray:
    return np.asarray(line.ends - line.starts < DAY - HOUR)  # a day on which the clocks change is still a day


def days(inventory: Inventory, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and end of what time-integrated footprints meet: their step, or their day if steps are shorter.

    A day that reaches past an end of the files moves inside them, since a part of a day has only part of its cycle.
    """
    line = inventory.timeline
    own = inventory.field.timeline if line.starts[0] == line.EARLIEST else line  # a held step is not its true length
    dates = times.astype("M8[D]")
    first_day, last_day = own.starts[0], own.ends[-1] - DAY
    starts = np.minimum(dates, last_day)
    starts = np.maximum(starts, first_day)
    steps = np.searchsorted(own.starts, times, "right") - 1
    is_short = _is_short(own)[np.maximum(steps, 0)]
    return np.where(is_short, starts, times), np.where(is_short, starts + DAY, times + SECOND)


def fluxes_met(inventory: Inventory, values: Sparse, spans: Spans) -> tuple[Floats, np.ndarray]:
    """Return the flux that each entry of some layers meets, and which layers the inventory covers.

    A layer meets the mean over its span. A residual stands for weeks, so it meets the mean of its calendar month.
    Layers in order of time are fastest, since neighbours that meet the same fluxes are taken together.
    """
    line, starts, ends = inventory.timeline, spans.starts.copy(), spans.ends.copy()
    if (is_integrated := spans.is_integrated).any():
        starts[is_integrated], ends[is_integrated] = days(inventory, starts[is_integrated])
    first, last = line.at(starts), line.at(ends - SECOND)
    is_gap = line.ends[:-1] < line.starts[1:]
    gaps = np.append(0, np.cumsum(is_gap))  # before each step
    is_whole = (first >= 0) & (last >= 0) & (gaps[first] == gaps[last])
    is_covered = (line.at(spans.starts) >= 0) & (is_whole | spans.is_residual)
    months = starts[spans.is_residual].astype("M8[M]")
    starts[spans.is_residual], ends[spans.is_residual] = months, months + np.timedelta64(1, "M")
    is_single = (first == last) & ~spans.is_residual
    steps = first[is_single]
    starts[is_single], ends[is_single] = line.starts[steps], line.ends[steps]

    flux, is_new = np.zeros(values.nnz), np.ones(len(starts), bool)
    is_new[1:] = (starts[1:] != starts[:-1]) | (ends[1:] != ends[:-1]) | (is_covered[1:] != is_covered[:-1])
    leaders = np.flatnonzero(is_new)
    edges = values.indptr[np.append(leaders, len(starts))]
    for k, start, stop in zip(leaders, edges, edges[1:], strict=False):
        if is_covered[k]:
            cells = values.indices[start:stop]
            own = inventory.at(first[k])[cells] if is_single[k] else _mean(inventory, Period(starts[k], ends[k]), cells)
            flux[start:stop] = own
    return flux, is_covered


def _mean(inventory: Inventory, period: Period, cells: Ints) -> Floats:
    """Hourly layers that start past the hour each straddle their own two steps, which is not worth a whole map."""
    steps, seconds = inventory.timeline.within(period.start, period.end)
    if len(steps) > 2:
        return inventory.mean(period)[cells]
    return np.asarray((seconds / seconds.sum()) @ [inventory.at(step)[cells] for step in steps])
