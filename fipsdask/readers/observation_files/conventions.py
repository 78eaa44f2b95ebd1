"""How the networks write a gas, an inlet, a period and a stamp, in headers, attributes and file names alike."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fipsdask import gases
from fipsdask.errors import InputError
from fipsdask.model.names import match
from fipsdask.readers.observation_files.records import Layout, listed
from fipsdask.units import Gas, ratio

STAMP_WORDS = {
    "start": "beginning|start|left",
    "middle": "middle|mid-?point|center|centre|central",
    "end": "end|right",
}
PERIODS = {"minutely": 60.0, "1minute": 60.0, "hourly": 3600.0, "1hour": 3600.0, "daily": 86400.0}
ABUNDANT = ("co2", "ch4", "n2o", "co", "h2")  # which every network reports in the same units
# The attributes of ObsPack, OpenGHG and AGAGE files, in lower case.
TEXTS = {
    "site": ("site_code", "site", "station_code"),
    "species": ("dataset_parameter", "species"),
    "scale": ("dataset_calibration_scale", "calibration_scale", "scale"),
}
DEGREES = {
    "lat": ("site_latitude", "inlet_latitude", "station_latitude", "latitude"),
    "lon": ("site_longitude", "inlet_longitude", "station_longitude", "longitude"),
}
INLETS = ("inlet_height_magl", "inlet_magl", "inlet_height", "inlet", "sampling_height")
NO_STATEMENT = {"", "-", "--", "na", "n/a", "nan", "none", "not_set", "unknown", "multiple"}


def said(attributes: Mapping[str, Any], *names: str) -> str | None:
    """Return the first of some attributes that says something. Writers fill the others with words like "unknown"."""
    texts = (str(attributes.get(name, "")).strip() for name in names)
    return next((text for text in texts if text.lower() not in NO_STATEMENT), None)


def in_attributes(attributes: Mapping[str, Any], duration: pd.Timedelta | None) -> dict[str, Any]:
    """Return by role what a file's attributes say of all its rows. `duration` is the one that the user gave."""
    stated: dict[str, Any] = {role: said(attributes, *names) for role, names in TEXTS.items()}
    stated |= {role: number(said(attributes, *names)) for role, names in DEGREES.items()}
    stated["height"] = next((own for name in INLETS if (own := metres(said(attributes, name))) is not None), None)
    stated["duration"] = seconds(said(attributes, "averaged_period")) or seconds(
        said(attributes, "sampling_period"), said(attributes, "sampling_period_unit")
    )
    # The frequency of an analyser's means is their length, unless the user knows better. That of flasks is not.
    if duration is None and "insitu" in str(attributes.get("dataset_project")) and stated["duration"] is None:
        unit = said(attributes, "dataset_data_frequency_unit")
        stated["duration"] = unit and seconds(said(attributes, "dataset_data_frequency"), unit)
    return {role: value for role, value in stated.items() if value is not None}


def in_name(path: Path) -> dict[str, Any]:
    """Return what a name like tac.picarro.1minute.100m.dat or DECC-picarro_TAC_20140201_ch4-185m.nc says."""
    stated: dict[str, Any] = {}
    parts = path.name.lower().split(".")
    if len(parts) > 3 and parts[2] in PERIODS:
        stated = {"site": parts[0].upper(), "duration": PERIODS[parts[2]]}
    elif found := re.match(r"[A-Za-z][A-Za-z0-9-]*_([A-Z]{3})_(?:\d{8}_)?[a-z]", path.name):
        stated = {"site": found[1]}
    if stated and (inlet := re.search(r"[.-](\d+)m(?:agl)?[._-]", path.name)):
        stated["height"] = float(inlet[1])
    return stated


def number(text: str | None) -> float | None:
    found = float(pd.to_numeric(text or "", errors="coerce"))
    return found if np.isfinite(found) else None


def metres(text: str | None) -> float | None:
    """Return the height in an inlet's name, such as "185", "10m_tower" or "90.0 m agl"."""
    found = re.fullmatch(r"(?i)(\d+(?:\.\d*)?) ?(?:m(?:[ _]?a\.?g\.?l\.?|eters|etres|_.*)?)?", text or "")
    return float(found[1]) if found else None


def seconds(text: str | None, units: str | None = None) -> float | None:
    """Return a period that is written as a number of `units`, with its own units as in "1h", or as a word."""
    if (count := number(text)) is not None:
        each = ratio(units or "s", "s")
        return each and count * each
    length = pd.to_timedelta(text or "", errors="coerce")
    return PERIODS.get((text or "").lower()) if pd.isna(length) else length.total_seconds()


def stamp_of(comment: str) -> str | None:
    """Return where in their interval a comment says that stamps lie, by the first such word in it."""
    found = re.search("|".join(rf"\b(?P<{stamp}>{words})\b" for stamp, words in STAMP_WORDS.items()), comment.lower())
    return found.lastgroup if found else None


def scale_key(name: str) -> str:
    """Return one spelling for a calibration scale, such as "WMO-CH4-X2004A" and "NOAA 2004A"."""
    words = [word for word in re.findall("[a-z0-9]+", name.lower()) if not is_gas(word)]
    plain = re.sub(r"wmo|noaa|gaw|scale|x(?=\d)", "", "".join(words))
    return re.sub(r"(?:19|20)(\d\d)", r"\1", plain).replace("tohoku", "tu87")


def is_gas(name: str) -> bool:
    return gases.key(name) in gases.KNOWN


def gas_in(name: str) -> str | None:
    """Return the one gas that a name such as "co2_dry" speaks of."""
    return named.pop() if len(named := gases.mentioned(name)) == 1 else None


def choose_gas(path: Path, held: Collection[str], layout: Layout) -> str:
    """Return the file's own name for the gas of the layout's column of values, or else for its species."""
    named, species = "".join(listed(layout.columns.get("value"))).replace("_", " ").split(), layout.species
    if named and (own := match(named[0], held)):
        return own
    for gas in held:
        if gases.key(gas) == gases.key(species) if species else len(held) == 1:
            return gas
    if species:
        raise InputError(f"{path} holds {', '.join(held)}, but the species is {species!r}.")
    raise InputError(f"{path} holds the gases {list(held)}. Choose one, like species={next(iter(held))!r}.")


def customary_units(gas: str) -> str | None:
    """Return the units of a format that states none."""
    return Gas(gas).usual_units if gases.key(gas) in ABUNDANT else None
