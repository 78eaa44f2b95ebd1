"""The demo's world and files. Its run is in test_cli.py."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from fipsdask.demo import folder, land
from fipsdask.demo.world import PLANNED, TOWERS, simulate
from fipsdask.errors import StoreExistsError


@pytest.fixture(scope="module")
def world():
    return simulate()


def test_the_countries_have_their_real_areas_and_towns(world):
    (lats, lons), names = land.centres(land.FINER), ["sea", *land.COUNTRIES]
    cell = 111.2**2 * np.cos(np.radians(lats)) * (lats[1] - lats[0]) * (lons[1] - lons[0])
    # With inland waters, in km².
    for name, area in {"United Kingdom": 244_000, "Ireland": 70_300, "Netherlands": 37_400, "Belgium": 30_700}.items():
        assert cell @ (world.countries == names.index(name)).sum(axis=1) == pytest.approx(area, rel=0.12)
    mask = xr.DataArray(world.countries, {"lat": lats, "lon": lons})
    towns = {
        (57.5, -4.4): "United Kingdom",
        (54.35, -6.65): "United Kingdom",
        (54.95, -7.75): "Ireland",
        (53.2, 6.55): "Netherlands",
        (50.6, 5.55): "Belgium",
        (50.3, 2.8): "France",
        (50.75, 6.6): "Germany",
        (55.0, 3.0): "sea",
    }
    assert {place: names[mask.sel(lat=place[0], lon=place[1], method="nearest").item()] for place in towns} == towns
    assert all(mask.sel(lat=lat, lon=lon, method="nearest") for lat, lon in (TOWERS | PLANNED).values())


def test_all_air_comes_from_the_boundary(world):
    for own in world.footprints.values():
        np.testing.assert_allclose(sum(shares.sum(axis=1) for shares in own.exits.values()), 1)


def test_edits_stay_and_what_is_missing_comes_back(world, tmp_path):
    file = folder.write(world, tmp_path)
    file.write_text(edited := "gamma = 2\n" + file.read_text("utf-8"), "utf-8")
    (tmp_path / "observations/ALD.csv").unlink()
    assert folder.write(world, tmp_path).read_text("utf-8") == edited
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "observations/ALD.csv").ch4, world.observations["ALD"].ch4)


def test_a_folder_with_another_problem_is_left_alone(world, tmp_path):
    (tmp_path / "problem.zarr").mkdir()
    with pytest.raises(StoreExistsError, match="another folder"):
        folder.write(world, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["problem.zarr"]
