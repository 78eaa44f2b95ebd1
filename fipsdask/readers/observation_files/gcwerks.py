"""The tables that GCWerks writes for gas chromatographs (.C) and for optical analysers such as Picarros (.dat)."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pandas as pd

from fipsdask.errors import InputError
from fipsdask.model.names import match
from fipsdask.readers.observation_files import conventions, screening
from fipsdask.readers.observation_files.records import Layout, Records
from fipsdask.readers.observation_files.tabular import Dialect, read_table
from fipsdask.readers.paths import PRECISIONS, precisions_of
from fipsdask.readers.tables.delimited import SPACES, TextFile, TextTable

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


def recognises(file: TextFile) -> bool:
    return file.path.name.endswith(PRECISIONS) or _table(file) is not None


def read(file: TextFile, layout: Layout) -> Records:
    if (path := file.path).name.endswith(PRECISIONS):
        raise InputError(f"{path} holds only precisions, which are read with the table beside it. Name that table.")
    if (table := _table(file)) is None:
        raise InputError(f"{path} lacks the rows that name the columns of a GCWerks table. Copy it again.")
    layout = replace(layout, stamp=layout.stamp or "middle")  # a table does not say so, and a user can know better
    return _chromatograph(table, layout) if "Flag" in table.header else _optical(table, layout)


def _table(file: TextFile) -> TextTable | None:
    for line, text in file.head.items():
        if {*SAMPLE_TIME, "Flag"} <= set(text.split()):
            return file.table(line, SPACES)
        if {"date", "time", "type", "C"} <= set(text.split()):
            return file.table(line, SPACES).stacked()
    return None


def _optical(table: TextTable, layout: Layout) -> Records:
    """Each gas has the columns C, stdev and N. The file's name has the site, the period and the inlet."""
    gas = conventions.choose_gas(table.path, [name[:-2] for name in table.header if name.endswith(" C")], layout)
    stated = conventions.in_name(table.path)
    stated |= {"species": gas, "units": conventions.customary_units(gas)}
    names = {"value": (f"{gas} C",), "std": (f"{gas} stdev",)}
    air = {} if match("type", layout.keep) else {"type": "air"}
    own = replace(
        layout,
        columns={"time": ["date", "time"], **layout.columns},
        time_format=layout.time_format or "%y%m%d %H%M%S",
        keep={**air, **layout.keep},
    )
    is_one_inlet = "height" in stated or "port" not in table.header or match("port", layout.keep)
    return read_table(table, Dialect(names, stated=stated, uniform=() if is_one_inlet else ("port",)), own)


def _chromatograph(table: TextTable, layout: Layout) -> Records:
    """Each gas is followed by its flags, and has its scale and its units above it."""
    path, header = table.path, table.header
    gases = [name for name, following in pairwise(header) if following == "Flag"]
    gas = conventions.choose_gas(path, gases, layout)
    table = replace(table, header=[f"{header[k - 1]} Flag" if own == "Flag" else own for k, own in enumerate(header)])

    above = [text.split() for line, text in table.file.head.items() if line < table.line]
    rows = {words[0]: words for words in above if words[0] in ("Scale:", "Unit:")}
    for words in rows.values():
        if len(words) != len(header):
            raise InputError(f"{path} has a row {words[0]!r} that does not fit its columns. Export it again.")
    about = {name: words[header.index(gas)] for name, words in rows.items()}
    stated = {"species": gas, "units": conventions.said(about, "Unit:"), "scale": conventions.said(about, "Scale:")}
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
    records = read_table(table, dialect, layout)
    if "std" not in layout.columns and precisions_of(path).is_file():
        frame = records.frame
        frame["std"] = _precisions(precisions_of(path), gas, frame["time"] + frame["duration"] / 2)
    return records


def _precisions(path: Path, gas: str, times: pd.Series) -> pd.Series:
    """Return the scatter of the standard on each time's day, or on the last day before it that has one."""
    file = TextFile.read(path)
    table = file.table(len(file.comments), SPACES)
    gases = file.table(table.line - 1, SPACES).header
    if table.header != ["Date", *["s", "n"] * len(gases)] or gas not in gases:
        raise InputError(f"{path} has no column of precisions for {gas}. Export it again, or move it away.")
    header = ["Date", *(name for own in gases for name in (own, f"{own} n"))]
    columns = replace(table, header=header).columns(["Date", gas])
    days = pd.to_datetime(columns["Date"].cells, format="%y%m%d", errors="coerce")
    columns["Date"].refuse(days.isna(), "is no date. Write it like 240131")
    stds = screening.deviations(path, [(columns[gas].numbers(), None)], None, Layout())
    daily = stds.groupby(days.astype("datetime64[ns]")).first().dropna()
    return pd.Series(daily.reindex(times, method="ffill").to_numpy(), times.index)
