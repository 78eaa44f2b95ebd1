"""The tables that GCWerks writes for gas chromatographs (.C) and for optical analysers such as Picarros (.dat)."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pandas as pd

from fipsdask.errors import InputError
from fipsdask.model.names import match
from fipsdask.readers.observation_files import conventions, screening
from fipsdask.readers.observation_files.records import Layout, Records, listed
from fipsdask.readers.observation_files.tabular import Dialect, read_sheet
from fipsdask.readers.paths import PRECISIONS, precisions_of
from fipsdask.readers.tables import delimited
from fipsdask.readers.tables.delimited import SPACES, Sheet

SAMPLE_TIME = ("yyyy", "mm", "dd", "hh", "mi")  # not ryyy and so on, the time of the analysis
TRAP_SECONDS = {"medusa": 1200.0, "gcms": 1200.0, "tof": 1200.0}  # the other chromatographs sample an instant
# A chromatograph's table names its station, and footprints have the station's code.
CODES = {
    "angus": "TTA",
    "aspendale": "ASP",
    "barbados": "RPB",
    "bilsdale": "BSD",
    "bristol": "BRI",
    "capegrim": "CGO",
    "capepoint": "CPT",
    "carnsore": "CPI",
    "darjeeling": "DJI",
    "gosan": "GSN",
    "heathfield": "HFD",
    "jungfraujoch": "JFJ",
    "macehead": "MHD",
    "mtecimone": "CMN",
    "ridgehill": "RGL",
    "samoa": "SMO",
    "shangdianzi": "SDZ",
    "sio": "SIO",
    "tacolneston": "TAC",
    "taunus": "TOB",
    "trinidadhead": "THD",
    "zeppelin": "ZEP",
}


def recognises(path: Path, lines: list[str]) -> bool:
    return path.name.endswith(PRECISIONS) or _table(path, lines) is not None


def read(path: Path, lines: list[str], layout: Layout) -> Records:
    if path.name.endswith(PRECISIONS):
        raise InputError(f"{path} holds only precisions, which are read with the table beside it. Name that table.")
    if (sheet := _table(path, lines)) is None:
        raise InputError(f"{path} lacks the rows that name the columns of a GCWerks table. Copy it again.")
    return _chromatograph(sheet, layout) if "Flag" in sheet.header else _optical(sheet, layout)


def _table(path: Path, lines: list[str]) -> Sheet | None:
    for sheet in delimited.candidates(path, lines, SPACES):
        if {*SAMPLE_TIME, "Flag"} <= set(sheet.header):
            return sheet
        if {"date", "time", "type", "C"} <= set(sheet.header):
            return sheet.stacked()
    return None


def _gas(path: Path, gases: list[str], layout: Layout) -> str:
    named = "".join(listed(layout.columns.get("value"))).replace("_", " ").split()
    return (named and match(named[0], gases)) or conventions.choose_gas(path, gases, layout.species)


def _stamp(layout: Layout) -> str:
    """GCWerks stamps the middle of a sample, but a table does not say so, and a user can know better."""
    return "end" if layout.stamp == "end" else "middle"


def _optical(sheet: Sheet, layout: Layout) -> Records:
    """Each gas has the columns C, stdev and N. The file's name has the site, the period and the inlet."""
    gas = _gas(sheet.path, [name.removesuffix(" C") for name in sheet.header if name.endswith(" C")], layout)
    stated = conventions.in_name(sheet.path)
    stated |= {"species": gas, "units": conventions.customary_units(gas), "stamp": _stamp(layout)}
    names = {"value": (f"{gas} C",), "std": (f"{gas} stdev",)}
    air = {} if match("type", layout.keep) else {"type": "air"}
    own = replace(
        layout,
        columns={"time": ["date", "time"], **layout.columns},
        time_format=layout.time_format or "%y%m%d %H%M%S",
        keep={**air, **layout.keep},
    )
    is_one_inlet = "height" in stated or "port" not in sheet.header or match("port", layout.keep)
    return read_sheet(sheet, Dialect(names, stated=stated, uniform=() if is_one_inlet else ("port",)), own)


def _chromatograph(sheet: Sheet, layout: Layout) -> Records:
    """Each gas is followed by its flags, and has its scale and its units above it."""
    path, header = sheet.path, sheet.header
    gases = [name for name, following in pairwise(header) if following == "Flag"]
    gas = _gas(path, gases, layout)
    sheet = replace(sheet, header=[f"{header[k - 1]} Flag" if own == "Flag" else own for k, own in enumerate(header)])

    above = [words for words in map(str.split, sheet.lines[: sheet.start]) if words]
    rows = {words[0]: words for words in above if words[0] in ("Scale:", "Unit:")}
    for words in rows.values():
        if len(words) != len(header):
            raise InputError(f"{path} has a row {words[0]!r} that does not fit its columns. Export it again.")
    about = {name: words[header.index(gas)] for name, words in rows.items()}
    stated = {"species": gas, "units": conventions.said(about, "Unit:"), "scale": conventions.said(about, "Scale:")}
    stated["stamp"] = _stamp(layout)
    titles = [words[0] for words in above if not words[0].endswith(":")]
    station, _, instrument = (titles[-1] if titles else path.name.split(".")[0]).partition("-")
    places = {
        "site": CODES.get(station.lower(), station),
        "duration": TRAP_SECONDS.get(instrument.lower(), float("nan")),
    }

    dialect = Dialect(
        {"value": (gas,), "flag": (f"{gas} Flag",), "inlet": ("Inlet",)},
        [(part,) for part in SAMPLE_TIME],
        lambda flag: flag.startswith("-"),  # the other characters tell the integration and pollution events
        stated | places,
    )
    records = read_sheet(sheet, dialect, layout)
    if "std" not in layout.columns and precisions_of(path).is_file():
        frame = records.frame
        frame["std"] = _precisions(precisions_of(path), gas, frame["time"] + frame["duration"] / 2)
    return records


def _precisions(path: Path, gas: str, times: pd.Series) -> pd.Series:
    """Return the scatter of the standard on each time's day, or on the last day before it that has one."""
    lines = delimited.read_lines(path)
    comments = "".join(delimited.leading_comments(lines)).rstrip()
    sheet = delimited.sheet(path, lines, comments.count("\n"), SPACES) if comments else None
    gases = delimited.sheet(path, lines, sheet.start - 1, SPACES).header if sheet else []
    if sheet is None or sheet.header != ["Date", *["s", "n"] * len(gases)] or gas not in gases:
        raise InputError(f"{path} has no column of precisions for {gas}. Export it again, or move it away.")
    header = ["Date", *(name for own in gases for name in (own, f"{own} n"))]
    columns = replace(sheet, header=header).columns(["Date", gas], comments=True)
    days = pd.to_datetime(columns["Date"].cells, format="%y%m%d", errors="coerce")
    columns["Date"].refuse(days.isna(), "is no date. Write it like 240131")
    stds = screening.deviations(path, [(columns[gas].numbers(), None)], None, Layout())
    daily = stds.groupby(days.astype("datetime64[ns]")).first().dropna()
    return pd.Series(daily.reindex(times, method="ffill").to_numpy(), times.index)
