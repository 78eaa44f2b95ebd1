"""The text files of the ICOS Atmosphere Thematic Centre."""

import re
from pathlib import Path

from fipsdask.errors import InputError
from fipsdask.readers import delimited
from fipsdask.readers.records import Layout, Records
from fipsdask.readers.tabular import Dialect, read_sheet

NAMES = {"std": ("Stdev",), "flag": ("Flag",), "site": ("Site",), "height": ("SamplingHeight",)}
GOOD_FLAGS = ("O", "U")
SECONDS = {"hourly": 3600.0, "minutely": 60.0, "daily": 86400.0}
DEGREES = re.compile(r"([+-]?\d+\.?\d*)\s*°?\s*([NESW]?)")


def recognises(lines: list[str]) -> bool:
    return any(re.match(r"#\s*Site;.*\bYear;", line) for line in delimited.leading_comments(lines))


def read(path: Path, lines: list[str], layout: Layout) -> Records:
    comments = "".join(delimited.leading_comments(lines)).rstrip()
    sheet = delimited.sheet(path, lines, comments.count("\n"), ";") if comments else None
    if sheet is None or len(sheet.header) < 2:
        raise InputError(f"{path} lacks the '#' line that names the columns of an ICOS file. Copy it again.")
    # Not by HEADER LINES, which is wrong once a file has been edited.
    said = dict(re.findall(r"(?m)^#[ \t]*([A-Z ]+):[ \t]*(.*[^\s;])", comments))
    stated = {
        "site": said.get("STATION CODE"),
        "species": said.get("PARAMETER", "").lower() or None,
        "units": said.get("MEASUREMENT UNIT"),
        "duration": SECONDS.get(said.get("TIME INTERVAL", "").lower()),
        "lat": _degrees(said.get("LATITUDE", "")),
        "lon": _degrees(said.get("LONGITUDE", "")),
        "timezone": "UTC",
        "stamp": "start",
    }
    after_date = sheet.header[sheet.header.index("DecimalDate") + 1 :][:1] if "DecimalDate" in sheet.header else []
    names = {**NAMES, "value": (said.get("PARAMETER", "value"), *after_date)}
    known = {role: value for role, value in stated.items() if value is not None}
    return read_sheet(sheet, Dialect(names, is_good=GOOD_FLAGS.__contains__, stated=known), layout)


def _degrees(text: str) -> float | None:
    if not (parts := DEGREES.fullmatch(text)):
        return None
    return -abs(float(parts[1])) if parts[2] in ("S", "W") else float(parts[1])
