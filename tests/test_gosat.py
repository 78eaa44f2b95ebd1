"""Real GOSAT soundings and their NAME footprints, against the checks that come with them."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import fipsdask as fd
from fipsdask.pipeline.job import prepare
from fipsdask.pipeline.stages import ingest
from fipsdask.study.settings.loading import load
from tests.pipeline.running import execute

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared/data/gosat"
SOUNDINGS = DATA / "gosat-fts_gosat_20130101_ch4-column.nc"
pytestmark = pytest.mark.skipif(not DATA.exists(), reason=f"needs the folder {DATA}")


def first_and_mean(values):
    return [np.asarray(values)[0], np.mean(values)]


def test_brazil(tmp_path):
    (folder := tmp_path / "pipelines").mkdir()
    (folder / "gosat").symlink_to(DATA)
    (folder / "columns.toml").write_text((ROOT / "pipelines/columns.toml").read_text())
    job = ingest(prepare(load(folder / "columns.toml")))
    problem, terms = job.problem, fd.readers.observations(SOUNDINGS, max_level=17)["prior_terms"]
    assert not job.built.left_out
    np.testing.assert_allclose(problem.obs.values, xr.load_dataset(SOUNDINGS)["xch4"])
    np.testing.assert_allclose(first_and_mean(terms), [54.8566, 48.3863], atol=1e-4)
    signal = (problem.forward @ problem.prior).values
    np.testing.assert_allclose(first_and_mean(signal), [0.778696, 5.119983], rtol=1e-5)
    np.testing.assert_allclose(first_and_mean(problem.offset.values - terms), [1750.703, 1732.435], atol=1e-3)
    total = execute(job).tables["brazil"].values.iloc[0]
    found = total[["prior_mean", "posterior_mean", "posterior_std"]].astype(float)
    np.testing.assert_allclose(found, [32.97, 31.18, 3.51], atol=0.005)
