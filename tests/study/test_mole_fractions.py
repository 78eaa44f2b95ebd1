"""The parts of the modelled mole fractions and of the countries' totals, against dense formulas."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from fipsdask.errors import StoreExistsError
from tests.pipeline.running import execute
from tests.towers import AREAS, HOURS, SITES, TG_PER_YEAR, elements, gridded

BLOCKS = np.arange(4)[:, None] // 2 * 2 + np.arange(6) // 4
SECTORS = """
[sectors.wet]
files = "wet.nc"
state = "flux"
std = "30 nmol/m2/s"
coarsen = [2, 4]
[sectors.bc]
files = "fires.nc"
state = "fixed"
[background.offsets]
std = "5 ppb"
"""
LINKED = "fluxie/fipsdask/ch4/fipsdask_ch4_monthly"


@pytest.fixture(autouse=True)
def without_a_report(monkeypatch):
    monkeypatch.setattr("fipsdask.pipeline.products.results.report", lambda *_, **__: {})


@pytest.mark.parametrize(("is_streamed", "fitted"), [(False, 12), (True, 12), (False, 6)])
def test_the_parts_are_those_of_dense_formulas(campaign, built, monkeypatch, is_streamed, fitted):
    wet, fires = 0.01 + 0.01 * campaign.countries, np.full((4, 6), 0.02)
    campaign.save(gridded("flux", wet, "umol m-2 s-1"), "wet.nc")
    campaign.save(gridded("flux", fires, "umol m-2 s-1"), "fires.nc")
    mask = xr.load_dataset(campaign.folder / "mask.nc").assign(name=("ncountries", ["OCEAN", "SPAIN", "FRANCE"]))
    campaign.save(mask, "mask.nc")
    if is_streamed:
        monkeypatch.setattr("fipsdask.pipeline.products.contributions.share_of", lambda _: 0.5)
    more = SECTORS + ('[validation]\nsites = ["Town"]' if fitted < 12 else "")
    execute(built(campaign.run_file(more, sector="std = 0.5\ncoarsen = [2, 4]")))

    feet, cells = 1e3 * campaign.feet.astype(float), elements(HOURS.month, BLOCKS)
    patterns = {"farms": cells * campaign.flux[..., None], "wet": cells}
    columns = {name: np.tensordot(feet, own, 3) for name, own in patterns.items()} | {"bc": np.eye(2).repeat(6, 0)}
    maps = {"farms": campaign.flux, "wet": wet, "sector_bc": fires}
    prior = {name: (feet * own).sum(axis=(1, 2, 3)) for name, own in maps.items()} | {"bc": np.full(12, 1900.0)}
    H, stds = np.hstack(list(columns.values())), np.repeat([0.5, 0.03, 5], [8, 8, 2])
    covariance = np.linalg.inv(H[:fitted].T @ H[:fitted] / 21 + np.diag(stds**-2.0))
    change = covariance @ H[:fitted].T @ (campaign.values - sum(prior.values()))[:fitted] / 21
    changes = dict(zip(columns, np.split(change, [8, 16]), strict=True))
    posterior = prior | {name: prior[name] + columns[name] @ changes[name] for name in columns}

    found = xr.load_dataset(campaign.folder / "result/mole_fractions.nc")
    for when, parts in {"prior": prior, "posterior": posterior}.items():
        np.testing.assert_allclose(1e9 * found[f"mf_{when}"], sum(parts.values()))
        for name, values in parts.items():
            np.testing.assert_allclose(1e9 * found[f"mf_{name}_{when}"], values, 1e-6)
    spread = np.sqrt(np.diag(H @ covariance @ H.T))
    np.testing.assert_allclose(1e9 * found["stdev_mf_posterior"], spread, 0.2 if is_streamed else 1e-6)
    assert ("comment" in found["stdev_mf_posterior"].attrs) == is_streamed
    np.testing.assert_array_equal(found["assimilation_flag"], np.arange(12) < fitted)
    times = campaign.receptors.get_level_values("time")
    np.testing.assert_array_equal(found["receptor_time"], times)
    np.testing.assert_array_equal(found["time"], times + pd.Timedelta("30min"))
    np.testing.assert_array_equal(found["time_bnds"].T, [times, times + pd.Timedelta("1h")])
    places = found[["longitude", "latitude", "intake_height"]].to_dataarray().T
    np.testing.assert_allclose(places, np.repeat(list(SITES.values()), 6, 0))

    last = xr.load_dataset(campaign.folder / "result/fluxes.nc").isel(time=-1)
    assert list(last["country"]) == ["OCEAN", "ESP", "FRA"]
    assert list(last["country_name"]) == ["OCEAN", "SPAIN", "FRANCE"]
    areas = np.array([1e3 * TG_PER_YEAR * AREAS * (campaign.countries == k) for k in range(3)])
    W = np.tensordot(areas, cells[-1], 2)
    np.testing.assert_allclose(last["flux_wet_posterior_country"], np.tensordot(areas, wet) + W @ changes["wet"], 2e-5)
    variances = np.diag(W @ covariance[8:16, 8:16] @ W.T)
    np.testing.assert_allclose(last["stdev_flux_wet_posterior_country"], variances**0.5, 2e-5)
    np.testing.assert_allclose(last["flux_bc_posterior_country"], np.tensordot(areas, fires), 2e-5)
    assert not last["stdev_flux_bc_posterior_country"].any()
    each = sum(last[f"flux_{name}_posterior_country"] for name in ("farms", "wet", "bc"))
    np.testing.assert_allclose(each, last["flux_total_posterior_country"])


def test_fluxies_names_are_the_same_files_and_go_with_them(campaign, built):
    path, result = campaign.run_file(), campaign.folder / "result"
    (theirs := result / f"{LINKED}.nc").parent.mkdir(parents=True)
    theirs.write_text("not ours")
    with pytest.raises(StoreExistsError, match="no result of an earlier run"):
        built(path)
    theirs.unlink()
    execute(built(path))
    assert theirs.samefile(result / "fluxes.nc")
    assert (result / f"{LINKED}_concentrations.nc").samefile(result / "mole_fractions.nc")

    path.write_text(f"save_mole_fractions = false\n{path.read_text()}")
    execute(built(path))
    assert list(theirs.parent.iterdir()) == [theirs]
    assert theirs.samefile(result / "fluxes.nc")


def test_a_further_gas_has_a_file_in_its_own_units(campaign, built):
    ethane = """
    [gases.c2h6]
    ratios = { farms = "0.05 mol/mol" }
    observations = { files = "ethane.csv", units = "ppt" }
    background = { value = "900 ppt" }
    errors = { std = "200 ppt" }
    """
    campaign.values = 900 + 65 * campaign.signal
    campaign.observations(name="ethane.csv")
    execute(built(campaign.run_file(ethane)))
    main = xr.load_dataset(campaign.folder / "result/mole_fractions.nc")
    found = xr.load_dataset(campaign.folder / "result/fluxie/fipsdask/c2h6/fipsdask_c2h6_monthly_concentrations.nc")
    np.testing.assert_allclose(1e12 * found["mf_observed"], campaign.values)
    np.testing.assert_allclose(1e12 * found["mf_bc_posterior"], 900)
    np.testing.assert_allclose(found["mf_farms_posterior"], 0.05 * main["mf_farms_posterior"], 1e-6)
