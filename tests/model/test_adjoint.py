"""A model and its adjoint are refused if they are wrong, and taken however they treat their arrays."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import fipsdask as fd

M, N = 40, 60
RNG = np.random.default_rng(0)
H, Y = RNG.random((M, N)), RNG.normal(30, 3, M)
ROWS, STATE = fd.Space({"y": range(M)}), fd.Space({"x": range(N)})
MEAN = 1 + H.T @ np.linalg.solve(H @ H.T + np.eye(M), Y - H.sum(axis=1))
ONES = np.ones(N)


def solve(data, std=ONES, error=1.0, mean=ONES, units=1.0, method="auto"):
    prior_cov, obs_cov = fd.Independent().with_std(std), fd.Independent().with_std(error)
    forward = fd.Operator(data, ROWS, STATE)
    return fd.solve(fd.Problem(fd.Vector(mean, STATE), prior_cov, fd.Vector(Y * units, ROWS), obs_cov, forward), method)


def pair(matvec=H.dot, rmatvec=H.T.dot, **more):
    return LinearOperator((M, N), matvec, rmatvec, dtype=float, **more)


def changed(row, column, factor):
    other = H.copy()
    other[row, column] *= factor
    return other


def into_one_buffer(matrix):
    buffer = np.empty(len(matrix))
    return lambda vector: np.dot(matrix, vector, out=buffer)


def spoiling(matrix):
    def product(given):
        found = matrix @ given
        given[:] = np.nan
        return found

    return product


def single(matrix):
    return lambda vector: matrix.astype(np.float32) @ vector.astype(np.float32)


@pytest.mark.parametrize(
    "data",
    [
        aslinearoperator(H),
        pair(into_one_buffer(H), into_one_buffer(H.T)),
        pair(spoiling(H), spoiling(H.T)),
        pair(None, None, matmat=spoiling(H), rmatmat=spoiling(H.T)),
        pair(single(H), single(H.T)),
        pair(rmatvec=H.T.astype(np.float32).dot),
        SimpleNamespace(shape=(M, N), matvec=H.dot, rmatvec=lambda y: list(y @ H)),
    ],
    ids=["matrix", "one buffer", "spoils its argument", "panels", "float32", "rounded adjoint", "no class"],
)
@pytest.mark.parametrize("method", ["auto", "iterative"])
def test_a_right_model_is_taken(data, method):
    np.testing.assert_allclose(solve(data, method=method).mean.values, MEAN, atol=1e-4)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (pair(rmatvec=None), "has no adjoint"),
        (SimpleNamespace(shape=(M, N), matvec=H.dot), "has no adjoint"),
        (pair(rmatvec=(1.01 * H.T).dot), r"adjoint .* is wrong.*y·\(Hx\) is -?\d.*differ by 0.0"),
        (pair(single(H), single(changed(3, 7, 1.1).T)), "adjoint .* is wrong"),
        (pair(rmatvec=changed(3, 7, 1.01).T.dot), "adjoint .* is wrong"),
        (pair(rmatvec=lambda y: np.zeros(N)), "adjoint .* is wrong"),
        (pair(lambda x: H @ x + 1e-3), "state of zeros it gives up to 0.001.*offset="),
        (pair(lambda x: H @ x.clip(0)), "The forward operator is not linear"),
        (pair(lambda x: H @ (x + 1e-3 * x**2)), "The forward operator is not linear"),
        (pair(rmatvec=lambda y: y @ H + 1), "adjoint of the forward operator is not linear"),
        (pair(changed(5, 0, np.nan).dot), r"\(matvec\) gave nan at position 5"),
        (pair(H[1:].dot), r"\(matvec\).*take 60 numbers and return 40"),
        (pair(rmatvec=H.dot), r"\(rmatvec\).*take 40 numbers and return 60"),
        (pair(lambda x: H @ x + 0j), "complex128"),
        (aslinearoperator(H.T), "Transpose it"),
    ],
)
def test_a_wrong_model_is_refused(data, words):
    with pytest.raises(fd.InputError, match=words):
        solve(data)


def test_units_neither_hide_a_fault_nor_make_one():
    down, across = 10.0 ** RNG.integers(-9, 9, M), 10.0 ** RNG.integers(-9, 9, N)
    right, wrong = (down[:, None] * each / across for each in (H, changed(down.argmin(), across.argmax(), 1.1)))
    units = {"std": across, "mean": across, "error": down, "units": down, "method": "iterative"}
    np.testing.assert_allclose(
        solve(pair(single(right), single(right.T)), **units).mean.values / across, MEAN, atol=1e-4
    )
    with pytest.raises(fd.InputError, match="is wrong"):
        solve(pair(right.dot, wrong.T.dot), **units)


@pytest.mark.parametrize("loud", [{"std": np.append(1e6, ONES[1:])}, {"error": np.append(1e-6, np.ones(M - 1))}])
def test_one_loud_element_or_observation_hides_no_fault(loud):
    with pytest.raises(fd.InputError, match="is wrong"):
        solve(pair(rmatvec=changed(slice(1, None), slice(1, None), 1.01).T.dot), **loud)


def test_rows_are_not_read_from_a_wrong_adjoint():
    with pytest.raises(fd.InputError, match="is wrong"):
        fd.Operator(pair(rmatvec=(2 * H.T).dot), ROWS, STATE).dense()
