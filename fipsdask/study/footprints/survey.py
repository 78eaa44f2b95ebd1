"""All that a run knows of its files before it reads the footprints' values."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fipsdask import units
from fipsdask.durations import Months
from fipsdask.errors import InputError
from fipsdask.model.names import match as match_name
from fipsdask.readers.footprint_files.catalog import File, places
from fipsdask.readers.gridded.grid import Grid
from fipsdask.study import sizes
from fipsdask.study.fluxes.regions import zones_of
from fipsdask.study.fluxes.sectors import GriddedSector
from fipsdask.study.footprints.baselines import Baselines
from fipsdask.study.footprints.receptors import receptors_of, resolved
from fipsdask.study.footprints.recipe import Recipe
from fipsdask.study.observations import columns
from fipsdask.study.observations.series import interpolated, read_series
from fipsdask.study.observations.unobserved import Offered
from fipsdask.study.settings.fluxes import AUTO, State
from fipsdask.study.settings.schema import Settings
from fipsdask.study.settings.text import within
from fipsdask.study.steps import SECOND, Period, Steps


@dataclass(frozen=True, eq=False)
class Survey:
    settings: Settings
    files: Sequence[File]
    sources: Sequence[int]  # each file's, among the run file's sections
    receptors: pd.DataFrame  # those in the period, as the catalog gives them
    observed: pd.DataFrame  # the mean observation of some receptors
    recipe: Recipe
    baselines: Baselines | None
    left_out: Counter[tuple[str, str]]
    offered: Offered

    @property
    def period(self) -> Period:
        return self.recipe.period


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
    scales: dict[Path, str] = {}
    with within("observations"):
        obs, skipped = read_series(settings.observations, settings.obs_units, settings.gas, scales)
    with within("background"):
        obs = obs.assign(background=_background(settings, obs, scales))
        baselines = Baselines.open(settings, found, every)
    skipped["no background at its time"] += int(obs["background"].isna().sum())
    offered, obs = Offered.of(obs, period), obs.dropna(subset="background").reset_index(drop=True)
    observed, unmatched = columns.observed(receptors, obs, period, found)
    left_out = Counter({("observations", reason): count for reason, count in (skipped + unmatched).items()})
    left_out["footprints", "outside the period"] = len(every) - len(receptors)
    left_out["footprints", "no observation"] = len(receptors) - len(observed)
    recipe = Recipe(sectors, Steps.of(settings.state.step, settings.state.start), period)
    return Survey(settings, found, sources, receptors, observed, recipe, baselines, left_out, offered)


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


def _background(settings: Settings, obs: pd.DataFrame, scales: dict[Path, str]) -> pd.Series | np.ndarray | float:
    section, unit = settings.background, settings.obs_units
    assert section is not None
    if section.series is not None:
        series, _ = read_series([section.series], unit, settings.gas, scales)
        return interpolated(series, obs, section.series.longest_gap)
    return 0.0 if section.value is None else by_site(section.value, obs["site"], unit, "value")


def by_site(
    given: str | float | dict[str, str] | dict[str, str | float], sites: pd.Series, unit: str, key: str
) -> pd.Series:
    """Return an amount for each of some sites, from one for all or from a table."""
    amounts = {}
    for site in sites.unique():
        own = given
        if isinstance(given, dict):
            if (name := match_name(site, given) or match_name(re.sub(r"-[\d.]+m$", "", site), given)) is None:
                raise InputError(f"{key!r} has no entry for the site {site!r}, only for {list(given)}.")
            own = given[name]
        amounts[site] = units.required(str(own), unit, key)
    return sites.map(amounts).astype(np.float64)
