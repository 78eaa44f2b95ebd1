"""Which fluxes a footprint meets, and which footprints a run refuses."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fipsdask as fd

GRID = {"lat": [52.0, 52.5], "lon": [1.0, 1.5]}
HOUR, NOON = pd.Timedelta("1h"), pd.Timestamp("2020-07-10 12:00")
HOURS = pd.date_range("2020-07-01", "2020-08-01", freq="h", inclusive="left")
FLUX = pd.Series(np.random.default_rng(0).uniform(1, 20, len(HOURS)), HOURS)  # in nmol/m2/s
UNITS = "(mol/mol)/(mol/m2/s)"


def field(values, units=UNITS, **axes):
    values = np.asarray(values, float)[..., None, None] * np.ones((2, 2))
    return xr.DataArray(values, axes | GRID, attrs={"units": units} if units else {})


def mean(start, hours):
    return FLUX[start : start + (hours - 1) * HOUR].mean()


@pytest.fixture
def modelled(tmp_path, built):
    """Return the prior's mole fractions in ppb, of the footprints in the folder AAA."""
    (tmp_path / "AAA").mkdir()
    field(FLUX, "nmol/m2/s", time=HOURS).rename("flux").to_netcdf(tmp_path / "flux.nc")

    def run(keys="", species="ch4", state="", times=(NOON,)):
        pd.DataFrame({"site": "AAA", "time": times, "value (ppb)": 10.0}).to_csv(tmp_path / "obs.csv", index=False)
        (tmp_path / "run.toml").write_text(
            f'output = "out"\nspecies = "{species}"\nmole_fraction = "ppb"\n[[footprints]]\nfiles = "AAA"\n{keys}\n'
            f'[[observations]]\nfiles = "obs.csv"\n[state]\n{state}\n[sectors.all]\nfiles = "flux.nc"\nstd = "50%"\n'
            '[background]\nvalue = "0 ppb"\n[errors]\nstd = "1 ppb"'
        )
        problem = built(tmp_path / "run.toml").problem
        return problem.forward.dense() @ problem.prior.values + problem.offset.values

    return run


def name_file(tmp_path, name="AAA-10magl", time=NOON, units=UNITS, label="left", more=None, **about):
    file = xr.Dataset({"srr": field([0.25], units, time=[time])} | (more or {}), attrs=about)
    file["time"].attrs.update(period="1 hours", label=label)
    file.to_netcdf(tmp_path / f"AAA/{name}.nc")


def test_an_integrated_footprint_meets_the_mean_of_its_day(tmp_path, modelled):
    name_file(tmp_path)
    assert modelled() == pytest.approx([mean(NOON.floor("D"), 24)])
    changed = FLUX.mask(NOON - 9 * HOUR == HOURS, 100.0)
    field(changed, "nmol/m2/s", time=HOURS).rename("flux").to_netcdf(tmp_path / "flux.nc")
    assert modelled() == pytest.approx([changed["2020-07-10"].mean()])


@pytest.mark.parametrize(("prefix", "back"), [("srr", "resolution"), ("fp", "H_back")])
def test_time_resolved_footprints_are_used_unasked(tmp_path, modelled, prefix, back):
    slices = field([[0.1, 0.05]], time=[NOON], **{back: [0.0, 1.0]})
    name_file(tmp_path, more={f"{prefix}_time_resolved": slices, f"{prefix}_residual": field([0.1], time=[NOON])})
    assert modelled() == pytest.approx([0.4 * FLUX[NOON] + 0.2 * FLUX[NOON - HOUR] + 0.4 * FLUX.mean()])
    assert modelled("time_resolved = false") == pytest.approx([mean(NOON.floor("D"), 24)])


