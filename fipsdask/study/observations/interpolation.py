"""A background that was measured, at the sites and times of the observations."""

from datetime import timedelta

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats

LONGEST_GAP, LONGEST_GAP_STEPS = np.timedelta64(60, "D"), 3


def interpolated(series: pd.DataFrame, frame: pd.DataFrame, longest_gap: timedelta | None) -> Floats:
    """Return a series at each observation's site and time. One site's series serves all."""
    out, by_site = np.full(len(frame), np.nan), dict(iter(series.groupby("key")))
    if len(by_site) > 1 and len(frame) and not frame["key"].isin(by_site).any():
        raise InputError(
            f"The series has the sites {list(series['site'].unique()[:5])}, and the observations have "
            f"{list(frame['site'].unique()[:5])}. If its files are one series for all, give it one name: site = ..."
        )
    for key, rows in frame.groupby("key").indices.items():
        if (own := series if len(by_site) == 1 else by_site.get(key)) is not None:
            out[rows] = _at(own, frame["middle"].to_numpy("M8[ms]")[rows], longest_gap)
    return out


def _at(series: pd.DataFrame, times: np.ndarray, longest_gap: timedelta | None) -> Floats:
    """Return NaN beyond the series' ends and in its long gaps, such as a missing file leaves."""
    spans = series.assign(end=series["time"] + series["duration"]).groupby("middle")
    values = spans["value"].mean()
    middles, starts, ends = (
        np.asarray(each, "M8[ms]") for each in (values.index, spans["time"].min(), spans["end"].max())
    )
    usual = np.median(np.diff(middles)) if len(middles) > 1 else np.timedelta64(0, "ms")
    limit = np.timedelta64(longest_gap) if longest_gap else max(LONGEST_GAP, LONGEST_GAP_STEPS * usual)
    after = np.searchsorted(middles, times).clip(max=len(middles) - 1)
    since, until = ends[np.maximum(after - 1, 0)], starts[after]
    is_known = (times >= starts.min()) & (times <= ends.max())
    is_known &= (until - since <= limit) | (times <= since) | (times >= until)
    return np.where(is_known, np.interp(times.astype(np.int64), middles.astype(np.int64), values), np.nan)
