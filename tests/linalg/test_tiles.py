"""Tiled matrices against their dense forms, with ragged edges and absent tiles."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fipsdask.errors import NotPositiveError
from fipsdask.linalg.arrays import offsets, spans
from fipsdask.linalg.tiles import Lower, Strips, Symmetric, lower_triangle, solve_checked
from fipsdask.runtime.scratch import Scratch
from fipsdask.solvers.gaussian.factorization import cholesky

EDGES = st.lists(st.integers(1, 6), min_size=1, max_size=5).map(lambda sizes: offsets(sizes).tolist())
SEEDS = st.integers(0, 999)


def tiles_of(matrix, edges):
    parts = spans(edges)
    tiles = {(i, j): matrix[parts[i], parts[j]].copy() for i, j in lower_triangle(len(parts))}
    return {place: tile for place, tile in tiles.items() if tile.any()}


def triangle(edges, rng):
    """A well-conditioned lower triangle in which half of the tiles below the diagonal are zero."""
    matrix, parts = np.tril(rng.normal(0, 0.3, (edges[-1],) * 2), -1) + 2 * np.eye(edges[-1]), spans(edges)
    for i, j in lower_triangle(len(parts)):
        matrix[parts[i], parts[j]] *= i == j or rng.random() < 0.5
    return matrix


def source_of(matrix):
    return lambda rows, columns: matrix[rows, columns].copy() if matrix[rows, columns].any() else None


@given(EDGES, st.booleans(), SEEDS)
def test_a_triangle_multiplies_and_solves(edges, transposed, seed):
    rng = np.random.default_rng(seed)
    dense, panel = triangle(edges, rng), rng.normal(size=(edges[-1], 3))
    panel[: rng.integers(edges[-1])] = 0
    panel = panel[::-1] if transposed else panel
    panel.flags.writeable = False
    lower, matrix = Lower(edges, tiles_of(dense, edges)), dense.T if transposed else dense
    np.testing.assert_allclose(lower.times(panel, transposed), matrix @ panel, atol=1e-12)
    np.testing.assert_allclose(matrix @ lower.solve(panel, transposed), panel, atol=1e-12)
    np.testing.assert_allclose(dense @ dense.T @ lower.solve_both(panel), panel, atol=1e-12)
    assert lower.log_det() == pytest.approx(np.linalg.slogdet(dense @ dense.T)[1])


@given(EDGES, SEEDS)
def test_symmetric_tiles_and_strips_give_any_part(edges, seed):
    rng = np.random.default_rng(seed)
    half = triangle(edges, rng)
    dense = half + half.T
    columns = Symmetric(edges, tiles_of(dense, edges)).columns
    np.testing.assert_array_equal(np.hstack([columns(part) for part in spans(edges)]), dense)
    strips = Strips(edges, [dense[part.start :, part] for part in spans(edges)])
    others = spans(np.union1d([0, edges[-1]], rng.integers(edges[-1], size=3)))
    rebuilt = np.zeros_like(dense)
    for i, j in lower_triangle(len(others)):
        rebuilt[others[i], others[j]] = strips.block(others[i], others[j])
    np.testing.assert_array_equal(np.tril(rebuilt), np.tril(dense))


@given(EDGES, SEEDS)
def test_the_tiled_cholesky_recovers_a_factor(edges, seed):
    dense = triangle(edges, np.random.default_rng(seed))
    with Scratch() as scratch:
        factor = cholesky(source_of(dense @ dense.T), edges, scratch)
        np.testing.assert_allclose(factor.times(np.eye(edges[-1])), dense, atol=1e-12)


def test_the_tiled_cholesky_keeps_zero_tiles_absent_and_places_a_bad_pivot():
    matrix = 3 * np.eye(7) + np.eye(7, k=1) + np.eye(7, k=-1)
    with Scratch() as scratch:
        assert set(cholesky(source_of(matrix), [0, 2, 5, 7], scratch).tiles) == set(lower_triangle(3)) - {(2, 0)}
        matrix[3, 3] = -1
        with pytest.raises(NotPositiveError, match="row 3"):
            cholesky(source_of(matrix), [0, 2, 5, 7], scratch)


@pytest.mark.parametrize("gap", [1e-3, 1e-9])
def test_the_growth_of_rounding_follows_the_correlation_and_not_the_scales(gap):
    std = np.array([1e-8, 1e5, 1.0])
    matrix = std[:, None] * np.array([[1, 1 - gap, 0], [1 - gap, 1, 0], [0, 0, 1]]) * std
    factor = Lower([0, 1, 3], tiles_of(np.linalg.cholesky(matrix), [0, 1, 3]))
    assert solve_checked(factor, std, source_of(matrix))[2] == pytest.approx(1 / gap, rel=0.2)


@given(EDGES, st.integers(0, 12), SEEDS)
def test_a_band_that_ends_within_tiles_is_factored(edges, width, seed):
    lower = np.triu(np.tril(np.random.default_rng(seed).normal(0, 0.3, (edges[-1],) * 2), -1), -width)
    lower += 2 * np.eye(edges[-1])
    with Scratch() as scratch:
        factor = cholesky(source_of(lower @ lower.T), edges, scratch)
        np.testing.assert_allclose(factor.times(np.eye(edges[-1])), lower, atol=1e-12)
