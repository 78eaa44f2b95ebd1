"""A forward model that is a function of the state, and no matrix."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from threading import RLock
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

import cloudpickle
import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, Positions, inverse_order
from fipsdask.linalg.blocks import Block
from fipsdask.model.operators.arranged import Arranged
from fipsdask.model.operators.matrices import Matrix, MatrixSize, ReadCache, leaves
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space

type Jacobian = Any
"""An array, a sparse array or a LinearOperator."""

NO_MATRIX = (
    "A Nonlinear model has no matrix, so it cannot be read, joined to other operators or multiplied by them. "
    "Do that within its function. For a nonlinear quantity of the state, use Nonlinear(...) @ draws."
)


class Nonlinear(Operator):
    """A forward model y = f(x) + offset + e, given as a function. It serves as a Problem's `forward`.

    The Problem's `prior` is the first guess, also where its covariance is `Flat()`. `solve` finds the mode by damped
    Gauss-Newton steps and then samples the posterior, or with `sample=False` stops at the Laplace approximation.
    `model @ vector` and `model @ draws` run the function.

    Parameters
    ----------
    function : callable
        Takes a NumPy vector in the order of `cols`, and returns one in the order of `rows`. Where the model is not
        defined, it may return NaN or raise an exception. Each process runs one call at a time.
    rows, cols : Space
        The labels of the observations and of the state. The Problem may have them in another order.
    jacobian : callable, optional
        Takes the same vector, and returns the derivatives ∂fᵢ/∂xⱼ as an array, a SciPy sparse array or a
        `LinearOperator`, with a row for each observation. It is checked against the function. Without it, the
        derivatives come from finite differences.

    Examples
    --------
    >>> import numpy as np, pandas as pd, fipsdask as fd
    >>> hours = pd.Index([1.0, 2.0, 4.0], name="hour")
    >>> obs = fd.Vector([0.61, 0.36, 0.14], fd.Space({"tracer": hours}))
    >>> guess = fd.Vector([1.0], fd.Space({"decay": pd.Index(["rate"])}))
    >>> decay = fd.Nonlinear(lambda x: np.exp(-x[0] * hours.to_numpy()), obs.space, guess.space)
    >>> problem = fd.Problem(guess, fd.Flat(), obs, fd.Independent().with_std(0.01), decay)
    >>> fd.solve(problem, sample=False).mode.values.round(2)
    array([0.5])
    """

    def __init__(
        self,
        function: Callable[[Floats], Any],
        rows: Space,
        cols: Space,
        jacobian: Callable[[Floats], Jacobian] | None = None,
    ) -> None:
        if not isinstance(rows, Space) or not isinstance(cols, Space):
            raise TypeError("A Nonlinear's rows and cols must be Spaces, such as obs.space and prior.space.")
        if not callable(function):
            raise TypeError(f"Nonlinear takes a function of the state, not {type(function).__name__}.")
        if jacobian is not None and (not callable(jacobian) or isinstance(jacobian, LinearOperator)):
            raise TypeError(f"jacobian must be a function that returns the derivatives, not {type(jacobian).__name__}.")
        super().__init__(Function(UserCode(function, jacobian), (rows.size, cols.size)), rows, cols)
        self.function, self.jacobian = function, jacobian


class ResultError(InputError):
    """The function or its Jacobian has a fault that no other state would mend, such as a result of the wrong shape."""


# Models keep work arrays and files of their own, so each process runs one call at a time.
_one_at_a_time = RLock()
_originals = WeakValueDictionary[str, "UserCode"]()


@dataclass(frozen=True, eq=False)
class UserCode:
    """The user's functions. The process that has them always calls those, and any other gets a copy."""

    function: Callable[[Floats], Any]
    jacobian: Callable[[Floats], Jacobian] | None
    token: str = field(default_factory=lambda: uuid4().hex)

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel as plain bytes, since the arrays in a scratch file are read-only and a model may write to its own."""
        _originals[self.token] = self
        try:
            with _one_at_a_time:
                return _received, (self.token, cloudpickle.dumps((self.function, self.jacobian)))
        except (TypeError, ValueError, pickle.PicklingError) as error:  # which matters only to another process
            return _received, (self.token, str(error))


def _received(token: str, pickled: bytes | str) -> UserCode:
    return _originals.get(token) or _copy(pickled)


@lru_cache(2)
def _copy(pickled: bytes | str) -> UserCode:
    if isinstance(pickled, bytes):
        return UserCode(*pickle.loads(pickled))

    def refuse(_: Floats) -> Floats:
        raise ResultError(
            f"The Nonlinear model cannot be sent to the workers: {pickled}. Open files, locks and connections "
            "inside its function, or solve without a client."
        )

    return UserCode(refuse, None)


@dataclass(frozen=True, eq=False)
class Function(Matrix):
    """Stands where a matrix would, so that labels arrange it and predictions apply it. It is fit for tasks."""

    code: UserCode
    given_shape: tuple[int, int]
    rows: Ints | None = None  # as in Arranged
    places: Ints | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.given_shape if self.rows is None else (len(self.rows), self.given_shape[1])

    @property
    def has_jacobian(self) -> bool:
        return self.code.jacobian is not None

    @property
    def weight(self) -> MatrixSize:
        """That of a dense Jacobian."""
        entries = float(self.shape[0] * self.shape[1])
        return MatrixSize(entries, 8 * entries)

    def read(self, rows: Positions, memo: ReadCache) -> Block:
        raise InputError(NO_MATRIX)

    def row_hashes(self, weights: Ints) -> Ints:
        """There are no entries to tell two functions apart by."""
        return np.zeros(self.shape[0], np.uint64)

    def times(self, panel: Floats) -> Floats:
        out = np.empty((self.shape[0], panel.shape[1]))
        for k, state in enumerate(panel.T):
            out[:, k] = self(state)
        return out

    def __call__(self, state: Floats) -> Floats:
        with _one_at_a_time:
            values = _as_array(self.code.function(self._argument(state)), "function", self.given_shape[:1])
        return values if self.rows is None else values[self.rows]

    def attempt(self, state: Floats) -> Floats:
        """Return the modelled observations, which are NaN if the function fails at this state."""
        try:
            return self(state)
        except ResultError:
            raise
        except Exception:
            return np.full(self.shape[0], np.nan)

    def jacobian(self, state: Floats) -> Jacobian:
        """Return the derivatives that the user's function gives."""
        assert self.code.jacobian is not None
        with _one_at_a_time:
            found = self.code.jacobian(self._argument(state))
            if sparse.issparse(found):
                found = sparse.csr_array(found, dtype=np.float64, copy=True)
            elif hasattr(found, "matvec"):
                found = aslinearoperator(found)
            else:
                found = _as_array(found, "jacobian", self.given_shape)
        _check_shape(found.shape, "jacobian", self.given_shape)
        if isinstance(found, LinearOperator):
            found = found if self.rows is None else _picking(self.rows, found.shape[0]) @ found
            return found if self.places is None else found @ _picking(self.places, found.shape[1])
        found = found if self.rows is None else found[self.rows]
        return found if self.places is None else found[:, inverse_order(self.places)]

    def attempt_jacobian(self, state: Floats) -> Jacobian | None:
        """Return `jacobian`, or None if it fails at this state or is not finite."""
        try:
            found = self.jacobian(state)
        except ResultError:
            raise
        except Exception:
            return None
        if isinstance(found, LinearOperator):
            return found
        return found if np.isfinite(found.data if sparse.issparse(found) else found).all() else None

    def _argument(self, state: Floats) -> Floats:
        """Return a copy, which the user's code may change or keep."""
        return np.array(state if self.places is None else state[self.places], np.float64)


