"""ObsPack NetCDF files."""

import re
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import pandas as pd
from xarray.coding.times import decode_cf_datetime

from fipsdask.errors import InputError
from fipsdask.model.names import suggestion
from fipsdask.readers import netcdf, screening
from fipsdask.readers.records import Layout, Records, listed
from fipsdask.units import ratio

NAMES = {
    "time": ("time",),
    "value": ("value",),
    "std": ("value_unc", "value_std_dev"),
    "flag": ("qcflag",),
    "height": ("intake_height",),
    "lat": ("latitude",),
    "lon": ("longitude",),
    "duration": ("time_interval",),
}
STAMP_WORDS = {"start": "beginning|start", "middle": "middle|mid-?point|center|centre|central", "end": "end"}
ATTRIBUTES = {"site": "site_code", "species": "dataset_parameter", "lat": "site_latitude", "lon": "site_longitude"}


def is_good(flag: str) -> bool:
    return flag.startswith(".")


def stamp_of(comment: str) -> str | None:
    """Return where in their interval a comment says that stamps lie, by the first such word in it."""
    found = re.search("|".join(rf"\b(?P<{stamp}>{words})\b" for stamp, words in STAMP_WORDS.items()), comment.lower())
    return found.lastgroup if found else None


def read(path: Path, layout: Layout) -> Records:
    with netcdf.opened(path) as dataset:
        return _records(path, dataset, layout)


def _records(path: Path, dataset: netCDF4.Dataset, layout: Layout) -> Records:
    def variable(name: str) -> netCDF4.Variable:
        if name not in dataset.variables:
            raise InputError(f"{path} has no variable {name!r}. {suggestion(name, dataset.variables)}")
        return dataset.variables[name]

    def column(name: str) -> pd.Series:
        return _column(path, variable(name), along)

    roles = {role: [name for name in names if name in dataset.variables] for role, names in NAMES.items()}
    roles |= {role: listed(names) for role, names in layout.columns.items()}
    first = {"time": "time", "value": "value"} | {role: names[0] for role, names in roles.items() if names}
    along = variable(first["value"]).dimensions[:1]
    units = _units(variable(first["value"]))

    fields = {role: dataset.getncattr(name) for role, name in ATTRIBUTES.items() if name in dataset.ncattrs()}
    for role in ("lat", "lon"):
        if role in fields:
            fields[role] = pd.to_numeric(fields[role], errors="coerce")
    fields |= {role: column(first[role]) for role in (*screening.RANGES, "site", "duration") if role in first}
    if "duration" in first:
        fields["duration"] *= ratio(_units(variable(first["duration"])) or "s", "s") or np.nan
    fields["value"] = screening.unfilled(column(first["value"]), layout)
    stds = [(column(name), _units(variable(name))) for name in roles["std"]]
    fields["std"] = screening.deviations(path, stds, units, layout)
    fields["time"] = _times(path, variable(first["time"]), along)
    stamp = stamp_of(str(getattr(variable(first["time"]), "comment", "")))
    if "start_time" in dataset.variables and "time" not in layout.columns:
        starts = _times(path, variable("start_time"), along)
        middles = _times(path, variable("midpoint_time"), along) if "midpoint_time" in dataset.variables else None
        if middles is None and stamp in ("middle", None):
            middles = fields["time"].where(fields["time"] > starts)
        if middles is not None:
            twice = 2 * (middles - starts).dt.total_seconds()
            fields["duration"] = fields.get("duration", twice).where(lambda given: given >= 0, twice)
        if starts.notna().all():
            fields["time"], stamp = starts, "start"

    tally = screening.Tally(fields["value"].index)
    for name, wanted in layout.keep.items():
        tally.select(name, column(name), wanted)
    tally.screen(path, column(first["flag"]) if "flag" in first else None, layout, is_good)
    tally.keep(fields["value"].notna(), "no value")
    tally.keep(fields["time"].notna(), "no time")
    frame = screening.frame(path, tally.rows, fields, stamp or layout.stamp, layout)
    return Records(frame, units, fields.get("species"), tally.left_out)


def _units(variable: netCDF4.Variable) -> str | None:
    return str(getattr(variable, "units", "")).strip() or None


def _column(path: Path, variable: netCDF4.Variable, along: tuple[str, ...]) -> pd.Series:
    """Return a variable as text, or as floats with NaN for its fill value."""
    is_text = np.dtype(variable.dtype).kind in "SU"
    variable.set_auto_chartostring(False)
    variable.set_auto_mask(not is_text)
    values: Any = variable[:]
    if is_text and values.dtype.kind == "S":
        values = netCDF4.chartostring(values.reshape(-1, 1) if values.ndim == 1 else values)
    if variable.dimensions[:1] != along or values.ndim != 1:
        raise InputError(
            f"{path} has {variable.name!r} on the dimensions {variable.dimensions}. An ObsPack file has one entry for "
            "each observation, on one dimension."
        )
    values = np.char.strip(values.astype(str)) if is_text else np.ma.filled(values.astype(np.float64), np.nan)
    return pd.Series(values, name=variable.name)


def _times(path: Path, variable: netCDF4.Variable, along: tuple[str, ...]) -> pd.Series:
    numbers = _column(path, variable, along)
    known = screening.unfilled(numbers, Layout()).dropna()
    units = _units(variable) or ""
    if " since " not in units:
        raise InputError(f"{path} has {variable.name!r} in {units!r}. Give it units like 'seconds since 1970-01-01'.")
    times: Any = (
        decode_cf_datetime(known.to_numpy(), units, getattr(variable, "calendar", None), False) if len(known) else []
    )
    return pd.Series(times, known.index, "datetime64[ns]").reindex(numbers.index)
