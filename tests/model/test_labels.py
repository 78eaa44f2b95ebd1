"""Inputs meet by label: what counts as the same label, and what is refused."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import fipsdask as fd

DAYS = pd.date_range("2020-03-27", periods=6, freq="D")
GRID = np.arange(-3, 3) * 0.1


def space(labels):
    return fd.Space({"b": pd.Index(labels, name="k")})


def counting(on):
    return fd.Vector(np.arange(len(on)), on)


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        (GRID, GRID.astype(np.float32)),
        (GRID, GRID + 7e-6),
        (GRID + 170, (GRID + 170).astype(np.float32)),
        (np.arange(6), np.arange(6.0)),
        (np.arange(6, dtype=np.uint8), pd.RangeIndex(6)),
        (DAYS.as_unit("s"), DAYS.as_unit("ns")),
        (DAYS.tz_localize("UTC"), DAYS.tz_localize("UTC").tz_convert("Europe/Paris").as_unit("ms")),
        (list("abcdef"), pd.Index(list("abcdef"), dtype=object)),
        (list("abcdef"), pd.Categorical(list("abcdef"), list("zfedcba"))),
        (DAYS.to_period("D"), DAYS.to_period("D")),
        (pd.interval_range(0, 6), pd.interval_range(0, 6)),
    ],
)
@given(order=st.permutations(range(6)), nested=st.booleans())
def test_equal_labels_meet_in_any_order(mine, theirs, order, nested):
    a, b = pd.Index(mine, name="k"), pd.Index(theirs, name="k")[order]
    if nested:
        a = pd.MultiIndex.from_arrays([a, ["x"] * 6], names=["k", "j"])
        b = pd.MultiIndex.from_arrays([["x"] * 6, b], names=["j", "k"])
    a, b = fd.Space({"b": a}), fd.Space({"b": b})
    assert list(fd.Vector(counting(a), b).values) == order
    assert list(fd.Vector(fd.Vector(order, b), a).values) == list(range(6))


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        (GRID, GRID + 0.01),
        (GRID * 1e-6, GRID * 1e-6 + 5e-8),
        ([52.1], [52.11]),
        (DAYS.as_unit("s"), DAYS.as_unit("ns") + pd.Timedelta(1, "ns")),
        (DAYS.tz_localize("UTC"), DAYS.tz_localize("Europe/Paris")),
        (DAYS, DAYS.strftime("%Y-%m-%d")),
        (DAYS.to_period("D"), DAYS.strftime("%Y-%m-%d")),
        (DAYS.to_period("D"), DAYS),
        ([date(2020, 1, 1)], pd.to_datetime(["2020-01-01"])),
        ([1, 2], ["1", "2"]),
        (pd.interval_range(0, 2), [0.5, 1.5]),
    ],
)
def test_other_labels_do_not_meet(mine, theirs):
    for a, b in ((mine, theirs), (theirs, mine)):
        with pytest.raises(fd.InputError, match=r"Found \d labels? in the vector but not in"):
            fd.Vector(counting(space(a)), space(b))


def test_times_with_and_without_a_zone_do_not_meet():
    with pytest.raises(fd.InputError, match="'k' has a time zone in one input"):
        fd.Vector(counting(space(DAYS)), space(DAYS.tz_localize("UTC")))


@given(order=st.permutations(range(10)))
def test_blocks_of_different_levels_pass_through_a_series(order):
    flux = pd.MultiIndex.from_product([DAYS[:2], [3, 1, 2]], names=["time", "cell"])
    whole = fd.Space({"flux": flux, "bias": pd.Index(["x", "y"], name="cell"), "edge": DAYS[:2].rename("time")})
    assert whole.index.names == ["block", "time", "cell"]
    assert "bias" in whole and "time" not in whole
    shuffled = fd.Vector.from_series(counting(whole).to_series().iloc[order])
    assert list(fd.Vector(shuffled, whole).values) == list(range(10))


def test_a_masked_grid_passes_through_xarray():
    array = xr.DataArray([[1.0, np.nan, 3], [4, 5, np.nan]], {"lat": [2.0, 1.0], "lon": [7, 8, 9]}, name="flux")
    xr.testing.assert_equal(fd.Vector.from_xarray(array, missing="drop").to_xarray("flux"), array.sortby("lat"))
    assert list(fd.Vector.from_xarray(array, missing="zero").values) == [1, 0, 3, 4, 5, 0]
    with pytest.raises(fd.InputError, match=r"NaN in 2 cells: \('flux', 2.0, 8\)"):
        fd.Vector.from_xarray(array, "flux")


def test_a_vector_keeps_its_values_and_level_names():
    index, values = pd.Index([1, 2], name="cell"), np.ones(2)
    vector = fd.Vector(values, fd.Space({"flux": index}))
    index.name, values[0] = "other", 9
    assert vector["flux"].index.name == "cell"
    assert list(vector.values) == [1, 1]