@pytest.mark.parametrize(
    ("back", "length", "has_bounds"),
    [
        *(([18, 12, 6], 6, False), ([48, 24], 24, False), ([96, 72, 48], 24, False), ([30], 30, True)),
        *((hours, 1, False) for hours in ([7, 3, 1], [5, 1], [10, 8, 6], [12, 5], [26, 13])),
    ],
)
def test_a_layer_meets_the_mean_over_its_span(tmp_path, modelled, back, length, has_bounds):
    starts = pd.DatetimeIndex([NOON - hours * HOUR for hours in back])
    file = field([0.25] * len(back), time=starts).to_dataset(name="foot")
    if has_bounds:
        file["time_bnds"] = ("time", "ends"), np.c_[starts, starts + length * HOUR]
    file.to_netcdf(tmp_path / "AAA/202007101200_foot.nc")
    expected = [sum(mean(start, length) for start in starts)]
    assert modelled() == pytest.approx(expected)
    assert modelled(state='step = "4h"') == pytest.approx(expected)
    H = fd.readers.footprints(tmp_path / "AAA")
    assert H.dense() @ FLUX[H.cols["flux"].get_level_values("time")] == pytest.approx(expected)


def test_a_period_ends_at_a_time_that_is_labelled_so(tmp_path, modelled):
    name_file(tmp_path, label="right")
    assert len(modelled(times=[NOON - HOUR / 2])) == 1


def test_a_footprint_of_another_decaying_gas_is_refused(tmp_path, modelled):
    name_file(tmp_path, species="HFO-1234zee", species_lifetime_hrs="1351.2")
    with pytest.raises(fd.InputError, match=r"AAA-10magl.nc is a footprint for HFO-1234zee that decays"):
        modelled()
    assert len(modelled(species="hfo1234zee")) == 1
    name_file(tmp_path, species="CO2")
    assert len(modelled()) == 1


def test_a_short_lived_gas_needs_footprints_that_decay(tmp_path, modelled):
    name_file(tmp_path)
    with pytest.raises(fd.InputError, match=r"AAA-10magl.nc states no decay"):
        modelled(species="HFO-1234yf")
    assert modelled("allow_inert = true", "HFO-1234yf") == pytest.approx([mean(NOON.floor("D"), 24)])
    with pytest.raises(fd.InputError, match="states no decay"):  # although its rows are stored by now
        modelled(species="HFO-1234yf")


def test_a_units_key_does_not_relabel_observations_that_are_right(tmp_path, caplog):
    settings = fd.examples.study_settings()
    rows = settings["observations"]["files"]

    def observed(factor, stated):
        table = rows.assign(value=factor * rows["value"], units=stated)
        return fd.Study(settings | {"observations": {"files": table, "units": "ppb"}}).problem().obs.values

    np.testing.assert_allclose(observed(1, "ppm"), fd.Study(settings).problem().obs.values)
    assert "states 'ppm', but its numbers are taken to be in 'ppb'" in caplog.text
    with pytest.raises(fd.InputError, match="usual for ch4 in the 'ppm' that it states"):
        observed(1e-3, "ppm")


def test_a_units_key_must_correct_all_files_alike(tmp_path, modelled):
    times, key = [NOON, NOON + HOUR], f'units = "{UNITS}"'
    name_file(tmp_path, "AAA-1", units=None)
    name_file(tmp_path, "AAA-2", times[1])
    assert modelled(key, times=times) == pytest.approx([mean(NOON.floor("D"), 24)] * 2)
    name_file(tmp_path, "AAA-2", times[1], "ppb/(umol/m2/s)")
    for _ in range(2):  # the second time, both files are already stored
        with pytest.raises(fd.InputError, match=r"AAA-2.nc states 'ppb/\(umol/m2/s\)'"):
            modelled(key, times=times)


def test_a_site_key_does_not_join_two_towers(tmp_path, modelled):
    for k, name in enumerate(["TAC", "MHD"]):
        times = pd.date_range(NOON + 2 * k * HOUR, periods=2, freq="h")
        place = {"release_lat": ("time", [52.0 + k] * 2), "release_lon": ("time", [1.0] * 2)}
        xr.Dataset({"fp": field([1, 1], time=times), **place}).to_netcdf(tmp_path / f"AAA/{name}.nc")
    with pytest.raises(fd.InputError, match="are for different places"):
        modelled('site = "AAA"')
