"""Soundings against column footprints, and baselines from the boundary, by sums that can be done by hand."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.pipeline.products import mole_fractions

GRID = {"lat": [52.0, 52.5], "lon": [1.0, 1.5]}
TIMES = pd.Timestamp("2020-07-10 12:00") + pd.to_timedelta([5.5, 9.5, 13.5], "s")
LATS = np.array([52.1, 52.2, 52.3])
W, A, PRIOR = np.array([0.5, 0.3, 0.2]), np.array([1.0, 0.9, 0.6]), np.array([1850.0, 1800.0, 1500.0])
KERNEL_SUM, TERMS = 0.77, 0.3 * 0.1 * 1800 + 0.2 * 1500  # for two levels
BOUNDARY = 'boundary = { files = "edges.nc" }'


def footprints(shares=KERNEL_SUM, **attributes):
    """Return footprints whose signals are 1, 2 and 3 ppb."""
    values = np.arange(1.0, 4)[:, None, None] * np.full((3, 2, 2), 0.25)
    data = xr.Dataset(
        {"fp": (("time", "lat", "lon"), values, {"units": "(mol/mol)/(mol/m2/s)"})},
        {"time": ("time", TIMES, {"period": "60 s"}), "height": [500.0], **GRID},
        attributes,
    ).assign(release_lat=("time", LATS), release_lon=("time", np.full(3, 1.2)))
    for side, along in zip("nesw", ["lon", "lat"] * 2, strict=True):
        data[f"particle_locations_{side}"] = ("time", "height", along), np.full((3, 1, 2), shares / 8)
        data[f"mean_age_particles_{side}"] = ("time", "height", along), np.tile([100.0, 300.0], (3, 1, 1))
    return data


def soundings(times=TIMES, lats=LATS):
    count = len(times)
    profiles = {"pressure_weights": W, "xch4_averaging_kernel": A, "ch4_profile_apriori": PRIOR}
    return xr.Dataset(
        {name: (("time", "lev"), np.tile(own, (count, 1))) for name, own in profiles.items()}
        | {
            "xch4": ("time", 1800.0 + np.arange(count), {"units": "1e-9"}),
            "xch4_uncertainty": ("time", 6.0 + np.arange(count), {"units": "1e-9"}),
            "lat": ("time", lats),
            "lon": ("time", np.full(count, 1.2)),
        },
        {"time": times},
        {"platform": "GOSAT"},
    )


def table(**more):
    return pd.DataFrame({"site": "SAT", "time": TIMES, "value (ppb)": 1450.0, "lat": LATS, "lon": 1.2} | more)


@pytest.fixture
def run(tmp_path, built):
    xr.DataArray(np.full((2, 2), 1e-9), GRID, name="flux", attrs={"units": "mol/m2/s"}).to_netcdf(tmp_path / "flux.nc")
    sides = zip("nesw", ["lon", "lat"] * 2, strict=True)
    edges = {f"vmr_{side}": (("height", along), np.full((1, 2), 1900.0), {"units": "ppb"}) for side, along in sides}
    xr.Dataset(edges, {"height": [500.0], **GRID}).to_netcdf(tmp_path / "edges.nc")

    def job(feet=None, obs=None, keys="", obs_keys="", background='value = "1900 ppb"', more=""):
        (footprints(max_level=2) if feet is None else feet).to_netcdf(tmp_path / "SAT-BRAZIL_202007.nc")
        obs = soundings() if obs is None else obs
        (obs.to_csv if isinstance(obs, pd.DataFrame) else obs.to_netcdf)(tmp_path / "obs.dat")
        (tmp_path / "run.toml").write_text(
            f'output = "out"\nspecies = "ch4"\n[[footprints]]\nfiles = "SAT*.nc"\n{keys}\n'
            f'[[observations]]\nfiles = "obs.dat"\n{obs_keys}\n[sectors.all]\nfiles = "flux.nc"\nstd = 0.5\n'
            f'[background]\n{background}\n[errors]\nstd = "2 ppb"\n{more}'
        )
        return built(tmp_path / "run.toml")

    return job


@pytest.mark.parametrize("background", ['value = "1900 ppb"', BOUNDARY])
def test_a_column_holds_its_prior_terms_and_a_share_of_the_background(run, background):
    problem = run(background=background, more='[background.offsets]\nstd = "5 ppb"').problem
    np.testing.assert_allclose(problem.obs.values, [1800, 1801, 1802])
    np.testing.assert_allclose(problem.offset.values, TERMS + KERNEL_SUM * 1900)
    np.testing.assert_allclose((problem.forward @ problem.prior).values, [1, 2, 3])
    np.testing.assert_allclose(problem.forward.dense()[:, -1], KERNEL_SUM)


def test_place_decides_among_periods_that_overlap(run):
    times = [TIMES[2], TIMES[2], TIMES[0] - pd.Timedelta("0.4s"), TIMES[2], TIMES[2] + pd.Timedelta("3D")]
    job = run(obs=soundings(times, [52.3, 52.2, 52.1, 40, 52.3]))
    np.testing.assert_allclose(job.problem.obs.values, [1802, 1801, 1800])
    assert job.built.left_out == {
        ("observations", "no footprint at its place and time"): 1,
        ("observations", "outside the period"): 1,
    }


@pytest.mark.parametrize(("key", "r"), [("", 0.55), ("error_correlation = 0", 0), ("error_correlation = 1", 1)])
def test_soundings_that_share_a_footprint_have_correlated_errors(run, key, r):
    obs = soundings(TIMES, [52.08, 52.1, 52.12])
    problem, stds = run(obs=obs, keys='radius = "3 km"', obs_keys=key).problem, np.array([6, 7, 8])
    covariance = np.outer(stds, stds) * (r + (1 - r) * np.eye(3))
    np.testing.assert_allclose(problem.obs.values, [1801])
    np.testing.assert_allclose(problem.obs_cov.variances.values, covariance.mean() + 2**2)


def test_a_top_cuts_the_layer_that_holds_it(run):
    inside = 1 - 410.61 / 1013.25 - W[0]  # the standard atmosphere has 410.61 hPa at 7 km
    offset = run(footprints(), keys='top = "7 km"').problem.offset.values
    np.testing.assert_allclose(offset, W @ PRIOR + 0.5 * 50 + inside * 0.9 * 100, atol=0.01)


def test_values_may_have_lost_their_prior_terms(run):
    keys = "prior_terms_removed = true"
    np.testing.assert_allclose(run(obs_keys=keys).problem.offset.values, KERNEL_SUM * 1900)
    np.testing.assert_allclose(run(obs=table(), obs_keys=keys, background=BOUNDARY).problem.offset.values, 1463)
    np.testing.assert_allclose(run(obs=table(), obs_keys=f"{keys}\nkernel_sum = 0.5").problem.offset.values, 950)


def test_openghgs_reduced_columns_need_no_key(run):
    obs = xr.Dataset(
        {"mf": ("time", [1450.0, 1451, 1452], {"units": "1e-9"}), "mf_prior_factor": ("time", [54.0] * 3)},
        {"time": TIMES},
        {"site": "SAT", "species": "CH4", "max_level": 2},
    )
    problem = run(obs=obs, background=BOUNDARY).problem
    np.testing.assert_allclose(problem.obs.values, [1450, 1451, 1452])
    np.testing.assert_allclose(problem.offset.values, KERNEL_SUM * 1900)
    with pytest.raises(fd.InputError, match="'max_level' 1"):
        run(obs=obs.assign_attrs(max_level=1), background=BOUNDARY)


def test_soundings_meet_x_stilts_columns(run, built, tmp_path):
    run()
    (tmp_path / "SAT-BRAZIL_202007.nc").unlink()
    for k, lat in enumerate(LATS, 1):
        foot = xr.DataArray(np.full((2, 2), k / 4), GRID, name="foot", attrs={"units": "ppm (umol-1 m2 s)"})
        foot.to_netcdf(tmp_path / f"SAT_202007101200_1.2_{lat}_X_CH4_foot.nc")
    path = tmp_path / "run.toml"
    path.write_text(path.read_text().replace('"SAT*.nc"', '"SAT*.nc"\nmax_level = 2'))
    problem = built(path).problem
    np.testing.assert_allclose(problem.obs.values, [1800, 1801, 1802])
    np.testing.assert_allclose((problem.forward @ problem.prior).values, [1, 2, 3])
    np.testing.assert_allclose(problem.offset.values, TERMS + KERNEL_SUM * 1900)


def test_a_gap_in_a_profile_is_counted(run):
    (obs := soundings())["ch4_profile_apriori"][1, 2] = -9999.99
    assert run(obs=obs).built.left_out["observations", "a gap in its kernel or prior profile"] == 1


@pytest.mark.parametrize("shares", [0.97, 1.005])
def test_shares_that_miss_their_sum_do_not_become_emissions(run, shares):
    np.testing.assert_allclose(run(footprints(shares), table(), background=BOUNDARY).problem.offset.values, 1900)


def test_the_shares_of_a_column_may_count_all_its_levels(run):
    problem = run(footprints(0.996, max_level=2), background=BOUNDARY).problem
    np.testing.assert_allclose(problem.offset.values, TERMS + KERNEL_SUM * 1900)


def test_a_short_lived_gas_decays_on_its_way_from_the_boundary(run):
    problem = run(footprints(0.99, species="ch4", species_lifetime_hrs="400.0"), table(), background=BOUNDARY).problem
    np.testing.assert_allclose(problem.offset.values, 1900 * (np.exp(-0.25) + np.exp(-0.75)) / 2)


def test_a_period_without_observations_says_why(run, caplog):
    assert not len(run(obs=soundings(TIMES + pd.Timedelta("365D"))).problem.obs)
    assert "obs.dat run from 2021-07-10 12:00" in caplog.text
    assert not len(run(obs=soundings().assign(xch4_quality_flag=("time", [1, 1, 1]))).problem.obs)
    assert "obs.dat (flagged: 3)" in caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"obs": table()}, "obs.dat has no averaging kernel"),
        ({"obs": soundings().drop_vars("xch4_averaging_kernel")}, "obs.dat has no averaging kernel"),
        ({"obs": table(), "obs_keys": "prior_terms_removed = true"}, "like kernel_sum"),
        ({"feet": footprints()}, "202007.nc is the footprint of a point"),
        ({"feet": footprints(inlet_height="column")}, "202007.nc does not say how far up"),
        ({"feet": footprints(max_level=4)}, "obs.dat: The soundings have 3 levels"),
        ({"keys": "max_level = 3"}, "states that its 'max_level' is 2"),
        ({"feet": footprints(max_level=1), "background": BOUNDARY}, "sum to 0.77 .* not to 0.5"),
        ({"feet": footprints(0.5), "obs": table(), "background": BOUNDARY}, r"202007.nc the shares particle_locations"),
        ({"feet": footprints(0), "obs": table(), "background": BOUNDARY}, r"no boundary values: 3.*edges.nc"),
        ({"obs": soundings(TIMES, LATS + 5)}, r"No observation in .*obs.dat .*place and time: 3.*202007.nc"),
    ],
)
def test_faults_are_named(run, given, message):
    with pytest.raises(fd.InputError, match=message):
        run(**given)


@pytest.mark.parametrize("background", ['value = "1900 ppb"', 'boundary = { files = "edges.nc", std = 0.01 }'])
def test_the_baseline_of_a_column_holds_all_but_the_emissions(run, background):
    job = run(background=background, more='[background.offsets]\nstd = "5 ppb"')
    posterior = fd.solve(job.problem)
    (found,) = mole_fractions.datasets(job.built, posterior, None, ["ch4"])
    emitted = np.array([1, 2, 3]) * posterior.mean["all"].mean()
    np.testing.assert_allclose(1e9 * found["mf_bc_prior"], TERMS + KERNEL_SUM * 1900)
    np.testing.assert_allclose(1e9 * found["mf_all_posterior"], emitted)
    np.testing.assert_allclose(1e9 * found["mf_bc_posterior"], posterior.modeled_obs.values - emitted)
    np.testing.assert_allclose(1e9 * found["mf_posterior"], posterior.modeled_obs.values)
