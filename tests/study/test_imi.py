"""The [imi] section."""

import shutil

import numpy as np
import pytest

import fipsdask as fd
from fipsdask.pipeline.job import prepare
from fipsdask.pipeline.stages import ingest
from fipsdask.study.settings.loading import load
from tests.imi_files import ORBITS, configure, in_tg_per_year, posterior_mean, solution, write_imi, write_map
from tests.pipeline.running import execute

INTEREST = np.s_[5:9, 5:9]


def settings(place, keys="", top="", folder="imi"):
    (place / "run.toml").write_text(f'output = "out"\n{top}\n[imi]\nfolder = "{folder}"\n{keys}', "utf-8")
    return load(place / "run.toml")


def results(*arguments, **options):
    return execute(ingest(prepare(settings(*arguments, **options))))


def total(found, column="posterior_mean"):
    return found.tables["total"].values[column].item()


@pytest.mark.slow
def test_the_folder_alone_gives_the_region_of_interest_and_a_rerun_follows_the_config(tmp_path):
    run = write_imi(tmp_path / "imi")
    assert settings(tmp_path).imi.inputs == {path for path in (tmp_path / "imi").rglob("*") if path.is_file()}
    weights, variances = in_tg_per_year(run.flux)[INTEREST].ravel(), run.variances
    for configured, top, gamma in [(1.0, "", 1.0), (0.2, "", 0.2), (0.2, "gamma = 1", 1.0)]:
        configure(tmp_path / "imi", Gamma=configured)
        run.variances = variances / gamma
        found, (mean, cov) = results(tmp_path, top=top), solution(run)
        assert total(found) == pytest.approx(weights @ mean[:16])
        assert total(found, "posterior_std") == pytest.approx(np.sqrt(weights @ cov[:16, :16] @ weights))
        dofs = (1 - np.diag(cov) / run.std**2)[:16].sum()
        assert found.overview.figures["DOFS of the region of interest"] == f"{dofs:.2f} of 16"


def test_before_release_2_3_totals_hold_the_sink_unscaled(tmp_path):
    run = write_imi(tmp_path / "imi")
    for path in list(tmp_path.rglob("*.pkl")):
        path.rename(str(path).replace("GCtoSatellite", "GCtoTROPOMI"))
    scaled = in_tg_per_year(run.flux)[INTEREST].ravel() @ posterior_mean(run)[:16]
    assert total(results(tmp_path)) == pytest.approx(scaled + in_tg_per_year(run.soil)[INTEREST].sum())


def test_release_1_scales_the_first_days_emissions_with_their_sink(tmp_path):
    run = write_imi(root := tmp_path / "imi", boundary=False)
    configure(root, "1.2.1", isRegional=None, NestedGrid=True)
    path = root / "jacobian_runs/imi_0000/OutputDir/HEMCO_diagnostics.202005010000.nc"
    write_map(path, EmisCH4_Total=2 * run.flux, EmisCH4_SoilAbsorb=run.soil)
    weights = ingest(prepare(settings(tmp_path))).aggregates["total"].dense()[0]
    np.testing.assert_allclose(weights, np.r_[in_tg_per_year(2 * run.flux)[INTEREST].ravel(), [0] * 4])


@pytest.mark.parametrize(("sign", "key"), [(1, ""), (-1, 'positive = "down"')])
def test_an_inventory_and_a_period_of_the_users_own(tmp_path, sign, key):
    run = write_imi(tmp_path / "imi")
    write_map(tmp_path / "own.nc", oil=3 * sign * run.flux)
    found = results(tmp_path, f'inventory = "own.nc"\n{key}\n[state]\nstart = 2020-05-02')
    weights = in_tg_per_year(3 * run.flux)[INTEREST].ravel()
    assert total(found) == pytest.approx(weights @ posterior_mean(run, slice(80, None))[:16])


def test_a_period_of_a_kalman_filter_scales_its_own_prior(tmp_path):
    run = write_imi(root := tmp_path / "imi")
    configure(root, KalmanMode=True)
    (root / "periods.csv").write_text("Starts,Ends,period_number\n20200501,20200502,1\n20200502,20200504,2\n")
    for number in (1, 2):
        shutil.copytree(root / ORBITS, root / f"kf_inversions/period{number}/data_converted")
    scale = np.random.default_rng(0).uniform(0.5, 2, run.flux.shape)
    write_map(root / "archive_sf/prior_sf_period2.nc", units="1", ScaleFactor=scale)
    with pytest.raises(fd.InputError, match="KalmanMode, and has 2 periods"):
        results(tmp_path)
    expected = in_tg_per_year(run.flux * scale)[INTEREST].ravel() @ posterior_mean(run, slice(80, None))[:16]
    assert total(results(tmp_path, folder="imi/kf_inversions/period2")) == pytest.approx(expected)


def test_a_lognormal_run_totals_its_buffer_too(tmp_path):
    run = write_imi(tmp_path / "imi", "npz")
    cells = np.ones_like(run.cells)
    write_map(tmp_path / "all.nc", units="1", region=cells)
    job = ingest(prepare(settings(tmp_path, '[totals.inner]\n[totals.all]\nmask = "all.nc"')))
    assert list(job.problem.prior.space.blocks) == ["flux", "buffer", "boundary"]
    by_element = [in_tg_per_year(run.flux)[run.cells == number].sum() for number in range(1, 21)]
    np.testing.assert_allclose(job.aggregates["all"].dense()[0, :20], by_element)
    np.testing.assert_allclose(job.aggregates["inner"].dense()[0, :20], by_element[:16] + [0] * 4)


def test_with_no_emissions_the_total_is_of_scale_factors(tmp_path):
    run = write_imi(tmp_path / "imi")
    shutil.rmtree(tmp_path / "imi/hemco_prior_emis")
    assert total(results(tmp_path)) == pytest.approx(posterior_mean(run)[:16].sum())
    with pytest.raises(fd.InputError, match="has no prior emissions"):
        results(tmp_path, "[totals.total]")


def test_what_is_left_out_is_counted_by_reason(tmp_path):
    run = write_imi(tmp_path / "imi", "npz")
    run.table[:3, 0] = run.variances[2:4] = np.nan
    np.savez(tmp_path / "imi/inversion/obs_satellite.npz", obs_satellite=run.table[:, 0])
    np.savez(tmp_path / "imi/inversion/so_super.npz", so_15=run.variances)
    keys = "prior_error = 0.25\nbuffer_error = 0.25\nboundary_error = 5\nlognormal = false"
    built = ingest(prepare(settings(tmp_path, keys))).built
    assert built.left_out == {
        ("observations", "no observed value"): 3,
        ("observations", "no positive error variance"): 1,
    }
    assert "16 emission scale factors, then 4 buffer scale factors, then 4 boundary offsets" in built.notes[0]
    run.std /= 2
    np.testing.assert_allclose(fd.solve(built.problem).mean.values, posterior_mean(run, slice(4, None)), rtol=1e-8)


def test_an_unknown_factor_corrects_the_errors(tmp_path):
    write_imi(tmp_path / "imi")
    problem = ingest(prepare(settings(tmp_path, 'obs_error = 5\nobs_error_factor = { prior = "flat" }'))).problem
    assert fd.solve(problem).unknowns.loc["obs_error_factor", "mean"] == pytest.approx(3, rel=0.2)
