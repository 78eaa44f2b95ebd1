"""Time series in NetCDF files: those of ObsPack, ICOS, OpenGHG and AGAGE, and others that follow CF."""

import re
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import pandas as pd

from fipsdask import gases
from fipsdask.errors import InputError
from fipsdask.readers.observation_files import conventions, flags, screening
from fipsdask.readers.observation_files.conventions import said
from fipsdask.readers.observation_files.records import Layout, Records, listed
from fipsdask.readers.observation_files.variables import Variables, attributes
from fipsdask.units import ratio

# A name can hold that of the values, in place of {}.
NAMES = {
    "site": ("site", "station", "station_name"),
    "height": ("intake_height", "inlet_height", "inlet"),
    "lat": ("latitude", "lat"),
    "lon": ("longitude", "lon"),
    "duration": ("time_interval", "sampling_period", "{}_sampling_period"),
}
# Of STDS, the first that a row has counts. Without one, the SHARES are added, since they are independent.
STDS = ("{}_unc", "{}_std_dev", "{}_combined_uncertainty", "{}_uncertainty", "{}_std", "{}_stdev", "std", "stdev", "sd")
SHARES = ("{}_repeatability", "{}_variability", "{}_mean_stdev")
COMPANION = re.compile(r"(.+)[ _](?:repeatability|variability|status_flag)")
NOT_AIR = ("std", "standard", "tank", "target", "cal")


def read(path: Path, dataset: netCDF4.Dataset, layout: Layout) -> Records:
    table = Variables(path, dataset.variables, value := _value(path, dataset, layout))
    about_file, about_value = attributes(dataset), attributes(table.variable(value))
    if str(about_file.get("type")).lower() in NOT_AIR:
        raise InputError(f"{path} holds samples of the type {about_file['type']!r}, not of air. Leave the file out.")
    # OpenGHG gives isotope ratios the units "1", and says beside them what they are.
    units = said(about_value, "units_description", "units") or said(about_file, "units")

    roles = {role: found[0] for role, names in NAMES.items() if (found := table.present(*names))}
    if "averaged_period" in about_file:  # OpenGHG's means keep the periods of their samples
        roles.pop("duration", None)
    roles |= {role: listed(names)[0] for role, names in layout.columns.items()}
    roles.setdefault("time", _clock(table))
    _check_dimensions(table, [*(roles[role] for role in ("time", "site", "height") if role in roles), *layout.keep])

    fields = conventions.in_name(path) | conventions.in_attributes(about_file, layout.duration)
    fields |= _places(table, roles, fields)
    fields["value"] = screening.unfilled(table.column(value), layout)
    fields["std"] = _std(table, units, layout)
    fields["extras"] = table.extras(layout)
    fields["stamp"] = _intervals(table, roles, fields, layout)

    species = fields.get("species")
    if conventions.is_gas(value) or (species is None and value in _gases(dataset, layout)):
        species = value
    species = species or conventions.gas_in(value)

    tally = screening.Tally(fields["value"].index)
    for name, wanted in layout.keep.items():
        tally.select(name, table.column(name), wanted)
    for name in table.present("type", "sample_type"):
        if name not in layout.keep and (types := table.column(name)).dtype.kind != "f":
            tally.keep(~types.str.lower().isin(NOT_AIR), f"other {name}")
    flags.screen(table, tally, layout, species)
    tally.keep(fields["value"].notna(), "no value")
    tally.keep(fields["time"].notna(), "no time")
    scale = said(about_value, "calibration_scale", "scale") or fields.get("scale")
    return screening.records(path, tally, fields | {"units": units, "species": species, "scale": scale}, layout)


def _value(path: Path, dataset: netCDF4.Dataset, layout: Layout) -> str:
    """Return the name of the variable that holds the mole fractions."""
    if named := listed(layout.columns.get("value")) or [name for name in ("value", "mf") if name in dataset.variables]:
        return named[0]
    if held := _gases(dataset, layout):
        return conventions.choose_gas(path, held, layout)
    raise InputError(
        f"{path} has no variable of mole fractions that is known by its name, among {list(dataset.variables)}. "
        'Name it, like columns.value = "co2".'
    )


