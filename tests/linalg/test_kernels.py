import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from fipsdask.errors import NotPositiveError
from fipsdask.linalg import blas, quadratic
from fipsdask.linalg.arrays import even_edges, spans
from fipsdask.linalg.blocks import Block
from fipsdask.linalg.covariances.composites import BlockDiagonal, Scaled, Separable, Sum
from fipsdask.linalg.covariances.structures import Diagonal, Kernel
from fipsdask.linalg.gram import Gram
from fipsdask.linalg.locality import similar_rows
from fipsdask.linalg.quadratic import quadratic_forms
from fipsdask.linalg.sampling import RandomStreams, quantiles_in_place
from fipsdask.linalg.tiles import Symmetric, lower_triangle

SIZES, SEEDS = st.integers(0, 9), st.integers(0, 999)
LAYOUTS = st.sampled_from(
    [np.copy, np.asfortranarray, lambda a: np.pad(a, 2)[2:-2, 2:-2], lambda a: a[::-1].copy()[::-1]]
)


@given(SIZES, SIZES, SIZES, LAYOUTS, LAYOUTS, SEEDS)
def test_products_accumulate_into_views_from_any_layout(m, k, n, first, second, seed):
    rng = np.random.default_rng(seed)
    a, b, whole = rng.random((m, k)), rng.random((k, n)), rng.random((m + n + 2, n + 2))
    expected = whole.copy()
    expected[:m, 1:-1] -= 2 * a @ b
    expected[m:-2, 1:-1] += np.tril(b.T @ b)
    blas.add_product(whole[:m, 1:-1], first(a), second(b), -2.0)
    blas.add_gram(whole[m:-2, 1:-1], second(b))
    np.testing.assert_allclose(whole, expected, atol=1e-13)


@given(SIZES, SIZES, st.booleans(), st.booleans(), LAYOUTS, SEEDS)
def test_triangular_solves(size, count, transposed, on_right, layout, seed):
    rng = np.random.default_rng(seed)
    lower = np.tril(rng.random((size, size))) + np.eye(size)
    right = rng.random((count, size) if on_right else (size, count))
    solved, matrix = right.copy(), lower.T if transposed else lower
    blas.solve_lower(layout(lower), solved, transposed, on_right)
    np.testing.assert_allclose(solved @ matrix if on_right else matrix @ solved, right, atol=1e-12)


def test_blas_refuses_what_would_corrupt_memory():
    frozen = np.zeros((2, 2))
    frozen.flags.writeable = False
    for out in (frozen, np.zeros((2, 3)), np.zeros((2, 2), np.float32), np.zeros((2, 4))[:, ::2]):
        with pytest.raises(ValueError, match="output must be"):
            blas.add_product(out, np.eye(2), np.eye(2))
    with pytest.raises(NotPositiveError, match="row 1"):
        blas.cholesky(np.array([[1.0, 2.0], [2.0, 1.0]]))


def clustered(rng, m, n, entries, spread):
    """CSR rows whose columns are in no order and may repeat."""
    columns = (rng.integers(n, size=(m, 1)) + rng.integers(spread, size=(m, entries))) % n
    return sparse.csr_array((rng.random(m * entries), columns.ravel(), np.arange(m + 1) * entries), (m, n))


@given(st.sampled_from([(2, 5), (30, 40), (14, 900)]), st.booleans(), st.integers(90, 900), st.booleans(), SEEDS)
def test_gram_matches_the_dense_product(pattern, is_dense, tile, in_patches, seed):
    rng = np.random.default_rng(seed)
    rows, weights, edges = clustered(rng, 1000, 900, *pattern), rng.random(1000), even_edges(900, tile)
    places, tiles = lower_triangle(len(edges) - 1), {}
    for patch in (places[::2], places[1::2]) if in_patches and len(places) > 1 else (places,):
        gram = Gram(edges, patch, batch_entries=20_000)
        for some in spans([0, 1, 450, 1000]):
            gram.add(Block.of(rows[some]).packed() if is_dense else Block.of(rows[some]), weights[some])
        tiles |= gram.finish()
    white = weights[:, None] * rows.toarray()
    np.testing.assert_allclose(Symmetric(edges, tiles).times(np.eye(900)), white.T @ white, atol=1e-11)


