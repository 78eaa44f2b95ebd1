"""When the maps in gridded files hold, by their times, their attributes and their names."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np

from fipsdask.durations import DAY
from fipsdask.errors import InputError
from fipsdask.readers import netcdf
from fipsdask.readers.gridded.timeline import Timeline, bounds_of

# The size of cells, whose digits would pass for a month in 2015.5.3x5.1 and 2015_1.5deg.
RESOLUTION = re.compile(r"[._-]\d\d?(?:\.\d+)?(?:x\d+(?:\.\d+)?|_?deg|_?km)")
DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)(?:(?:[-_.]?(\d\d)(?:[-_.]?(\d\d))?|[-_](\d))(?![A-Za-z]))?(?!\d)")
VERSION = re.compile(r"(?i)(?<![a-z])(?:v|ft|ct)\d{4}(?!\d)|EDGAR_\d{4}(?=_GHG)")  # years that number a release
STAMPED = re.compile(
    r"\b(?:(?P<start>start|beginning)|(?P<middle>middle|mid-?point|cent(?:er|re))|(?P<end>end))"
    r" (?:time )?of (?:\w+[ -]){0,3}?(?:period|interval|step|year|month|day|hour)"
)
PERIOD = re.compile(r"\s*([1-9]\d{0,3})(?:\.0)?\s*(year|month|day|hour)s?\s*")
CODES = {"year": "Y", "month": "M", "day": "D", "hour": "h"}


@dataclass(frozen=True)
class Dating:
    """What one file says about the times of a variable."""

    path: Path
    times: np.ndarray | None  # bare, or as rows of a start and an end if they have bounds
    periods: np.ndarray | None  # the same, with the ends that OpenGHG's `time_period` gives to bare times
    stamp: str | None  # where in their steps the times lie, if their description says so
    year: str | None  # as an attribute of EDGAR's or the EPA's states it

    @classmethod
    def of(cls, path: Path, file: Any, source: Any) -> Dating:
        times = bounds_of(file, source.dimensions)
        clock = file.variables.get(netcdf.time_dimension(file, source.dimensions) or "time")
        text = "" if clock is None else netcdf.prose(clock, "long_name", "comment", "notes", "description")
        stamps = {found.lastgroup for found in STAMPED.finditer(text)}
        years = (netcdf.number(holder, name) for holder in (source, file) for name in ("year", "emissions_year"))
        year = next((f"{own:.0f}" for own in years if 1000 <= own < 10_000), None)
        return cls(path, times, _with_period(file, times), stamps.pop() if len(stamps) == 1 else None, year)


def timeline_of(datings: Sequence[Dating], stamp: str | None) -> tuple[Timeline, np.ndarray | None]:
    """Return the steps of some files. `stamp` replaces what they state.

    For a lone map that holds at all times, also return its own start, and its end if that is known, as a row.
    """
    times, periods = [own.times for own in datings], [own.periods for own in datings]
    stamp = _stamp(datings, stamp)
    if len(datings) > 1 and all(own is None for own in times):
        periods = [*_named_spans(datings)]
    elif stamp in ("middle", "end") or _overlap(periods):  # OpenGHG guesses a year for any lone map
        periods = times
    timeline = Timeline.of([own.path for own in datings], periods, stamp)
    if not timeline.is_timeless:
        return timeline, None
    if times[0] is None or periods[0] is None:
        found = _dates(datings[0])
        return timeline, _whole(found[0]) if len(set(found)) == 1 else None
    date = periods[0].reshape(1, -1)
    # An annual mean serves as the prior of any year. Bounds, or a shorter period, say when a map holds.
    length = date[0, -1] - date[0, 0]
    if length > 0 * DAY and (times[0].ndim == 2 or length < 365 * DAY):
        return timeline.during(*date[0]), None
    return timeline, date


def _with_period(file: Any, times: np.ndarray | None) -> np.ndarray | None:
    stated = PERIOD.fullmatch(netcdf.prose(file, "time_period"))
    if times is None or times.ndim == 2 or not stated:
        return times
    length = np.array(int(stated[1]), f"m8[{CODES[stated[2]]}]")
    starts = times.astype(f"M8[{CODES[stated[2]]}]")
    return np.stack([times, (starts + length).astype("M8[s]")], axis=1) if (starts == times).all() else times


def _stamp(datings: Sequence[Dating], given: str | None) -> str | None:
    """Return where bare times lie in their steps: as is given, or else as the files state."""
    found = {own.stamp: own.path for own in datings if own.stamp and own.times is not None and own.times.ndim == 1}
    if len(found) > 1:
        said = " and ".join(f"{path} the {stamp}" for stamp, path in found.items())
        raise InputError(f"The files stamp their steps differently: {said}. Give their times bounds.")
    # Some writers call every time a start, so times that look like middles are still questioned.
    return given or next((stamp for stamp in found if stamp != "start"), None)


def _overlap(periods: Sequence[np.ndarray | None]) -> bool:
    rows = np.concatenate([np.empty((0, 2), "M8[s]"), *(own for own in periods if own is not None and own.ndim == 2)])
    rows = rows[np.argsort(rows[:, 0])]
    return bool((rows[:-1, 1] > rows[1:, 0]).any())


def _named_spans(datings: Sequence[Dating]) -> list[np.ndarray]:
    """Return the span of each file that has no times. Of several dates in their names, the one that differs counts."""
    found = [_dates(own) for own in datings]
    if len(set(map(len, found))) == 1 and len(varying := [k for k in zip(*found, strict=True) if len(set(k)) > 1]) == 1:
        found = [[date] for date in varying[0]]
    for dating, own in zip(datings, found, strict=True):
        if len(set(own)) != 1:
            raise InputError(
                f"{dating.path} has no times, and its name holds {'several dates' if own else 'no date'}. Give one "
                "file, add times, or name each file by its year, month or day, like flux_2020.nc or flux_202007.nc."
            )
    return [_whole(own[0]) for own in found]


def _whole(date: np.datetime64) -> np.ndarray:
    """Return the start and the end of a year, a month or a day, as a row."""
    unit = cast(Literal["Y", "M", "D"], np.datetime_data(date.dtype)[0])
    end = date + np.timedelta64(1, unit)
    return np.array([date, end], "M8[s]").reshape(1, 2)


def _dates(dating: Dating) -> list[np.datetime64]:
    """Return the dates in a name, each a whole year, month or day. Only those of a stated year count."""
    found, year = [], dating.year
    for own, month, day, short in DATE.findall(VERSION.sub("", RESOLUTION.sub("", dating.path.stem))):
        if year in (None, own):
            with suppress(ValueError):  # such as the thirteenth month
                found.append(np.datetime64("-".join(part.zfill(2) for part in (own, month or short, day) if part)))
    return found or ([np.datetime64(year)] if year else [])
