"""The variables of a NetCDF file as columns, with an entry for each measured value."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.model.names import match, suggestion
from fipsdask.readers import netcdf
from fipsdask.readers.observation_files import screening
from fipsdask.readers.observation_files.conventions import said
from fipsdask.readers.observation_files.records import Extras, Layout

CLOCK = ("year", "month", "day", "hour", "minute", "second", "ms")


def attributes(holder: Any) -> dict[str, Any]:
    return {name.lower(): holder.getncattr(name) for name in holder.ncattrs()}


@dataclass(frozen=True)
class Variables:
    path: Path
    found: Mapping[str, netCDF4.Variable]
    value: str  # the variable whose entries are the rows
    finest: str = "1ms"  # to which times are rounded

    def variable(self, name: str) -> netCDF4.Variable:
        if name not in self.found:
            raise InputError(f"{self.path} has no variable {name!r}. {suggestion(name, self.found)}")
        return self.found[name]

    def present(self, *names: str) -> list[str]:
        """Return the variables of these names, in any case and with spaces for underscores. {} stands for the value."""
        found = (match(name.replace("{}", self.value), self.found) for name in names)
        return list(dict.fromkeys(filter(None, found)))

    def units(self, name: str) -> str | None:
        return said(attributes(self.variable(name)), "units")

    def column(self, name: str, masked: bool = True) -> pd.Series:
        """Return a variable as text, or as floats with NaN for its fill value."""
        variable = self.variable(name)
        is_text = np.dtype(variable.dtype).kind in "SU"
        variable.set_auto_chartostring(False)
        variable.set_auto_mask(masked and not is_text)
        values: Any = np.asanyarray(variable[...])
        dimensions = variable.dimensions
        if is_text and values.dtype.kind == "S":
            has_letters = bool(dimensions) and dimensions[-1] not in self.variable(self.value).dimensions
            values = netCDF4.chartostring(values if has_letters else values[..., None])
            dimensions = dimensions[: values.ndim]
        values = np.char.strip(values.astype(str)) if is_text else np.ma.filled(values.astype(np.float64), np.nan)
        return pd.Series(self._spread(name, np.asarray(values), dimensions), name=name)

    def extras(self, layout: Layout) -> Extras:
        if not layout.extras:
            return Extras()
        numeric = [name for name, own in self.found.items() if np.dtype(own.dtype).kind in "fiu"]
        held = {name: own for name in layout.extras if (own := match(name, numeric))}
        return Extras({name: (self.column(own), self.units(own)) for name, own in held.items()}, numeric)

    def times(self, name: str) -> pd.Series:
        """Return times that are counted from a date, written in ISO 8601, or split into a row of parts."""
        variable = self.variable(name)
        if np.dtype(variable.dtype).kind in "SU":
            return pd.to_datetime(self.column(name), format="ISO8601", utc=True, errors="coerce").dt.tz_localize(None)
        if variable.shape[1:] in ((6,), (7,)) and " since " not in (self.units(name) or ""):  # as SRON writes them
            times = pd.to_datetime(dict(zip(CLOCK, netcdf.values(variable).T, strict=False)), errors="coerce")
            return pd.Series(self._spread(name, times.to_numpy("M8[ns]"), variable.dimensions[:1]))
        return self._decoded(self.column(name), name)

    def bounds(self, name: str) -> tuple[pd.Series, pd.Series] | None:
        """Return the starts and ends of a time variable that has CF's `bounds`."""
        if not (found := self.present(str(attributes(self.variable(name)).get("bounds", f"{name}_bnds")))):
            return None
        variable = self.variable(found[0])
        edges = np.ma.filled(variable[...].astype(np.float64), np.nan)
        clock = found[0] if " since " in (self.units(found[0]) or "") else name
        start, end = (
            self._decoded(pd.Series(self._spread(found[0], edge, variable.dimensions[:-1])), clock)
            for edge in (edges.min(axis=-1), edges.max(axis=-1))
        )
        return start, end

    def _spread(self, name: str, values: np.ndarray, dimensions: tuple[str, ...]) -> np.ndarray:
        """Repeat a variable along the dimensions that it lacks, such as a station's name along time."""
        rows = self.variable(self.value)
        if values.size != 1 and not set(dimensions) <= set(rows.dimensions):
            raise InputError(
                f"{self.path} has {name!r} on the dimensions {dimensions}, and {self.value!r} on {rows.dimensions}. "
                "Give it one entry for each observation."
            )
        if values.size != 1:
            values = values.transpose([dimensions.index(own) for own in rows.dimensions if own in dimensions])
        shape = [size if own in dimensions else 1 for own, size in zip(rows.dimensions, rows.shape, strict=True)]
        return np.broadcast_to(values.reshape(shape), rows.shape).flatten()

    def _decoded(self, numbers: pd.Series, name: str) -> pd.Series:
        units, variable = self.units(name) or "", self.variable(name)
        if " since " not in units:
            raise InputError(f"{self.path} has {name!r} in {units!r}. Give it units like 'seconds since 1970-01-01'.")
        known = screening.unfilled(numbers, Layout()).dropna()
        if known.empty:
            return pd.Series(pd.NaT, numbers.index, "datetime64[ns]")
        # A float can fall just short of the hour that it stands for, so round to what its type can tell apart.
        largest = np.array(known.abs().max(), variable.dtype if variable.dtype.kind == "f" else np.float64)
        counts = np.append(known.to_numpy(), [largest, np.nextafter(largest, largest + largest + 1)])
        times = netcdf.decoded_times(counts, units, netcdf.attribute(variable, "calendar"))
        step = times[-1] - times[-2]
        resolution = next((size for size in (self.finest, "1s", "1min", "10min") if step < pd.Timedelta(size)), "1h")
        return pd.Series(times[:-2], known.index, "datetime64[ns]").dt.round(resolution).reindex(numbers.index)
