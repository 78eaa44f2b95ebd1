"""A matrix that is known only by its products: a transport model and its adjoint."""

import pickle
from abc import abstractmethod
from functools import cached_property, lru_cache
from threading import RLock
from typing import Any

import cloudpickle
import numpy as np
from scipy.sparse.linalg import LinearOperator

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints, Positions, unit_panel
from fipsdask.linalg.blocks import Block
from fipsdask.model.operators.adjoint import check_adjoint
from fipsdask.model.operators.matrices import Matrix, MatrixSize, ReadCache, leaves

# Models keep work arrays and files of their own, so each process runs one product at a time.
_one_at_a_time = RLock()


class MatrixFree(Matrix):
    """Each row that is read takes a product with the adjoint."""

    @property
    def weight(self) -> MatrixSize:
        entries = float(self.shape[0]) * self.shape[1]
        return MatrixSize(entries, 8 * entries)

    @abstractmethod
    def times(self, panel: Floats) -> Floats: ...

    @abstractmethod
    def transposed_times(self, panel: Floats) -> Floats: ...

    def read(self, rows: Positions, memo: ReadCache) -> Block:
        return Block.of(self.transposed_times(unit_panel(self.shape[0], rows)).T)

    def row_hashes(self, weights: Ints) -> Ints:
        return Block.of(self.times(weights[:, None] / 2.0**64)).row_hashes(np.ones(1, np.uint64))


class AsLinearOperator(LinearOperator):
    def __init__(self, matrix: Matrix) -> None:
        super().__init__(np.float64, matrix.shape)
        self.matrix = matrix

    def _matmat(self, panel: Floats) -> Floats:
        return self.matrix.times(panel)

    def _rmatmat(self, panel: Floats) -> Floats:
        return self.matrix.transposed_times(panel)


def is_matrix_free(matrix: Matrix) -> bool:
    return any(isinstance(leaf, MatrixFree) for leaf in leaves(matrix))


class LinearModel(MatrixFree):
    """A caller's LinearOperator, from SciPy or PyLops. It sees only copies, and its results are copied and checked."""

    def __init__(self, operator: Any) -> None:
        if len(operator.shape) != 2:
            raise InputError(f"An operator's data must have two dimensions, not the shape {operator.shape}.")
        self.operator = operator
        self._takes_panels: dict[str, bool] = {}  # for the model and its adjoint, once a panel has shown it

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.operator.shape[0]), int(self.operator.shape[1])

    def times(self, panel: Floats) -> Floats:
        return self._product("", panel, self.shape[0])

    def transposed_times(self, panel: Floats) -> Floats:
        return self._product("r", panel, self.shape[1])

    @cached_property
    def precision(self) -> float:
        return check_adjoint(self.times, self.transposed_times, np.ones(self.shape[1]), np.ones(self.shape[0]))

    def read(self, rows: Positions, memo: ReadCache) -> Block:
        assert self.precision > 0  # which refuses a wrong adjoint, before its rows are taken for the model's
        return super().read(rows, memo)

    def _product(self, prefix: str, panel: Floats, height: int) -> Floats:
        if not panel.size or not height:
            return np.zeros((height, panel.shape[1]))
        with _one_at_a_time:
            if not self._takes_panels.get(prefix, hasattr(self.operator, "matmat")):
                return self._by_columns(prefix, panel, height)
            out = self._run(prefix, "matmat", panel, (height, panel.shape[1]))
            if prefix in self._takes_panels or (panel == panel[:, :1]).all():
                return out
            # Without a matmat, SciPy stacks the results of matvec, which are all the last if they share memory.
            each = self._by_columns(prefix, panel, height) if (out == out[:, :1]).all() else out
            if each.any():
                self._takes_panels[prefix] = np.array_equal(each, out)
            return each

    def _by_columns(self, prefix: str, panel: Floats, height: int) -> Floats:
        return np.column_stack([self._run(prefix, "matvec", column, (height,)) for column in panel.T])

    def _run(self, prefix: str, method: str, given: Floats, shape: tuple[int, ...]) -> Floats:
        name = "adjoint (rmatvec)" if prefix else "model (matvec)"
        task = f"It must take {len(given):,} numbers and return {shape[0]:,}."
        try:
            found = getattr(self.operator, prefix + method)(np.array(given, np.float64, order="F"))
        except (NotImplementedError, AttributeError, TypeError, ValueError, IndexError) as error:
            lacks = prefix and (isinstance(error, NotImplementedError | AttributeError) or "NoneType" in str(error))
            what = "has no adjoint, so give it an rmatvec" if lacks else f"failed in its {name}"
            raise InputError(f"The LinearOperator {what}. {task} The error was {error!r}.") from error
        found = np.ma.asarray(found)
        if found.dtype.kind not in "biuf" or found.shape not in (shape, (*shape, 1)):
            raise InputError(
                f"The LinearOperator's {name} gave {found.dtype} values of shape {found.shape}, where real numbers "
                f"of shape {shape} were due. {task}"
            )
        out = np.array(found.astype(np.float64).filled(np.nan), order="C").reshape(shape)
        if len(faults := np.argwhere(~np.isfinite(out))):
            raise InputError(
                f"The LinearOperator's {name} gave {out[tuple(faults[0])]} at position {faults[0, 0]:,} of its result, "
                f"for numbers of up to {np.abs(given).max():.3g} in size. Every result must be finite: give 0 where "
                "there is no sensitivity, also for an observation that is NaN."
            )
        return out

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel as plain bytes, since the arrays in a scratch file are read-only and a model may write to its own."""
        try:
            with _one_at_a_time:
                return _received, (cloudpickle.dumps(self.operator),)
        except (TypeError, ValueError, pickle.PicklingError) as error:
            raise InputError(
                f"The LinearOperator cannot be sent to the workers: {error}. Open files, locks and connections "
                "inside its functions, or solve without a client."
            ) from error


@lru_cache(2)
def _received(pickled: bytes) -> LinearModel:
    return LinearModel(pickle.loads(pickled))
