"""The regions of tables of totals on the footprints' grid, and the zones into which their borders divide it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Ints, Sparse, combine
from fipsdask.model.names import match, suggestion
from fipsdask.readers.gridded.grid import Grid
from fipsdask.readers.gridded.masks import Mask
from fipsdask.study.settings.fluxes import Totals
from fipsdask.study.settings.text import within

MOST_NAMED = 8


@dataclass(frozen=True)
class Regions:
    names: pd.Index
    shares: Sparse  # of each cell: region x cell
    partial: str = ""  # how much of each region lies on the grid, unless all of it does


def regions_of(settings: Totals, grid: Grid, interest: np.ndarray | None = None) -> Regions:
    """Return the regions that are named, or else all that reach into the grid. With no mask there is one."""
    if settings.mask is None and interest is not None:
        return Regions(pd.Index(["region of interest"], name="region"), sparse.csr_array(1.0 * interest[None]))
    if settings.mask is None:
        return Regions(pd.Index(["domain"], name="region"), sparse.csr_array(np.ones((1, grid.size))))
    mask = Mask.read(settings.mask, settings.variable)
    shares, texts = mask.shares(grid), list(map(str, mask.names))
    whole = np.bincount(mask.codes + 1, mask.grid.areas, len(texts) + 1)[1:]
    inside = shares @ grid.areas / np.maximum(whole, 1)
    chosen = np.flatnonzero(inside).tolist() if settings.regions is None else []
    for wanted in map(str, settings.regions or []):
        if (found := match(wanted, texts)) is None:
            raise InputError(f"{settings.mask} has no region {wanted!r}. {suggestion(wanted, texts)}")
        if (number := texts.index(found)) not in chosen:
            chosen.append(number)
    if not chosen or not inside[chosen].all():
        outside = next((repr(texts[k]) for k in chosen if not inside[k]), "Every region")
        raise InputError(f"{outside} of {settings.mask} lies outside the footprints' grid of {grid}.")
    cut = [f"{100 * inside[k]:.2g}% of {texts[k]}" for k in chosen if inside[k] < 0.995]
    listed = ", ".join(cut[:MOST_NAMED]) + (f" and {len(cut) - MOST_NAMED} more" if len(cut) > MOST_NAMED else "")
    return Regions(mask.names[chosen], shares[chosen], listed)


def holders(shares: Sparse) -> Ints:
    """Return the region that holds most of each column of region x place, or -1 where more of it lies in none."""
    every = sparse.vstack([shares, sparse.csr_array(1 - shares.sum(axis=0)[None])], format="csc")
    every.data = every.data.round(6)  # so that rounding does not decide ties
    every.sort_indices()
    found = every.argmax(axis=0)
    return np.where(found < shares.shape[0], found, -1)


def zones_of(tables: Mapping[str, Totals], grid: Grid) -> Ints:
    """Return a number for each cell, which those cells share that lie in the same region of every table."""
    codes = [np.zeros(grid.size, np.int64)]
    for name, table in tables.items():
        with within(f"totals.{name}"):
            codes.append(holders(regions_of(table, grid).shares) + 1)
    return combine(codes)[0]
