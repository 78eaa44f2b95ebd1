"""All that a run knows of its files before it reads the footprints' values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fipsdask.durations import Months
from fipsdask.errors import InputError, within
from fipsdask.readers.footprint_files.catalog import File, places
from fipsdask.readers.gridded.grid import Grid
from fipsdask.runtime.sharing import shared
from fipsdask.store.arrays import digest
from fipsdask.study import sizes
from fipsdask.study.fluxes.regions import zones_of
from fipsdask.study.fluxes.sectors import GriddedSector
from fipsdask.study.footprints.baselines import Baselines
from fipsdask.study.footprints.ratios import ratios_of
from fipsdask.study.footprints.receptors import check_suited, receptors_of, resolved
from fipsdask.study.footprints.recipe import Recipe
from fipsdask.study.observations.chosen import Chosen, check_names, choose
from fipsdask.study.settings.fluxes import AUTO, State
from fipsdask.study.settings.schema import Settings
from fipsdask.study.steps import SECOND, Period, Steps


@dataclass(frozen=True, eq=False)
class Survey:
    settings: Settings
    files: Sequence[File]
    sources: Sequence[int]  # each file's, among the run file's sections
    receptors: pd.DataFrame  # those in the period, as the catalog gives them
    chosen: Chosen
    recipe: Recipe
    baselines: Baselines | None
    further: Sequence[Survey] = ()  # of the other gases

    @property
    def period(self) -> Period:
        return self.recipe.period

    @property
    def observed(self) -> pd.DataFrame:
        """The mean observation of each receptor that is to be fitted."""
        rows = self.chosen.rows
        return rows[~rows["is_held"]].set_index("receptor")

    def of_each_gas(self) -> list[Survey]:
        """Return this survey, and then each further gas's with the same elements."""
        return [self, *(replace(own, recipe=replace(self.recipe, ratios=own.recipe.ratios)) for own in self.further)]


def survey(settings: Settings) -> Survey:
    with within("footprints"):
        found, sources, every = receptors_of(settings.footprints, settings.gas)
    period = _period(settings.state, every)
    receptors = every[period.holds(np.minimum(every["time"], every["end"] - SECOND).to_numpy())]
    with within("footprints"):
        grid = _grid(found, every, receptors)
    if extent := settings.state.extent:
        with within("state"):
            sizes.check_extent(grid, extent)
            grid = grid.widened(*extent)
    if "total" in settings.sectors and len(settings.sectors) > 1:
        raise InputError("Rename [sectors.total], since the results give that name to the sum of the sectors.")
    is_automatic = any(sector.basis == AUTO for sector in settings.sectors.values())
    sectors, zones = [], zones_of(settings.totals, grid) if is_automatic else None
    for name, sector in settings.sectors.items():
        with within(f"sectors.{name}"):
            cropped = sector.model_copy(update={"crop": sector.crop or settings.state.crop})
            sectors.append(GriddedSector.open(name, cropped, grid, settings.gas, period, zones))
    found = resolved(found, [settings.footprints[k] for k in sources], sectors)
    recipe = Recipe(sectors, Steps.of(settings.state.step, settings.state.start), period)

    def of_gas(own: Settings, recipe: Recipe) -> Survey:
        chosen = choose(own, receptors, found, period)
        chosen.left_out["footprints", "outside the period"] = len(every) - len(receptors)
        with within(own.section("background")):
            baselines = Baselines.open(own, found, every)
        if baselines is not None:
            with within(own.section("background.boundary")):
                baselines.require(chosen.rows["time"].to_numpy())
        return Survey(own, found, sources, receptors, chosen, recipe, baselines)

    main, further = of_gas(settings, recipe), []
    for name, section in settings.gases.items():
        own = settings.of_gas(name)
        with within(f"gases.{name}"):
            check_suited(every, found, own.gas)
            ratios = ratios_of(section.ratios, sectors, own.gas, settings.gas)
        further.append(of_gas(own, replace(recipe, ratios=ratios)))
    check_names(settings, [own.chosen for own in (main, *further)])
    return replace(main, further=further)


def _period(state: State, receptors: pd.DataFrame) -> Period:
    """What is not given follows the footprints. A window starts where a step does, so that it slides by steps."""
    start = np.datetime64(state.start or receptors["begin"].min().floor("s"), "s")
    end = np.datetime64(state.end or receptors["end"].max().ceil("s"), "s")
    if (window := state.window) is not None:
        back = pd.DateOffset(months=window.count) if isinstance(window, Months) else window
        steps, earliest = Steps.of(state.step), np.datetime64(pd.Timestamp(end) - back, "s")
        start = max(start, steps.starts(steps.at(np.array([earliest])), Period(earliest, end))[0])
    if end <= start:
        raise InputError(f"The period runs from {Period(start, end)}. Give [state] both a 'start' and a later 'end'.")
    return Period(start, end)


@shared(lambda found, every, receptors: (id(every), digest(receptors.index.to_numpy())))  # `every` is shared too
def _grid(found: Sequence[File], every: pd.DataFrame, receptors: pd.DataFrame) -> Grid:
    """Return the grid that holds the first footprint of each site."""
    is_empty = np.array([file.is_empty for file in found])
    for table in (receptors, every):
        table = table[~is_empty[table["file"]]]
        sites = places(table)
        is_first = ~sites.duplicated() & (sites.duplicated(keep=False) | table["site"].notna())
        if numbers := {*table["file"][is_first], *table["file"][:1]}:
            return Grid.union([found[number].describe()[0] for number in sorted(numbers)])
    raise InputError(f"Every footprint is empty, {found[0].path} for one, so there is no grid.")
