"""Posteriors with Unknowns that version 0.3.0 saved: one rightly, and two with wrong numbers."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import fipsdask as fd
from fipsdask.store.posterior import load_posterior


@pytest.fixture
def saved(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("unknowns-0.3.0.zip"), tmp_path)
    return tmp_path


def test_a_right_one_stays_as_it_is(saved, caplog):
    posterior = fd.open_posterior(saved / "ppb.zarr")
    assert posterior.mean.values == load_posterior(saved / "ppb.zarr")[1].mean
    np.testing.assert_allclose(posterior.variances.values**0.5, 0.022027, rtol=1e-3)
    assert not caplog.records


def test_one_in_mole_fractions_is_corrected_once(saved, caplog):
    right, corrected = (fd.open_posterior(saved / f"{name}.zarr") for name in ("ppb", "fraction"))
    assert "wrong for 1 of its 1 elements" in caplog.text
    caplog.clear()
    corrected.to_zarr(saved / "again.zarr")
    for posterior in corrected, fd.open_posterior(saved / "again.zarr"):
        np.testing.assert_allclose(posterior.mean.values, right.mean.values, rtol=1e-5)
        np.testing.assert_allclose(posterior.variances.values, right.variances.values, rtol=1e-4)
    assert not caplog.records


@pytest.mark.slow
def test_a_lognormal_one_regains_its_correlation(saved, caplog):
    np.testing.assert_allclose(fd.open_posterior(saved / "lognormal.zarr").mean.values, [3, 2.7], rtol=0.07)
    assert "has been solved again" in caplog.text
