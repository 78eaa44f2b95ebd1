"""The aggregates of a run file's [totals]: emissions of regions, in a unit of mass or amount per time."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Sparse
from fipsdask.model.names import match, suggestion
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.readers.gridded.masks import Mask
from fipsdask.study import sizes
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.fluxes.sectors import GriddedSector
from fipsdask.study.settings.fluxes import Totals
from fipsdask.study.steps import Period, Steps
from fipsdask.study.tables.weights import totals_over

MOST_NAMED = 8


@dataclass(frozen=True)
class Regions:
    names: pd.Index
    shares: Sparse  # of each cell: region x cell
    partial: str = ""  # how much of each region lies on the grid, unless all of it does


def regions_of(settings: Totals, emissions: Emissions) -> Regions:
    """Return the regions that are named, or else all that reach into the grid."""
    grid = emissions.grid
    if settings.mask is None and emissions.interest is not None:
        return Regions(
            pd.Index(["region of interest"], name="region"), sparse.csr_array(1.0 * emissions.interest[None])
        )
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


@dataclass(frozen=True)
class TotalsTable:
    """The rows of a table of totals, which are known before any footprint is read."""

    settings: Totals
    rows: Space
    regions: Regions
    groups: Sequence[Sequence[GriddedSector]]  # that are summed
    periods: Sequence[Period]
    partial: Sequence[Period]  # those that the run does not cover whole
    factor: float  # from mol/s

    @classmethod
    def open(cls, settings: Totals, emissions: Emissions, start: datetime | None) -> TotalsTable:
        """Fixed periods begin at `start`, if given."""
        regions, known = regions_of(settings, emissions), {own.name: own for own in emissions.recipe.sectors}
        names = settings.sectors or list(known)
        if lacking := [name for name in names if name not in known]:
            raise InputError(f"There is no sector {lacking[0]!r}. {suggestion(lacking[0], known)}")
        groups = [[known[name]] for name in names] if settings.by_sector else [[known[name] for name in names]]
        steps, whole = Steps.of(settings.frequency, start), emissions.recipe.period
        sizes.check_table(steps, whole, len(groups) * len(regions.names) + sum(known[name].count for name in names))
        levels = [pd.Index(names, name="sector")] if settings.by_sector else []
        if settings.frequency is not None:
            levels.append(pd.DatetimeIndex(steps.starts(np.array(steps.over(whole)), whole), name="time"))
        rows = Space({"emissions": pd.MultiIndex.from_product([*levels, regions.names]) if levels else regions.names})
        periods, factor = steps.cut(whole), 1 / emissions.gas.factor(settings.units, "mol/s", "A total")
        partial = [periods[k] for k in sorted({min(periods), max(periods)}) if periods[k] != steps.period(k, whole)]
        return cls(settings, rows, regions, groups, list(periods.values()), partial, factor)

    def weights(self, emissions: Emissions) -> tuple[Operator, Floats]:
        """Return W and a constant, such that the totals are Wx + constant."""
        found = [totals_over(emissions, self.regions.shares, own, self.periods) for own in self.groups]
        W = self.factor * sparse.vstack([weights for _, weights in found], format="csr")
        constant = self.factor * np.concatenate([total for total, _ in found]) - W @ emissions.prior.values
        return Operator(W, self.rows, emissions.prior.space), constant
