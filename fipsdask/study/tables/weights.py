"""Totals over regions and periods as weights on the state, from a slab of the inventory's maps at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from fipsdask.linalg.arrays import Floats, Ints, Sparse, cut
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.fluxes.sectors import GriddedSector
from fipsdask.study.steps import SECOND, Period, periods_between

SLAB_ENTRIES = 2**18


def totals_over(
    emissions: Emissions, shares: Sparse, sectors: Sequence[GriddedSector], periods: Sequence[Period]
) -> tuple[Floats, Sparse]:
    """Return t0 and W such that the mean emissions are t0 + W(x - x0), in mol/s.

    The periods follow each other without a gap, and the rows go through the regions within each period.
    """
    steps, whole, count = emissions.recipe.steps, Period(periods[0].start, periods[-1].end), shares.shape[0]
    bounds = np.array([*(period.start for period in periods), whole.end], "M8[s]")
    # A piece lies within one period and one step of the state.
    edges = np.union1d(bounds, steps.edges(whole))
    owners, numbers = np.searchsorted(bounds, edges[:-1], "right") - 1, steps.at(edges[:-1])
    durations = (np.diff(edges) / SECOND) / (np.diff(bounds) / SECOND)[owners]
    areas, pieces = sparse.csr_array(shares * emissions.grid.areas), periods_between(edges)
    totals, parts = np.zeros((len(periods), count)), [(np.zeros(0), np.zeros(0, int), np.zeros(0, int))]
    for sector in sectors:
        regions, elements, overlaps = _overlaps(areas, sector)
        for some, fluxes in slabs(sector, pieces):
            np.add.at(totals, owners[some], durations[some, None] * (areas @ fluxes.T).T)
            if sector.count:
                weights = durations[some, None] * (overlaps @ sector.leverage(fluxes).T).T
                rows = owners[some, None] * count + regions
                columns = emissions.start(sector, numbers[some])[:, None] + elements
                parts.append((weights.ravel(), rows.ravel(), columns.ravel()))
    weights, rows, columns = map(np.concatenate, zip(*parts, strict=True))
    W = sparse.csr_array((weights, (rows, columns)), (totals.size, len(emissions.prior)))
    W.eliminate_zeros()
    return totals.ravel(), W


def slabs(sector: GriddedSector, periods: Sequence[Period]) -> Iterator[tuple[slice, Floats]]:
    """Yield a run of the periods, and the inventory's mean over each of them: period x cell."""
    for some in cut(len(periods), SLAB_ENTRIES // sector.grid.size):
        yield some, np.array([sector.inventory.mean(period) for period in periods[some]])


def _overlaps(areas: Sparse, sector: GriddedSector) -> tuple[Ints, Ints, Sparse]:
    """Return each region and element that overlap, and the area that they share in each cell: overlap x cell."""
    entries = areas.tocoo()
    elements = sector.elements[entries.col]
    kept, width = elements >= 0, max(sector.count, 1)
    pairs, ranks = np.unique(entries.row[kept].astype(np.int64) * width + elements[kept], return_inverse=True)
    shared = sparse.csr_array((entries.data[kept], (ranks, entries.col[kept])), (len(pairs), sector.grid.size))
    return pairs // width, pairs % width, shared
