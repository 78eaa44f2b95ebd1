"""A run's footprint files: their receptors, whether they suit the gas, and which of their variables to take."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fipsdask import gases, units
from fipsdask.durations import HOUR, STAMPS
from fipsdask.errors import InputError
from fipsdask.readers.footprint_files.catalog import (
    TOWER_DEGREES,
    File,
    catalog,
    check_decay,
    check_distinct,
    find,
    settled,
)
from fipsdask.readers.footprint_files.layers import Layers
from fipsdask.runtime.sharing import shared
from fipsdask.study.fluxes.sectors import GriddedSector
from fipsdask.study.footprints.meeting import has_daily_cycle
from fipsdask.study.observations.columns import with_extent
from fipsdask.study.settings.measurements import Footprints
from fipsdask.study.settings.values import spelled_out

USUAL_PERIOD = HOUR  # STILT's files state none
LONG_LIVED, YEAR_HOURS = {"co2", "ch4", "n2o", "sf6"}, 8766
SHORT_LIVED = ("rn", "ch3i", "hfo", "hcfo", "nh3", "nox", "no2", "so2")  # how their names start


@shared(lambda sections, gas: (repr(spelled_out(sections)), gas))
def receptors_of(sections: Sequence[Footprints], gas: units.Gas) -> tuple[list[File], list[int], pd.DataFrame]:
    """Return the files, the section of each, and the catalog's receptors with the `begin` and `end` of each."""
    found, sources, tables = list[File](), list[int](), []
    for number, section in enumerate(sections):
        own, table = catalog(find(section.files), bool(section.time_resolved))
        table = with_extent(table, section, own)
        check_suited(table, own, gas)
        is_stilt = np.array([file.time is not None for file in own])[table["file"]]
        if section.site is not None:
            _check_one_tower(table[~is_stilt & ~table["is_column"]], own, section.site)
        given = {name: value for name in ("site", "height", "period") if (value := getattr(section, name)) is not None}
        table = table.assign(**given)
        table["period"] = table["period"].mask(is_stilt & table["period"].isna(), USUAL_PERIOD).astype("m8[ms]")
        if len(unsure := table["file"][table["period"].isna()]):
            raise InputError(f'{own[unsure.iloc[0]].path} does not state its period. Add one, like period = "1h".')
        lead = table["lead"] if section.stamp is None else STAMPS[section.stamp]
        table["begin"] = table["time"] - lead * table["period"]
        table["end"] = table["begin"] + table["period"]
        tables.append(table.assign(file=table["file"] + len(found)))
        decaying = set(table["file"][table["lifetime"].notna()])
        found += [replace(file, may_lack_decay=section.allow_inert or k in decaying) for k, file in enumerate(own)]
        sources += [number] * len(own)
    every = settled(pd.concat(tables, ignore_index=True))
    if not len(every):
        raise InputError(f"{found[0].path} holds no footprints.")
    check_decay(every, found)
    check_distinct(every, found)
    return found, sources, every


def check_suited(receptors: pd.DataFrame, files: Sequence[File], gas: units.Gas) -> None:
    """Refuse footprints that hold the decay of another gas, or the kernel of its retrieval."""
    for row in receptors[receptors["lifetime"].notna()].drop_duplicates("file").itertuples():
        _check_gas(gas, row.species if pd.notna(row.species) else None, row.lifetime, files[row.file].path)
    for row in receptors[receptors["is_column"] & receptors["species"].notna()].drop_duplicates("file").itertuples():
        gas.check(row.species, files[row.file].path)


def check_layers(layers: Layers, gas: units.Gas, file: File) -> None:
    """Refuse a file for what only its inside tells, since STILT's are not opened before they are read."""
    _check_gas(gas, None, layers.lifetime, file.path)
    is_inert = np.isnan(layers.lifetime) and not (file.may_lack_decay or file.is_empty)
    if is_inert and gases.key(gas.name).startswith(SHORT_LIVED):
        raise InputError(
            f"{file.path} states no decay, but {gas.name} is short-lived, so its emissions would come out too low. "
            "Give footprints that were made for it. If these hold its decay, or if the air crosses the domain too "
            "quickly for that to matter, set allow_inert = true under [[footprints]]."
        )
    if layers.lacking_weights:
        raise InputError(
            f"{file.path} is a column that was made without {' and '.join(layers.lacking_weights)}, so it does not "
            "weigh the levels as a retrieval does. Make it again with those transforms."
        )


def _check_gas(gas: units.Gas, species: str | None, lifetime: float, path: Path) -> None:
    """Refuse a footprint that holds the decay of another gas."""
    if np.isnan(lifetime):
        return
    if species and gases.key(species) != "inert":
        is_other = not gas.is_among({gases.key(species), *gases.stated(species)})
    else:
        is_other = gas.is_among(LONG_LIVED) and lifetime < YEAR_HOURS
    if is_other:
        raise InputError(
            f"{path} is a footprint for {species or 'a gas'} that decays with a lifetime of {lifetime:g} hours, but "
            f"the species is {gas.name!r}. Give the footprints of that gas, or of an inert one."
        )


def _check_one_tower(table: pd.DataFrame, own: Sequence[File], site: str) -> None:
    """A `site` key renames a tower. Over two towers, it would give one's observations to the other's footprints."""
    by_file = table.dropna(subset=["lat", "lon"]).groupby("file")
    low, high = by_file[["lat", "lon"]].min(), by_file[["lat", "lon"]].max()
    stand_still = len(low) and (high - low <= TOWER_DEGREES).all(axis=None) and (by_file.size() > 1).all()
    if stand_still and (is_far := ((low - low.iloc[0]).abs() > TOWER_DEGREES).any(axis=1)).any():
        raise InputError(
            f"{own[low.index[0]].path} and {own[is_far.idxmax()].path} are for different places, so both cannot "
            f"be the site {site!r}. Give each site a section of its own, or remove 'site'."
        )


def resolved(found: Sequence[File], sections: Sequence[Footprints], sectors: Sequence[GriddedSector]) -> list[File]:
    """Take time-resolved footprints wherever a flux has a daily cycle, unless a file's section says which to take."""
    is_needed = any(has_daily_cycle(sector.inventory) for sector in sectors)
    return [
        replace(file, is_resolved=True) if is_needed and file.has_hours and section.time_resolved is None else file
        for file, section in zip(found, sections, strict=True)
    ]
