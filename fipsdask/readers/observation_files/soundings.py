"""Column-averaged mole fractions from GOSAT, OCO-2, TROPOMI and TCCON, as their makers or OpenGHG write them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fipsdask.errors import InputError
from fipsdask.readers import netcdf
from fipsdask.readers.observation_files import flags, screening
from fipsdask.readers.observation_files.records import Layout, Records, listed
from fipsdask.readers.observation_files.retrievals import KERNELS, Retrieval, first_of, variables
from fipsdask.readers.observation_files.variables import Variables, attributes

GASES = ("ch4", "co2", "co", "n2o")
# TROPOMI's products, with the best corrected first.
METHANE = ("methane_mixing_ratio_blended", "methane_mixing_ratio_bias_corrected", "xch4_corrected")
REDUCED, REMOVED = "mf", "mf_prior_factor"  # OpenGHG's and ACRG's values without the prior terms, and one of those
NAMES = {
    "time": ("time_utc", "time"),
    "std": ("x{}_uncertainty", "x{}_error", "x{}_precision", "methane_mixing_ratio_precision", "mf_repeatability"),
    "lat": ("lat", "latitude", "latitude_center"),
    "lon": ("lon", "long", "longitude", "longitude_center"),
    "flag": ("x{}_quality_flag", "qa_value", "flag"),
}
SITES = ("site", "satellite", "platform", "Platform", "long_name")
LEAST_QA = 0.5
CLAMPED = 2  # TCCON's flag, of either sign, for a kernel beyond its table
WORST_COASTAL_FIT = 20_000  # the blended product's chi-squared


def read(path: Path, file: Any, layout: Layout) -> Records | None:
    """Return the good soundings of a NetCDF file, or None if it holds no columns."""
    if (chosen := _chosen(file, found := variables(file), layout)) is None:
        return None
    gas, value = chosen
    return _records(file, Variables(path, found, value, finest="10us"), gas, layout)


def _chosen(file: Any, found: Mapping[str, Any], layout: Layout) -> tuple[str, str] | None:
    """Return the gas, and the variable of its values."""
    held = {gas: name for gas in GASES if (name := first_of(found, (*METHANE * (gas == "ch4"), "x{}"), gas))}
    if not held and REDUCED in found and REMOVED in found:
        held = {(netcdf.attribute(file, "species") or layout.species or "").lower(): REDUCED}
    if not held:
        return None
    if named := listed(layout.columns.get("value")):
        words = re.split(r"[\W_]", named[0].lower().replace("methane", "xch4"))
        gas = next((gas for gas in held if f"x{gas}" in words or held[gas] == named[0]), None)
        return None if gas is None else (gas, named[0])
    if (wanted := (layout.species or "").lower()) in held:
        return wanted, held[wanted]
    if len(held) > 1:
        raise InputError(f'It holds the columns of {", ".join(held)}. Choose one, like species = "{next(iter(held))}".')
    return held.popitem()


def _records(file: Any, table: Variables, gas: str, layout: Layout) -> Records:
    path = table.path
    names = {role: name for role, known in NAMES.items() if (name := first_of(table.found, known, gas))}
    names |= {role: listed(given)[0] for role, given in layout.columns.items()}
    units = table.units(table.value)
    stds = [(table.column(names["std"]), table.units(names["std"]))] if "std" in names else []
    fields = {
        "site": _instrument(path, file, table),
        "time": table.times(names.get("time", "time")),
        "value": screening.unfilled(table.column(table.value), layout),
        "std": screening.deviations(path, stds, units, layout),
        "extras": table.extras(layout),
    }
    if fields["time"].isna().all() and "delta_time" in table.found:  # some of TROPOMI's files leave time_utc empty
        fields["time"] = table.times("delta_time")
    for role, attribute in (("lat", "latitude"), ("lon", "longitude")):
        fields[role] = table.column(names[role]) if role in names else netcdf.number(file, attribute)

    tally = screening.Tally(fields["value"].index)
    for name, wanted in layout.keep.items():
        tally.select(name, table.column(name), wanted)
    _screen(tally, table, gas, names.get("flag"), layout)
    tally.keep(fields["value"].notna(), "no value")
    tally.keep(fields["time"].notna(), "no time")
    if "lat" in names and "lon" in names:
        is_placed = [fields[role].between(*screening.RANGES[role]) for role in ("lat", "lon")]
        tally.keep(is_placed[0] & is_placed[1], "no position")
    retrieval = Retrieval(
        path,
        gas,
        table.value,
        tally.rows.to_numpy(),
        has_kernel=first_of(table.found, KERNELS, gas) is not None,
        is_reduced=table.value == REDUCED,
        max_level=netcdf.number(file, "max_level"),
    )
    records = screening.records(path, tally, fields | {"units": units, "species": gas or None}, layout)
    return replace(records, retrieval=retrieval)


def _instrument(path: Path, file: Any, table: Variables) -> str:
    """Return one name for all of an instrument's files, or each day would get an offset of its own."""
    if "dry_air_subcolumns" in table.found or netcdf.attribute(file, "sensor") == "TROPOMI":
        return "TROPOMI"
    stated = (netcdf.attribute(file, name) for name in SITES)
    return next(filter(None, stated), None) or re.split(r"[-_.]?\d{6}", path.stem)[0] or "column"


def _screen(tally: screening.Tally, table: Variables, gas: str, flag: str | None, layout: Layout) -> None:
    """A product's own flag is good at 0 unless it says otherwise. Other flags follow the rules of surface files."""
    about = attributes(table.variable(flag)) if flag else {}
    own = table.column(flag) if flag else None
    if own is None or own.dtype.kind != "f":
        flag = None
    elif listed(layout.good_flags):
        tally.screen(table.path, own.round(2), layout, None)  # qa_value is packed in hundredths
    elif flag == "qa_value":
        tally.keep(own.round(2) >= LEAST_QA, "flagged")
    elif not flags.zero_may_be_good(about):
        flag = None
    else:
        tally.keep(own.isin(flags.stated_good(about) or [0]), "flagged")
    flags.screen(table, tally, layout, gas, judged=flag)
    if (name := f"extrapolation_flags_ak_x{gas}") in table.found:
        tally.keep(table.column(name).abs() != CLAMPED, "flagged")
    if table.value == METHANE[0] and {"surface_classification", "chi_square_SWIR"} <= set(table.found):
        surface, fit = table.column("surface_classification") % 4, table.column("chi_square_SWIR")
        tally.keep(~((surface == 3) | ((surface == 2) & (fit > WORST_COASTAL_FIT))), "on a coast")
