"""Labelled numbers, and the spreading of what users give per label over a space."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats, Ints
from fipsdask.model import grids, labels, notebook
from fipsdask.model.space import BLOCK, Space


class Vector:
    """One number for each label of a space, such as a prior or some observations.

    ``vector[block]`` gives one block as a Series.

    Parameters
    ----------
    values : float, array, Series, DataArray or Vector
        The values in one of the forms below. They are copied.
    space : Space
        The labels.

    Attributes
    ----------
    values : numpy.ndarray
        The values as float64, in the order of the space. They are read-only.
    space : Space
        The labels.

    Notes
    -----
    Whatever takes a value for each label (a vector, a std, an offset or weights) takes it in any of these forms:

    - A scalar is the same for every label.
    - An array follows the order of the prior or of the observations as they were given, before any NaN rows are left
      out. Within the covariance of one block, it follows the order of that block.
    - A Vector, or a Series with a level "block", has exactly the same labels in any order. A std or weights may hold
      other blocks too.
    - Any other Series, or a DataArray, is a look-up table on some of the levels, such as one value for each site.
      Entries that no label needs are ignored.

    Examples
    --------
    >>> rows = fd.Space({"ch4": pd.MultiIndex.from_product([["MHD", "TAC"], [12, 13]], names=["site", "hour"])})
    >>> obs = fd.Vector([1930.0, 1932.0, 1961.0, 1958.0], rows)
    >>> by_site = pd.Series({"TAC": 8.0, "MHD": 4.0}).rename_axis("site")
    >>> fd.Vector(by_site, rows).values
    array([4., 4., 8., 8.])
    """

    def __init__(self, values: Any, space: Space) -> None:
        if not isinstance(space, Space):
            raise TypeError(f"A Vector's labels must be a Space, not {type(space).__name__}.")
        self.values = per_label(values, space, "the vector")
        self.values.flags.writeable = False
        self.space = space

    @classmethod
    def from_series(cls, series: pd.Series, block: str | None = None) -> Vector:
        """Make a vector from a pandas Series, whose index gives the labels.

        Parameters
        ----------
        series : pandas.Series
            The values.
        block : str, optional
            The name of the block. By default it comes from the index's level "block", or else is the name of the
            series.

        Returns
        -------
        Vector

        Examples
        --------
        >>> fd.Vector.from_series(pd.Series({"north": 10.0, "south": 12.0}).rename_axis("region"), "flux")
        Vector([10. 12.], Space(flux: 2 by region))
        """
        if not isinstance(series, pd.Series):
            raise TypeError(f"from_series takes a pandas Series, not {type(series).__name__}.")
        if block is None and BLOCK not in series.index.names and isinstance(series.name, str):
            block = series.name
        space, order = Space.from_index(series.index, block)
        values = as_floats(series, "the series")
        return cls(values if order is None else values[order], space)

    @classmethod
    def from_xarray(
        cls, array: xr.DataArray, block: str | None = None, missing: Literal["drop", "zero"] | None = None
    ) -> Vector:
        """Make a vector from a DataArray, with a level for each of its dimensions.

        Parameters
        ----------
        array : xarray.DataArray
            The values, such as a map of fluxes.
        block : str, optional
            The name of the block. By default it is the name of the array.
        missing : {"drop", "zero"}, optional
            Whether NaN cells are left out or count as zero. By default they are an error.

        Returns
        -------
        Vector

        Examples
        --------
        >>> land = xr.DataArray([[1.0, np.nan], [3.0, 4.0]], {"lat": [51.0, 52.0], "lon": [0.0, 1.0]})
        >>> fd.Vector.from_xarray(land, "flux", missing="drop")
        Vector([1. 3. 4.], Space(flux: 3 by lat, lon))
        """
        if not isinstance(array, xr.DataArray):
            raise TypeError(f"from_xarray takes a DataArray, not {type(array).__name__}. Pick one variable.")
        if missing not in (None, "error", "drop", "zero"):
            raise InputError(f"missing must be 'drop' or 'zero', not {missing!r}.")
        series = grids.flatten(array)
        gaps = series.isna().to_numpy()
        if missing == "drop":
            series = series[~gaps]
        elif missing == "zero":
            series = series.fillna(0.0)
        elif gaps.any():
            raise InputError(
                f"The array is NaN in {labels.counted(int(gaps.sum()), 'cell')}: "
                f"{labels.quote(series.index, np.flatnonzero(gaps), block)}\n"
                "Pass missing='drop' to leave them out, or missing='zero' to keep them as zeros."
            )
        return cls.from_series(series, block)

    @classmethod
    def concat(cls, vectors: Iterable[Vector]) -> Vector:
        """Join vectors of different blocks into one.

        Parameters
        ----------
        vectors : iterable of Vector
            No two of them may have a block of the same name.

        Returns
        -------
        Vector

        Examples
        --------
        >>> co2 = fd.Vector(420.0, fd.Space({"co2": pd.Index(["TAC"], name="site")}))
        >>> fd.Vector.concat([obs, co2]).space
        Space(ch4: 4 by site, hour; co2: 1 by site)
        """
        vectors = list(vectors)
        blocks = [item for vector in vectors for item in vector.space.blocks.items()]
        if len(dict(blocks)) < len(blocks):
            raise InputError(f"The blocks {[name for name, _ in blocks]} repeat a name. Give each its own.")
        return cls(np.concatenate([vector.values for vector in vectors]), Space(dict(blocks)))

    def __len__(self) -> int:
        return self.space.size

    def __getitem__(self, block: str) -> pd.Series:
        """Return one block, under its own labels."""
        index = self.space[block]
        return pd.Series(self.values[self.space.slices[block]], index, name=block, copy=True)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def _repr_html_(self) -> str:
        return notebook.labelled("Vector", self.space.blocks, self.values)

    def __repr__(self) -> str:
        return f"Vector({np.array2string(self.values, threshold=8, precision=4)}, {self.space})"

    def to_series(self) -> pd.Series:
        """Return all the values as a pandas Series.

        Returns
        -------
        pandas.Series
            A copy, whose first level is "block".

        Examples
        --------
        >>> obs.to_series()
        block  site  hour
        ch4    MHD   12      1930.0
                     13      1932.0
               TAC   12      1961.0
                     13      1958.0
        dtype: float64
        """
        return pd.Series(self.values, self.space.index, copy=True)

    def to_xarray(self, block: str | None = None) -> xr.DataArray:
        """Return one block as a DataArray, with a dimension for each level.

        Parameters
        ----------
        block : str, optional
            The block, if there are several.

        Returns
        -------
        xarray.DataArray
            A cell that has no label is NaN.

        Examples
        --------
        >>> obs.to_xarray().sel(site="TAC").values
        array([1961., 1958.])
        """
        if block is None:
            block, *others = self.space.blocks
            if others:
                raise InputError(f"Name one of the blocks {list(self.space.blocks)}.")
        return grids.unflatten(self[block].to_numpy(copy=True), self.space[block], block)

    def on(self, space: Space, mine: str, theirs: str) -> Floats:
        """Return the values in the order of a space of the same labels. The names are for errors."""
        order = space.order_in(self.space, theirs, mine)
        return self.values if order is None else self.values[order]


def as_floats(values: Any, what: str) -> Floats:
    """Return a float64 copy, with NaN for whatever pandas or a NumPy mask calls missing."""
    try:
        if values is None:
            raise TypeError("got None")
        dtype = values.dtype if hasattr(values, "dtype") else np.asarray(values).dtype
        if dtype.kind in "cMm":
            raise TypeError(f"their type is {dtype}")
        if isinstance(values, pd.Series):
            return values.to_numpy(np.float64, na_value=np.nan, copy=True)
        if isinstance(values, np.ma.MaskedArray):
            return np.ma.filled(values.astype(np.float64), np.nan)
        return np.array(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The values of {what} must be real numbers: {error}") from None


def per_label(given: Any, space: Space, what: str, owner: str = "its space") -> Floats:
    """Return a value for each label, from a scalar, an array in the space's order, or labelled values.

    A Series or DataArray may have fewer levels than a block (one value per site) and more labels.
    """
    if isinstance(given, xr.DataArray):
        given = grids.flatten(given) if given.ndim else given.item()
    if isinstance(given, pd.Series) and BLOCK in given.index.names:
        given = Vector.from_series(given)
    if isinstance(given, Vector):
        return given.on(space, what, owner)
    values = as_floats(given, what)
    if isinstance(given, pd.Series):
        return values[np.concatenate([look_up(i, given.index, what, b) for b, i in space.blocks.items()])]
    if values.ndim == 0:
        return np.full(space.size, values)
    if values.shape != (space.size,):
        raise InputError(
            f"{labels.capitalized(what)} has shape {values.shape}, but {owner} has "
            f"{labels.counted(space.size, 'label')}. Give one value for each."
        )
    return values


def within_blocks(given: Any, space: Space) -> Any:
    """Return values that name their blocks without those that `space` lacks, and any others as they are."""
    if isinstance(given, pd.Series) and BLOCK in given.index.names:
        given = Vector.from_series(given)
    if isinstance(given, Vector) and set(space.blocks) < set(given.space.blocks):
        return Vector.concat(Vector(given.values[given.space.slices[b]], given.space.only(b)) for b in space.blocks)
    return given


def look_up(index: pd.Index, table: pd.Index, what: str, block: str) -> Ints:
    """Return the row of a table, indexed by some of a block's levels, that holds each of its labels."""
    table = Space({what: table})[what]
    if not set(table.names) <= set(index.names):
        raise InputError(
            f"{labels.capitalized(what)} is labelled by {list(table.names)}, but block {block!r} has the levels "
            f"{list(index.names)}. Levels match by name, so rename them to agree."
        )
    found = labels.locate(index, table)
    if len(lacking := np.flatnonzero(found < 0)):
        raise InputError(
            f"{labels.capitalized(what)} has no value for {labels.counted(len(lacking), 'label')}: "
            f"{labels.quote(index, lacking, block)}\nGive it one for each."
        )
    return found


def require(good: np.ndarray, values: Floats, space: Space, what: str, rule: str) -> None:
    """Raise an error that quotes the labels at which `good` is false."""
    if not good.all():
        bad = np.flatnonzero(~good)
        raise InputError(
            f"{labels.capitalized(what)} must be {rule}, but is {values[bad[0]]} at {space.quote(bad)}"
            + (f" ({len(bad):,} labels in all)." if len(bad) > 1 else ".")
        )
