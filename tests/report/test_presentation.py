import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.path import Path

import fipsdask as fd
from fipsdask.report import maps
from fipsdask.report.map_view import view
from fipsdask.report.outlines import outlines
from fipsdask.report.page import PAPER, PageTable
from fipsdask.report.rounding import number, plus_minus


def fluxes(lat, lon, country=None):
    """The flux is 2 nmol/m²/s everywhere, and doubles."""
    ones = xr.DataArray(np.ones((len(lat), len(lon))), {"latitude": lat, "longitude": lon})
    flux = (2e-9 * ones).assign_attrs(units="mol m-2 s-1")
    data = xr.Dataset(
        {"flux_total_prior": flux, "flux_total_posterior": flux.copy(data=2 * flux)}, attrs={"species": "ch4"}
    )
    if country is not None:
        data["country_fraction"] = (ones * country(ones.latitude, ones.longitude)).expand_dims("country")
    return data


@pytest.mark.parametrize(
    ("mean", "std", "text"),
    [
        (138.364, 23.614, "138 ± 24"),
        (123456.7, 1234, "123,500 ± 1,200"),
        (0.23149, 0.00996, "0.231 ± 0.010"),
        (-0.0001, 0.3, "0.00 ± 0.30"),
        (1.91234e-6, 1.23e-9, "1.9123e-06 ± 1.2e-09"),
        (1e-11, 5e-10, "1e-11 ± 5.0e-10"),
        (2.5e-8, 0, "2.50e-08 ± 0"),
    ],
)
def test_digits_follow_the_std(mean, std, text):
    assert plus_minus(mean, std) == text


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.floats(-1e6, 1e6), st.floats(-20, 20))
def test_rounding_loses_a_twentieth_of_a_std_at_most(ratio, power):
    std = 10.0**power
    assert abs(float(number(ratio * std, std).replace(",", "")) - ratio * std) <= 0.0503 * std


def test_a_wide_table_is_split_between_columns_with_its_labels():
    table = PageTable(["site", *"abcdefghij"], [["TAC", *(f"{k}23,456.78 ± 12.34" for k in range(10))]])
    parts = list(table.parts())
    assert len(parts) > 1 and all(sum(part.widths) <= PAPER and part.rows[0][0] == "TAC" for part in parts)
    assert [cell for part in parts for cell in part.rows[0][1:]] == table.rows[0][1:]


@pytest.mark.parametrize(
    ("lat", "lon", "is_land"),
    [(52.5, -1.5, True), (54, 3, False), (-43.5, 171.5, True), (67, 183, True), (21, 200, False)],
)
def test_coasts_enclose_land(lat, lon, is_land):
    rings = outlines("coasts", lat - 3, lat + 3, lon - 3, lon + 3, lakes=False)
    assert any(Path(ring).contains_point((lon, lat)) for ring in rings) == is_land


@pytest.mark.parametrize(
    ("lon", "ends"),
    [
        ([-179.5, -178.5, 177.5, 178.5, 179.5], [177, 182]),
        ([0.5, 1.5, 358.5, 359.5], [-2, 2]),
        ([250.5, 251.5], [-110, -108]),
    ],
)
def test_a_grid_is_in_one_piece(lon, ends):
    fields, box = view(maps.of_fluxes(fluxes([-41.0, -40], lon)))
    assert np.diff(fields.x) == pytest.approx(1) and box[2:] % 360 == pytest.approx(np.mod(ends, 360))


def test_a_global_map_zooms_to_a_country_across_the_date_line():
    world = fluxes(np.arange(-89.5, 90), np.arange(-179.5, 180), lambda y, x: (abs(x) > 176) & (abs(y + 17) < 3))
    south, north, west, east = view(maps.of_fluxes(world))[1]
    assert -30 < south < -20 and -14 < north < -5 and 165 < west % 360 < 176 and 8 < east - west < 25


def test_cells_do_not_stretch_across_a_gap():
    fields, _ = view(maps.of_fluxes(fluxes([0.0, 1], [0.0, 1, 2, 20, 21])))
    assert fields.x.tolist() == [0, 1, 2, 3, 19, 20, 21] and np.isnan(fields.prior[0]).tolist() == [0, 0, 0, 1, 1, 0, 0]


def test_maps_take_an_extent_units_a_scale_and_sites():
    data, sites = (
        fluxes(np.arange(45.5, 60), np.arange(-10.5, 10)),
        pd.DataFrame({"site": ["TAC"], "lat": 52.5, "lon": 1.1}),
    )
    options = {"extent": [50, 56, -6, 3], "colors": "viridis", "limits": [1, 2e3], "log": True, "sites": sites}
    figure = fd.figures.maps(data, units="kg/km2/yr", width=3.3, **options)
    axes = figure.axes[0]
    (image,) = axes.images
    assert image.get_array().data == pytest.approx(2e-9 * 0.016043 * 1e6 * 365.25 * 86400, rel=1e-3)
    assert [*axes.get_ylim(), *axes.get_xlim()] == options["extent"] and figure.get_figwidth() == 3.3
    assert (image.get_cmap().name, image.norm(np.sqrt(2e3))) == ("viridis", pytest.approx(0.5))
    assert [text.get_text() for text in axes.texts] == ["TAC"] and len(axes.lines[0].get_xdata()) > 1000
    for wrong, words in [({"extent": [0, 9, 0, 9]}, "misses the grid"), ({"units": "ppb"}, "cannot be converted")]:
        with pytest.raises(fd.InputError, match=words):
            fd.figures.maps(data, **wrong)


def test_the_baseline_has_the_offset_and_the_background_and_no_title_covers_a_multiplier():
    rows = fd.Space({"y": pd.date_range("2024", periods=6, name="time")})
    state = fd.Space({"flux": pd.RangeIndex(1, name="cell"), "offset": pd.RangeIndex(1, name="site")})
    H, unit = 1e-9 * np.column_stack([np.arange(6), np.ones(6)]), fd.Independent()
    observed, forward = fd.Vector(1.9e-6 + H @ [2, 3], rows), fd.Operator(H, rows, state)
    posterior = fd.solve(fd.Problem(fd.Vector(1, state), unit, observed, unit.with_std(1e-9), forward, 1.9e-6))
    figure = fd.figures.series(posterior)
    (axes,) = figure.axes
    baseline = next(line for line in axes.lines if line.get_label() == "baseline")
    assert 1e9 * baseline.get_ydata() == pytest.approx(np.full(6, 1900 + posterior.mean.values[1]))
    figure.draw_without_rendering()
    multiplier = axes.yaxis.get_offset_text()
    assert multiplier.get_text() and not multiplier.get_window_extent().overlaps(axes.title.get_window_extent())
