"""One atmosphere, written as each product writes it, gives the same prior terms."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.readers.observation_files import retrievals

RNG = np.random.default_rng(0)
W, A = RNG.dirichlet(np.ones(4), 6), RNG.uniform(0.5, 1.2, (6, 4))  # soundings by levels, from the surface up
PRIOR, VALUES = RNG.uniform(1500, 1900, (6, 4)), 1800.0 + np.arange(6)
TIMES = pd.date_range("2020-07-10 12:00:00.25", periods=2, freq="s").repeat(3)
IS_BAD = np.arange(6) == 1


def rows(**variables):
    return xr.Dataset({name: (("n", "level")[: np.ndim(values)], values) for name, values in variables.items()})


def placed(data, value, units="1e-9"):
    data[value].attrs["units"] = units
    return data.assign(latitude=("n", np.arange(6.0)), longitude=("n", np.ones(6)))


def lite(path):
    """OCO-2's levels come top first."""
    profiles = {"pressure_weight": W, "xco2_averaging_kernel": A, "co2_profile_apriori": PRIOR}
    profiles["pressure_levels"] = np.tile([1000.0, 700, 400, 100], (6, 1))
    flipped = {name: values[:, ::-1] for name, values in profiles.items()}
    placed(rows(time=TIMES, xco2=VALUES, xco2_quality_flag=1 * IS_BAD, **flipped), "xco2", "ppm").to_netcdf(path)


def tccon(path):
    """The operator is for wet air, and the prior is in other units than the values."""
    dry = 1 - np.tile([0.02, 0.01, 0.001, 0], (6, 1))
    data = rows(time=TIMES, xch4=VALUES, xco2=VALUES, ak_xch4=A, integration_operator=W / dry, prior_h2o=1 - dry)
    data["prior_ch4"] = ("n", "level"), 1e-3 * PRIOR * dry, {"units": "ppm"}
    placed(data.assign(extrapolation_flags_ak_xch4=("n", -2 * IS_BAD)), "xch4", "ppb").to_netcdf(path)


def layers():
    air = 3.5e5 * W[:, ::-1]  # mol/m2, top first
    return {
        "column_averaging_kernel": A[:, ::-1],
        "dry_air_subcolumns": air,
        "methane_profile_apriori": 1e-9 * PRIOR[:, ::-1] * air,
    }


def blended(path):
    data = rows(methane_mixing_ratio_blended=VALUES, methane_mixing_ratio_bias_corrected=VALUES + 9, **layers())
    data.update(rows(surface_classification=4 + 3 * IS_BAD, chi_square_SWIR=np.ones(6), time_utc=list(map(str, TIMES))))
    placed(data, "methane_mixing_ratio_blended").to_netcdf(path)


def official(path):
    """A swath of two scanlines, in groups."""

    def swath(**variables):
        dimensions = ("time", "scanline", "ground_pixel", "layer")
        shaped = {name: values.reshape(1, 2, 3, *values.shape[1:]) for name, values in variables.items()}
        return xr.Dataset({name: (dimensions[: values.ndim], values) for name, values in shaped.items()})

    product = swath(methane_mixing_ratio_bias_corrected=VALUES, qa_value=1 - 0.6 * IS_BAD, latitude=np.arange(6.0))
    product["methane_mixing_ratio_bias_corrected"].attrs["units"] = "1e-9"
    product["time_utc"] = ("time", "scanline"), [[f"{time.isoformat()}Z" for time in TIMES[::3]]]
    product.to_netcdf(path, group="PRODUCT")
    swath(**layers()).to_netcdf(path, "a", group="PRODUCT/SUPPORT_DATA/INPUT_DATA")


def sron(path):
    """Groups, amounts in molecules, and a row of numbers for each time."""
    air, prior = (6.022e19 * layers()[name] for name in ("dry_air_subcolumns", "methane_profile_apriori"))
    product = rows(xch4=VALUES + 9, xch4_corrected=VALUES, xch4_column_averaging_kernel=A[:, ::-1])
    product["xch4_corrected"].attrs["units"] = "ppb"
    product.update(rows(ch4_profile_apriori=prior))
    clock = np.array([[*time.timetuple()[:6], time.microsecond // 1000] for time in TIMES])
    groups = {
        "instrument": rows(latitude_center=np.arange(6.0)).assign(time=(("n", "ntime"), clock)),
        "target_product": product,
        "meteo": rows(dry_air_subcolumns=air),
        "diagnostics": rows(qa_value=1 - 0.6 * IS_BAD),
    }
    xr.DataTree.from_dict(groups).to_netcdf(path)


def wfmd(path):
    """The pressures are those of the layers' edges."""
    data = rows(time=TIMES, xch4=VALUES, xch4_quality_flag=1 * IS_BAD, xco=VALUES)
    data.update(rows(pressure_weight=W, xch4_averaging_kernel=A, ch4_profile_apriori=PRIOR))
    data["pressure_levels"] = ("n", "edge"), np.tile([1000.0, 700, 400, 100, 0], (6, 1))
    placed(data, "xch4").to_netcdf(path)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("prior", "levels"),
    [([400, 401, 402], {"plev": [9e4, 5e4, 1e4]}), ([400, 401, 402], {"altitude": [1, 5, 15]}), ([19, 18, 14], {})],
)
def test_levels_count_from_the_surface_in_either_order(tmp_path, prior, levels, order):
    profiles = {"pressure_weights": [0.5, 0.3, 0.2], "xch4_averaging_kernel": [1, 1, 1], "ch4_profile_apriori": prior}
    data = rows(time=TIMES, xch4=VALUES).assign(
        {name: ("lev", own[::order]) for name, own in (profiles | levels).items()}
    )
    placed(data, "xch4").to_netcdf(path := tmp_path / "columns.nc")
    np.testing.assert_allclose(fd.readers.observations(path, max_level=2)["prior_terms"], 0.2 * prior[2])


@pytest.mark.parametrize("write", [lite, tccon, blended, official, sron, wfmd])
def test_products(tmp_path, monkeypatch, write):
    monkeypatch.setattr(retrievals, "SLAB", 4)
    write(path := tmp_path / "columns.nc")
    found = fd.readers.observations(path, max_level=3, species="co2" if write is lite else "ch4")
    terms = (W * (1 - A) * PRIOR)[:, :3].sum(axis=1) + (W * PRIOR)[:, 3]
    expected = np.column_stack([VALUES, np.arange(6), terms, (W * A)[:, :3].sum(axis=1)])
    np.testing.assert_allclose(found[["value", "lat", "prior_terms", "kernel_sum"]], expected[~IS_BAD])
    assert list(found["time"]) == list(TIMES[~IS_BAD])
    assert sum(found.attrs["left_out"].values()) == 1


def test_a_file_of_several_gases_needs_a_species(tmp_path):
    tccon(path := tmp_path / "columns.nc")
    with pytest.raises(fd.InputError, match="columns of ch4, co2"):
        fd.readers.observations(path)
