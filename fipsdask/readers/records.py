"""What every reader of observations is told, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd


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


@dataclass(frozen=True)
class Layout:
    """What a file does not say of itself. What is given here overrides what it does say."""

    columns: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    time_format: str | None = None
    timezone: str | None = None
    stamp: str | None = None
    duration: pd.Timedelta | None = None
    good_flags: Sequence[str] | None = None
    keep: Mapping[str, Sequence[str]] = field(default_factory=dict)
    missing: Sequence[float | str] = ()
    site: str | None = None
    format: str | None = None
