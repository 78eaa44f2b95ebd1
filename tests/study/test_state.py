"""Each form of the state gives the totals of dense formulas on the native grid."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.pipeline.products.simulation import simulate
from tests.pipeline.running import execute
from tests.towers import AREAS, HOURS, LAT, LON, NAMES, TG_PER_YEAR, Campaign, elements, gridded, turned

CELLS = np.arange(24).reshape(4, 6)
BLOCKS = np.arange(4)[:, None] // 2 * 2 + np.arange(6) // 4
BASIS = CELLS % 7 % 4


def totals(job):
    posterior, W = fd.solve(job.problem), job.aggregates["nations"]
    means = [(W @ state).values + job.shifts["nations"] for state in (job.problem.prior, posterior.mean)]
    return *means, posterior.cov(W).dense()


def assert_answers(job, expected, rtol=2e-5):  # the molar mass has five digits
    for found, wanted in zip(totals(job), expected, strict=False):
        np.testing.assert_allclose(found, wanted, rtol=rtol)


@pytest.mark.parametrize(
    ("state", "steps", "sector", "regions"),
    [
        ('step = "1 month"', HOURS.month, "", CELLS),
        ('step = "12h"', HOURS.floor("12h"), "coarsen = [2, 4]", BLOCKS),
        ("", 0 * HOURS.month, 'basis = "basis.nc"', BASIS),
    ],
)
@pytest.mark.parametrize("kind", ["scale", "flux"])
def test_forms_of_the_state(campaign, built, state, steps, sector, regions, kind):
    campaign.save(gridded("basis", BASIS[None] + 1.0, times=HOURS[:1]), "basis.nc")
    std = '"50%"' if kind == "scale" else '"20 nmol/m2/s"'
    job = built(campaign.run_file(state=state, sector=f'{sector}\nstate = "{kind}"\nstd = {std}'))
    pattern = elements(steps, regions) * (campaign.flux[..., None] if kind == "scale" else 1)
    assert_answers(job, campaign.answer(pattern, 0.5 if kind == "scale" else 0.02))
    conserved = (job.problem.forward @ job.problem.prior).values + job.problem.offset.values
    np.testing.assert_allclose(conserved - 1900, campaign.signal, rtol=1e-10)


def test_the_form_of_the_files_changes_nothing(campaign, built, tmp_path):
    other = Campaign(tmp_path / "other [1]", turned).write()
    for k in range(12):  # so that the files sort in another order
        other.paths[k].rename(other.paths[k].with_name(f"met{(7 * k) % 5}_{other.paths[k].name}"))
    sector = 'std = 0.5\ncoarsen = 2\nlength = "50km"\ntimescale = "10D"'
    plain, changed = (built(each.run_file(sector=sector)) for each in (campaign, other))
    assert changed.problem.prior.space == plain.problem.prior.space
    assert_answers(changed, totals(plain), rtol=1e-12)


def test_an_inventory_by_mass_on_a_finer_grid_keeps_its_totals(campaign, built):
    lat, lon = np.arange(39.5, 41.5, 0.078) + 0.054, np.arange(-2, 2, 0.1)  # the first axis nests in the grid
    flux = np.broadcast_to(1e-9 * (3 + np.arange(len(lon)) % 2), (len(lat), len(lon)))
    campaign.save(gridded("emi", flux, "kg m-2 s-1", lat=lat, lon=lon), "farms.nc")
    fine = np.linspace(LON[0] - 0.176, LON[-1] + 0.176, 2 * 10**5)
    expected = 1e-9 * (3 + np.rint((fine + 2) / 0.1) % 2).mean() * AREAS.sum() / 16.0425e-3 * TG_PER_YEAR
    assert totals(built(campaign.run_file()))[0].sum() == pytest.approx(expected, rel=1e-5)


def test_results_of_two_sectors(campaign, built, monkeypatch):
    monkeypatch.setattr("fipsdask.study.tables.weights.SLAB_ENTRIES", 1)  # so that each step is a slab
    wetlands = np.where(CELLS % 2, 0.03, np.nan)
    campaign.save(gridded("flux", wetlands, "umol m-2 s-1"), "wet.nc")
    more = '[sectors.wet]\nfiles = "wet.nc"\nstate = "flux"\nstd = "100%"\ncoarsen = [2, 4]\n[draws]\ncount = 400'
    job = built(campaign.run_file(more, sector="std = 0.5\ncoarsen = [2, 4]"))
    execute(job)
    farms, wet = (
        elements(HOURS.month, BLOCKS) * campaign.flux[..., None],
        elements(HOURS.month, BLOCKS) * (CELLS % 2)[..., None],
    )
    pattern, std = np.concatenate([farms, wet], axis=-1), np.repeat([0.5, 0.03], 8)
    campaign.flux = campaign.flux + np.nan_to_num(wetlands)
    campaign.signal = 1e3 * (campaign.feet * campaign.flux).sum(axis=(1, 2, 3))
    folder, february = campaign.folder / "result", slice(48, 72)

    table, (_, mean, covariance, change) = pd.read_csv(folder / "nations.csv"), campaign.answer(pattern, std)
    assert list(table["country"]) == ["Sea", "<b>x</b>", "'=1+1"]
    assert set(table["units"]) == {job.units["nations"]} == {fd.figures.totals(table).axes[0].get_xlabel()}
    np.testing.assert_allclose(table[["posterior_mean", "posterior_std"]].T, [mean, covariance.diagonal() ** 0.5], 2e-5)
    assert (abs(table["q0.5"] - mean) < 0.2 * table["posterior_std"]).all()
    assert "<b>x</b>" not in (folder / "report.html").read_text("utf-8")

    fluxes, (before, mean, covariance, _) = (
        xr.load_dataset(folder / "fluxes.nc"),
        campaign.answer(pattern, std, hours=february),
    )
    assert list(fluxes["country"]) == NAMES
    assert list(fluxes["time_bnds"][1]) == list(pd.to_datetime(["2024-02-01", "2024-02-02"]))
    last = fluxes.sel(time="2024-02-01 12:00")
    np.testing.assert_allclose(last["flux_total_prior_country"], 1e9 * before, 2e-5)
    np.testing.assert_allclose(last["flux_total_posterior_country"], 1e9 * mean, 2e-5)
    np.testing.assert_allclose(last["covariance_flux_total_posterior_country"], 1e18 * covariance, 4e-5)
    np.testing.assert_allclose(last["flux_total_posterior"], 1e-6 * (campaign.flux + change)[february].mean(axis=0))
    H, cells = 1e3 * np.tensordot(campaign.feet.astype(float), pattern, 3), pattern[february].mean(axis=0)
    variances = np.einsum("ijk,kl,ijl->ij", cells, np.linalg.inv(H.T @ H / 21 + np.diag(std**-2.0)), cells)
    np.testing.assert_allclose(last["stdev_flux_total_posterior"], 1e-6 * variances**0.5)
    np.testing.assert_allclose(fluxes["latitude"], LAT)

    fractions = xr.load_dataset(folder / "mole_fractions.nc")
    np.testing.assert_allclose(1e9 * fractions["mf_observed"], campaign.values)
    np.testing.assert_allclose(1e9 * fractions["mf_prior"], 1900 + campaign.signal)
    np.testing.assert_allclose(1e9 * fractions["stdev_mf_total"], 21**0.5)


def test_a_period_without_observations_gives_the_prior(campaign, built, caplog):
    errors = 'std = "4 ppb"\nunknown = { prior = "lognorm", s = 0.5, by = "site" }'
    state = "start = 2024-02-02\nend = 2024-02-03"
    job = built(campaign.run_file("[background.offsets]\n[draws]", state=state, errors=errors))
    table = execute(job).tables["nations"].values
    assert "the result is the prior" in caplog.text
    assert job.built.left_out == {("observations", "outside the period"): 24, ("footprints", "outside the period"): 12}
    np.testing.assert_allclose(table[["posterior_mean", "posterior_std"]], table[["prior_mean", "prior_std"]])


def test_offsets_by_site_and_step(campaign, built):
    problem = built(campaign.run_file('[background.offsets]\nstep = "1D"\nstd = "0.02 ppm"')).problem
    offsets = problem.forward.to_frame()["offset"].droplevel(["lat", "lon"], axis=1)
    for (_, site, time), row in offsets.iterrows():
        assert row[row != 0].to_dict() == {(time.floor("D"), site): 1}
    assert set(problem.prior_cov.variances.values[problem.prior.space.slices["offset"]]) == {400}


def test_basis_regions_with_holes_correlate_by_their_centroids(campaign, built):
    basis = np.where(CELLS % 6 == 2, np.nan, 1.0 + 2 * (CELLS % 6 > 2))
    campaign.save(gridded("basis", basis), "basis.nc")
    problem = built(campaign.run_file(sector='std = 0.5\nbasis = "basis.nc"\nlength = "100km"')).problem
    north, apart = np.radians(np.average(LAT, weights=AREAS[:, 0])), np.radians(LON[4] - LON[:2].mean())
    near = np.exp(-2 * 6371 * np.arcsin(np.cos(north) * np.sin(apart / 2)) / 100)
    np.testing.assert_allclose(problem.prior_cov.dense(), 0.25 * np.kron(np.eye(2), [[1, near], [near, 1]]), 1e-6)
    conserved = (problem.forward @ problem.prior).values + problem.offset.values
    np.testing.assert_allclose(conserved - 1900, campaign.signal)


def test_correlated_errors_and_flat_offsets(campaign, built):
    errors = 'std = { hill = "3 ppb", Town = "0.005 ppm" }\nrelative = "10%"\ntimescale = "12h"'
    job = built(
        campaign.run_file(
            "[background.offsets]", state="", sector="std = 0.5\ncoarsen = 6", background="", errors=errors
        )
    )
    site, hours = np.repeat([0, 1], 6), np.tile(9 * np.arange(6), 2)
    model = np.hypot(3 + 2 * site, 0.1 * campaign.signal)
    R = np.outer(model, model) * np.exp(-abs(hours[:, None] - hours) / 12) * (site[:, None] == site) + 5 * np.eye(12)
    H = np.column_stack([campaign.signal, site == 0, site == 1])
    weighted = np.linalg.solve(R, H).T
    expected = np.linalg.solve(weighted @ H + np.diag([4, 0, 0]), weighted @ campaign.values + [4, 0, 0])
    np.testing.assert_allclose(fd.solve(job.problem).mean.values, expected)


def test_a_lognormal_unknown_is_reported_by_its_mean_and_not_its_median(campaign, built):
    sector = 'std = 0.5\ncoarsen = 6\nunknown = { prior = "lognorm", s = 0.5 }'
    job = built(campaign.run_file(state="start = 2024-02-02\nend = 2024-02-03", sector=sector))
    assert fd.solve(job.problem).unknowns["mean"].item() == pytest.approx(np.exp(0.5**2 / 2), rel=1e-3)


def test_totals_by_sector_on_a_finer_mask_serve_derived_quantities(campaign, built):
    lat, lon = LAT[0] + 0.117 * (np.arange(8) - 0.5), LON[0] + 0.176 * (np.arange(12) - 0.5)
    mask = gridded("country", np.tile(1.0 * (np.arange(12) > 4), (8, 1)), lat=lat, lon=lon)
    campaign.save(mask.assign(name=("ncountries", np.array([b"West  ", "Öst".encode()]))), "mask.nc")
    campaign.save(gridded("flux", np.full((4, 6), 0.03), "umol m-2 s-1"), "wet.nc")
    more = """
[sectors.wet]
files = "wet.nc"
state = "fixed"
[derived.part]
share = "nations"
over = "sector"
[draws]
"""
    job = built(campaign.run_file(more, sector="std = 0.5\ncoarsen = 6", totals="by_sector = true"))
    table = pd.DataFrame(np.transpose(totals(job)[:2]), job.aggregates["nations"].rows.index, ["prior", "posterior"])
    table = table.droplevel("block")
    west = np.array([1, 1, 0.5, 0, 0, 0])
    areas = 1e-6 * TG_PER_YEAR * AREAS * np.array([west, 1 - west])[:, None]
    expected = [np.tensordot(areas, flux, 2) for flux in (campaign.flux[26:72].mean(axis=0), np.full((4, 6), 0.03))]
    assert list(table.index) == [(sector, country) for sector in ("farms", "wet") for country in ("West", "Öst")]
    np.testing.assert_allclose(table["prior"], np.ravel(expected), 2e-5)
    shares = table["posterior"] / table["posterior"].groupby("country").transform("sum")
    np.testing.assert_allclose(simulate(job, fd.solve(job.problem)).tables["part"].values["mean"], shares, rtol=0.02)
