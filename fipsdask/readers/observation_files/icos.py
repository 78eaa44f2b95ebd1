"""The text files of ICOS: continuous series, flasks and integrated samples, and the older tables without a header."""

import re
from dataclasses import replace

from fipsdask import gases
from fipsdask.errors import InputError
from fipsdask.model.names import match
from fipsdask.readers.observation_files import conventions, flags
from fipsdask.readers.observation_files.records import Layout, Records, listed
from fipsdask.readers.observation_files.tabular import Dialect, read_table
from fipsdask.readers.tables.delimited import SPACES, TextFile, TextTable

NAMES = {
    "time": ("SamplingStart",),
    "end": ("SamplingEnd",),
    "duration": ("IntegrationTime",),
    "std": ("CombUnc", "MeasUnc", "WeightedStdErr", "Stdev"),
    "flag": ("Flag",),
    "site": ("Site",),
    "height": ("SamplingHeight",),
}
DAY = 86400.0  # the unit of IntegrationTime
DEGREES = re.compile(r"([+-]?\d+\.?\d*)\s*°?\s*([NESW]?)")
OTHER_NAMES = {"d14c": "14c", "deltao2n2": "o2"}  # of a parameter's column


def recognises(file: TextFile) -> bool:
    is_headed = any(re.match(r"#\s*Site;.*\b(?:Year|SamplingStart);", line) for line in file.comments)
    return is_headed or _bare(file) is not None


def read(file: TextFile, layout: Layout) -> Records:
    path, comments, bare = file.path, "\n".join(file.comments), _bare(file)
    table = bare or file.table(len(file.comments), ";")
    if not (bare or comments) or len(table.header) < 2:
        raise InputError(f"{path} lacks the '#' line that names the columns of an ICOS file. Copy it again.")
    # Not by HEADER LINES, which is wrong once a file has been edited.
    said = dict(re.findall(r"(?m)^#[ \t]*([A-Z ]+):[ \t]*(.*[^\s;])", comments))
    held = [name for name in table.header if conventions.is_gas(name) or match(name, listed(layout.species))]
    gas = said.get("PARAMETER") or (conventions.choose_gas(path, held, layout) if held else None)
    about_time = re.search(r"(?i)values are reported at (.*)", comments)
    stated = {
        "site": said.get("STATION CODE"),
        "species": gas and gas.lower(),
        "units": conventions.customary_units(gas) if bare and gas else said.get("MEASUREMENT UNIT"),
        "scale": _scales(said.get("MEASUREMENT SCALE", "")),
        "duration": conventions.seconds(said.get("TIME INTERVAL")),
        "height": conventions.metres(said.get("SAMPLING HEIGHTS")),
        "lat": _degrees(said.get("LATITUDE", "")),
        "lon": _degrees(said.get("LONGITUDE", "")),
        "timezone": "UTC",  # TIME ZONE is the station's
        "stamp": (about_time and "SamplingStart" not in table.header and conventions.stamp_of(about_time[1]))
        or "start",
    }
    spellings = (gases.key(gas), OTHER_NAMES.get(gases.key(gas)))
    names = {**NAMES, "value": (*(name for name in table.header if gas and gases.key(name) in spellings), "value")}
    if "".join(listed(layout.columns.get("value"))).lower().endswith("-withoutspikes"):
        names["std"] = ("Stdev-WithoutSpikes",)
    known = conventions.in_name(path) if bare else {}
    known |= {role: value for role, value in stated.items() if value is not None}
    dialect = Dialect(names, is_good=flags.ICOS_GOOD.__contains__, stated=known, seconds=DAY)
    return read_table(table, dialect, layout)


def _bare(file: TextFile) -> TextTable | None:
    """Return a table with spaces, up to its flags. The remarks after those are blank where there are none."""
    table = file.table(min(file.head, default=0), SPACES)
    if not {"Site", "Year", "NbPoints", "Flag"} <= set(table.header):
        return None
    width = next((k for k, name in enumerate(table.header) if name.endswith("DescriptiveFlag")), len(table.header))
    return replace(table, header=table.header[:width], has_remarks=True)


def _scales(text: str) -> str | None:
    """Return the scales that are known, from a list by instrument such as "530: Unknown; 115: WMO X2004A"."""
    scales = dict.fromkeys(part.rpartition(":")[2].strip() for part in text.split(";"))
    return "; ".join(scale for scale in scales if scale.lower() not in conventions.NO_STATEMENT) or None


def _degrees(text: str) -> float | None:
    if not (parts := DEGREES.fullmatch(text)):
        return None
    return -abs(float(parts[1])) if parts[2] in ("S", "W") else float(parts[1])
