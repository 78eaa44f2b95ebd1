"""What every reader of observations is told, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fipsdask import durations
from fipsdask.errors import InputError
from fipsdask.model.names import suggestion

if TYPE_CHECKING:
    from fipsdask.readers.observation_files.retrievals import Retrieval

ROLES = ("time", "value", "std", "site", "height", "lat", "lon", "flag")
FORMATS = ("netcdf", "obspack", "noaa", "icos", "gcwerks", "csv")


@dataclass(frozen=True)
class Extras:
    """Those of a layout's `extras` that a file has, each with its units, and the names of all that it has."""

    found: Mapping[str, tuple[Any, str | None]] = field(default_factory=dict)
    names: Sequence[str] = ()

    def get(self, name: str, path: Path) -> tuple[Any, str | None]:
        if name not in self.found:
            raise InputError(f"{path} has no column of numbers {name!r}. {suggestion(name, self.names)}")
        return self.found[name]


@dataclass(frozen=True)
class Records:
    """The good rows of a file, in its order and its units, and a count of the others by reason.

    `frame` has the columns site, time, duration, value, std, height, lat and lon. `time` is the start of the
    averaging interval in UTC, and `duration` is zero where that interval is unknown.
    """

    frame: pd.DataFrame
    units: str | None
    species: str | None
    left_out: Mapping[str, int]
    scale: str | None = None  # of the calibration
    unmatched: str | None = None  # if `keep` left no row, what the file has in place of the wanted values
    retrieval: Retrieval | None = None  # if the rows are soundings of columns
    extras: Extras = Extras()  # row by row with the frame


@dataclass(frozen=True)
class Layout:
    """How to read a file. Where a file states its own `timezone`, `stamp` or `duration`, that holds."""

    columns: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    time_format: str | None = None
    timezone: str | None = None
    stamp: str | None = None  # by default the format's, or else "start"
    duration: pd.Timedelta | None = None
    good_flags: Sequence[str] | None = None
    keep: Mapping[str, Any] = field(default_factory=dict)
    missing: Sequence[float | str] = ()
    site: str | None = None
    format: str | None = None
    species: str | None = None  # the gas to take from a file of several
    extras: Sequence[str] = ()  # further columns of numbers to read

    def __post_init__(self) -> None:
        _choose("stamp", self.stamp, tuple(durations.STAMPS))
        _choose("format", self.format, FORMATS)
        for role, names in self.columns.items():
            _choose("role in 'columns'", role, ROLES)
            if role != "time" and len(listed(names)) != 1:
                raise InputError(f"'columns' gives {names!r} for {role}. Name one column: only time can have several.")
        try:
            pd.Timestamp(0, tz=self.timezone)
        except KeyError, ValueError, OSError:
            raise InputError(
                f'The timezone {self.timezone!r} is unknown. Write it like "Europe/London" or "+01:00".'
            ) from None
        if self.duration is not None:
            object.__setattr__(self, "duration", _duration(self.duration))


def check_matched(found: Mapping[Path, Records]) -> None:
    """Refuse a `keep` that matches nothing. One file among several can lack the rows, as when an inlet was down."""
    unmatched = [f"{path} {records.unmatched}" for path, records in found.items() if records.unmatched]
    if unmatched and not any(_has_match(records) for records in found.values()):
        raise InputError(f"{unmatched[0]}. Choose among those in 'keep'.")


def _has_match(records: Records) -> bool:
    return not records.unmatched and bool(len(records.frame) or records.left_out)


def listed(values: Any) -> list[str]:
    """Return a setting that holds no value, one or several as a list of texts."""
    if values is None:
        return []
    return list(map(str, values if pd.api.types.is_list_like(values) else [values]))


def _choose(what: str, name: str | None, known: Sequence[str]) -> None:
    if name is not None and name not in known:
        raise InputError(f"{name!r} is not a {what}. {suggestion(str(name), known)}")


def _duration(given: Any) -> pd.Timedelta:
    try:
        return pd.Timedelta(given if given == pd.Timedelta(0) else durations.duration(given))
    except ValueError:
        raise InputError(f'The duration {given!r} is not a length of time. Write it like "1h" or "10min".') from None
