"""The regions of tables of totals on the footprints' grid, and the zones into which their borders divide it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask import countries
from fipsdask.errors import InputError, within
from fipsdask.linalg.arrays import Floats, Ints, Sparse, combine
from fipsdask.model.names import match, suggestion
from fipsdask.readers.gridded.grid import Grid
from fipsdask.readers.gridded.masks import Mask
from fipsdask.study.settings.fluxes import Totals

MOST_NAMED = 8


@dataclass(frozen=True)
class Regions:
    names: pd.Index
    shares: Sparse  # of each cell: region x cell
    partial: str = ""  # how much of each region lies on the grid, unless all of it does
    known: Mapping[str, countries.Country] = field(default_factory=dict)  # by name, if the mask is of countries
    inside: Floats | None = None  # the share of each region's area that lies on the grid, for those of a mask


def regions_of(settings: Totals, grid: Grid, interest: np.ndarray | None = None) -> Regions:
    """Return the regions that are named, or else all that reach into the grid. With no mask there is one."""
    if settings.mask is None and interest is not None:
        return Regions(pd.Index(["region of interest"], name="region"), sparse.csr_array(1.0 * interest[None]))
    if settings.mask is None:
        return Regions(pd.Index(["domain"], name="region"), sparse.csr_array(np.ones((1, grid.size))))
    mask = Mask.read(settings.mask, settings.variable)
    shares, texts = mask.shares(grid), list(map(str, mask.names))
    inside = shares @ grid.areas / np.maximum(mask.areas, 1)
    chosen = np.flatnonzero(inside).tolist() if settings.regions is None else []
    for wanted in map(str, settings.regions or []):
        if (number := _number_of(wanted, texts, settings)) not in chosen:
            chosen.append(number)
    if not chosen or not inside[chosen].all():
        outside = next((repr(texts[k]) for k in chosen if not inside[k]), "Every region")
        raise InputError(f"{outside} of {settings.mask} lies outside the footprints' grid of {grid}.")
    known = countries.identify(texts)
    members = [_number_of(str(name), texts, settings) for names in settings.groups.values() for name in names]
    shown = [known[text].name if known else text for text in texts]
    cut = [f"{100 * inside[k]:.2g}% of {shown[k]}" for k in dict.fromkeys(chosen + members) if inside[k] < 0.995]
    listed = ", ".join(cut[:MOST_NAMED]) + (f" and {len(cut) - MOST_NAMED} more" if len(cut) > MOST_NAMED else "")
    return Regions(mask.names[chosen], shares[chosen], listed, known, inside[chosen])


def with_groups(regions: Regions, settings: Totals, grid: Grid) -> Regions:
    """Return the regions, and after them the groups of the table, whose members need not be among them."""
    if settings.mask is None or regions.inside is None or not settings.groups:
        return regions
    mask = Mask.read(settings.mask, settings.variable)
    texts, members = list(map(str, mask.names)), np.zeros((len(settings.groups), len(mask.names)))
    for row, (group, names) in zip(members, settings.groups.items(), strict=True):
        if match(group, [*map(str, regions.names), *(own.name for own in regions.known.values())]):
            raise InputError(f"The group {group!r} has the name of a region of {settings.mask}. Rename it.")
        row[[_number_of(str(name), texts, settings) for name in names]] = 1
    shares = sparse.vstack([regions.shares, sparse.csr_array(members) @ mask.shares(grid)], format="csr")
    labels = pd.Index([*map(str, regions.names), *settings.groups], name=regions.names.name)
    areas = members @ mask.areas
    inside = np.append(regions.inside, shares[len(regions.names) :] @ grid.areas / np.maximum(areas, 1))
    return replace(regions, names=labels, shares=shares, inside=inside)


def _number_of(wanted: str, texts: list[str], settings: Totals) -> int:
    if (found := match(wanted, texts) or countries.spelled_in(wanted, texts)) is None:
        raise InputError(f"{settings.mask} has no region {wanted!r}. {suggestion(wanted, texts)}")
    return texts.index(found)


def holders(shares: Sparse) -> Ints:
    """Return the region that holds most of each column of region x place, or -1 where more of it lies in none."""
    every = sparse.vstack([shares, sparse.csr_array(1 - shares.sum(axis=0)[None])], format="csc")
    every.data = every.data.round(6)  # so that rounding does not decide ties
    every.sort_indices()
    found = every.argmax(axis=0)
    return np.where(found < shares.shape[0], found, -1)


def zones_of(tables: Mapping[str, Totals], grid: Grid) -> Ints:
    """Return a number for each cell, which those cells share that lie in the same region of every table."""
    codes: list[Ints] = [np.zeros(grid.size, np.int64)]
    for name, table in tables.items():
        with within(f"totals.{name}"):
            codes.append(holders(regions_of(table, grid).shares) + 1)
    return combine(codes)[0]
