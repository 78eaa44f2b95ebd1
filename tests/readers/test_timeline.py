"""Where the steps of gridded files start, and how they repeat."""

import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from fipsdask.readers.gridded.timeline import Timeline


def times(*values):
    return np.array(pd.DatetimeIndex(*values), "M8[s]")


def line(stamps, stamp=None):
    return Timeline.of(["flux.nc"], [times(stamps)], stamp)


def test_stamps_of_months_and_quarters():
    months, quarters = (pd.date_range("2023-10", periods=5, freq=step) for step in ("MS", "QS"))
    np.testing.assert_array_equal(line(months + pd.Timedelta("12h")).starts, times(months))
    np.testing.assert_array_equal(line(middles := quarters + pd.Timedelta("45D"), "middle").starts, times(quarters))
    with pytest.raises(fd.InputError, match="do not look like the starts"):
        line(middles)


@pytest.mark.parametrize("step", ["MS", "D", "6h"])
@pytest.mark.parametrize("years", [(2012, 2013), (2022, 2024), (2025, 2026)])
def test_a_climatology_gives_the_same_time_of_its_nearest_year(step, years):
    stamps = pd.date_range(*map(str, years), freq=step, inclusive="left")
    wanted = pd.date_range("2023-12-20", "2024-03-05", freq="5h")
    repeated = line(stamps).repeated(*times(["2024-01-01", "2024-03-05"]))
    steps = repeated.at(times(wanted))
    assert steps.min() >= 0
    found, is_usual = stamps[repeated.positions[steps]], wanted.strftime("%m%d") != "0229"
    floors = wanted.to_period("M").start_time if step == "MS" else wanted.floor(step)
    assert list(found.strftime("%m%d%H")[is_usual]) == list(floors.strftime("%m%d%H")[is_usual])
    assert set(found.year) == {min(max(2024, years[0]), years[1] - 1)}
    assert set(found.month[~is_usual]) == {2}
    with pytest.raises(fd.InputError, match="less than a year"):
        line(stamps[:5]).repeated(*times(wanted[:2]))
