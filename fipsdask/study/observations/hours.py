"""The hours of the day that a section keeps, and the windows of its means."""

from collections import Counter

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.readers.observation_files.records import Layout
from fipsdask.study.settings.measurements import Observations
from fipsdask.study.steps import Period, Steps


def at_wanted_hours(frame: pd.DataFrame, source: Observations, left_out: Counter[str]) -> pd.DataFrame:
    """Return the rows whose `middle` lies in a section's hours, each with the window of its mean."""
    if source.hours is not None:
        start, end = source.hours
        local = _local(frame, source.hours_timezone)
        hours = (local - local.dt.floor("D")) / pd.Timedelta("1h")
        is_inside = (hours - start) % 24 < ((end - start) % 24 or 24)
        left_out["outside the hours of the day"] += int((~is_inside).sum())
        frame = frame[is_inside]
    return frame.assign(window=_windows(frame, source), least=source.least_footprints, is_held=source.validation)


def _windows(frame: pd.DataFrame, source: Observations) -> Floats | float:
    """Return when each observation's mean starts, in local seconds. Days begin with the `hours`, so a night is one."""
    if source.average is None or not len(frame):
        return np.nan
    first = pd.Timedelta(hours=source.hours[0] % 24 if source.hours else 0)
    times, steps = (_local(frame, source.hours_timezone) - first).to_numpy("M8[s]"), Steps.of(source.average)
    starts = steps.starts(steps.at(times), Period(times.min(), times.max()))
    return np.asarray(starts.astype(np.int64) + first.total_seconds())


def _local(frame: pd.DataFrame, zone: str) -> pd.Series:
    if zone.lower() == "solar":
        if frame["lon"].isna().any():
            raise InputError("Solar time needs the longitude, which the observations do not state. Add lon = ...")
        return frame["middle"] + pd.to_timedelta(((frame["lon"] + 180) % 360 - 180) * 240, "s")
    Layout(timezone=zone)  # which checks it
    return frame["middle"].dt.tz_localize("UTC").dt.tz_convert(zone).dt.tz_localize(None)
