import numpy as np
import pandas as pd
import psutil
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import fipsdask as fd
from fipsdask.readers.gridded.grid import Grid
from tests.towers import HOURS, LAT, LON, NAMES, TIMES, Campaign, as_it_is, gridded, turned


@pytest.mark.parametrize("form", [as_it_is, turned])
def test_stilt_times_the_inventory(tmp_path, form):
    campaign = Campaign(tmp_path, form).write()
    H = fd.readers.footprints(campaign.paths[::-1], block="ch4")
    hours = H.cols["ch4"].unique("time")
    flux = fd.readers.flux(tmp_path / "farms.nc").reindex(time=hours, method="ffill")
    found = (H @ fd.Vector.from_xarray(flux, block="ch4")).to_series().droplevel("block").sort_index()
    assert list(found.index.unique("site")) == ["-0.5_40.4_10", "0.3_40.6_30"]
    np.testing.assert_allclose(1e9 * found, campaign.signal)
    as_saved = xr.load_dataset(tmp_path / "farms.nc")["flux"].reindex(time=hours, method="ffill")
    np.testing.assert_allclose(np.sort((H @ fd.Vector.from_xarray(as_saved, block="ch4")).values), np.sort(found))
    W = fd.aggregate.sum(H.cols, by=fd.readers.regions(tmp_path / "mask.nc"))
    counts = dict(zip(W.rows["ch4"], W.dense().sum(axis=1) / len(hours), strict=True))
    assert counts == dict(zip(NAMES, np.bincount(campaign.countries.ravel()), strict=True))
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


def test_older_and_projected_stilt_files(tmp_path):
    foot = np.arange(48.0).reshape(2, 4, 6)
    days = np.float32((HOURS[1:3] - pd.Timestamp("2000-01-01")) / pd.Timedelta("1D"))
    old = {
        "foot1date": ("foot1date", days, {"units": "days since 2000-01-01 00:00:00 UTC"}),
        "foot1lat": LAT,
        "foot1lon": LON,
    }
    (tmp_path / "site1").mkdir()
    xr.Dataset({"foot1": (list(old), foot)}, old).to_netcdf(tmp_path / "site1/2024013003_old.nc")
    H = fd.readers.footprints(tmp_path / "site1")
    assert list(H.rows["obs"]) == [("site1", HOURS[3])]
    assert list(H.cols["flux"].unique("time")) == list(HOURS[1:3])
    np.testing.assert_array_equal(H.dense()[0], foot.ravel())

    for k, x in enumerate((1e3 * np.arange(6), 1e3 * np.arange(2, 8))):  # time-integrated, and cropped differently
        data = gridded("foot", foot[k : k + 1], times=HOURS[k : k + 1], lat=1e3 * np.arange(4), lon=x)
        data.rename(lat="y", lon="x").to_netcdf(tmp_path / f"202401300{k}00_1_2_X_foot.nc")
    H = fd.readers.footprints(tmp_path / "*_foot.nc")
    assert H.cols["flux"].names == ["y", "x"]
    np.testing.assert_array_equal(H.dense(), [np.pad(foot[k], [(0, 0), (2 * k, 2 - 2 * k)]).ravel() for k in (0, 1)])


def test_flexpart_with_fills(tmp_path):
    srr = np.random.default_rng(0).random((6, 4, 6))
    srr[1], srr[2, 0] = np.nan, np.nan
    data = gridded("srr", srr, times=TIMES).rename(lat="latitude", lon="longitude").assign_attrs(site="MHD")
    data.to_netcdf(tmp_path / "footprints_202401.nc")
    H = fd.readers.footprints(tmp_path)
    assert list(H.rows["obs"]) == [("MHD", time) for time in TIMES]
    sums = (H @ fd.Vector(np.ones(24), H.cols)).values
    np.testing.assert_allclose(sums, np.where(np.arange(6) == 1, np.nan, np.nansum(srr, axis=(1, 2))))


@given(st.floats(-400, 400), st.floats(0.05, 7), st.floats(0.3, 3), st.floats(-1, 0))
def test_regridding_keeps_totals(west, step, finer, shift):
    """The other grid lies inside this one, wherever that is on the globe, and whichever way its longitudes count."""
    grid = Grid.of(step * np.arange(-8, 9), west + step * np.arange(17), True)[0]
    other = Grid.of(
        step * (finer * np.arange(3) + shift), (west + step * (5 + shift + finer * np.arange(3))) % 360, True
    )[0]
    down, across = grid.shares(other)
    flux = np.arange(1.0, 10).reshape(3, 3)
    assert (down @ flux @ across.T).ravel() @ grid.areas == pytest.approx(flux.ravel() @ other.areas, rel=0.02)
    assert (np.diff(grid.east) > 0).all() and -180.001 < grid.east[0] < 180


def test_the_globe_has_its_area():
    grid = Grid.of(np.arange(-90, 91, 2.0), np.arange(0, 360, 2.5), True)[0]
    assert grid.east[0] == -180
    assert grid.areas.sum() == pytest.approx(4 * np.pi * 6371e3**2)


def test_only_one_named_gas_may_change_its_lifetime_by_the_month(tmp_path):
    def write(site, month, hours, species="HFO-1234zee"):
        axes = {"time": pd.to_datetime([month]), "lat": [1.0, 2.0], "lon": [1.0, 2.0]}
        about = {"species": species, "species_lifetime_hrs": hours}
        xr.Dataset({"fp": (list(axes), np.ones((1, 2, 2)))}, axes, about).to_netcdf(tmp_path / f"{site}_{month}.nc")

    write("MHD", "2014-01", "1351.2")
    write("MHD", "2014-07", "187.2")
    assert fd.readers.footprints(tmp_path).shape == (2, 4)
    for hours, species in (("132.4", "HFO-1234zee"), ("187.2", "Rn")):
        write("TAC", "2014-07", hours, species)
        with pytest.raises(fd.InputError, match="Give only the footprints of your gas"):
            fd.readers.footprints(tmp_path)
