"""A Study gives what its run file gives, from files and from objects."""

import gc
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask import durations
from fipsdask.study import Background, Errors, Footprints, Observations, Sector, State, Totals
from tests.towers import HOURS, Campaign, elements, gridded


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    return Campaign(tmp_path_factory.mktemp("campaign")).write()


@pytest.fixture
def keys(campaign):
    return {key: own for key, own in tomllib.loads(campaign.run_file().read_text()).items() if key != "output"}


def numbers(study):
    problem = study.problem()
    found = problem.forward.dense(), problem.obs.values, problem.obs_cov.dense(), study.weights("nations").dense()
    return np.concatenate([*map(np.ravel, found), problem.offset.values])


@pytest.fixture(scope="module")
def expected(campaign):
    return numbers(fd.Study.from_file(campaign.run_file()))


def as_objects(campaign):
    folder = campaign.folder
    return {
        "species": "ch4",
        "footprints": Footprints(files=[campaign.paths[0], *map(xr.load_dataset, campaign.paths[1:])]),
        "observations": Observations(files=fd.readers.observations(folder / "obs.csv"), units="ppb"),
        "state": State(step="1 month"),
        "sectors": {
            "farms": Sector(files=fd.readers.flux(folder / "farms.nc", units="g/m2/s", species="ch4"), std=0.5)
        },
        "background": Background(value="1.9 ppm"),
        "errors": Errors(std="4 ppb"),
        "totals": {"nations": Totals(mask=xr.load_dataset(folder / "mask.nc"))},
    }


def test_totals_follow_the_dense_formulas(campaign, keys):
    study = fd.Study(keys | {"aggregates": {"mean": {"statistic": "mean"}}}, campaign.folder)
    pattern = campaign.flux[..., None] * elements(HOURS.month, np.arange(24).reshape(4, 6))
    _, mean, covariance, _ = campaign.answer(pattern, 0.5)
    posterior, W = fd.solve(study.problem()), study.weights("nations")
    np.testing.assert_allclose((W @ posterior.mean).values + study.constant("nations").values, mean, rtol=1e-5)
    np.testing.assert_allclose(posterior.cov(W).dense(), covariance, rtol=1e-4)
    assert (study.weights("mean") @ study.problem().prior).values == pytest.approx([1])
    with pytest.raises(fd.InputError, match=r"no table 'nation'. Did you mean 'nations'"):
        study.weights("nation")


def test_a_fixed_sector_is_the_constant(campaign, keys):
    keys["sectors"]["other"] = {"files": "farms.nc", "state": "fixed"}
    study = fd.Study(keys, campaign.folder)
    prior = study.weights("nations") @ study.problem().prior
    np.testing.assert_allclose(study.constant("nations").values, prior.values)


def test_objects_give_what_their_files_give(campaign, expected):
    np.testing.assert_allclose(numbers(fd.Study(as_objects(campaign))), expected, rtol=1e-12)


def test_tables_and_maps_in_other_forms(campaign, keys, expected):
    table = pd.read_csv(campaign.folder / "obs.csv", parse_dates=["time"]).set_index(["site", "time"])
    table.attrs["units"] = "ppb"
    keys["observations"] = {"files": (table[:5], table[5:])}
    keys["sectors"]["farms"]["files"] = xr.load_dataarray(campaign.folder / "farms.nc").chunk(time=3).rename(None)
    keys["totals"]["nations"] = {"mask": fd.readers.regions(campaign.folder / "mask.nc")}
    keys["totals"]["nations"]["regions"] = np.array(["Sea", "<b>x</b>", "=1+1"])
    np.testing.assert_allclose(numbers(fd.Study(keys, campaign.folder)), expected, rtol=1e-12)


def test_a_flux_keeps_its_element_and_its_valid_range(campaign, keys, tmp_path):
    data = gridded("flux", 1e-9 * np.arange(1, 25).reshape(4, 6), "kg/m2/s")
    data["flux"].attrs |= {"long_name": "emission expressed as carbon", "valid_range": np.int16([1, 20])}
    data.to_netcdf(
        path := tmp_path / "c.nc", encoding={"flux": {"dtype": "i2", "scale_factor": 1e-9, "_FillValue": -1}}
    )
    first, *others = (
        numbers(fd.Study(keys | {"sectors": {"a": {"files": given, "std": 1}}}, campaign.folder))
        for given in (path, fd.readers.flux(path), xr.load_dataset(path))
    )
    for other in others:
        np.testing.assert_allclose(other, first, rtol=1e-12)


