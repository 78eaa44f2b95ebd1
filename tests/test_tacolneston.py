"""Real files from the Tacolneston tower, against the checks that come with them and against plain xarray."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.pipeline.job import prepare
from fipsdask.pipeline.stages import ingest
from fipsdask.study.settings.loading import load
from tests.pipeline.running import execute

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared/data/tacolneston"
FOOTPRINTS = DATA / "TAC-100magl_UKV_co2_TEST_201407.nc"
pytestmark = pytest.mark.skipif(not DATA.exists(), reason=f"needs the folder {DATA}")


@pytest.fixture
def example(tmp_path):
    """Read the files of the tower example, with some of its text replaced."""
    shutil.copytree(DATA, tmp_path / "pipelines/tacolneston")

    def built(old="", new=""):
        (path := tmp_path / "pipelines/tower.toml").write_text(
            (ROOT / "pipelines/tower.toml").read_text().replace(old, new)
        )
        return ingest(prepare(load(path)))

    return built


def signal(problem, block):
    own = problem.prior.space.slices[block]
    return problem.forward.dense()[:, own] @ problem.prior.values[own]


def test_the_example_reproduces_the_checks(example):
    job = example('TEST_*.nc"', 'TEST_*.nc"\ntime_resolved = false')
    problem, ocean = job.problem, job.problem.offset.values - 392
    feet = xr.load_dataset(FOOTPRINTS)["fp"]
    flux = xr.load_dataset(DATA / "co2-rtot-cardamom-2hr_TEST_2014.nc")["flux"].assign_coords(
        lat=feet.lat, lon=feet.lon
    )
    # The published check takes the step that holds the hour. A run must take the mean of the day.
    held = 1e6 * (feet * flux.reindex(time=feet["time"], method="ffill")).sum(["lat", "lon"])
    first = np.minimum(feet["time"].dt.floor("D").values, flux["time"].values[-1] - np.timedelta64(22, "h"))
    daily = xr.concat([flux.sel(time=slice(day, day + np.timedelta64(23, "h"))).mean("time") for day in first], "time")
    np.testing.assert_allclose(signal(problem, "respiration"), 1e6 * (feet * daily).sum(["lat", "lon"]), 1e-6)
    for found, first, mean in [
        (problem.obs.values, 396.4478, 396.3159),
        (held.values, 4.31328, 4.81281),
        (ocean, -0.0306986, -0.0247048),
    ]:
        assert len(found) == 73
        assert [found[0], found.mean()] == pytest.approx([first, mean], rel=2e-6)
    results = execute(job)
    assert 0 < results.tables["uk"].values["posterior_std"][0] < results.tables["uk"].values["prior_std"][0]
    assert "United Kingdom" in (job.output.folder / "report.html").read_text("utf-8")


def test_the_python_readers_meet():
    H, ocean = fd.readers.footprints(FOOTPRINTS), xr.load_dataset(DATA / "co2-nemo-ocean-mth_TEST_2014.nc")["flux"]
    found = 1e6 * (H @ fd.Vector.from_xarray(ocean.squeeze(drop=True), block="flux", missing="zero")).values
    assert [found[0], found.mean()] == pytest.approx([-0.0306986, -0.0247048], rel=2e-6)
    W = fd.aggregate.sum(H.cols, by=fd.readers.regions(DATA / "country_EUROPE.nc"))
    assert sorted(W.dense().sum(axis=1)) == [2, 50, 92]


def test_time_resolved_footprints_are_used_unasked(example):
    job = example()
    feet = xr.load_dataset(FOOTPRINTS)["fp_HiTRes"].dropna("time")
    flux = xr.load_dataset(DATA / "co2-rtot-cardamom-2hr_TEST_2014.nc")["flux"].assign_coords(
        lat=feet.lat, lon=feet.lon
    )
    then = feet["time"] - feet["H_back"] * np.timedelta64(1, "h")
    monthly = flux.groupby("time.month").mean().sel(month=then.dt.month)
    seen = flux.rename(time="start").sel(start=then, method="ffill").where(feet["H_back"] < 26, monthly)
    np.testing.assert_allclose(signal(job.problem, "respiration"), 1e6 * (feet * seen).sum(["lat", "lon", "H_back"]))
    assert job.built.left_out["footprints", "holds only fills"] == 36
    assert job.problem.prior.space["respiration"][0][0] == pd.Timestamp("2014-06-29")


def test_the_crop_is_refused_for_a_boundary(example):
    given = '[background.boundary]\nfiles = "tacolneston/co2_TEST_201407.nc"\n'
    with pytest.raises(fd.InputError, match=r"TEST_201407.nc the shares particle_locations_\* sum to 0.0"):
        example('[background]\nvalue = "392 ppm"', given)


def test_the_study_in_the_docs_equals_the_run_file(example, tmp_path, monkeypatch):
    job, found = example(), {}
    monkeypatch.chdir(tmp_path / "pipelines")
    exec((ROOT / "docs/study.md").read_text("utf-8").split("```python\n")[1].split("```")[0], found)
    problem = found["study"].problem()
    assert (problem.prior.space, problem.obs.space) == (job.problem.prior.space, job.problem.obs.space)
    np.testing.assert_allclose(problem.forward.dense(), job.problem.forward.dense(), rtol=1e-12)
    table = execute(job).tables["uk"].values
    np.testing.assert_allclose([found["total"], found["std"]], table[["posterior_mean", "posterior_std"]].T, rtol=1e-9)
