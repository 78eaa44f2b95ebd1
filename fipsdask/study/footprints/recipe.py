"""How footprints become rows of H."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash
from scipy import sparse

from fipsdask.durations import HOUR
from fipsdask.linalg.arrays import Floats, Sparse
from fipsdask.readers.footprint_files.layers import Layers, Spans, pieces
from fipsdask.readers.footprint_files.reading import summed
from fipsdask.study.fluxes.sectors import GriddedSector
from fipsdask.study.footprints.meeting import MONTHS, days, fluxes_met, has_daily_cycle
from fipsdask.study.steps import SECOND, Period, Steps

# What is kept of each receptor beside its row. Times are in seconds since 1970.
FACTS = ("is_missing", "earliest", "latest", "signal", "uncovered")


@dataclass(frozen=True)
class SummedRows:
    """Rows of H whose columns run through the sectors, then through `steps`, then through a step's elements."""

    values: Sparse
    steps: range
    facts: Floats  # receptor x the recipe's `facts`


@dataclass(frozen=True, eq=False)
class Recipe:
    sectors: Sequence[GriddedSector]
    steps: Steps
    period: Period  # which matters only for a single step of fluxes
    ratios: Mapping[str, Floats] | None = None  # for a further gas, its moles to the main gas's by sector and cell

    @property
    def rests(self) -> list[str]:
        """The names of the facts that hold each sector's part of the signal that H times the prior lacks."""
        return [f"rest_{k}" for k in range(len(self.sectors))]

    @property
    def facts(self) -> list[str]:
        return [*FACTS, *self.rests]

    @cached_property
    def layout(self) -> list[object]:
        """What changes if the meaning of the columns does."""
        grid = self.sectors[0].grid
        arrays = [grid.north, grid.east, *(sector.elements for sector in self.sectors)]
        each = [[sector.kind, sector.inventory.field.variable] for sector in self.sectors]
        arrays += (self.ratios or {}).values()
        return [xxhash.xxh3_64_hexdigest(b"".join(map(np.ndarray.tobytes, arrays))), each, repr(self.steps)]

    def signature(self, span: Period, has_residuals: bool, has_integrated: bool) -> list[object]:
        """Return what changes if the rows would, of footprints whose fluxes lie in `span`."""
        found = []
        for sector in self.sectors:
            periods = [span, *(MONTHS.period(k, span) for k in MONTHS.over(span) if has_residuals)]
            periods += [self.steps.period(k, self.period) for k in self.steps.over(span) if sector.kind == "flux"]
            if has_integrated and has_daily_cycle(sector.inventory):
                starts, ends = days(sector.inventory, np.array([span.start, span.end - SECOND]))
                periods.append(Period(starts.min(), ends.max()))
            found.append([sector.inventory.signature(period) for period in periods])
        return [self.layout, self.facts, found]

    def rows(self, layers: Layers) -> SummedRows:
        """Sum layers to the state's steps and elements.

        `signal` is the footprint times the inventories.
        `uncovered` counts from 1 a sector whose inventory lacks one of the receptor's times.
        """
        layers = self._within_steps(layers)
        count, order = len(layers.is_missing), np.lexsort((layers.spans.starts, layers.spans.is_residual))
        order = order[np.diff(layers.values.indptr)[order] > 0]
        is_in_order = np.array_equal(order, np.arange(len(layers.rows)))
        values = layers.values if is_in_order else layers.values[order]
        rows, spans = layers.rows[order], layers.spans[order]
        numbers = self.steps.at(spans.starts)
        steps = range(int(numbers.min()), int(numbers.max()) + 1) if len(order) else range(0)
        facts = {name: np.zeros(count) for name in self.facts} | {"is_missing": layers.is_missing}
        for name, extreme in (("earliest", np.fmin), ("latest", np.fmax)):
            facts[name] = np.full(count, np.nan)
            extreme.at(facts[name], rows, spans.starts.astype(np.int64))
        parts = []
        for k, sector in enumerate(self.sectors, 1):
            flux, is_covered = fluxes_met(sector.inventory, values, spans)
            facts["uncovered"][rows[~is_covered]] = k
            data = values.data if self.ratios is None else values.data * self.ratios[sector.name][values.indices]
            signal = np.bincount(rows, _like(values, data * flux).sum(axis=1), count)
            by_element = _like(values, data * sector.leverage(flux)) @ sector.members
            parts.append(summed(by_element, rows, numbers - steps.start, (count, len(steps))))
            prior = [sector.prior(self.steps.period(number, self.period)) for number in steps]
            facts["signal"] += signal
            if sector.kind == "flux" or (sector.elements < 0).any():
                facts[self.rests[k - 1]] = signal - parts[-1] @ np.ravel(prior)
        return SummedRows(sparse.hstack(parts, format="csr"), steps, np.column_stack(list(facts.values())))

    def _within_steps(self, layers: Layers) -> Layers:
        """Share each layer of over an hour between the state's steps that it spans."""
        own = layers.spans
        is_long, first = (own.ends - own.starts > HOUR) & ~own.is_residual, self.steps.at(own.starts)
        counts = np.where(is_long, self.steps.at(own.ends - SECOND) - first + 1, 1)
        if (counts == 1).all():
            return layers
        which, ranks = pieces(counts)
        whole, numbers, is_last = own[which], first[which] + ranks, ranks == counts[which] - 1
        starts = np.maximum(whole.starts, self.steps.starts(numbers, self.period))
        ends = np.where(is_last, whole.ends, self.steps.starts(numbers + 1, self.period))
        shares = np.maximum(ends - starts, SECOND) / np.maximum(whole.ends - whole.starts, SECOND)
        return layers.cut(which, Spans(starts, ends, whole.is_residual), shares)


def _like(values: Sparse, data: Floats) -> Sparse:
    return sparse.csr_array((data, values.indices, values.indptr), values.shape)
