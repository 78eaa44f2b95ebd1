"""What an inventory states about its gas, sign, units, dates and cells is obeyed, or the file is refused."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.readers.gridded.boundaries import Boundaries
from fipsdask.readers.gridded.fields import Field
from fipsdask.readers.gridded.grid import Grid
from fipsdask.study.fluxes.inventory import Inventory
from fipsdask.study.settings.fluxes import InventoryFiles
from fipsdask.study.steps import Period
from fipsdask.units import FLUX, Gas

LAT, LON = np.array([50.5, 51.5]), np.array([0.5, 1.5, 2.5])
GRID = Grid(LAT, LON)
AREAS = 6.371e6**2 * np.radians(1) * np.diff(np.sin(np.radians([50, 51, 52])))[:, None] * np.ones(3)
MONTHS = pd.date_range("2020", periods=3, freq="MS")


@pytest.fixture
def write(tmp_path):
    def save(file="flux.nc", name="flux", value=1.0, times=None, change=None, about=None, **attrs):
        coordinates = ({} if times is None else {"time": times}) | {"lat": LAT, "lon": LON}
        values = np.broadcast_to(value, [len(each) for each in coordinates.values()])
        data = xr.Dataset({name: (list(coordinates), values, {"units": FLUX} | attrs)}, coordinates, about)
        if times is not None:
            data.time.encoding["units"] = "hours since 2000-01-01"
        (change(data) if change else data).to_netcdf(tmp_path / file)
        return tmp_path / file

    return save


def inventory(*paths, species="ch4", **keys):
    return Inventory.open(InventoryFiles.model_construct(files=list(paths), **keys), GRID, Gas(species))


def period(start, end):
    return Period(np.datetime64(start, "s"), np.datetime64(end, "s"))


@pytest.mark.parametrize(
    "keys",
    [
        {"name": "emi_n2o"},
        {"standard_name": "tendency_of_atmosphere_mass_content_of_nitrous_oxide_due_to_emission"},
        {"long_name": "Emissions of N2O - "},
        {"substance": "N2O"},
        {"description": "N2O emissions"},
        {"about": {"Gas": "N2O"}},
        {"about": {"species": "['n2o', 'N2O']"}},
        {"file": "v6.0_N2O_2015_TOTALS.0.1x0.1.nc"},
    ],
)
def test_another_gas_is_refused_wherever_it_is_named(write, keys):
    path = write(**keys)
    for read in (lambda: inventory(path), lambda: fd.readers.flux(path, species="ch4")):
        with pytest.raises(fd.InputError, match=rf"(?i){path.name} holds .*n2o"):
            read()
    np.testing.assert_allclose(inventory(path, species="nitrous oxide").at(0), 1)


@pytest.mark.parametrize(
    ("keys", "sign"),
    [
        ({"positive": "down"}, -1),
        ({"positive": "Up"}, 1),
        ({"Positive": "down"}, -1),
        ({"about": {"positive": "down"}}, -1),
        ({"standard_name": "surface_downward_mole_flux_of_carbon_dioxide"}, -1),
        ({"standard_name": "surface_upward_mole_flux_of_carbon_dioxide"}, 1),
        ({"standard_name": "gross_primary_productivity_of_biomass"}, -1),
        ({"name": "nep", "about": {"summary": "Positive values are fluxes into the biosphere"}}, -1),
        ({"name": "nep", "comment": "negative values indicate uptake"}, 1),
        ({"comment": "negative = flux to the atmosphere"}, -1),
        ({"comment": "emission is positive, uptake is negative"}, 1),
        ({"comment": "emission positive uptake negative"}, 1),
        ({"long_name": "air-sea flux (positive into ocean)"}, -1),
        ({"comment": "Positive values correspond to a flux from the atmosphere to the ocean"}, -1),
        ({"Note": "negative when the flux is out of the ocean"}, -1),
        ({"sign": "+ve towards the surface"}, -1),
        ({"about": {"convention": "positive: air-to-sea"}}, -1),
        ({"comment": "positive from the land to the atmosphere"}, 1),
        ({"about": {"title": "A scenario with negative emissions"}}, 1),
        ({"comment": "Cells where emissions are negative were set to zero."}, 1),
        ({"comment": "negative fluxes from the soil are included"}, 1),
    ],
)
def test_emission_is_positive_whichever_way_a_file_counts(write, keys, sign):
    path = write(**keys)
    np.testing.assert_allclose(inventory(path, species="co2").at(0), sign)
    np.testing.assert_array_equal(fd.readers.flux(path), sign)


@pytest.mark.parametrize(
    "keys",
    [
        {"positive": "up", "standard_name": "surface_downward_mole_flux_of_carbon_dioxide"},
        {"long_name": "net ecosystem production"},
        {"about": {"comment": "positive is uptake"}, "change": lambda data: data.assign(fossil=data.flux)},
    ],
)
def test_an_unsure_sign_needs_the_key(write, keys):
    with pytest.raises(fd.InputError, match=r"flux\.nc.*Say which way"):
        inventory(path := write(**keys), species="co2")
    np.testing.assert_array_equal(fd.readers.flux(path, positive="down"), -1)
    np.testing.assert_allclose(inventory(path, species="co2", positive="down").at(0), -1)


def test_each_file_keeps_its_sign(write):
    paths = [write("a_2015.nc"), write("a_2016.nc", positive="down")]
    assert fd.readers.flux(paths)[:, 0, 0].values.tolist() == [1, -1]
    with pytest.raises(fd.InputError, match=r"a_2016\.nc counts uptake as positive, but"):
        fd.readers.flux(paths, positive="up")


def test_tonnes_in_a_cell_are_spread_over_its_area_and_its_step(write):
    moles = 1e6 / 16.043 / AREAS.ravel()
    annual = write("CH4_emi.nc", "emissions", units="Tonnes", year="2020")
    np.testing.assert_allclose(inventory(annual).at(0), moles / (366 * 86400), rtol=1e-4)
    for units in ("Tonnes", "t/cell/month"):
        monthly = inventory(write(times=MONTHS, units=units))
        np.testing.assert_allclose(monthly.at(1), moles / (29 * 86400), rtol=1e-4)
    with pytest.raises(fd.InputError, match="does not say over what time"):
        inventory(write(units="Tonnes"))


def test_each_file_keeps_its_units(write):
    paths = [write("a_2015.nc", value=1e-8), write("a_2016.nc", value=6.02214076e11, units="moleccm-2s-1")]
    np.testing.assert_allclose(fd.readers.flux(paths, units="nmol/m2/s"), 10, rtol=1e-6)
    with pytest.raises(fd.InputError, match="different units"):
        fd.readers.flux(paths)
    with pytest.raises(fd.InputError, match=r"a_2016\.nc states 'moleccm-2s-1'"):
        inventory(*paths, units=FLUX)


@pytest.mark.parametrize(
    ("names", "starts"),
    [
        (["v6.0_CH4_2016_TOTALS.5.3x5.1.nc", "v6.0_CH4_2015_TOTALS.5.3x5.1.nc"], ["2016", "2015"]),
        (["wetlands_2015_1.5deg.nc", "wetlands_2016_1.5deg.nc"], ["2015", "2016"]),
        (["wetlands_2015.1x1.nc", "wetlands_2016.1x1.nc"], ["2015", "2016"]),
        (["v8.0_FT2022_GHG_CH4_1970_flx.nc", "v8.0_FT2022_GHG_CH4_1971_flx.nc"], ["1970", "1971"]),
        (["v6.0_CH4_2018_10_ENE.0.1x0.1.nc", "v6.0_CH4_2018_9_ENE.0.1x0.1.nc"], ["2018-10", "2018-09"]),
    ],
)
def test_files_without_times_are_dated_by_their_names(write, names, starts):
    found = fd.readers.flux([write(name, value=k) for k, name in enumerate(names)])
    assert found.sel(time=pd.DatetimeIndex(starts))[:, 0, 0].values.tolist() == [0, 1]
    inventory(*(write(name) for name in names)).require(period(min(starts), max(starts)), "the period")


def test_a_year_that_no_file_covers_is_a_gap(write):
    with pytest.raises(fd.InputError, match="with gaps"):
        inventory(write("a_2015.nc"), write("a_2017.nc")).require(period("2016-03", "2016-04"), "the period")
    with pytest.raises(fd.InputError, match=r"b\.nc has no times, and its name holds no date"):
        inventory(write("a_2015.nc"), write("b.nc"))


def test_a_lone_map_holds_at_all_times_unless_it_says_when(write):
    def bounded(data):
        return data.assign(time_bnds=(("time", "nv"), [MONTHS[:2]]))

    later = period("2023-07", "2023-08")
    for keys in (
        {"file": "a_2015.nc"},
        {"times": MONTHS[:1]},
        {"times": MONTHS[:1], "about": {"time_period": "1 year"}},
    ):
        inventory(write(**keys)).require(later, "the period")
    for keys in ({"change": bounded}, {"about": {"time_period": "1 month"}}):
        path = write(times=MONTHS[:1], **keys)
        inventory(path).require(period("2020-01", "2020-02"), "the period")
        inventory(path).extended(InventoryFiles.model_construct(hold=True), later).require(later, "the period")
        with pytest.raises(fd.InputError, match="does not cover the period"):
            inventory(path).require(later, "the period")


def test_times_lie_where_their_description_says(write):
    def described(data):
        return data.assign_coords(time=data.time.assign_attrs(comment="End of day"))

    path = write(value=np.arange(3.0)[:, None, None], times=pd.date_range("2020-01-02", periods=3), change=described)
    assert fd.readers.flux(path).indexes["time"].day.tolist() == [1, 2, 3]
    whole = period("2020-01-02", "2020-01-04")
    np.testing.assert_allclose(inventory(path).mean(whole), 1.5)
    np.testing.assert_allclose(inventory(path, stamp="start").mean(whole), 0.5)


def test_cells_lie_where_their_bounds_and_corners_say(write):
    def corners(data):
        return data.assign_coords(lat=("lat", LAT - 0.5, {"long_name": "latitude of the lower left corner"}))

    def uneven(data):
        return data.assign(lat_bnds=(("lat", "nv"), [[50, 50.75], [50.75, 52]]))

    np.testing.assert_array_equal(fd.readers.flux(write(change=corners)).lat, LAT)
    path = write(value=np.array([[0.0], [1.0]]), change=uneven)
    south, edge, north = np.sin(np.radians([50, 50.75, 51]))
    np.testing.assert_allclose(inventory(path).at(0)[[0, -1]], [(north - edge) / (north - south), 1])
    assert Field.open([path]).grid.edges[0].tolist() == [50, 50.75, 52]


def test_fills_packing_and_shares_of_land(write):
    assert np.isnan(fd.readers.flux(write(value=np.array([-9999.0, 1e20, 2])))[0]).values.tolist() == [1, 1, 0]
    packed = write(value=np.array([2, 4, 900], "i2"), scale_factor=0.5, valid_max=np.int16(100))
    np.testing.assert_array_equal(fd.readers.flux(packed)[0], [1, 2, np.nan])
    land = {"cell_methods": "area: mean where land time: mean"}
    with pytest.raises(fd.InputError, match="per area of land"):
        fd.readers.flux(write(**land))
    path = write(change=lambda data: data.assign(sftlf=(("lat", "lon"), np.full((2, 3), 25.0), {"units": "%"})), **land)
    np.testing.assert_allclose(inventory(path).at(0), 0.25)


def test_boundary_values_hold_when_they_say(write):
    def edges(data):
        return xr.Dataset({f"vmr_{side}": data["flux"] for side in "nesw"}, attrs=data.attrs)

    days = pd.to_datetime(["2020-01-20", "2020-02-20", "2020-03-20"]).to_numpy()
    stated = {"about": {"time_period": "1 month"}, "change": edges}
    paths = [write(f"{month}.nc", times=pd.to_datetime([month]), **stated) for month in ("2020-01", "2020-03")]
    assert Boundaries.open(paths).timeline.at(days).tolist() == [0, -1, 1]
    assert Boundaries.open(paths[:1]).timeline.at(days).tolist() == [0, -1, -1]


@pytest.mark.parametrize(("info", "first"), [("InTEM outer region definition", 0), ("", 1)])
def test_zero_is_a_region_only_in_intems_maps(write, info, first):
    path = write(name="region", value=np.arange(len(LON)), about={"info": info})
    assert sorted(fd.readers.regions(path).dropna().unique()) == list(range(first, len(LON)))
