"""What all readers of NetCDF files share."""

import netCDF4
import numpy as np
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.readers import netcdf


@pytest.mark.parametrize("most", [netcdf.MAPPED_BYTES, 0], ids=["small", "large"])
def test_a_file_with_strings_may_be_open_in_xarray(tmp_path, monkeypatch, most):
    monkeypatch.setattr(netcdf, "MAPPED_BYTES", most)
    grid = {"lat": [50.0, 51.0], "lon": [0.0, 1.0]}
    flux = xr.DataArray(np.full((2, 2), 3e-9), grid, name="flux", attrs={"units": "mol/m2/s"})
    flux.to_dataset().assign_coords(source=np.array(["farms", "waste"], object)).to_netcdf(tmp_path / "flux.nc")
    with xr.open_dataset(tmp_path / "flux.nc") as held:
        for _ in range(3):
            np.testing.assert_array_equal(fd.readers.flux(tmp_path / "flux.nc"), flux)
            with netcdf.opened(tmp_path / "flux.nc") as file:
                assert list(file["source"][...]) == list(held.source.values) == ["farms", "waste"]


@pytest.mark.parametrize("fill", [np.nan, -9.0, None])
@pytest.mark.parametrize("stated", [{}, {"missing_value": -9.0}, {"valid_min": 0.0}, {"scale_factor": 2.0}])
def test_values_are_missing_wherever_the_library_masks_them(tmp_path, fill, stated):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 4)
        variable = file.createVariable("a", "f8", "x", fill_value=fill)
        variable[:] = [1.0, np.nan, -9.0, netCDF4.default_fillvals["f8"]]
        variable.setncatts(stated)
    with netcdf.opened(tmp_path / "a.nc") as file:
        expected = file["a"][:].filled(np.nan)
        np.testing.assert_array_equal(netcdf.values(file["a"]), expected)