def test_tiles_that_no_row_touches_do_not_exist():
    gram = Gram([0, 3, 6, 9], lower_triangle(3), 100)
    gram.add(Block.of(np.array([[1.0, 2, 0, 0, 0, 0, 0, 0, 3]])).compact(), np.ones(1))
    assert set(gram.finish()) == {(0, 0), (2, 0), (2, 2)}


def test_shuffled_rows_are_grouped_into_narrow_panels():
    rows = clustered(np.random.default_rng(0), 6000, 3000, 60, 100)
    groups = similar_rows(rows)
    assert sorted(np.concatenate(groups)) == list(range(6000))
    assert np.mean([len(Block.of(rows[group]).occupied()) for group in groups]) < 500


def test_like_groups_follow_each_other():
    starts = np.random.default_rng(0).integers(0, 2900, 6000)
    rows = sparse.csr_array((np.ones(300_000), (starts[:, None] + np.arange(50)).ravel(), 50 * np.arange(6001)))
    middles = [np.median(starts[group]) for group in similar_rows(rows)]
    assert np.median(np.abs(np.diff(middles))) < 200  # in no order it is about 850


def test_rows_that_are_like_no_other_are_all_grouped_and_empty_ones_are_not():
    rows = sparse.diags_array(np.arange(2000.0) % 5) @ sparse.random_array((2000, 5000), density=0.004, rng=0)
    groups = similar_rows(rows := rows.tocsr())
    assert len(groups) > 1
    np.testing.assert_array_equal(np.sort(np.concatenate(groups)), np.flatnonzero(np.diff(rows.indptr)))


@given(st.integers(1, 300), st.lists(st.floats(0, 1), min_size=1, max_size=12), SEEDS)
def test_quantiles_are_numpys(count, levels, seed):
    rows = np.random.default_rng(seed).normal(size=(4, count))
    rows[1], rows[2, count // 2] = rows[1].round(), np.nan
    np.testing.assert_array_equal(
        quantiles_in_place(rows.copy(), np.array(levels)), np.quantile(rows, levels, axis=1).T
    )


def test_quantiles_between_infinite_draws_are_infinite():
    assert quantiles_in_place(np.array([[np.inf, 1, np.inf, 2, np.inf]]), np.array([0.25, 0.9])).tolist() == [
        [2, np.inf]
    ]


@given(st.sampled_from([3, 9000, 140_000]), st.integers(1, 11))
def test_random_numbers_do_not_depend_on_chunks(size, chunk):
    whole = RandomStreams(7, slice(58, 70)).normal("a", size)
    parts = [RandomStreams(7, slice(start, min(start + chunk, 70))).normal("a", size) for start in range(58, 70, chunk)]
    np.testing.assert_array_equal(np.hstack(parts), whole)
    assert not np.isin(RandomStreams(7, slice(58, 59)).normal("b", size)[:3], whole[:3]).any()


@given(st.integers(0, 2**32), st.sampled_from([0.02, 0.2, 0.9]))
def test_quadratic_forms_of_short_and_long_rows(seed, density):
    rng = np.random.default_rng(seed)
    matrix, rows = (
        Kernel(rng.random((40, 2)), 1.5),
        sparse.random_array((30, 40), density=density, format="csr", rng=rng),
    )
    expected = np.diag(rows @ matrix.entries(np.arange(40), np.arange(40)) @ rows.T)
    np.testing.assert_allclose(quadratic_forms(matrix, rows, 7), expected)


def test_totals_over_a_few_steps_take_no_product_with_the_whole_record(monkeypatch):
    monkeypatch.setattr(quadratic, "LARGE_STATE", 0)
    rng, heights, by_products = np.random.default_rng(0), [], quadratic._by_products
    monkeypatch.setattr(quadratic, "_by_products", lambda B, W: heights.append(B.panel_height) or by_products(B, W))
    factors = [Kernel(np.arange(100.0)[:, None] / 5, 0.5), Kernel(rng.random((9, 2)), 1.5)]
    flux = Scaled([Separable(factors, list(np.divmod(np.arange(900), 9)))], rng.random(900))
    matrix = BlockDiagonal([Sum([flux, Diagonal(rng.random(900))]), Diagonal(np.ones(10))])
    rows = np.hstack([np.kron(np.eye(10), rng.random(90)), np.eye(10)])
    expected = np.diag(rows @ matrix.entries(np.arange(910), np.arange(910)) @ rows.T)
    np.testing.assert_allclose(quadratic_forms(matrix, sparse.csr_array(rows), 2), expected, rtol=1e-12)
    assert heights == [182] * 5
