"""Stores that earlier releases wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from fipsdask.store.manifest import sealed


def test_format_1(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format1.zip"), tmp_path)
    H, y, km = np.array([[1.0, 0, 0], [0, 1, 2], [1, 1, 0]]), np.array([2.0, 7, 4]), np.array([0.0, 1, 3])
    B, x0 = 4 * np.exp(-abs(km[:, None] - km) / 2), np.array([1.0, 2, 3])
    gain = B @ H.T @ np.linalg.inv(H @ B @ H.T + 0.25 * np.eye(3))
    mean = x0 + gain @ (y - 0.25 - H @ x0)
    for posterior in (
        fd.solve(fd.open_problem(tmp_path / "problem.zarr")),
        fd.open_posterior(tmp_path / "posterior.zarr"),
    ):
        assert list(posterior.problem.left_out["y"]) == ["town"]
        np.testing.assert_allclose(posterior.mean.values, mean)
        np.testing.assert_allclose(posterior.cov().dense(), B - gain @ H @ B, atol=1e-12)
        np.testing.assert_allclose(posterior.modeled_obs.values, H @ mean + 0.25)


def test_format_2_keeps_an_unnamed_level_correlated_and_its_appends_independent(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format2.zip"), tmp_path)
    apart = 1 - np.eye(2)
    B, R = np.kron(np.exp(-apart / 2), np.ones((2, 2))), np.kron(np.eye(2), np.exp(-apart / 3))
    gain = B @ np.linalg.inv(B + R)
    fd.open_problem(tmp_path / "problem.zarr").to_zarr(tmp_path / "copy.zarr")
    for posterior in (
        fd.solve(fd.open_problem(tmp_path / "copy.zarr")),
        fd.open_posterior(tmp_path / "posterior.zarr"),
    ):
        np.testing.assert_allclose(posterior.mean.values, gain @ np.arange(4))
        np.testing.assert_allclose(posterior.cov().dense(), B - gain @ B, atol=1e-12)
    rows = fd.Space({"y": pd.Index([4], name="hour")})
    forward = fd.Operator(np.ones((1, 4)), rows, posterior.space)
    with pytest.raises(fd.InputError, match="several earlier appends"):
        fd.append(tmp_path / "problem.zarr", fd.Vector(1, rows), fd.Exponential("hour", 3.0), forward)


def test_a_covariance_of_a_later_version_is_refused(tmp_path):
    fd.examples.two_regions().to_zarr(tmp_path / "problem.zarr")
    root = tmp_path / "problem.zarr" / "zarr.json"
    group = json.loads(root.read_text())
    manifest = group["attributes"]["fipsdask"]
    manifest["content"]["prior"]["covariance"]["kind"] = "cauchy"
    manifest.update(sealed(manifest["content"]))
    root.write_text(json.dumps(group))
    with pytest.raises(fd.StoreError, match="newer kind, 'cauchy'"):
        fd.open_problem(tmp_path / "problem.zarr")
