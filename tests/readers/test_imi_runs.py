"""Each kind of IMI run, and each setting that changes its answer."""

import shutil

import numpy as np
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.readers.imi_problem import imi
from tests.imi_files import LAT, LON, ORBITS, configure, orbit_name, solution, write_imi, write_orbit


def assert_solves(problem, run, rows=slice(None), B=None):
    found, (mean, cov) = fd.solve(problem), solution(run, rows, B)
    np.testing.assert_allclose(found.mean.values, mean, rtol=1e-8, atol=1e-9)
    np.testing.assert_allclose(found.variances.values, np.diag(cov), rtol=1e-8)


def orbit(folder, day):
    return folder / ORBITS / f"{orbit_name(day)}_GCtoSatellite.pkl"


@pytest.mark.parametrize("place", ["", "inversion", ORBITS])
def test_the_config_holds_unless_an_argument_is_given(tmp_path, place):
    run = write_imi(tmp_path, oh=True)
    configure(tmp_path, PriorError=1.0, PriorErrorBCs=[20], Gamma=0.25, PriorErrorOH=None, CH4={"PriorErrorOH": [0.2]})
    assert_solves(imi(tmp_path / place, prior_error=0.5, boundary_error=10, oh_error=0.1, gamma=1), run)
    run.std, run.variances = 2 * run.std, 4 * run.variances
    assert_solves(imi(tmp_path / place), run)


@pytest.mark.parametrize("has_config", [True, False])
def test_the_rim_is_left_out_on_each_side(tmp_path, has_config):
    run = write_imi(tmp_path)
    if not has_config:
        (tmp_path / "config_imi.yml").unlink()
    run.table[:4, 2], run.table[4:8, 3] = LON[[3, -4, 4, -5]], LAT[[3, -4, 4, -5]]
    write_orbit(orbit(tmp_path, 1), run.table[:80], run.K[:80] / 1e9)
    assert_solves(imi(tmp_path), run, np.r_[2, 3, 6:240])


def test_a_coarse_grid_has_no_rim(tmp_path):
    run = write_imi(tmp_path)
    configure(tmp_path, Res="2.0x2.5")
    run.table[:2, 3] = LAT[0], LAT[0] - 0.1
    write_orbit(orbit(tmp_path, 1), run.table[:80], run.K[:80] / 1e9)
    assert_solves(imi(tmp_path), run, np.r_[0, 2:240])


def test_the_period_chooses_the_orbits(tmp_path):
    run = write_imi(tmp_path)
    configure(tmp_path, StartDate=20200502, EndDate=20200503)
    assert_solves(imi(tmp_path), run, slice(80, 160))
    assert_solves(imi(tmp_path, end="2020-06-01"), run, slice(80, None))
    (tmp_path / "config_imi.yml").unlink()
    assert_solves(imi(tmp_path), run)


def test_release_1_scales_the_std_by_the_ratio_of_variances(tmp_path):
    run = write_imi(tmp_path, boundary=False)
    configure(tmp_path, "1.2.1", isRegional=None, NestedGrid=True, OptimizeBCs=None, PrecomputedJacobian=True)
    run.variances = run.variances**2 / 15**2
    assert_solves(imi(tmp_path), run)


@pytest.mark.parametrize(
    ("release", "form", "std"),
    [
        ("2.1.0", "orbits", 0.1 / 24**0.5),
        ("2.2.1", "orbits", 0.5),
        ("2.1.0", "npz", 0.1),
        ("2.2.1", "npz", 0.1 / 8**0.5),
    ],
)
def test_the_prior_of_oh_is_the_releases(tmp_path, release, form, std):
    run = write_imi(tmp_path, form, oh=True)
    configure(tmp_path, release)
    run.std[-1] = std
    assert_solves(imi(tmp_path, lognormal=False), run)


def test_of_listed_errors_the_set_whose_cost_is_closest_to_one_is_taken(tmp_path):
    run, costs, gammas = write_imi(tmp_path), [], [1e-3, 1e3, 3.0, 0.05]
    configure(tmp_path, Gamma=gammas)
    variances = run.variances
    for gamma in gammas:
        run.variances = variances / gamma
        costs.append(np.mean(((solution(run)[0] - run.x0) / run.std) ** 2))
    best = np.abs(np.subtract(costs, 1)).argmin()
    assert best not in (0, 3)
    run.variances = variances / gammas[best]
    assert_solves(imi(tmp_path), run)


def test_a_lognormal_run_has_a_geometric_std_and_a_normal_buffer(tmp_path):
    run = write_imi(tmp_path, "npz")
    configure(tmp_path, PriorError=[2.0], PriorErrorBufferElements=[0.3])
    problem = imi(tmp_path)
    assert list(problem.prior.space.blocks) == ["flux", "buffer", "boundary"]
    assert list(problem.prior_cov.lognormal) == list(range(16))
    np.testing.assert_allclose(problem.offset.values, run.table[:, 1] - run.K @ run.x0)
    run.std[:16], run.std[16:20] = np.sqrt(np.exp(np.log(2) ** 2) - 1), 0.3
    assert_solves(imi(tmp_path, lognormal=False), run)


