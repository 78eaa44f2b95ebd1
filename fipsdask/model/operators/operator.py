"""A labelled matrix of any size."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, overload

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from fipsdask.errors import InputError, NotFiniteError
from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.blocks import Block
from fipsdask.model import notebook
from fipsdask.model.operators import matrices
from fipsdask.model.operators.arranged import arrange
from fipsdask.model.operators.free import LinearModel
from fipsdask.model.operators.lazy import Lazy, chunk_block, with_watched_sources
from fipsdask.model.operators.matrices import Array, BlockMatrix, Matrix
from fipsdask.model.operators.products import Product
from fipsdask.model.operators.watching import Watched, watched_source
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector, as_floats


class Operator:
    """A labelled matrix of any size, such as the forward operator H or an aggregation W.

    ``A @ vector`` gives a Vector, ``A @ B`` gives a lazy Operator, and ``A @ draws`` gives lazy Draws.

    Parameters
    ----------
    data : array, DataFrame or LinearOperator
        The entries, as a NumPy, SciPy sparse, Dask or Zarr array in the order of the spaces. They are neither copied
        nor loaded whole. A DataFrame is matched by its labels. A linear model with its adjoint is given as a
        LinearOperator of SciPy or PyLops, whose ``matvec`` gives Hx and whose ``rmatvec`` gives Hᵀy. `solve` tests the
        adjoint before it uses it. A problem with such an operator cannot be stored.
    rows : Space
        The labels of the rows, which for H are the observations.
    cols : Space
        The labels of the columns, which for H are the state's elements.

    Attributes
    ----------
    rows, cols : Space
        The labels.

    Notes
    -----
    Since the data is not copied, it must not change in place. If it does, whatever reads the operator afterwards
    raises `InputError`. You may reuse an array once you are done with what was made from it: make a new Operator of it.
    A change is noticed in one of three ways:

    - NumPy and sparse arrays have checksums, taken when the Operator is made, or for an ``np.memmap`` when it is first
      read.
    - For a Zarr array in a folder, also under ``da.from_zarr``, and for the files of `readers.operator`, each file's
      size and modification time are compared.
    - For any other Dask or Zarr array, each reading is compared with the first in the same process. Workers do not
      share their readings, so on a cluster use `Problem.to_zarr` if the source may change.

    NumPy and sparse data that is neither float32 nor float64 is converted whole, and a sparse array with unsorted or
    repeated indices is copied.

    Examples
    --------
    >>> state = fd.Space({"flux": pd.Index(["north", "south"], name="region")})
    >>> sites = fd.Space({"ch4": pd.Index(["hill", "coast", "town"], name="site")})
    >>> H = fd.Operator(np.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]), sites, state)
    >>> (H @ fd.Vector([10.0, 12.0], state)).values
    array([10., 12., 22.])
    """

    __array_ufunc__ = None  # an unlabelled array cannot meet an operator

    def __init__(self, data: Any, rows: Space, cols: Space) -> None:
        if not isinstance(rows, Space) or not isinstance(cols, Space):
            raise TypeError("An Operator's rows and cols must be Spaces, such as obs.space and prior.space.")
        if isinstance(data, pd.DataFrame):
            data = _frame_on(data, rows, cols)
        self.matrix, self.rows, self.cols = _as_matrix(data), rows, cols
        if self.matrix.shape != self.shape:
            hint = " Transpose it." if self.matrix.shape[::-1] == self.shape else ""
            raise InputError(
                f"The operator's data has shape {self.matrix.shape}, but its labels need {self.shape}: "
                f"rows {rows}, cols {cols}.{hint}"
            )

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, rows: str | None = None, cols: str | None = None) -> Operator:
        """Make an operator from a DataFrame, whose index and columns give the labels.

        Parameters
        ----------
        frame : pandas.DataFrame
            The entries, dense or sparse.
        rows, cols : str, optional
            The names of the two blocks. They are needed unless a level "block" gives them.

        Returns
        -------
        Operator

        Examples
        --------
        >>> frame = pd.DataFrame(np.ones((3, 2)), sites["ch4"], state["flux"])
        >>> fd.Operator.from_frame(frame, rows="ch4", cols="flux")
        Operator(rows=Space(ch4: 3 by site), cols=Space(flux: 2 by region))
        """
        (down, row_order), (across, order) = (
            Space.from_index(frame.index, rows),
            Space.from_index(frame.columns, cols),
        )
        is_sparse = len(frame.columns) and all(getattr(t, "fill_value", None) == 0 for t in set(frame.dtypes))
        data = frame.sparse.to_coo() if is_sparse else frame.to_numpy()
        return cls(arrange(_as_matrix(data), row_order, order), down, across)

    @classmethod
    def from_blocks(
        cls,
        blocks: Mapping[tuple[str, str], Any] | Iterable[Operator],
        rows: Space | None = None,
        cols: Space | None = None,
    ) -> Operator:
        """Join operators that each map one block to one block. A pair of blocks that is left out is zero.

        Parameters
        ----------
        blocks : list of Operator, or mapping
            The parts. A mapping goes from (row block, column block) to an Operator, a DataFrame or a bare array.
        rows, cols : Space, optional
            The labels of the whole. By default they come from the parts, so they are needed if any part is a bare
            array.

        Returns
        -------
        Operator

        Examples
        --------
        Give each site a bias of its own, beside the fluxes.

        >>> bias = fd.Operator(np.eye(3), sites, fd.Space({"bias": sites["ch4"]}))
        >>> fd.Operator.from_blocks([H, bias]).cols
        Space(flux: 2 by region; bias: 3 by site)
        """
        if isinstance(blocks, Mapping):
            given = dict(blocks)
        else:
            listed = list(blocks)
            given = {(_only_block(part.rows), _only_block(part.cols)): part for part in listed}
            if len(given) < len(listed):
                raise InputError("Two of the operators map the same pair of blocks.")
        for (down, across), part in given.items():
            if isinstance(part, pd.DataFrame):
                given[down, across] = cls.from_frame(part, down, across)
        labelled = [part for part in given.values() if isinstance(part, Operator)]
        if (rows is None or cols is None) and len(labelled) < len(given):
            raise InputError("Blocks of bare data have no labels, so pass the spaces rows= and cols=.")
        rows = _union(part.rows for part in labelled) if rows is None else rows
        cols = _union(part.cols for part in labelled) if cols is None else cols
        cells = {}
        for (down, across), part in given.items():
            own, name = (rows.only(down), cols.only(across)), f"the block {(down, across)}"
            part = part if isinstance(part, Operator) else cls(part, *own)
            cells[down, across] = part.on(*own, name, "the rows", "the cols")
        grid = [
            [cells.get((d, a)) or matrices.zeros(len(rows[d]), len(cols[a])) for a in cols.blocks] for d in rows.blocks
        ]
        return cls(BlockMatrix(grid), rows, cols)

    @property
    def shape(self) -> tuple[int, int]:
        """The counts of rows and of columns.

        Examples
        --------
        >>> H.shape
        (3, 2)
        """
        return self.rows.size, self.cols.size

    def dense(self) -> Floats:
        """Return every entry in one NumPy array, which must fit in memory.

        Returns
        -------
        numpy.ndarray

        Examples
        --------
        >>> H.dense()
        array([[1., 0.],
               [0., 1.],
               [1., 1.]])
        """
        out = np.empty(self.shape)
        for rows, block in self.matrix.blocks():
            out[rows] = block.dense()
        return out

    def to_frame(self) -> pd.DataFrame:
        """Return every entry in a DataFrame, which must fit in memory.

        Returns
        -------
        pandas.DataFrame
            The first level of its index and of its columns is "block".

        Examples
        --------
        >>> H.to_frame().loc["ch4", "flux"]
        region  north  south
        site
        hill      1.0    0.0
        coast     0.0    1.0
        town      1.0    1.0
        """
        return pd.DataFrame(self.dense(), self.rows.index, self.cols.index)

    def on(self, rows: Space, cols: Space, name: str, rows_name: str, cols_name: str) -> Matrix:
        """Return the matrix in the order of other spaces of the same labels. The names are for errors."""
        return arrange(
            self.matrix,
            rows.order_in(self.rows, rows_name, f"the rows of {name}"),
            cols.order_in(self.cols, cols_name, f"the columns of {name}"),
        )

    @overload
    def __matmul__(self, other: Operator) -> Operator: ...
    @overload
    def __matmul__(self, other: Vector) -> Vector: ...
    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, Vector):
            values = other.on(self.cols, "the vector", "the columns of the operator")
            return Vector(self.matrix.times(values[:, None])[:, 0], self.rows)
        if not isinstance(other, Operator):
            return NotImplemented
        left = self.on(self.rows, other.rows, "the left operator", "", "the rows of the right one")
        return Operator(Product(left, other.matrix), self.rows, other.cols)

    def _repr_html_(self) -> str:
        return notebook.sizes(type(self).__name__, {"rows": self.rows.blocks, "columns": self.cols.blocks})

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rows={self.rows}, cols={self.cols})"


def aggregation(weights: Any, space: Space) -> Operator:
    """Return an aggregation W in memory, checked, with its columns in the order of `space`."""
    if not isinstance(weights, Operator):
        raise TypeError(
            f"W must be an Operator, not {type(weights).__name__}. "
            "Build one with aggregate.sum, or label an array with Operator(data, rows, cols)."
        )
    block = weights.on(weights.rows, space, "W", "", "the state").whole()
    with naming_entries("W", weights.rows, space):
        block.check_finite(slice(0, block.height))
    return Operator(Array.of(block), weights.rows, space)


@contextmanager
def naming_entries(what: str, rows: Space, cols: Space) -> Iterator[None]:
    """Reword an error about a NaN or infinity at some position of an operator, to give its labels."""
    try:
        yield
    except NotFiniteError as error:
        raise InputError(
            f"{what} holds {error.value} at the row {rows.quote([error.row])}, column "
            f"{cols.quote([error.column])}.\nEvery entry must be finite: write 0 where there is no sensitivity."
        ) from None


def _as_matrix(data: Any) -> Matrix:
    if isinstance(data, Matrix):
        return data
    if hasattr(data, "matvec") and hasattr(data, "shape"):  # PyLops' operators are not SciPy's by descent
        return LinearModel(data)
    if isinstance(data, xr.DataArray):
        raise TypeError("A DataArray's coordinates would be ignored. Pass its .data, in the order of the spaces.")
    if not hasattr(data, "dtype"):
        data = as_floats(data, "the operator")
    if len(data.shape) != 2 or np.isnan(data.shape).any():
        raise InputError(f"An operator's data must have two dimensions of known size, not {data.shape}.")
    if data.dtype.kind not in "biuf":
        data = as_floats(data, "the operator")
    if isinstance(data, np.ndarray) or sparse.issparse(data):
        return Watched(chunk_block(data))
    if 0 in data.shape:
        return Array.of(Block.zeros(*data.shape))
    if isinstance(data, da.Array):
        return Lazy(with_watched_sources(data))
    chunks = getattr(data, "chunks", None) or ("auto", -1)
    return Lazy(da.from_array(watched_source(data), chunks, name=False, asarray=False))


def _frame_on(frame: pd.DataFrame, rows: Space, cols: Space) -> Matrix:
    down, across = (next(iter(space.blocks)) if len(space.blocks) == 1 else None for space in (rows, cols))
    return Operator.from_frame(frame, down, across).on(rows, cols, "the frame", "the rows", "the cols")


def _only_block(space: Space) -> str:
    if len(space.blocks) > 1:
        raise InputError(f"Each operator must map one block to one block, but one has {list(space.blocks)}.")
    return next(iter(space.blocks))


def _union(spaces: Iterable[Space]) -> Space:
    blocks: dict[str, pd.Index] = {}
    for space in spaces:
        blocks |= {name: index for name, index in space.blocks.items() if name not in blocks}
    return Space(blocks)
