"""The year, month or day of a gridded file that has no times, from its attributes and its name."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fipsdask.errors import InputError
from fipsdask.readers import netcdf

# The size of cells, whose digits would pass for a month in 2015.5.3x5.1 and 2015_1.5deg.
RESOLUTION = re.compile(r"[._-]\d\d?(?:\.\d+)?(?:x\d+(?:\.\d+)?|_?deg|_?km)")
DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)(?:(?:[-_.]?(\d\d)(?:[-_.]?(\d\d))?|[-_](\d))(?![A-Za-z]))?(?!\d)")
VERSION = re.compile(r"(?i)(?<![a-z])(?:v|ft|ct)\d{4}(?!\d)|EDGAR_\d{4}(?=_GHG)")  # years that number a release


def year_of(file: Any, source: Any) -> str | None:
    """Return the year that an attribute states, as EDGAR's and the EPA's do."""
    texts = (netcdf.attribute(holder, name) or "" for holder in (source, file) for name in ("year", "emissions_year"))
    return next((found[1] for text in texts if (found := re.fullmatch(r"\s*(\d{4})(?:\.0)?\s*", text))), None)


def span(path: Path, year: str | None) -> np.ndarray | None:
    """Return the start and the end of the one date that a file states, as a row, or None."""
    found = _dates(path, year)
    return _whole(found[0]) if len(set(found)) == 1 else None


def spans(paths: Sequence[Path], years: Sequence[str | None]) -> list[np.ndarray]:
    """Return the `span` of each of several files. Of several dates in their names, the one that differs counts."""
    found = [_dates(path, year) for path, year in zip(paths, years, strict=True)]
    if len(set(map(len, found))) == 1 and len(varying := [k for k in zip(*found, strict=True) if len(set(k)) > 1]) == 1:
        found = [[date] for date in varying[0]]
    for path, own in zip(paths, found, strict=True):
        if len(set(own)) != 1:
            raise InputError(
                f"{path} has no times, and its name holds {'several dates' if own else 'no date'}. Give one file, add "
                "times, or name each file by its year, month or day, like flux_2020.nc or flux_202007.nc."
            )
    return [_whole(own[0]) for own in found]


def _whole(date: np.datetime64) -> np.ndarray:
    """Return the start and the end of a year, a month or a day, as a row."""
    return np.array([[date, date + np.timedelta64(1, np.datetime_data(date.dtype))]], "M8[s]")


def _dates(path: Path, year: str | None) -> list[np.datetime64]:
    """Return the dates in a name, each a whole year, month or day. Only those of a stated year count."""
    found = []
    for own, month, day, short in DATE.findall(VERSION.sub("", RESOLUTION.sub("", path.stem))):
        if year in (None, own):
            with suppress(ValueError):  # such as the thirteenth month
                found.append(np.datetime64("-".join(part.zfill(2) for part in (own, month or short, day) if part)))
    return found or ([np.datetime64(year)] if year else [])
