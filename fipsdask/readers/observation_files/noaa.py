"""The text files of NOAA's Global Monitoring Laboratory, and the text form of ObsPack, also ICOS's."""

import re
from dataclasses import replace

from fipsdask.errors import InputError
from fipsdask.readers.observation_files import conventions, flags
from fipsdask.readers.observation_files.records import Layout, Records
from fipsdask.readers.observation_files.tabular import Dialect, read_table
from fipsdask.readers.tables.delimited import SPACES, TextFile, TextTable

FIELDS = re.compile(r"#\s*data_fields\s*:")
SIGNATURE = re.compile(r"#\s*(data_fields|number_of_header_lines|header_lines)\s*:")
ATTRIBUTE = re.compile(r"(?m)^#[ \t]*(\w+(?::\w+)?)[ \t]*[:=][ \t]+(.*\S)")
NAMES = {
    "value": ("value", "analysis_value"),
    "std": ("value_unc", "value_std_dev", "analysis_uncertainty"),
    "flag": ("qcflag", "qc_flag", "analysis_flag", "flag"),
    "site": ("site_code", "sample_site_code", "site"),
    "height": ("intake_height", "sample_intake_height"),
    "lat": ("latitude", "sample_latitude"),
    "lon": ("longitude", "sample_longitude"),
    "duration": ("time_interval",),
    "species": ("parameter_formula",),
}
PARTS = (
    *((part, f"sample_{part}") for part in ("year", "month", "day", "hour", "minute")),
    ("second", "sample_seconds"),
)


def recognises(file: TextFile) -> bool:
    header = next(iter(file.head.values()), "").split()
    return any(map(SIGNATURE.match, file.comments)) or {"year", "value", "qcflag"} <= set(header)


def read(file: TextFile, layout: Layout) -> Records:
    headers = [*(line for line, text in enumerate(file.comments, 1) if FIELDS.match(text)), *file.head]
    if not headers:
        raise InputError(f"{file.path} ends before it names its columns. If it was cut short, copy it again.")
    table = TextTable(file, headers[0], SPACES, FIELDS.sub("", file.top[headers[0]]).split())
    said = dict(ATTRIBUTE.findall("\n".join(file.comments)))
    stated = conventions.in_attributes(said, layout.duration) | {"units": said.get("value:units")}
    if "icos_datalevel" in table.header:  # ICOS copies the header from its NetCDF files, but writes ppm or ppb
        stated["units"] = conventions.customary_units(stated.get("species") or "")
    about_time = " ".join(said.get(f"{name}:comment", "") for name in ("time_components", "year", "time", "datetime"))
    stated |= {"timezone": "UTC", "stamp": conventions.stamp_of(about_time)}
    records = read_table(table, Dialect(NAMES, PARTS, flags.is_good, stated), layout)
    if records.units is None and "analysis_value" in table.header:  # the older event files
        return replace(records, units=conventions.customary_units(records.species or ""))
    return records
