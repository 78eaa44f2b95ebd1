"""Time series in NetCDF files: those of ObsPack, ICOS, OpenGHG and AGAGE, and others that follow CF."""

import re
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import pandas as pd

from fipsdask import gases
from fipsdask.errors import InputError
from fipsdask.readers import netcdf
from fipsdask.readers.observation_files import conventions, flags, screening
from fipsdask.readers.observation_files.conventions import said
from fipsdask.readers.observation_files.records import Layout, Records, listed
from fipsdask.readers.observation_files.samples import Samples, attributes
from fipsdask.units import ratio

# A name can hold that of the values, in place of {}.
NAMES = {
    "site": ("site", "station", "station_name"),
    "height": ("intake_height", "inlet_height", "inlet"),
    "lat": ("latitude", "lat"),
    "lon": ("longitude", "lon"),
    "duration": ("time_interval", "sampling_period", "{}_sampling_period"),
}
STDS = ("{}_unc", "{}_std_dev", "{}_combined_uncertainty", "{}_uncertainty", "std", "stdev", "sd")  # the first given
SHARES = ("{}_repeatability", "{}_variability", "{}_mean_stdev")  # or else these, which are independent
COMPANION = re.compile(r"(.+)[ _](?:repeatability|variability|status_flag)")
NOT_AIR = ("std", "standard", "tank", "target", "cal")


def read(path: Path, layout: Layout) -> Records:
    with netcdf.opened(path) as dataset:
        return _records(Samples(path, dataset, _value(path, dataset, layout)), layout)


def _value(path: Path, dataset: netCDF4.Dataset, layout: Layout) -> str:
    """Return the name of the variable that holds the mole fractions."""
    if named := listed(layout.columns.get("value")) or [name for name in ("value", "mf") if name in dataset.variables]:
        return named[0]
    if held := _gases(dataset, layout):
        return conventions.choose_gas(path, held, layout.species)
    raise InputError(
        f"{path} has no variable of mole fractions that is known by its name, among {list(dataset.variables)}. "
        'Name it, like columns.value = "co2".'
    )


def _gases(dataset: netCDF4.Dataset, layout: Layout) -> list[str]:
    """Return the variables that are named after a gas."""
    names = [found[1] for found in map(COMPANION.fullmatch, dataset.variables) if found and found[1] != "mf"]
    keys = {gases.key(name) for name in (*names, said(attributes(dataset), "species"), layout.species)}
    return [name for name in dataset.variables if conventions.is_gas(name) or gases.key(name) in keys]


def _records(samples: Samples, layout: Layout) -> Records:
    path, value = samples.path, samples.value
    about_file, about_value = attributes(samples.dataset), attributes(samples.variable(value))
    if str(about_file.get("type")).lower() in NOT_AIR:
        raise InputError(f"{path} holds samples of the type {about_file['type']!r}, not of air. Leave the file out.")
    # OpenGHG gives isotope ratios the units "1", and says beside them what they are.
    units = said(about_value, "units_description", "units") or said(about_file, "units")

    roles = {role: found[0] for role, names in NAMES.items() if (found := _named(samples, names))}
    roles |= {role: listed(names)[0] for role, names in layout.columns.items()}
    roles.setdefault("time", _clock(samples))
    _check_dimensions(samples, [*(roles[role] for role in ("time", "site", "height") if role in roles), *layout.keep])

    fields = conventions.in_name(path) | conventions.in_attributes(about_file, layout.duration)
    fields |= _places(samples, roles, fields)
    fields["value"] = screening.unfilled(samples.column(value), layout)
    fields["std"] = _std(samples, units, layout)
    stamp = _intervals(samples, roles, fields, layout)

    tally = screening.Tally(fields["value"].index)
    for name, wanted in layout.keep.items():
        tally.select(name, samples.column(name), wanted)
    _screen(samples, tally, layout)
    tally.keep(fields["value"].notna(), "no value")
    tally.keep(fields["time"].notna(), "no time")
    frame = screening.frame(path, tally.rows, fields, stamp or layout.stamp, layout)
    species = fields.get("species")
    if conventions.is_gas(value) or (species is None and value in _gases(samples.dataset, layout)):
        species = value
    scale = said(about_value, "calibration_scale", "scale") or fields.get("scale")
    return Records(frame, units, species, tally.left_out, scale, tally.unmatched)


def _named(samples: Samples, names: tuple[str, ...]) -> list[str]:
    return samples.present(*(name.replace("{}", samples.value) for name in names))


def _clock(samples: Samples) -> str:
    coordinates = samples.present("time", *samples.variable(samples.value).dimensions)
    return next((name for name in coordinates if " since " in (samples.units(name) or "")), "time")


