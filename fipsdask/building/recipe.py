"""How footprints become rows of H."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from scipy import sparse

from fipsdask.building.sectors import Sector
from fipsdask.building.steps import Period, Steps
from fipsdask.config.values import Months
from fipsdask.linalg.arrays import Floats, Ints, Sparse, combine, representatives, spans
from fipsdask.readers.layers import Layers

MONTHS = Steps.of(Months(1))
# What is kept of each receptor beside its row. Times are in seconds since 1970.
FACTS = ("is_missing", "earliest", "latest", "signal", "rest", "uncovered")


@dataclass(frozen=True)
class Rows:
    """Rows of H whose columns run through the sectors, then through `steps`, then through a step's elements."""

    values: Sparse
    steps: range
    facts: Floats  # receptor x FACTS


@dataclass(frozen=True, eq=False)
class Recipe:
    sectors: Sequence[Sector]
    steps: Steps
    period: Period  # which matters only for a single step of fluxes

    @cached_property
    def layout(self) -> list[object]:
        """What changes if the meaning of the columns does."""
        grid = self.sectors[0].grid
        arrays = [grid.north, grid.east, *(sector.elements for sector in self.sectors)]
        each = [[sector.kind, sector.inventory.field.variable] for sector in self.sectors]
        return [xxhash.xxh3_64_hexdigest(b"".join(map(np.ndarray.tobytes, arrays))), each, repr(self.steps)]

    def signature(self, span: Period, has_residuals: bool) -> list[object]:
        """Return what changes if the rows would, of footprints whose fluxes lie in `span`."""
        found = []
        for sector in self.sectors:
            periods = [span, *(MONTHS.period(k, span) for k in MONTHS.over(span) if has_residuals)]
            periods += [self.steps.period(k, self.period) for k in self.steps.over(span) if sector.kind == "flux"]
            found.append([sector.inventory.signature(period) for period in periods])
        return [self.layout, found]

    def rows(self, layers: Layers) -> Rows:
        """Sum layers to the state's steps and elements.

        `signal` is the footprint times the inventories, and `rest` the part of it that H times the prior lacks.
        `uncovered` counts from 1 a sector whose inventory lacks one of the receptor's times.
        """
        count, order = len(layers.is_missing), np.argsort(layers.times, kind="stable")
        order = order[np.diff(layers.values.indptr)[order] > 0]
        values, rows, times = layers.values[order], layers.rows[order], layers.times[order]
        numbers = self.steps.at(times)
        steps = range(int(numbers[0]), int(numbers[-1]) + 1) if len(order) else range(0)
        groups, size = combine([rows, numbers - steps.start])
        first = representatives(groups, size)
        gather = sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))), (size, len(groups)))
        facts = {name: np.zeros(count) for name in FACTS} | {"is_missing": layers.is_missing}
        for name, extreme in (("earliest", np.fmin), ("latest", np.fmax)):
            facts[name] = np.full(count, np.nan)
            extreme.at(facts[name], rows, times.astype(np.int64))
        parts = []
        for k, sector in enumerate(self.sectors, 1):
            flux, is_covered = _inventory_at(sector, values, times, layers.is_residual[order])
            facts["uncovered"][rows[~is_covered]] = k
            signal = np.bincount(rows, _like(values, values.data * flux).sum(axis=1), count)
            summed = gather @ (_like(values, values.data * sector.leverage(flux)) @ sector.members)
            summed.sort_indices()
            parts.append(_spread(summed, rows[first], numbers[first] - steps.start, (count, len(steps))))
            prior = [sector.prior(self.steps.period(number, self.period)) for number in steps]
            facts["signal"] += signal
            if sector.kind == "flux" or (sector.elements < 0).any():
                facts["rest"] += signal - parts[-1] @ np.ravel(prior)
        return Rows(sparse.hstack(parts, format="csr"), steps, np.column_stack(list(facts.values())))


def _like(values: Sparse, data: Floats) -> Sparse:
    return sparse.csr_array((data, values.indices, values.indptr), values.shape)


def _inventory_at(sector: Sector, values: Sparse, times: np.ndarray, is_residual: np.ndarray) -> tuple[Floats, Any]:
    """Return the inventory at each entry of layers that are in order of time, and which layers it covers.

    A residual stands for many hours, so it takes the mean of its calendar month.
    """
    inventory, flux = sector.inventory, np.zeros(values.nnz)
    steps = inventory.timeline.at(times)
    starts = np.flatnonzero(np.diff(steps, prepend=-2))
    for step, own in zip(steps[starts], spans(values.indptr[np.append(starts, len(steps))]), strict=True):
        if step >= 0:
            flux[own] = inventory.at(step)[values.indices[own]]
    months = MONTHS.at(times)
    for month in np.unique(months[is_residual]):
        is_own = np.repeat(is_residual & (months == month), np.diff(values.indptr))
        mean = inventory.mean(MONTHS.period(month, Period(times[0], times[-1])))
        flux[is_own] = mean[values.indices[is_own]]
    return flux, steps >= 0


def _spread(summed: Sparse, rows: Ints, steps: Ints, shape: tuple[int, int]) -> Sparse:
    """Lay rows for each receptor and step, in that order, side by side. `shape` counts receptors and steps."""
    columns = summed.indices + np.repeat(steps * summed.shape[1], np.diff(summed.indptr))
    starts = summed.indptr[np.searchsorted(rows, np.arange(shape[0] + 1))]
    return sparse.csr_array((summed.data, columns, starts), (shape[0], shape[1] * summed.shape[1]))