def function_of(matrix: Matrix) -> Function | None:
    """Return the function behind a forward operator's matrix, in the matrix's order, or None if it is linear."""
    if isinstance(matrix, Arranged) and isinstance(matrix.base, Function):
        return replace(matrix.base, rows=matrix.rows, places=matrix.places)
    if isinstance(matrix, Function):
        return matrix
    if any(isinstance(leaf, Function) for leaf in leaves(matrix)):
        raise InputError(NO_MATRIX)
    return None


def _picking(positions: Ints, size: int) -> LinearOperator:
    return aslinearoperator(sparse.eye_array(size, format="csr")[positions])


def _as_array(result: Any, name: str, shape: tuple[int, ...]) -> Floats:
    """Return a copy, since the user's code may fill the same array again."""
    if isinstance(result, pd.Series | pd.DataFrame | xr.DataArray):
        result = result.to_numpy()
    values = np.ma.filled(result.astype(np.float64), np.nan) if np.ma.isMaskedArray(result) else np.asarray(result)
    if values.dtype.kind not in "biuf":
        kind = f"values of type {values.dtype}" if values.ndim else repr(result)
        raise ResultError(f"The {name} of a Nonlinear must return an array of real numbers, but returned {kind}.")
    if values.size == 1 == np.prod(shape):
        values = values.reshape(shape)
    _check_shape(values.shape, name, shape)
    return values.astype(np.float64)


def _check_shape(found: tuple[int, ...], name: str, shape: tuple[int, ...]) -> None:
    if found != shape:
        raise ResultError(
            f"The {name} of a Nonlinear returned the shape {found}, but its labels need {shape}. "
            "It must give a row for each label of `rows`, also where the observation is NaN."
        )