def test_the_old_names_of_the_npz_files(tmp_path):
    run, folder = write_imi(tmp_path, "npz"), tmp_path / "inversion"
    np.savez(folder / "obs_ch4_tropomi.npz", obs_tropomi=run.table[None, :, 0])
    np.savez(folder / "gc_ch4_bkgd.npz", gc_ch4_bkgd=np.load(folder / "gc_bkgd.npz")["gc_bkgd"])
    np.savez(folder / "so_super.npz", so=run.variances)
    for name in ("obs_satellite.npz", "gc_bkgd.npz"):
        (folder / name).unlink()
    assert_solves(imi(tmp_path, lognormal=False), run)


def test_the_orbits_of_a_lognormal_run_have_no_emissions(tmp_path):
    run = write_imi(tmp_path)
    configure(tmp_path, LognormalErrors=True)
    for day, table, K in zip((1, 2, 3), np.split(run.table.copy(), 3), np.split(run.K, 3), strict=True):
        table[:, 1] -= K[:, :20].sum(axis=1)
        write_orbit(orbit(tmp_path, day), table, K / 1e9)
    assert_solves(imi(tmp_path, prior_error=0.5, lognormal=False), run)


def test_a_precomputed_jacobian_is_matched_by_scene_and_rescaled(tmp_path):
    run, factors = write_imi(tmp_path), np.linspace(0.5, 2, 20)
    configure(tmp_path, PrecomputedJacobian=True)
    with pytest.raises(fd.InputError, match=r"no data_converted_reference .* PrecomputedJacobian"):
        imi(tmp_path)
    (reference := tmp_path / "inversion/data_converted_reference").mkdir()
    np.save(tmp_path / "inversion/jacobian_scale_factors.npy", factors)
    for day, rows in [(1, np.r_[79:0:-1]), (2, np.r_[80:160])]:
        name = orbit(tmp_path, day).name.replace("20230101", "20220202")  # processed on another day
        write_orbit(reference / name, run.table[rows], run.K[rows] / 1e9)
        write_orbit(orbit(tmp_path, day), np.split(run.table, 3)[day - 1], None)
    run.K[:, :20] *= factors
    assert_solves(imi(tmp_path), run, slice(1, 160))


def test_an_optimised_soil_sink_and_a_correlated_prior(tmp_path):
    run = write_imi(tmp_path)
    configure(tmp_path, OffDiagonalPriorCov=True, CH4={"OptimizeSoil": True})
    C = np.eye(24)
    C[:20, :20] = 0.6 ** np.abs(np.subtract.outer(range(20), range(20)))
    np.savez(
        tmp_path / "inversion/prior_norm_error_covariance.npz", covariance=C[:20, :20], state_vector_ids=np.r_[1:21]
    )
    for element in range(20):
        flux, soil = (values[run.cells == element + 1].mean() for values in (run.flux, run.soil))
        run.std[element] *= np.hypot(flux, soil) / (flux + soil)
    assert_solves(imi(tmp_path), run, B=C * np.outer(run.std, run.std))
    shutil.rmtree(tmp_path / "hemco_prior_emis")
    with pytest.raises(fd.InputError, match="OptimizeSoil: true"):
        imi(tmp_path)


def test_buffer_rings_mark_the_region_of_interest(tmp_path):
    write_imi(tmp_path, "npz")
    configure(tmp_path, nBufferClusters=None, BufferRings=1)
    assert list(imi(tmp_path).prior.space["buffer"]) == [17, 18, 19, 20]


def test_a_cubed_sphere_has_no_rim(tmp_path):
    run = write_imi(tmp_path)
    cells = np.arange(24).reshape(6, 2, 2) % 20 + 1.0
    xr.Dataset({"StateVector": (("nf", "Ydim", "Xdim"), cells)}).to_netcdf(tmp_path / "StateVector.nc")
    assert_solves(imi(tmp_path), run)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"Species": "CO2"}, "Species: CO2"),
        ({"Gamma": [-1]}, "config_imi.yml, Gamma is -1"),
        ({"StartDate": "May"}, "StartDate is 'May'"),
        ({"EndDate": 20200401}, "not after its start"),
        ({"OptimizeBCs": False}, "K has 24 columns.*OptimizeBCs"),
        ({"nBufferClusters": 20}, "leaves none"),
        ({"OffDiagonalPriorCov": True}, "no prior_norm_error_covariance.npz"),
        ({"Gamma": list(range(1, 50)), "ObsError": list(range(1, 50))}, "2,401 combinations"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, keys, message):
    write_imi(tmp_path)
    configure(tmp_path, **keys)
    with pytest.raises(fd.InputError, match=message):
        imi(tmp_path)
