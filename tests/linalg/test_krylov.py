import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fipsdask.errors import InputError, SolveError
from fipsdask.linalg.krylov import Convergence, System, conjugate_gradients, log_quadrature, of_std, search
from fipsdask.linalg.subspace import Subspace

CASES = st.integers(1, 60), st.integers(0, 40), st.integers(0, 999)


def precision(size, rank, rng):
    half = 3 * rng.normal(size=(size, rank))
    return np.eye(size) + half @ half.T


@given(*CASES)
def test_block_cg_takes_zero_repeated_and_unequal_columns(size, rank, seed):
    rng = np.random.default_rng(seed)
    matrix, (a, b, c) = precision(size, rank, rng), rng.normal(size=(3, size))
    right, scales = np.column_stack([a, a, 0 * a, a + b, b, c]), np.array([1, 1, 1, 1, 1e-30, 1e30])
    found = conjugate_gradients(System(matrix.__matmul__, np.diag(matrix), Convergence()), right * scales).solution
    np.testing.assert_allclose(found / scales, np.linalg.solve(matrix, right), atol=1e-8)


@given(*CASES)
def test_quadrature_gives_each_probes_logarithm(size, rank, seed):
    rng = np.random.default_rng(seed)
    matrix, probes = precision(size, rank, rng), np.sign(rng.normal(size=(size, 3)))
    values, vectors = np.linalg.eigh(matrix)
    found = log_quadrature(matrix.__matmul__, probes, Convergence())
    np.testing.assert_allclose(found, np.log(values) @ (vectors.T @ probes) ** 2, atol=1e-4 * size)


@given(*CASES, st.integers(0, 60), st.integers(1, 4))
def test_a_subspace_of_any_capacity_serves_other_columns_and_gammas(size, rank, seed, capacity, width):
    rng, ones = np.random.default_rng(seed), np.ones(size)
    gram, subspace = precision(size, rank, rng) - np.eye(size), Subspace(ones, capacity)
    for gamma in (1.0, 0.01, 5.0):
        matrix, right = np.eye(size) + gamma * gram, rng.normal(size=(size, 4))[:, [0, 0, 1, 2, 3]] * [1, 1, 0, 1e9, 1]
        system = System(matrix.__matmul__, ones, Convergence())
        with subspace.at(gamma):
            found = search(system, right, subspace, width) or conjugate_gradients(system, right, subspace)
            times, rest = subspace.deflated(system.apply)
        scales = [1, 1, 1, 1e9, 1]
        np.testing.assert_allclose(found.solution / scales, np.linalg.solve(matrix, right) / scales, atol=1e-8)
        assert rest + np.linalg.slogdet(times(np.eye(size)))[1] == pytest.approx(np.linalg.slogdet(matrix)[1], abs=1e-6)
        assert subspace.size <= capacity


@given(*CASES, st.sampled_from([0.1, 1e-2, 1e-4]))
def test_the_bound_on_a_std_holds(size, rank, seed, tolerance):
    rng, ones = np.random.default_rng(seed), np.ones(size)
    matrix, right = precision(size, rank, rng), rng.normal(size=(size, 3))
    found = search(System(matrix.__matmul__, ones, Convergence(tolerance), of_std), right, Subspace(ones, size), 1)
    shares = np.sqrt((right * np.linalg.solve(matrix, right)).sum(axis=0) / (right * found.solution).sum(axis=0))
    assert ((shares > 1 - 1e-10) & (shares <= 1 + tolerance)).all()


def test_a_system_that_rounding_made_singular_is_a_solve_error():
    with pytest.raises(SolveError, match="ill-conditioned"):
        conjugate_gradients(System(np.full((2, 2), 2.0**80).__matmul__, np.ones(2), Convergence()), np.eye(2))


@pytest.mark.parametrize("limits", [(0, 10), (1, 10), (np.nan, 10), (1e-8, 0), (1e-8, 2.5)])
def test_senseless_limits_are_refused(limits):
    with pytest.raises(InputError, match="tolerance"):
        Convergence(*limits)