def test_python_values_mean_what_their_texts_do(campaign, keys):
    def settings(state, **sector):
        return fd.Study(keys | {"state": state, "sectors": {"a": sector}}, campaign.folder).settings

    texts = {"start": "2024-01-31", "end": "2024-02-02", "step": "1h30min"}
    values = State(start=pd.Timestamp("2024-01-31"), end=np.datetime64("2024-02-02", "ns"), step=pd.Timedelta("90min"))
    sector = {"std": np.float32(0.5), "coarsen": (np.int64(2), 2), "timescale": np.timedelta64(2, "D"), "length": None}
    assert settings(values, files=Path("a.nc"), **sector) == settings(
        texts, files="a.nc", std=0.5, coarsen=2, timescale="2D"
    )


def test_a_timedelta_without_a_unit_is_no_length_of_time():
    with pytest.deprecated_call():
        value = np.timedelta64(3)
    with pytest.raises(ValueError, match="must be a length of time"):
        durations.length(value)


@pytest.mark.parametrize("value", ["", "5", 5, "1m", "-1h", "0s", "1.5 months", "1 month 2D", "h min"])
def test_what_is_no_length_of_time(value):
    with pytest.raises(ValueError, match="must be a length of time"):
        durations.length(value)


def test_faults_name_keys(campaign, keys):
    with pytest.raises(fd.InputError, match=r"'sectors.NAME' needs the std of its prior"):
        Sector(files="a.nc")
    with pytest.raises(fd.InputError, match=r"^'state.step' must be a length of time .*, not 3\.$"):
        fd.Study(keys | {"state": {"step": 3}})
    with pytest.raises(fd.InputError, match="the key 'output'"):
        fd.Run(fd.Study(keys))
    keys["sectors"]["farms"]["files"] = gridded("flux", np.ones((4, 6)))["flux"]
    with pytest.raises(fd.InputError, match=r"The flux in the DataArray under 'sectors.farms.files' states no units"):
        fd.Study(keys, campaign.folder).problem()


def test_a_problem_outlives_its_study_and_a_saved_posterior_both(campaign, keys, tmp_path):
    problem = fd.Study(keys | {"workdir": tmp_path / "work"}, campaign.folder).problem()
    gc.collect()
    (posterior := fd.solve(problem)).to_zarr(tmp_path / "posterior.zarr")
    variances = posterior.variances.values
    del problem, posterior
    gc.collect()
    assert not list((tmp_path / "work").iterdir())
    saved = fd.open_posterior(tmp_path / "posterior.zarr")
    np.testing.assert_allclose(fd.solve(saved.problem).variances.values, variances)


def test_assembled_problems_from_objects():
    rng = np.random.default_rng(0)
    H, y = rng.random((9, 2)), rng.random(9)
    table = {"table": pd.DataFrame({"a": H[:, 0], "b": H[:, 1], "y": y}), "response": "y", "predictors": ("a", "b")}
    data = xr.Dataset({"H": (("obs", "state"), H), "y": ("obs", y)})
    matrices = {"file": data, "forward": "H", "obs": "y", "obs_std": 1, "prior": 0, "prior_std": 1}
    regression = fd.Study({"regression": table | {"intercept": False, "noise_std": 1, "prior_std": 1}}).problem()
    for problem in (regression, fd.Study({"matrices": matrices}).problem()):
        gc.collect()
        np.testing.assert_allclose(fd.solve(problem).mean.values, np.linalg.solve(H.T @ H + np.eye(2), H.T @ y))
    assert fd.Study({"problem": regression}).problem() is regression


@pytest.mark.slow
def test_runs_on_a_cluster_follow_the_content(campaign, expected, client, tmp_path, monkeypatch):
    def is_current(settings, publish=False):
        with fd.Run(fd.Study(settings | {"output": tmp_path, "cluster": cluster})) as run:
            was_current = run.is_current
            if publish:
                run.publish()
                assert {"nations", "total"} & set(run.tables()) == {"nations" if "totals" in settings else "total"}
            return was_current

    monkeypatch.setattr("fipsdask.report.canvas.svg", lambda draw: b"")
    cluster = {"address": client.scheduler.address, "dashboard": False}
    study = fd.Study(as_objects(campaign))
    np.testing.assert_allclose(numbers(study), expected, rtol=1e-12)
    assert not is_current(as_objects(campaign), publish=True)
    assert is_current(as_objects(campaign))
    (changed := as_objects(campaign))["observations"].files[0].data.loc[3, "value"] += 1e-9
    assert not is_current(changed)
    assert is_current(as_objects(campaign))

    assert not is_current({"problem": study.problem()}, publish=True)
    assert not list(tmp_path.glob(".fipsdask/objects/*"))
    assert is_current({"problem": fd.Study(as_objects(campaign)).problem()})
    assert not is_current({"problem": fd.Study(changed).problem()})


def test_a_mask_that_the_notebook_holds_open(campaign, keys, expected):
    with xr.open_dataset(campaign.folder / "mask.nc") as mask:
        keys["totals"] |= {"again": {"mask": mask}, "and again": {"mask": "mask.nc"}}
        for _ in range(2):
            np.testing.assert_allclose(numbers(fd.Study(keys, campaign.folder)), expected)
