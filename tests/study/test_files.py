"""What is left out is counted, and what cannot be trusted stops the run."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.units import Gas, in_force
from tests.pipeline.running import execute
from tests.towers import HOURS, NAMES, TIMES, gridded


def test_everything_left_out_is_counted(campaign, built):
    campaign.paths[0].unlink()
    campaign.feet[1] = np.nan
    campaign.footprint(1)
    campaign.observations([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10])
    campaign.observations([3], "obs-again.csv")
    with (campaign.folder / "obs.csv").open("a") as file:
        file.write(f"Hill,{TIMES[2]},,2,-0.5,40.4,10\nHill,{TIMES[2]},1,2,-0.5,40.4,90\nFar,{TIMES[2]},1,2,9,40,10\n")
    job = built(campaign.run_file(observations="hours = [20, 15]\nhours_timezone = 'Europe/Paris'"))
    assert job.built.left_out == {
        ("observations", "no value"): 1,
        ("observations", "outside the hours of the day"): 4,  # those at 14:00 UTC
        ("observations", "repeated"): 2,
        ("observations", "no footprint at its time"): 2,
        ("observations", "no footprint at its height"): 1,
        ("observations", "no footprint at its site"): 1,
        ("observations", "its footprint holds only fills"): 2,
        ("footprints", "holds only fills"): 1,
        ("footprints", "no observation"): 3,
    }
    np.testing.assert_allclose(job.problem.obs.values, campaign.values[[2, 3, 5, 6, 7, 8, 9]])


def test_sites_may_be_folders_and_empty_runs_are_zero(campaign, built):
    for k, path in enumerate(campaign.paths):
        site, time = campaign.receptors[k]
        (folder := path.parent / site.upper()).mkdir(exist_ok=True)
        path.rename(folder / f"{time:%Y%m%d%H}_own.nc")
    (folder / f"{time:%Y%m%d%H}_own.nc").unlink()
    (folder / f"hrrr_{time:%Y%m%d%H%M}_0.3_40.6_30_foot.empty").touch()
    pd.read_csv(campaign.folder / "obs.csv").drop(columns=["lat", "lon", "height"]).to_csv(campaign.folder / "obs.csv")
    path = campaign.run_file()
    path.write_text(
        path.read_text().replace("feet/**/*.nc", "feet").replace('units = "ppb"', 'units = "ppb"\nheight = 30')
    )
    problem = built(path).problem
    np.testing.assert_allclose((problem.forward @ problem.prior).values, [*campaign.signal[:-1], 0])


def test_a_series_is_interpolated_and_its_units_converted(campaign, built):
    (campaign.folder / "clean.csv").write_text(
        f"time,value (ppm)\n{TIMES[0]},1.9\n{TIMES[4] + pd.Timedelta('4h')},1.94\n"
    )
    job = built(campaign.run_file(background='series = { files = "clean.csv" }'))
    np.testing.assert_allclose(job.problem.offset.values, np.tile(1900.5 + 9 * np.arange(5), 2))
    assert job.built.left_out["observations", "no background at its time"] == 4


@pytest.mark.parametrize(("key", "count"), [("", 4), (', longest_gap = "400D"', 0)])
def test_a_series_does_not_bridge_a_missing_year(campaign, built, key, count):
    times = [*pd.date_range("2023", periods=9), *pd.date_range(TIMES[1], periods=9)]
    pd.DataFrame({"time": times, "value (ppb)": 1900}).to_csv(campaign.folder / "clean.csv")
    job = built(campaign.run_file(background=f'series = {{ files = "clean.csv"{key} }}'))
    assert job.built.left_out.get(("observations", "no background at its time"), 0) == count


def cut_short(campaign):
    campaign.paths[7].write_bytes(campaign.paths[7].read_bytes()[:3000])


def classic_cut_short(campaign):
    xr.load_dataset(campaign.paths[7]).to_netcdf(campaign.paths[7], format="NETCDF3_CLASSIC")
    campaign.paths[7].write_bytes(campaign.paths[7].read_bytes()[:560])


def twice(campaign):
    campaign.footprint(2, f"feet/gfs_{campaign.paths[2].name}")


def revised(campaign):
    campaign.values += 1
    campaign.observations([4], "obs-new.csv")


def series_by_year(campaign):
    for year in (2024, 2025):
        (campaign.folder / f"clean{year}.csv").write_text(f"time,value\n{year}-01-01,1900\n")


def unnamed_files(campaign):
    table = pd.read_csv(campaign.folder / "obs.csv").drop(columns="site")
    table[:3].to_csv(campaign.folder / "obs.csv")
    table[3:6].to_csv(campaign.folder / "obs-later.csv")


def later_units(campaign):
    (campaign.folder / "obs-later.csv").write_text("site,time,value (ppm)\nHill,2024-02-03,1.9\n")


def mask_from_one(campaign):
    xr.load_dataset(path := campaign.folder / "mask.nc").assign_coords(ncountries=[1, 2, 3]).to_netcdf(path)


def inventory(units="mol/m2/s", hours=slice(None, None, 6), columns=slice(None), **attributes):
    def change(campaign):
        data = gridded("flux", campaign.flux[hours], units, HOURS[hours]).isel(lon=columns)
        campaign.save(data.assign(flux=data["flux"].assign_attrs(attributes)), "farms.nc")

    return change


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        (cut_short, {}, r"202401311100_0.3_40.6_30_foot.nc cannot be read"),
        (classic_cut_short, {}, r"202401311100_0.3_40.6_30_foot.nc cannot be read: it is cut short"),
        (twice, {}, r"Both .*foot.nc and .*gfs_.* hold the footprint"),
        (revised, {}, r"obs-new.csv and .*obs.csv give different values for 'Hill'"),
        (unnamed_files, {}, "'obs-later' and 'obs' are at one place"),
        (later_units, {}, "obs-later.csv states 'ppm', unlike other files"),
        (mask_from_one, {}, "'ncountries' numbers the names from 1 to 3, but 'country' never holds 3"),
        (inventory("tons/km2/yr"), {}, "'tons', which has several meanings"),
        (inventory("kg N m-2 s-1"), {}, "counts the element N"),
        (inventory("kg CO2 m-2 s-1"), {}, "cannot be converted"),
        (None, {"sector": "std = 50"}, "would be 5,000%"),
        (inventory(None), {}, r"\[sectors.farms\]: The flux in .*farms.nc states no units"),
        (inventory("m2 s mol-1"), {}, "cannot be converted"),
        (inventory(species="CO2"), {}, "holds CO2, but the species is 'ch4'"),
        (inventory(hours=slice(24, None, 6)), {}, r"run from 2024-01-31 to .* which .*0200_.*foot.nc sees"),
        (inventory(hours=[0, 6, 12, 18, 24, 30, 48, 54, 60, 66, 72]), {}, "with gaps, which does not cover the period"),
        (inventory(columns=slice(3)), {}, "covers 50% of the footprints' grid"),
        (None, {"footprints": 'units = "ppm"'}, "The footprint .* is in 'ppm', which cannot be converted"),
        (None, {"background": 'value = "1900"'}, "'value' must be a number with a unit"),
        (None, {"background": 'value = { Hill = "1900 ppb" }'}, "no entry for the site 'Town'"),
        (None, {"sector": 'state = "flux"\nstd = 0.5'}, "could be a share or a flux"),
        (None, {"errors": 'std = "10%"'}, "'std' must be a number with a unit, like \"2.5 ppb\", not '10%'"),
        (None, {"errors": 'relative = "5 ppb"'}, "'relative' must be a number with a unit, like \"2.5 %\""),
        (None, {"background": 'series = { files = "obs.csv", units = "kg kg-1" }'}, "cannot be converted to 'ppb'"),
        (series_by_year, {"background": 'series = { files = "clean*", units = "ppb" }'}, "give it one name"),
        (None, {"sector": "sdt = 1"}, "Unknown key 'sectors.farms.sdt'. Did you mean 'std'"),
        (None, {"state": 'step = "1M"'}, "'state.step' must be a length of time"),
        (None, {"totals": 'regions = "See"'}, "has no region 'See'. Did you mean 'Sea'"),
        (None, {"totals": 'units = "Tg"'}, r"\[totals.nations\]: A total is in 'Tg'"),
    ],
)
def test_faults_are_named(campaign, built, change, keys, message):
    if change:
        change(campaign)
    with pytest.raises(fd.InputError, match=message):
        built(campaign.run_file(**keys))


@pytest.mark.parametrize(
    ("units", "per_mole", "attributes"),
    [
        ("gC m-2 d-1", 12.0107 * 86400, {}),
        ("kg CH4-C/m2/s", 0.0120107, {}),
        ("kg ch4 m-2 a-1", 0.0160425 * 31556926, {}),
        ("umol CH4 m-2 s-1", 1e6, {}),
        ("kg m-2 s-1", 0.0120107, {"standard_name": "flux_of_methane_expressed_as_carbon"}),
        ("kg m-2 s-1", 0.0120107, {"long_name": "Methane, Expressed as Carbon"}),
    ],
)
def test_a_mass_may_be_of_carbon(campaign, built, units, per_mole, attributes):
    campaign.flux = 1e-6 * per_mole * campaign.flux
    inventory(units, **attributes)(campaign)
    problem = built(campaign.run_file()).problem
    np.testing.assert_allclose((problem.forward @ problem.prior).values, campaign.signal, rtol=1e-5)


def test_nitrous_oxide_has_two_atoms_of_nitrogen():
    assert Gas("n2o").factor("kg N2O-N/s", "mol/s", "") == pytest.approx(1000 / 28.0134, rel=1e-5)
    assert Gas("n2o").factor("mol N/s", "mol/s", "") == 0.5


def test_carbon_dioxide_is_not_carbon():
    assert Gas("co2").factor("g/s", "mol/s", "", "expressed as carbon dioxide") == pytest.approx(1 / 44.01, rel=1e-4)
    with pytest.raises(fd.InputError, match="the gas itself"):
        Gas("ch4").factor("g/s", "mol/s", "", "CH4 expressed as carbon dioxide equivalent")


@pytest.mark.parametrize("other", ["mol m-2 s-1", "kg C m-2 s-1", "furlongs"])
def test_a_units_key_does_not_hide_files_of_different_units(other):
    def size(own):
        return Gas("co2").factor(own, "mol m-2 s-1", "")

    assert in_force("kg/m2/s", {"a": "kgCO2 m-2 s-1", "b": None}, size) == ["kg/m2/s"] * 2
    with pytest.raises(fd.InputError, match=f"b states '{other}'"):
        in_force("kg/m2/s", {"a": "kg m-2 s-1", "b": other}, size)


def test_the_molar_mass_of_an_element_is_not_taken_for_the_gas():
    with pytest.raises(fd.InputError, match="Tg C/yr"):
        Gas("co2", 12.011).factor("Tg/yr", "mol/s", "")


def test_a_cell_that_lacks_a_value_at_first_is_solved_for(campaign, built):
    campaign.flux[:36, :2] = np.nan
    inventory()(campaign)
    assert len(built(campaign.run_file(state="")).problem.prior) == 24


def test_a_mask_may_number_its_names(campaign):
    plain = xr.load_dataset(path := campaign.folder / "mask.nc")
    expected, shifted = fd.readers.regions(path), plain.assign(country=plain["country"] + 1)
    flags = {"flag_values": [1, 2, 3], "flag_meanings": " ".join(NAMES)}
    for data in (shifted.assign_coords(ncountries=[1, 2, 3]), shifted["country"].assign_attrs(flags)):
        data.to_netcdf(path)
        pd.testing.assert_series_equal(fd.readers.regions(path), expected)


@pytest.mark.parametrize(
    ("values", "meanings", "expected"),
    [([-1, 1, 2], "lake uk fr", ["none", "uk", "fr", "lake"]), ([0], "sea", ["none", 1, 2, "none"])],
)
def test_flags_name_only_the_cells_that_hold_them(tmp_path, values, meanings, expected):
    flags = {"flag_values": values, "flag_meanings": meanings}
    mask = xr.DataArray([[np.nan, 1], [2, -1]], {"lat": [1.0, 2], "lon": [1.0, 2]}, name="country", attrs=flags)
    mask.to_netcdf(tmp_path / "mask.nc")
    assert fd.readers.regions(tmp_path / "mask.nc").astype(object).fillna("none").tolist() == expected


def test_a_fit_beyond_belief_is_warned_of(campaign, built, caplog):
    execute(built(campaign.run_file(background='value = "1.9 ppb"', sector='std = "1%"')))
    assert "do not trust these results" in caplog.text
    assert "do not trust these results" in (campaign.folder / "result/report.html").read_text("utf-8")


def test_verify_reads_what_a_part_keeps_beside_its_blocks(campaign, built):
    built(campaign.run_file())
    next(campaign.folder.glob("result/problem.zarr/part-*/facts/c.0.0")).write_bytes(b"12345678")
    with pytest.raises(fd.StoreError, match="facts"):
        fd.verify(campaign.folder / "result/problem.zarr")


def test_the_run_file_settles_units_and_coverage(campaign, built):
    inventory(None, slice(24, None, 6), slice(3))(campaign)
    job = built(campaign.run_file(sector='std = 1\nunits = "umol/m2/s"\nhold = true\npartial = true'))
    campaign.flux[:24], campaign.flux[..., 3:] = campaign.flux[24], 0
    signal = 1e3 * (campaign.feet * campaign.flux).sum(axis=(1, 2, 3))
    np.testing.assert_allclose((job.problem.forward @ job.problem.prior).values, signal)


def test_a_climatology_repeats(campaign, built):
    months = pd.date_range("2012", periods=12, freq="MS")
    maps = np.arange(1.0, 13)[:, None, None] * np.ones(campaign.flux.shape[1:])
    campaign.save(gridded("flux", maps, "umol/m2/s", months), "farms.nc")
    job = built(campaign.run_file(sector="std = 1\nrepeat = true", totals='frequency = "MS"'))
    expected = 1e3 * campaign.feet.sum(axis=(2, 3)) @ HOURS.month
    np.testing.assert_allclose((job.problem.forward @ job.problem.prior).values, expected, rtol=1e-6)
    assert "span only 2012-01-01 to 2013-01-01" in (notes := " ".join(job.built.notes))
    assert "a mean over only 2024-01-31 02:00:00 to 2024-02-01" in notes
    assert list(job.aggregates["nations"].rows.index.unique("time")) == list(pd.to_datetime(["2024-01", "2024-02"]))


def test_a_period_that_ends_at_its_stamp_holds_that_instant(campaign, built):
    table = pd.read_csv(path := campaign.folder / "obs.csv", parse_dates=["time"])
    table.assign(time=table["time"].dt.floor("h")).to_csv(path)
    np.testing.assert_allclose(built(campaign.run_file(footprints='stamp = "end"')).problem.obs.values, campaign.values)
