"""Give an object the form of a file that its key reads: a table for CSV, or a Dataset for NetCDF."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fipsdask.model.labels import LATITUDES, LONGITUDES
from fipsdask.readers.footprint_files import name, stilt
from fipsdask.units import ELEMENTS

AXES = ("time", "y", "x", *LATITUDES, *LONGITUDES)
FOOTPRINTS = (*name.INTEGRATED, *name.RESOLVED, *stilt.VARIABLES)
CLOCKS = {"M": "seconds since 1970-01-01", "m": "seconds"}  # by the kind of a dtype

type Labelled = pd.DataFrame | pd.Series | xr.Dataset | xr.DataArray


def for_key(data: Labelled, keys: tuple[str, ...]) -> pd.DataFrame | xr.Dataset:
    """`keys` leads to the object, as ("sectors", "farms", "basis") does."""
    if isinstance(data, pd.Series | xr.DataArray):
        own = str(data.name or "value")
        data = data.rename("fp" if keys[0] == "footprints" and own not in FOOTPRINTS else own)
    if keys[-1] == "table":
        return _flat(data.to_dataframe() if isinstance(data, xr.Dataset | xr.DataArray) else data)
    if isinstance(data, pd.DataFrame | pd.Series):
        is_measured = keys[0] == "observations" or keys[:2] == ("background", "series")
        if isinstance(data := _measurements(data) if is_measured else _gridded(data), pd.DataFrame):
            return data
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(promote_attrs=True)
    return _for_netcdf(_numbered(data) if keys[-1] in ("mask", "basis") else data)


def _flat(data: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """Return a table with the labels of its index as columns."""
    frame = data.to_frame() if isinstance(data, pd.Series) else data
    if isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None:
        frame = frame.rename_axis("time")
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    return (frame.reset_index(levels) if levels else frame).reset_index(drop=True)


def _measurements(data: pd.DataFrame | pd.Series) -> pd.DataFrame | xr.Dataset:
    """Return a table as it is. One of `readers.observations` has intervals and a scale, which only NetCDF can state."""
    frame, about = _flat(data), data.attrs
    if not {"time", "duration", "value"} <= set(frame.columns) or frame["duration"].dtype.kind != "m":
        return frame.assign(**{key: about[key] for key in ("units", "species") if about.get(key) and key not in frame})
    seconds = frame["duration"].dt.total_seconds()
    frame = frame.drop(columns="duration").assign(sampling_period=seconds.where(seconds > 0))
    frame["time"] = pd.to_datetime(frame["time"], utc=True).dt.tz_localize(None)
    if "height" in frame:
        frame["intake_height"] = frame["height"]
    found = xr.Dataset({str(key): ("row", frame[key].to_numpy()) for key in frame.columns}, attrs=about)
    found["time"].attrs["comment"] = "start of the interval" if seconds.all() else ""
    return found


def _gridded(data: pd.DataFrame | pd.Series) -> xr.Dataset:
    """Spread a table with a row for each cell over the axes that its index or its columns name."""
    frame = _flat(data)
    axes = [key for key in frame.columns if key in data.index.names or str(key).lower() in AXES]
    found = (frame.set_index(axes) if axes else frame).to_xarray()
    return xr.Dataset({key: own.assign_attrs(data.attrs) for key, own in found.items()}, attrs=data.attrs)


def _numbered(data: xr.Dataset) -> xr.Dataset:
    """Turn a map of names, such as `readers.regions` gives, into numbers and their names."""
    named = [key for key, own in data.items() if own.ndim > 1 and own.dtype.kind in "OUT"]
    if len(named) != 1:
        return data
    own = data[named[0]]
    codes, names = pd.factorize(pd.Series(own.to_numpy().ravel()).replace("", None), sort=True)
    numbers = xr.DataArray(np.where(codes < 0, np.nan, codes).reshape(own.shape), own.coords, own.dims)
    return xr.Dataset({"region" if own.name == "basis" else own.name: numbers, "name": ("names", names.to_numpy(str))})


def _for_netcdf(data: xr.Dataset) -> xr.Dataset:
    """Return the values as they are in memory, without the packing and the chunks of any file that they came from."""
    stacked = [key for key in data.dims if isinstance(data.indexes.get(key), pd.MultiIndex)]
    data = data.reset_index(stacked).copy()
    data.attrs, data.encoding = _stated(data.attrs), {}
    for own in data.variables.values():
        links = {key: own.encoding[key] for key in ("bounds", "grid_mapping") if key in own.encoding}
        own.attrs = _stated(own.attrs) | _unpacked_range(own) | links
        if element := next((word for word, sign in ELEMENTS.items() if sign == own.attrs.get("expressed_as")), None):
            own.attrs["long_name"] = f"{own.attrs.get('long_name', 'flux')} expressed as {element}"
        # Without a fill value of its own, a variable keeps NetCDF's, which xarray leaves in the values.
        own.encoding = {} if "_FillValue" in own.attrs else {"_FillValue": None}
        if own.dtype.kind in CLOCKS:
            own.encoding |= {"units": CLOCKS[own.dtype.kind], "dtype": "float64"}
    return data


def _stated(attributes: dict[Any, Any]) -> dict[str, Any]:
    """Return the attributes that NetCDF can hold: texts and numbers."""
    found = {str(key): str(own) if isinstance(own, bool) else own for key, own in attributes.items()}
    return {key: own for key, own in found.items() if key and np.asarray(own, object).ndim < 2 and _is_plain(own)}


def _is_plain(value: Any) -> bool:
    return all(isinstance(own, str | int | float | np.number) for own in np.asarray(value, object).ravel())


def _unpacked_range(variable: xr.Variable) -> dict[str, Any]:
    """A packed variable states its valid range in packed numbers, which xarray leaves as they are."""
    if not {"scale_factor", "add_offset"} & set(variable.encoding):
        return {}
    scale, offset = variable.encoding.get("scale_factor", 1.0), variable.encoding.get("add_offset", 0.0)
    margins = {"valid_min": -0.5, "valid_max": 0.5, "valid_range": np.array([-0.5, 0.5])}
    return {
        key: np.asarray((variable.attrs[key] + margin) * scale + offset, variable.dtype)
        for key, margin in margins.items()
        if np.asarray(variable.attrs.get(key)).dtype.kind in "iu"
    }
