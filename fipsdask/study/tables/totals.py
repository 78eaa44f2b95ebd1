"""The aggregates of a run file's [totals]: emissions of regions, in a unit of mass or amount per time."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pandas as pd
from scipy import sparse

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model.names import suggestion
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.study import sizes
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.fluxes.regions import Regions, regions_of, with_groups
from fipsdask.study.settings.fluxes import Totals
from fipsdask.study.steps import Period, Steps
from fipsdask.study.tables.weights import totals_over


@dataclass(frozen=True)
class TotalsTable:
    """The rows of a table of totals, which are known before any footprint is read."""

    settings: Totals
    rows: Space
    regions: Regions  # and after them any groups of regions
    ungrouped: Regions
    groups: Sequence[Sequence[str]]  # of sectors that are summed
    periods: Sequence[Period]
    partial: Sequence[Period]  # those that the run does not cover whole
    factor: float  # from mol/s

    @classmethod
    def open(cls, settings: Totals, emissions: Emissions, start: datetime | None) -> TotalsTable:
        """Fixed periods begin at `start`, if given."""
        ungrouped, known = regions_of(settings, emissions.grid, emissions.interest), emissions.sectors
        regions = with_groups(ungrouped, settings, emissions.grid)
        names = settings.sectors or list(known)
        if lacking := [name for name in names if name not in known]:
            raise InputError(f"There is no sector {lacking[0]!r}. {suggestion(lacking[0], known)}")
        groups = [[name] for name in names] if settings.by_sector else [names]
        steps, whole = Steps.of(settings.frequency, start), emissions.recipe.period
        sizes.check_table(steps, whole, len(groups) * len(regions.names) + sum(known[name].count for name in names))
        levels = [pd.Index(names, name="sector")] if settings.by_sector else []
        if settings.frequency is not None:
            levels.append(pd.DatetimeIndex(steps.starts(np.array(steps.over(whole)), whole), name="time"))
        rows = Space({"emissions": pd.MultiIndex.from_product([*levels, regions.names]) if levels else regions.names})
        periods, factor = steps.cut(whole), 1 / emissions.gas.factor(settings.units, "mol/s", "A total")
        partial = [periods[k] for k in sorted({min(periods), max(periods)}) if periods[k] != steps.period(k, whole)]
        return cls(settings, rows, regions, ungrouped, groups, list(periods.values()), partial, factor)

    @property
    def is_group(self) -> np.ndarray:
        """Whether each row is that of a group of regions."""
        return np.arange(self.rows.size) % len(self.regions.names) >= len(self.ungrouped.names)

    def cropped(self, emissions: Emissions) -> list[str]:
        """Return the regions of a mask that reach beyond a sector's crop, where the flux counts with no std."""
        sectors = [emissions.sectors[name] for names in self.groups for name in names]
        fixed = sum((own.domain & (own.elements < 0) for own in sectors if own.cropped), np.zeros(emissions.grid.size))
        return list(map(str, self.ungrouped.names[self.ungrouped.shares @ fixed > 0])) if self.settings.mask else []

    def weights(self, emissions: Emissions) -> tuple[Operator, Floats]:
        """Return W and a constant, such that the totals are Wx + constant."""
        groups = [[emissions.sectors[name] for name in names] for names in self.groups]
        found = [totals_over(emissions, self.regions.shares, own, self.periods) for own in groups]
        W = self.factor * sparse.vstack([weights for _, weights in found], format="csr")
        constant = self.factor * np.concatenate([total for total, _ in found]) - W @ emissions.prior.values
        return Operator(W, self.rows, emissions.prior.space), constant
