"""Divide the cells of a grid into a given count of compact regions, each with about the same signal.

The count is first shared between the zones, whose borders no region crosses. Each zone is then cut along a line of the
grid across its longer side, where the signal divides as the count does, and so is each part until it is one region.
"""

import heapq
from collections.abc import Iterator

import numpy as np

from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.readers.gridded.grid import Grid

FAINT = 1e-6  # of the whole signal is spread by area, so that cells without any are divided by their size
DIGITS = 9  # to which shares are compared, so that rounding does not decide ties


def partition(grid: Grid, zones: Ints, signal: Floats, count: int) -> Ints:
    """Return each cell's region, or -1 where its zone is. Zones count from 0, and `count` is at least theirs.

    Regions count in the order of their first cells. There are fewer than `count` only if the cells are.
    """
    cells, regions = np.flatnonzero(zones >= 0), np.full(grid.size, -1)
    count, weights = min(count, len(cells)), np.zeros(grid.size)
    weights[cells] = _capped(_shares(signal[cells]) + FAINT * _shares(grid.areas[cells]), count)
    sizes = np.bincount(zones[cells])
    members = np.split(cells[np.argsort(zones[cells], kind="stable")], np.cumsum(sizes)[:-1])
    counts = _apportioned(np.bincount(zones[cells], weights[cells]), sizes, count)
    for own, share in zip(members, counts, strict=True):
        for part in _halved(np.array(grid.places(own)), weights[own], share, grid.is_spherical):
            regions[own[part]] = own[part].min()
    regions[cells] = np.unique(regions[cells], return_inverse=True)[1]
    return regions


def _shares(values: Floats) -> Floats:
    return values / (values.sum() or 1.0)


def _capped(weights: Floats, count: int) -> Floats:
    """Cut the largest weights down to one region's, since a cell cannot be divided however strong it is."""
    falling = np.sort(weights)[::-1]
    levels = np.cumsum(falling[::-1])[::-1][:count] / np.arange(count, 0, -1)  # if the cells before are regions
    return np.minimum(weights, levels.min())


def _apportioned(weights: Floats, sizes: Ints, count: int) -> list[int]:
    """Give each zone one region, and each further one to the zone whose regions then hold the most."""
    counts, shares = [1] * len(weights), _shares(weights).round(DIGITS).tolist()
    waiting = sorted((-share, zone) for zone, share in enumerate(shares) if sizes[zone] > 1)
    for _ in range(count - len(counts)):
        zone = heapq.heappop(waiting)[1]
        counts[zone] += 1
        if counts[zone] < sizes[zone]:
            heapq.heappush(waiting, (-shares[zone] / counts[zone], zone))
    return counts


def _halved(places: Floats, weights: Floats, count: int, is_spherical: bool) -> Iterator[Ints]:
    """Yield the cells of each of `count` regions. `places` has a row of northings and a row of eastings."""
    waiting = [(np.arange(len(weights)), count)]
    while waiting:
        cells, count = waiting.pop()
        if count == 1:
            yield cells
            continue
        north, east = places[:, cells]
        width = np.ptp(east) * (np.cos(np.radians(north.mean())) if is_spherical else 1.0)
        lines = np.unique(north if np.ptp(north) > width else east, return_inverse=True)[1]
        before = np.cumsum(_shares(np.bincount(lines, _capped(weights[cells], count))))[:-1].round(DIGITS)
        last = np.abs(before - count // 2 / count).round(DIGITS).argmin()
        first, second = cells[lines <= last], cells[lines > last]
        share = int(np.clip(round(count * before[last]), max(count - len(second), 1), min(len(first), count - 1)))
        waiting += [(first, share), (second, count - share)]