def _check_dimensions(samples: Samples, labels: list[str]) -> None:
    """Refuse values that neither their time, their site nor their inlet tells apart, since they would be averaged."""
    labelled = {dimension for name in labels for dimension in samples.variable(name).dimensions}
    rows = samples.variable(samples.value)
    for dimension, size in zip(rows.dimensions, rows.shape, strict=True):
        if size > 1 and dimension not in labelled:
            raise InputError(
                f"{samples.path} has {samples.value!r} on the dimensions {rows.dimensions}. If {dimension!r} holds "
                "times, sites or inlets, name its variable in 'columns', under time, site or height."
            )


def _places(samples: Samples, roles: dict[str, str], stated: dict[str, Any]) -> dict[str, Any]:
    """Return each row's site, inlet and position, where the file has them as variables."""
    found = {role: samples.column(roles[role]) for role in ("site", *screening.RANGES) if role in roles}
    if "site" in found and found["site"].dtype.kind == "f":  # a number, which is no match for the file's own code
        numbers = found.pop("site")
        if "site" not in stated or numbers.nunique() > 1:
            found["site"] = numbers.map("{:g}".format)
    if "height" in found and found["height"].dtype.kind != "f":
        found["height"] = screening.heights(found["height"])
    elif "height" in found:
        found["height"] *= ratio(samples.units(roles["height"]) or "m", "m") or 1  # ICOS writes a sentence
    return found


def _std(samples: Samples, units: str | None, layout: Layout) -> Any:
    def deviations(names: list[str]) -> Any:
        stds = [(samples.column(name), samples.units(name)) for name in names]
        return screening.deviations(samples.path, stds, units, layout)

    if "std" in layout.columns:
        return deviations(listed(layout.columns["std"]))
    whole = deviations(_named(samples, STDS))
    if not (shares := [deviations([name]) for name in _named(samples, SHARES)]):
        return whole
    combined = np.sqrt((pd.concat(shares, axis=1) ** 2).sum(axis=1, min_count=1))
    return pd.Series(whole, combined.index).fillna(combined)


def _intervals(samples: Samples, roles: dict[str, str], fields: dict[str, Any], layout: Layout) -> str | None:
    """Set the `time` and the `duration` of `fields`, and return where in its interval that time lies."""
    if bounds := samples.bounds(roles["time"]):
        fields["time"], fields["duration"] = bounds[0], (bounds[1] - bounds[0]).dt.total_seconds()
        return "start"
    about = attributes(samples.variable(roles["time"]))
    stamp = conventions.stamp_of(f"{about.get('label', '')} {about.get('comment', '')}")
    times = fields["time"] = samples.times(roles["time"])
    usual = fields.get("duration") or conventions.seconds(
        said(about, "sampling_period_seconds", "sampling_time_seconds")
    )
    duration = pd.Series(np.nan, times.index)
    if "duration" in roles and "averaged_period" not in samples.dataset.ncattrs():
        duration = samples.column(roles["duration"]) * (ratio(samples.units(roles["duration"]) or "s", "s") or np.nan)
    if "start_time" in samples.dataset.variables and "time" not in layout.columns:
        starts = samples.times("start_time")
        middles = samples.times("midpoint_time") if "midpoint_time" in samples.dataset.variables else None
        if middles is None and stamp in ("middle", None):
            middles = times.where(times > starts)
        if middles is not None:
            duration = duration.where(duration >= 0, 2 * (middles - starts).dt.total_seconds())
        if starts.notna().all():
            fields["time"], stamp = starts, "start"
    fields["duration"] = duration.where(duration >= 0, np.nan if usual is None else usual)
    return stamp


def _screen(samples: Samples, tally: screening.Tally, layout: Layout) -> None:
    """Leave out standards, and rows that any flag of the values rejects. `good_flags` judge the first flag."""
    for name in samples.present("type", "sample_type"):
        if name not in layout.keep and (types := samples.column(name)).dtype.kind != "f":
            tally.keep(~types.str.lower().isin(NOT_AIR), f"other {name}")
    ancillary = samples.present(*str(attributes(samples.variable(samples.value)).get("ancillary_variables")).split())
    names = listed(layout.columns.get("flag"))
    names += _named(samples, (*flags.NAMES, *(f"{{}}_{name}" for name in flags.NAMES)))
    names += [name for name in ancillary if flags.is_quality(attributes(samples.variable(name)))]
    names = list(dict.fromkeys(names))
    if listed(layout.good_flags):
        tally.screen(samples.path, samples.column(names.pop(0), masked=False) if names else None, layout, None)
    for name in names:
        if name not in layout.keep or name == "qcflag":
            own = samples.column(name, masked=False)
            tally.keep(flags.good(samples.path, own, attributes(samples.variable(name))), "flagged")
