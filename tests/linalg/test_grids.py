"""Kernels that go through the Fourier transform, held against dense ones from textbook formulas."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fipsdask as fd
from fipsdask.linalg.covariances import circulant, composites, grid_roots, gridded, structures, varying
from fipsdask.linalg.covariances.gridded import GridKernel
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.factorization import root_of

DECAYS = {
    "exponential": (fd.Exponential, lambda d: np.exp(-d)),
    "gaussian": (fd.Gaussian, lambda d: np.exp(-(d**2) / 2)),
    "matern": (fd.Matern, lambda d: (1 + 3**0.5 * d) * np.exp(-(3**0.5) * d)),
}
NORTH = 40 + 1.1 * np.arange(9)
GRIDS = {  # the rows, the columns, the metric and a length
    "regional": (NORTH, -5 + 0.704 * np.arange(13), "great_circle", 90.0),
    "chord": (NORTH, -5 + 0.704 * np.arange(13), "chord", 90.0),
    "uneven latitudes": (np.array([-90, -61, -60, -7.5, 0, 3, 44, 88.8, 90]), np.arange(0, 150, 10.0), "chord", 700.0),
    "across 180": (NORTH, (173.3 + 1.4 * np.arange(12) + 180) % 360 - 180, "great_circle", 150.0),
    "across 0": (NORTH, (353.3 + 1.4 * np.arange(12)) % 360, "great_circle", 150.0),
    "globe": (np.arange(-80, 81, 20.0), np.arange(-180, 180, 24.0), "great_circle", 9000.0),
    "globe with both ends": (np.arange(-80, 81, 20.0), np.arange(0, 361, 30.0), "great_circle", 3000.0),
    "coarsened": (np.r_[NORTH, 49.5], np.r_[0.9 * np.arange(12), 10.5], "great_circle", 90.0),
    "coarsened globe": (np.arange(-60, 61, 15.0), np.r_[-167.5 + 25 * np.arange(14), 175], "great_circle", 500.0),
    "projected": (5e6 + 1e3 * np.arange(9), 2e5 + 1.5e3 * np.arange(13), "euclidean", 2e3),
    "projected, padded": (1e3 * np.arange(11), 1e3 * np.arange(11), "euclidean", 2.5e3),
    "projected, uneven rows": (np.arange(9.0) ** 1.5, np.arange(13.0), "euclidean", 1.5),
    "projected, coarsened": (np.r_[np.arange(9.0), 8.75], np.r_[np.arange(12.0), 11.75], "euclidean", 1.2),
}


@pytest.fixture(autouse=True)
def small_grids_count(monkeypatch):
    monkeypatch.setattr(structures, "LARGE_KERNEL", 50)
    for module in (gridded, grid_roots):
        monkeypatch.setattr(module, "WAVE_ENTRIES", 5000)
    monkeypatch.setattr(circulant, "BAND_ROWS", 4)


def dense_kernel(index, metric, length, decay):
    north, east = (index.get_level_values(k).to_numpy(float) for k in (0, 1))
    if metric == "euclidean":
        return DECAYS[decay][1](np.hypot(north[:, None] - north, east[:, None] - east) / length)
    lat, lon = np.radians(north), np.radians(east)
    points = np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
    distance = np.linalg.norm(points[:, None] - points, axis=-1)
    if metric == "great_circle" and decay == "exponential":
        distance = 2 * np.arctan2(distance, np.linalg.norm(points[:, None] + points, axis=-1))
    return DECAYS[decay][1](6371 * distance / length)


def cells(north, east, metric):
    return pd.MultiIndex.from_product([north, east], names=["y", "x"] if metric == "euclidean" else ["lat", "lon"])


def built(index, metric, length, decay, std=1.0):
    model = DECAYS[decay][0](index.names, length, metric=metric).with_std(std)
    return model.build(fd.Space({"flux": index})).matrix


def kernel_in(matrix):
    return next(part for part in composites.walk(matrix) if isinstance(part, structures.Kernel))


def assert_product_and_root(matrix, expected, folder):
    identity = np.eye(len(expected))
    np.testing.assert_allclose(matrix.times(identity), expected, rtol=0, atol=1e-12)
    with Scratch(folder) as scratch:
        root = root_of(matrix, scratch)
        transposed = root.T @ identity
        np.testing.assert_allclose(root @ transposed, expected, rtol=0, atol=1e-11)
    np.testing.assert_allclose(transposed.T @ transposed, expected, rtol=0, atol=1e-11)
    return root


@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("grid", GRIDS)
def test_products_and_roots_are_exact(grid, decay, tmp_path):
    north, east, metric, length = GRIDS[grid]
    index = cells(north, east, metric)
    matrix = built(index, metric, length, decay)
    assert isinstance(kernel_in(matrix), GridKernel)
    root = assert_product_and_root(matrix, dense_kernel(index, metric, length, decay), tmp_path)
    assert root.shape[1] > len(index) or "globe" in grid


@settings(max_examples=25)
@given(st.sampled_from(list(GRIDS)), st.sampled_from(list(DECAYS)), st.floats(0.05, 30), st.integers(0, 999))
def test_masks_stds_orders_and_lengths(tmp_path_factory, grid, decay, stretch, seed):
    rng, (north, east, metric, length) = np.random.default_rng(seed), GRIDS[grid]
    index = cells(north, np.delete(east, 4), metric)
    index = index[rng.permutation(len(index))[: len(index) * 4 // 5]]
    std = rng.uniform(0, 1, len(index))
    matrix = built(index, metric, stretch * length, decay, std)
    assert isinstance(kernel_in(matrix), GridKernel)
    expected = std[:, None] * dense_kernel(index, metric, stretch * length, decay) * std
    assert_product_and_root(matrix, expected, tmp_path_factory.getbasetemp())


def test_a_root_is_padded_and_then_dense(tmp_path):
    index, widths = cells(np.arange(10.0), np.arange(10.0), "euclidean"), []
    for length in (0.5, 2.0, 40.0):
        matrix, expected = (make(index, "euclidean", length, "gaussian") for make in (built, dense_kernel))
        widths.append(assert_product_and_root(matrix, expected, tmp_path).shape[1])
    assert widths[0] == 18 * 18 < widths[1]
    assert widths[2] == 100


@pytest.mark.parametrize("length", [1500.0, 6000.0, 1e5])
def test_a_long_gaussian_has_a_root_where_the_step_does_not_divide_the_circle(length, tmp_path):
    index = cells(np.linspace(10, 79, 6), np.r_[-97.9 + 1.408 * np.arange(40), -42], "chord")[3:]
    matrix, expected = (make(index, "chord", length, "gaussian") for make in (built, dense_kernel))
    assert assert_product_and_root(matrix, expected, tmp_path).shape[1] != len(index)


def test_float32_longitudes_stand_for_their_grid():
    east = 250.1 + 0.352 * np.arange(14)
    index = cells(NORTH, east.astype(np.float32), "chord")
    matrix, everything = built(index, "chord", 90.0, "exponential"), np.arange(len(index))
    assert isinstance(kernel_in(matrix), GridKernel)
    product = matrix.times(np.eye(len(index)))
    np.testing.assert_allclose(product, matrix.entries(everything, everything), rtol=0, atol=1e-12)
    np.testing.assert_allclose(product, dense_kernel(index, "chord", 90.0, "exponential"), rtol=0, atol=2e-5)


def test_uneven_columns_are_not_moved(tmp_path):
    east = 0.352 * np.arange(14)
    east[6] += 1e-5
    index = cells(NORTH, east, "chord")
    matrix = built(index, "chord", 90.0, "exponential")
    assert not kernel_in(matrix).kept_entries
    assert_product_and_root(matrix, dense_kernel(index, "chord", 90.0, "exponential"), tmp_path)


@pytest.mark.parametrize("grid", ["coarsened", "projected"])
def test_an_unknown_length_keeps_the_grid(grid, tmp_path):
    north, east, metric, length = GRIDS[grid]
    index = cells(north, east, metric)
    matrix = built(index, metric, fd.Unknown("length", fd.Flat()), "exponential")
    matrix = varying.at(matrix, dict.fromkeys(varying.keys_of(matrix), length))
    assert isinstance(kernel_in(matrix), GridKernel)
    assert_product_and_root(matrix, dense_kernel(index, metric, length, "exponential"), tmp_path)
