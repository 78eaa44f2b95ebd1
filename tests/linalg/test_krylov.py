import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fipsdask.errors import InputError, SolveError
from fipsdask.linalg.krylov import Convergence, conjugate_gradients, log_quadrature

CASES = st.integers(1, 60), st.integers(0, 40), st.integers(0, 999)


def precision(size, rank, rng):
    half = 3 * rng.normal(size=(size, rank))
    return np.eye(size) + half @ half.T


@given(*CASES)
def test_block_cg_takes_zero_repeated_and_unequal_columns(size, rank, seed):
    rng = np.random.default_rng(seed)
    matrix, (a, b, c) = precision(size, rank, rng), rng.normal(size=(3, size))
    right, scales = np.column_stack([a, a, 0 * a, a + b, b, c]), np.array([1, 1, 1, 1, 1e-30, 1e30])
    found = conjugate_gradients(matrix.__matmul__, right * scales, np.diag(matrix), Convergence())
    np.testing.assert_allclose(found / scales, np.linalg.solve(matrix, right), atol=1e-8)


@given(*CASES)
def test_quadrature_gives_each_probes_logarithm(size, rank, seed):
    rng = np.random.default_rng(seed)
    matrix, probes = precision(size, rank, rng), np.sign(rng.normal(size=(size, 3)))
    values, vectors = np.linalg.eigh(matrix)
    found = log_quadrature(matrix.__matmul__, probes, Convergence())
    np.testing.assert_allclose(found, np.log(values) @ (vectors.T @ probes) ** 2, atol=1e-4 * size)


def test_a_system_that_rounding_made_singular_is_a_solve_error():
    with pytest.raises(SolveError, match="ill-conditioned"):
        conjugate_gradients(np.full((2, 2), 2.0**80).__matmul__, np.eye(2), np.ones(2), Convergence())


@pytest.mark.parametrize("limits", [(0, 10), (1, 10), (np.nan, 10), (1e-8, 0), (1e-8, 2.5)])
def test_senseless_limits_are_refused(limits):
    with pytest.raises(InputError, match="tolerance"):
        Convergence(*limits)
