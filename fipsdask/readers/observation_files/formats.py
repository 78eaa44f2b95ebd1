"""Read a file of observations in any of the known formats."""

from dataclasses import fields
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model.names import suggestion
from fipsdask.readers import netcdf
from fipsdask.readers.observation_files import gcwerks, icos, noaa, series, soundings, tabular
from fipsdask.readers.observation_files.records import Layout, Records, check_matched
from fipsdask.readers.paths import as_path
from fipsdask.readers.tables.delimited import TextFile
from fipsdask.runtime.sharing import shared
from fipsdask.units import Gas

NETCDF_STARTS = (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")
NETWORKS = {"icos": icos, "noaa": noaa, "gcwerks": gcwerks}  # whose files are text
PLAIN = Layout()


@shared(lambda path, layout=PLAIN: (path, repr(layout)))
def read(path: str | PathLike[str], layout: Layout = PLAIN) -> Records:
    """Return the good rows of a file, and a count of the others. The format is told from its content."""
    path = as_path(path)
    try:
        with path.open("rb") as raw:
            is_netcdf = raw.read(4) in NETCDF_STARTS
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its path and permissions.") from None
    if layout.format in ("netcdf", "obspack") or (is_netcdf and not layout.format):
        with netcdf.opened(path) as dataset:
            columns = None if layout.format else soundings.read(path, dataset, layout)
            return columns or series.read(path, dataset, layout)
    file = TextFile.read(path)
    kind = layout.format or next((name for name, own in NETWORKS.items() if own.recognises(file)), "csv")
    return (tabular.read_csv if kind == "csv" else NETWORKS[kind].read)(file, layout)


def observations(
    path: str | PathLike[str], *, max_level: int | None = None, top: float | None = None, **layout: Any
) -> pd.DataFrame:
    """Read the good rows of an ObsPack, NOAA, ICOS, OpenGHG, AGAGE, GCWerks or CSV file, or of a column retrieval.

    Parameters
    ----------
    path : path
        The file, whose format is told from its content.
    max_level, top : optional
        For columns, how far up the footprints reach: a number of the retrieval's levels, or metres above the ground.
        Either adds the columns `prior_terms` and `kernel_sum`, so that a sounding is modelled as
        ``prior_terms + kernel_sum * background + H @ x``. They are NaN where a profile has a gap.
    **layout
        The keys from `columns` to `format` of `study.Observations`, which describe a table of your own. The networks'
        files need none of them. `species` names the gas to read, which a file of several gases needs.

    Returns
    -------
    pandas.DataFrame
        The columns are site, time (the start, in UTC), duration, value, std, height, lat and lon. `attrs` holds
        `units`, `species`, `left_out` (the count of the other rows by reason) and any stated calibration `scale`.

    Examples
    --------
    >>> table = pd.DataFrame({"time": ["2024-07-01 13:00", "2024-07-01 14:00"], "ch4 (ppb)": [1961.0, -999.99]})
    >>> table.to_csv("TAC.csv", index=False)
    >>> rows = fd.readers.observations("TAC.csv", species="ch4")
    >>> rows[["site", "time", "value"]]
      site                time   value
    0  TAC 2024-07-01 13:00:00  1961.0
    >>> rows.attrs["left_out"]
    {'no value': 1}
    """
    known = [field.name for field in fields(Layout) if field.name != "extras"]
    if unknown := [key for key in layout if key not in known]:
        raise InputError(f"{unknown[0]!r} is not a key of a layout. {suggestion(unknown[0], known)}")
    records = read(path, chosen := Layout(**layout))
    check_matched({as_path(path): records})
    if chosen.species:
        Gas(chosen.species).check(records.species, path)
    records.frame.attrs.update(units=records.units, species=records.species, left_out=dict(records.left_out))
    if records.scale:
        records.frame.attrs["scale"] = records.scale
    if max_level is not None or top is not None:
        records.frame["prior_terms"], records.frame["kernel_sum"] = _terms(path, records, max_level, top)
    return records.frame.copy()  # columns that Arrow has read are read-only


def _terms(path: object, records: Records, max_level: int | None, top: float | None) -> tuple[Floats, Floats]:
    if (retrieval := records.retrieval) is None or not retrieval.has_kernel:
        raise InputError(f"{path} has no averaging kernel, so 'max_level' and 'top' do not apply to it.")
    if (max_level is None) == (top is None) or not (max_level or top or 0) > 0:
        raise InputError(f"Give one of 'max_level' and 'top', above zero, and not {max_level!r} and {top!r}.")
    levels, tops = (np.full(len(records.frame), own or np.nan, np.float64) for own in (max_level, top))
    terms, sums = retrieval.terms(retrieval.positions, levels, tops)
    return terms * (not retrieval.is_reduced), sums
