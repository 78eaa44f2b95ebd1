"""The [imi] section."""

import tomllib
from pathlib import Path

import numpy as np
import pytest

import fipsdask as fd
from fipsdask.building.imi import build
from fipsdask.config.assembled import Imi
from tests.imi_files import posterior_mean, write_imi


def section(place, **keys):
    return Imi.model_validate({"folder": "."} | keys, context={"folder": place})


def test_the_example_reads_what_it_declares(tmp_path):
    example = tomllib.loads((Path(__file__).parents[2] / "pipelines/satellite.toml").read_text("utf-8"))
    settings = section(tmp_path / "pipelines", **example["imi"])
    run = write_imi(settings.folder)
    assert settings.inputs == {path for path in tmp_path.rglob("*") if path.is_file()}
    np.testing.assert_allclose(fd.solve(build(settings).problem).mean.values, posterior_mean(run), rtol=1e-8)


def test_what_is_left_out_is_counted_by_reason(tmp_path):
    run = write_imi(tmp_path)
    run.table[:3, 0] = run.variances[2:4] = np.nan
    np.savez(tmp_path / "inversion/obs_satellite.npz", obs_satellite=run.table[:, 0])
    np.savez(tmp_path / "inversion/so_super.npz", so_15=run.variances)
    built = build(section(tmp_path, prior_error=0.25, boundary_error=5))
    assert built.left_out == {
        ("observations", "no observed value"): 3,
        ("observations", "no positive error variance"): 1,
    }
    assert "20 emission scale factors, then 4 boundary offsets" in built.notes[0]
    run.std /= 2
    np.testing.assert_allclose(fd.solve(built.problem).mean.values, posterior_mean(run, slice(4, None)), rtol=1e-8)


def test_an_unknown_factor_corrects_the_errors(tmp_path):
    write_imi(tmp_path, "orbits")
    built = build(section(tmp_path, obs_error=5, obs_error_factor={"prior": "flat"}))
    assert fd.solve(built.problem).unknowns.loc["obs_error_factor", "mean"] == pytest.approx(3, rel=0.2)
