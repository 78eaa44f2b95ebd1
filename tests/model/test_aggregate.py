"""aggregate.sum and mean against pandas' own grouping."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import fipsdask as fd

TIMES = pd.to_datetime(["2020-01-05", "2020-01-31", "2020-02-01", "2020-04-20"]).as_unit("s")
CELLS = pd.Index([0.5, 1.0, 2.5], name="x")
GRID = pd.MultiIndex.from_product([TIMES, CELLS], names=["time", "x"])
BIAS = pd.Index(["a", "b"], name="site")
REGIONS = pd.Series(["west", None, "east", "east"], pd.Index([2.5, 1.0, 0.5, 9.0], name="x", dtype="f4"))
SEASONS = pd.IntervalIndex.from_breaks(pd.to_datetime(["2020-01-01", "2020-02-01", "2020-03-01"]).as_unit("ns"), "left")
LAND = xr.DataArray([True, False, True], {"x": CELLS})


def region(frame):
    return frame.x.map({2.5: "west", 0.5: "east"})


BY = {
    "level": ("x", lambda f: f.x),
    "levels": (["x", "time"], lambda f: [f.x, f.time]),
    "grouper by key": (pd.Grouper(key="time", freq="MS"), lambda f: f.time.dt.month),
    "grouper by level": (pd.Grouper(level="time", freq="ME"), lambda f: f.time.dt.month),
    "grouper alone": (pd.Grouper(freq="QS"), lambda f: f.time.dt.quarter),
    "two frequencies": ([pd.Grouper(freq="YS"), pd.Grouper(freq="MS")], lambda f: f.time.dt.month),
    "time intervals": (SEASONS, lambda f: f.time.dt.month.where(f.time.dt.month < 3)),
    "intervals": ([pd.Interval(0, 1), pd.Interval(2, 3)], lambda f: f.x > 1),
    "open intervals": (pd.IntervalIndex.from_breaks([0.5, 2.5], "neither"), lambda f: f.x.where(f.x == 1)),
    "table": (REGIONS, region),
    "categorical table": (REGIONS.astype("category"), region),
    "mask": (LAND, lambda f: (f.x * 0).where(f.x != 1)),
    "mask with gaps": (LAND.to_series().iloc[1:].reindex(CELLS), lambda f: f.x.where(f.x == 2.5)),
    "mask and level": ([LAND, "time"], lambda f: f.time.where(f.x != 1)),
    "two masks": ([LAND, LAND.x > 0.7], lambda f: f.x.where(f.x == 2.5)),
}
WEIGHTS = {
    "none": lambda space, f: (None, 1.0),
    "scalar": lambda space, f: (2, 2.0),
    "array": lambda space, f: (np.r_[9, 9, f.x + f.time.dt.day], f.x + f.time.dt.day),
    "vector": lambda space, f: (fd.Vector(np.r_[9, 9, f.x], space), f.x),
    "series of blocks": lambda space, f: (pd.Series(np.r_[9, 9, f.x], space.index).iloc[::-1], f.x),
    "table": lambda space, f: (pd.Series(CELLS**2, CELLS).iloc[::-1], f.x**2),
    "xarray": lambda space, f: (LAND.x**2, f.x**2),
}


@pytest.mark.parametrize("name", BY)
@given(order=st.permutations(range(12)), weighting=st.sampled_from(list(WEIGHTS)))
def test_totals_and_means_match_pandas(name, order, weighting):
    space, frame = fd.Space({"bias": BIAS, "flux": GRID[order]}), GRID[order].to_frame(index=False)
    (by, keys), (weights, each) = BY[name], WEIGHTS[weighting](space, frame)
    x = fd.Vector(np.arange(14.0) ** 2, space)
    sums = frame.assign(wx=each * x.values[2:], w=each).groupby(keys(frame))[["wx", "w"]].sum()
    totals = fd.aggregate.sum(space, by, weights) @ x
    assert list(totals.space.blocks) == ["flux"]
    np.testing.assert_allclose(totals.values, sums.wx)
    np.testing.assert_allclose((fd.aggregate.mean(space, by, weights) @ x).values, sums.wx / sums.w)


def test_rows_are_labelled_by_their_groups():
    W = fd.aggregate.sum(fd.Space({"flux": GRID}), [pd.Grouper(freq="MS"), REGIONS.rename("region")])
    assert W.rows.index.names == ["block", "time", "region"]
    assert W.rows.index[-1] == ("flux", pd.Timestamp("2020-04-01"), "west")


def test_without_by_each_block_has_one_total():
    space = fd.Space({"bias": BIAS, "flux": GRID})
    assert list(fd.aggregate.sum(space).dense().sum(axis=1)) == [2, 12]
    assert list(fd.aggregate.sum(space, blocks="flux").dense().sum(axis=1)) == [12]
    assert list(fd.aggregate.sum(space, np.arange(14) % 2 == 0).dense().sum(axis=1)) == [1, 6]


@pytest.mark.parametrize(("by", "sizes"), [(pd.Grouper(freq="QS"), [3, 2]), (SEASONS, [1, 1])])
def test_periods_are_grouped_by_their_start(by, sizes):
    space = fd.Space({"flux": pd.period_range("2020-01", periods=5, freq="M", name="month")})
    assert list(fd.aggregate.sum(space, by).dense().sum(axis=1)) == sizes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "month"}, "Cannot group by 'month'"),
        ({"by": REGIONS.iloc[:2]}, r"no value for 4 labels: \('flux', 2020-01-05, 0.5\)"),
        ({"by": [pd.Interval(0, 2), pd.Interval(1, 3)]}, "intervals for 'x' overlap"),
        ({"by": [pd.Interval(7, 8)]}, "No label .* falls in any group"),
        ({"by": SEASONS.rename("x")}, "'x' holds float64, so it cannot fall in intervals"),
        ({"by": pd.Grouper(key="x", freq="D")}, "A frequency needs times"),
        ({"by": np.ones(3, bool)}, r"mask has shape \(3,\)"),
        ({"weights": np.ones(3)}, r"weights has shape \(3,\)"),
        ({"weights": LAND.where(LAND)}, r"weight must be finite, but is nan at \('flux', 2020-01-05, 1.0\)"),
        ({"weights": LAND, "by": "x"}, r"other than zero, but is 0.0 at \('flux', 1.0\)"),
        ({"blocks": "bias"}, "no block 'bias'"),
    ],
)
def test_bad_groups_and_weights_are_named(options, message):
    with pytest.raises(fd.InputError, match=message):
        fd.aggregate.mean(fd.Space({"flux": GRID}), **options)
