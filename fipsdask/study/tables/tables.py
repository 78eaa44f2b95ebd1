"""A study's tables of totals and aggregates. Their keys are checked on an outline, and their weights follow later."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from fipsdask.errors import InputError, within
from fipsdask.linalg.arrays import Floats
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.study.built import Built, Outline
from fipsdask.study.fluxes.regions import MOST_NAMED, Regions
from fipsdask.study.settings.fluxes import Totals
from fipsdask.study.settings.results import Aggregate
from fipsdask.study.settings.schema import Settings
from fipsdask.study.tables import aggregates
from fipsdask.study.tables.periods import Calendar
from fipsdask.study.tables.totals import TotalsTable


@dataclass(frozen=True)
class Tables:
    settings: Settings
    totals: Mapping[str, TotalsTable]
    aggregates: Mapping[str, Operator]  # on the outline's state
    calendar: Calendar | None

    @classmethod
    def open(cls, settings: Settings, outline: Outline) -> Tables:
        """Without any table of the user's, there is one named "total"."""
        wanted, emissions, totals = settings.totals, outline.emissions, {}
        if shared := set(wanted) & set(settings.aggregates):
            name = shared.pop()
            raise InputError(f"Both [totals.{name}] and [aggregates.{name}] would write {name}.csv. Rename one.")
        if emissions is not None and not wanted and "total" not in settings.aggregates:
            wanted = {"total": Totals()}
        for name, one in wanted.items():
            assert emissions is not None
            with within(f"totals.{name}"):
                totals[name] = TotalsTable.open(one, emissions, settings.state.start)
        calendar = Calendar.of(settings, emissions)
        sums = {name: _aggregate(name, settings, outline.state, calendar) for name in settings.aggregates}
        if not totals and not sums and outline.interest is not None:
            region = Space({"flux": pd.Index(["region of interest"], name="region")})
            sums["total"] = Operator(1.0 * outline.interest[None], region, outline.state)
        elif not totals and not sums:
            sums["total"] = aggregates.build(Aggregate(), outline.state)
        return cls(settings, totals, sums, calendar)

    @property
    def rows(self) -> dict[str, Space]:
        return {name: own.rows for tables in (self.totals, self.aggregates) for name, own in tables.items()}

    @property
    def countries(self) -> Regions | None:
        """The regions of the first totals that have a mask."""
        return next((own.ungrouped for own in self.totals.values() if own.settings.mask), None)

    def weights(self, name: str, built: Built) -> tuple[Operator, Floats | None]:
        """Return a table's W, and what totals add to it. Footprints can have given the state other steps."""
        if name in self.totals:
            assert built.emissions is not None
            with within(f"totals.{name}"):
                return self.totals[name].weights(built.emissions)
        W, state = self.aggregates[name], built.problem.prior.space
        return W if W.cols == state else _aggregate(name, self.settings, state, self.calendar), None

    def notes(self, built: Built) -> list[str]:
        """Return the problem's notes, and those on the tables."""
        notes = list(built.notes)
        for name, table in self.totals.items():
            if share := table.regions.partial:
                notes.append(f"The table {name} counts only what lies on the grid, which by area is {share}.")
            if built.emissions and (cut := table.cropped(built.emissions)):
                listed = ", ".join(cut[:MOST_NAMED]) + ", .." * (len(cut) > MOST_NAMED)
                notes.append(f"In the table {name}, the stds of {listed} leave out their flux beyond the crop.")
            notes += [f"In the table {name}, one period is a mean over only {part}." for part in table.partial]
        for name, own in self.settings.aggregates.items():
            blocks = self.aggregates[name].rows.blocks
            if self.calendar and own.statistic == "sum" and any(map(self.calendar.overhangs, blocks)):
                notes.append(f"The table {name} sums whole steps, also those that lie only partly in the period.")
        return list(dict.fromkeys(map(self.settings.worded, notes)))


def _aggregate(name: str, settings: Settings, state: Space, calendar: Calendar | None) -> Operator:
    with within(f"aggregates.{name}"):
        return aggregates.build(settings.aggregates[name], state, calendar)
