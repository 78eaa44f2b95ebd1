"""Stores that earlier releases wrote."""

import shutil
from pathlib import Path

import numpy as np

import fipsdask as fd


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