def _gases(dataset: netCDF4.Dataset, layout: Layout) -> list[str]:
    """Return the variables that are named after a gas."""
    names = [found[1] for found in map(COMPANION.fullmatch, dataset.variables) if found and found[1] != "mf"]
    keys = {gases.key(name) for name in (*names, said(attributes(dataset), "species"), layout.species)}
    return [name for name in dataset.variables if conventions.is_gas(name) or gases.key(name) in keys]


def _clock(table: Variables) -> str:
    coordinates = table.present("time", *table.variable(table.value).dimensions)
    return next((name for name in coordinates if " since " in (table.units(name) or "")), "time")


def _check_dimensions(table: Variables, labels: list[str]) -> None:
    """Refuse values that neither their time, their site nor their inlet tells apart, since they would be averaged."""
    labelled = {dimension for name in labels for dimension in table.variable(name).dimensions}
    rows = table.variable(table.value)
    for dimension, size in zip(rows.dimensions, rows.shape, strict=True):
        if size > 1 and dimension not in labelled:
            raise InputError(
                f"{table.path} has {table.value!r} on the dimensions {rows.dimensions}. If {dimension!r} holds "
                "times, sites or inlets, name its variable in 'columns', under time, site or height."
            )


def _places(table: Variables, roles: dict[str, str], stated: dict[str, Any]) -> dict[str, Any]:
    """Return each row's site, inlet and position, where the file has them as variables."""
    found = {role: table.column(roles[role]) for role in ("site", *screening.RANGES) if role in roles}
    if "site" in found and found["site"].dtype.kind == "f":  # a number, which is no match for the file's own code
        numbers = found.pop("site")
        if "site" not in stated or numbers.nunique() > 1:
            found["site"] = numbers.map("{:g}".format)
    if "height" in found and found["height"].dtype.kind != "f":
        found["height"] = screening.heights(found["height"])
    elif "height" in found:
        found["height"] *= ratio(table.units(roles["height"]) or "m", "m") or 1  # ICOS writes a sentence
    return found


def _std(table: Variables, units: str | None, layout: Layout) -> Any:
    def deviations(names: list[str]) -> Any:
        stds = [(table.column(name), table.units(name)) for name in names]
        return screening.deviations(table.path, stds, units, layout)

    if "std" in layout.columns:
        return deviations(listed(layout.columns["std"]))
    whole = deviations(table.present(*STDS))
    if not (shares := [deviations([name]) for name in table.present(*SHARES)]):
        return whole
    combined = np.sqrt((pd.concat(shares, axis=1) ** 2).sum(axis=1, min_count=1))
    return pd.Series(whole, combined.index).fillna(combined)


def _intervals(table: Variables, roles: dict[str, str], fields: dict[str, Any], layout: Layout) -> str | None:
    """Set the `time` and the `duration` of `fields`, and return where in its interval that time lies."""
    if bounds := table.bounds(roles["time"]):
        fields["time"], fields["duration"] = bounds[0], (bounds[1] - bounds[0]).dt.total_seconds()
        return "start"
    about = attributes(table.variable(roles["time"]))
    stamp = conventions.stamp_of(f"{about.get('label', '')} {about.get('comment', '')}")
    times = fields["time"] = table.times(roles["time"])
    usual = fields.get("duration") or conventions.seconds(
        said(about, "sampling_period_seconds", "sampling_time_seconds")
    )
    duration = pd.Series(np.nan, times.index)
    if "duration" in roles:
        duration = table.column(roles["duration"]) * (ratio(table.units(roles["duration"]) or "s", "s") or np.nan)
    if "start_time" in table.found and "time" not in layout.columns:
        starts = table.times("start_time")
        middles = table.times("midpoint_time") if "midpoint_time" in table.found else None
        if middles is None and stamp in ("middle", None):
            middles = times.where(times > starts)
        if middles is not None:
            duration = duration.where(duration >= 0, 2 * (middles - starts).dt.total_seconds())
        if starts.notna().all():
            fields["time"], stamp = starts, "start"
    fields["duration"] = duration.where(duration >= 0, np.nan if usual is None else usual)
    return stamp
