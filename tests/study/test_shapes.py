"""Campaigns of other shapes than two STILT towers, each against sums written out here."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.readers.footprint_files import name
from tests.towers import LAT, LON, gridded

RUN = """
output = "result"
species = "ch4"
[[footprints]]
files = "feet"
{footprints}
[[observations]]
files = "*.csv"
units = "ppb"
[state]
{state}
[sectors.all]
files = "flux*.nc"
std = "50%"
{sector}
[errors]
std = "3 ppb"
"""
NOON, HOUR = pd.Timestamp("2023-01-15 12:00"), pd.Timedelta("1h")
STILT = "ppm (umol-1 m2 s)"


@pytest.fixture
def run(tmp_path, built):
    (tmp_path / "feet").mkdir()

    def run(more='[background]\nvalue = "0 ppb"', footprints="", state="", sector=""):
        (tmp_path / "run.toml").write_text(RUN.format(footprints=footprints, state=state, sector=sector) + more)
        return built(tmp_path / "run.toml")

    return run


def modelled(job):
    """Return what the prior gives, in the order of the observed values."""
    problem = job.problem
    return ((problem.forward @ problem.prior).values + problem.offset.values)[np.argsort(problem.obs.values)]


def stilt(folder, time, place, foot, lat=LAT, lon=LON):
    data = gridded("foot", np.broadcast_to(foot, (1, len(lat), len(lon))), STILT, [time], lat, lon)
    data.to_netcdf(folder / "feet/{:%Y%m%d%H%M}_{}_{}_10_foot.nc".format(time, *place))


def observe(folder, times, stem="obs", **columns):
    pd.DataFrame({"time": times, "value": np.arange(len(times)), **columns}).to_csv(folder / f"{stem}.csv", index=False)


def uniform(folder, lat=LAT, lon=LON):
    gridded("flux", np.ones((len(lat), len(lon))), "nmol/m2/s", lat=lat, lon=lon).to_netcdf(folder / "flux.nc")


def test_name_inlets_and_months_with_changing_boundaries(tmp_path, run, monkeypatch):
    monkeypatch.setattr(name, "SLAB_ENTRIES", 150)
    rng, heights = np.random.default_rng(1), [500.0, 1500.0]
    months = pd.to_datetime(["2023-01-01", "2023-02-01"])
    flux, vmr = rng.random((2, 4, 6)), {side: 1900 + 50 * rng.random((2, 2, 6 - 2 * (side in "ew"))) for side in "nesw"}
    across = {side: ("time", "height", "lat" if side in "ew" else "lon") for side in "nesw"}
    for k, month in enumerate(months):
        gridded("flux", flux[k : k + 1], "nmol/m2/s", [month]).to_netcdf(tmp_path / f"flux{1 - k}.nc")
        edges = {f"vmr_{side}": (across[side], 1e-3 * vmr[side][k : k + 1], {"units": "ppm"}) for side in vmr}
        edges = xr.Dataset(edges, {"time": [month], "height": heights, "lat": LAT, "lon": LON % 360})
        edges.sortby("lon").sortby("lat", ascending=False).to_netcdf(tmp_path / f"edges{k}.nc")
    rows, expected = [], []
    for site, inlet, stated in [("TAC", 50, 54), ("TAC", 100, 100), ("MHD", 10, 10)]:
        for k, first in enumerate([months[1] - 3 * HOUR, months[1]]):
            times, fp = pd.date_range(first, periods=3, freq="h"), rng.random((4, 6, 3, 2))
            exits = {side: rng.random(vmr[side][:1].shape) * rng.random((3, 1, 1)) / 20 for side in vmr}
            total = sum(each.sum(axis=(1, 2), keepdims=True) for each in exits.values())
            exits = {side: each / total for side, each in exits.items()}
            units = {"units": "(mol/mol)/(mol/m2/s)"}
            variables = {f"particle_locations_{side}": (across[side], exits[side]) for side in vmr} | {
                "fp": (("lat", "lon", "time"), fp.sum(axis=3), units),
                "fp_HiTRes": (("lat", "lon", "time", "H_back"), fp),
            }
            coordinates = {"time": times, "height": heights, "lat": LAT, "lon": LON, "H_back": [1, 24]}
            xr.Dataset(variables, coordinates).to_netcdf(tmp_path / f"feet/{site}-{inlet}magl_{first:%Y%m}.nc")
            for t, time in enumerate(times):
                seen = [(time - back * HOUR).month - 1 for back in (1, 24)]
                baseline = sum((exits[side][t] * vmr[side][k]).sum() for side in vmr)
                expected.append(baseline + sum((fp[:, :, t, b] * flux[m]).sum() for b, m in enumerate(seen)))
                rows.append((time, site, stated))
    times, sites, inlets = zip(*rows, strict=True)
    observe(tmp_path, times[:3], "first", site="tac", height=inlets[:3])  # in another spelling
    observe(tmp_path, times[3:], "2nd", site=sites[3:], height=inlets[3:], value=range(3, len(times)))
    more = '[background.boundary]\nfiles = "edges*.nc"\nstd = "1%"\nstep = "1 month"'
    job = run(more, "time_resolved = true", 'step = "1 month"')
    np.testing.assert_allclose(modelled(job), expected)
    assert list(job.problem.obs.space.index.unique("site")) == ["MHD", "TAC-100m", "TAC-50m"]
    assert not job.built.left_out


@pytest.mark.parametrize(("stem", "keys"), [("feet", ""), ("oco", 'site = "OCO"')])
def test_each_sounding_meets_its_own_footprint(tmp_path, run, stem, keys):
    """Whether the satellite is named as the folder or in the run file. It returns to nearly one place."""
    times = [NOON, NOON, NOON + HOUR / 60, NOON + 48 * HOUR]
    lats, stated = [40.2, 40.3, 40.4, 40.203], [40.202, 40.3, 40.4, 40.203]
    for k, (time, lat) in enumerate(zip(times, lats, strict=True)):
        stilt(tmp_path, time, (0.1, lat), k + 1.0)
    observe(tmp_path, [time + pd.Timedelta("70s") for time in times], stem, lat=stated, lon=0.1)
    uniform(tmp_path)
    np.testing.assert_allclose(modelled(run(footprints=keys)), 24 * np.arange(1, 5))


@pytest.mark.parametrize(("stamp", "minutes"), [("middle", -4), ("end", -4)])
def test_overlapping_periods_leave_each_receptor_its_observations(tmp_path, run, stamp, minutes):
    times = pd.date_range(end="2023-02-01", periods=3, freq="10min")
    for k, time in enumerate(times):
        stilt(tmp_path, time, (0, 40), k + 1.0)
    observe(tmp_path, times + pd.Timedelta(minutes=minutes), lat=40, lon=0)
    uniform(tmp_path)
    job = run(footprints=f'stamp = "{stamp}"')
    np.testing.assert_allclose(modelled(job), [24, 48, 72])
    assert (job.built.emissions.recipe.period.end == times[-1]) == (stamp == "end")


@pytest.mark.parametrize("west", [-0.05, 179.95])
def test_float32_crops_across_a_meridian_meet_a_global_inventory(tmp_path, run, west):
    lat, lon = 40 + (np.arange(12) + 0.5) / 120, west + (np.arange(12) + 0.5) / 120
    foot, expected = np.random.default_rng(2).random((12, 12)), []
    for k, crop in enumerate([np.s_[:8, :5], np.s_[3:, 4:], np.s_[2:6, 2:9]]):
        east = ((lon[crop[1]] + 180) % 360 - 180 if k else lon[crop[1]] % 360).astype("f4")
        stilt(tmp_path, NOON, (0, 40 + k), foot[crop], lat[crop[0]].astype("f4"), east)
        expected.append((foot * (1 + np.floor(lon % 360)))[crop].sum())
    observe(tmp_path, [NOON] * 3, lat=[40, 41, 42], lon=0)
    world = np.broadcast_to(1.0 + np.arange(360), (180, 360))
    gridded("flux", world, "nmol/m2/s", lat=np.arange(89.5, -90, -1), lon=np.arange(0.5, 360)).to_netcdf(
        tmp_path / "flux.nc"
    )
    with pytest.raises(fd.InputError, match="an extent = "):
        run()
    np.testing.assert_allclose(modelled(run(state=f"extent = [40, 40.1, {west}, {west + 0.1}]")), expected)


@pytest.mark.parametrize(("units", "size", "area"), [("km", 2, 4e6), ("degrees", 0.01, 1.236431e6)])
def test_y_and_x_are_in_the_units_that_they_state(tmp_path, run, units, size, area):
    axes = {axis: (axis, size * np.arange(3), {"units": units}) for axis in "yx"}
    foot = np.where(np.eye(3), -1.0, 1.0)  # with fills that the file does not declare
    xr.Dataset({"foot": (("y", "x"), foot, {"units": STILT})}, axes).to_netcdf(tmp_path / "feet/2023011512.nc")
    xr.Dataset({"flux": (("x", "y"), np.ones((3, 3)), {"units": "nmol/m2/s"})}, axes).to_netcdf(tmp_path / "flux.nc")
    observe(tmp_path, [NOON], "feet")
    job = run('[background]\nvalue = "0 ppb"\n[totals.all]\nunits = "nmol/s"', sector='length = "3km"')
    np.testing.assert_allclose(modelled(job), 6)
    np.testing.assert_allclose((job.aggregates["all"] @ job.problem.prior).values, 9 * area, rtol=1e-6)


@pytest.mark.parametrize(
    ("days", "calendar", "stamp"),
    [
        ([0, 30, 60], "360_day", None),
        ([15.5, 45, 74.5], "noleap", "bounds"),
        ([14, 45, 74], "standard", "middle"),
        ([30, 59, 90], "standard", "end"),
    ],
)
def test_months_of_an_inventory_however_they_are_stamped(tmp_path, run, days, calendar, stamp):
    data = gridded("flux", np.arange(1.0, 4)[:, None, None] * np.ones((4, 6)), "nmol/m2/s", days)
    data["time"].attrs = {"units": "days since 2024-01-01", "calendar": calendar}
    if stamp == "bounds":
        data["time_bnds"] = ("time", "two"), [[0, 31], [31, 59], [59, 90]]
    data.to_netcdf(tmp_path / "flux.nc")
    times = pd.to_datetime(["2024-01-31 23:00", "2024-02-01 00:00", "2024-02-29 12:00", "2024-03-01 00:00"])
    gridded("srr", np.ones((4, 4, 6)), "m2 s mol-1", times).to_netcdf(tmp_path / "feet/obs_2024.nc")
    observe(tmp_path, times)
    if is_unclear := stamp in ("middle", "end"):
        with pytest.raises(fd.InputError, match="do not look like the starts of steps"):
            run()
    job = run(sector=f'stamp = "{stamp}"' if is_unclear else "")
    np.testing.assert_allclose(modelled(job), [24, 48, 48, 72])


def test_a_window_of_months_follows_the_calendar(tmp_path, run):
    times = pd.date_range("2022-12-01", "2023-03-31")
    gridded("fp", np.ones((len(times), 4, 6)), "m2 s mol-1", times).to_netcdf(tmp_path / "feet/obs_all.nc")
    observe(tmp_path, times)
    uniform(tmp_path)
    job = run(state='step = "1 month"\nwindow = "3 months"')
    assert str(job.built.emissions.recipe.period) == "2023-01-01 to 2023-04-01"
    assert job.built.left_out == {(what, "outside the period"): 31 for what in ("observations", "footprints")}
