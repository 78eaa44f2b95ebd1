"""Read a file of observations in any of the known formats."""

from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from fipsdask.errors import InputError
from fipsdask.model.names import suggestion
from fipsdask.readers import gcwerks, icos, noaa, series, tabular
from fipsdask.readers.delimited import read_lines
from fipsdask.readers.records import Layout, Records, check_matched
from fipsdask.units import Gas

NETCDF_STARTS = (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")
NETWORKS = {"icos": icos, "noaa": noaa, "gcwerks": gcwerks}  # whose files are text
PLAIN = Layout()


def read(path: str | PathLike[str], layout: Layout = PLAIN) -> Records:
    """Return the good rows of a file, and a count of the others. The format is told from its content."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            is_netcdf = file.read(4) in NETCDF_STARTS
        if layout.format in ("netcdf", "obspack") or (is_netcdf and not layout.format):
            return series.read(path, layout)
        lines = read_lines(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its path and permissions.") from None
    kind = layout.format or next((name for name, own in NETWORKS.items() if own.recognises(path, lines)), "csv")
    return (tabular.read_csv if kind == "csv" else NETWORKS[kind].read)(path, lines, layout)


def observations(path: str | PathLike[str], **layout: Any) -> pd.DataFrame:
    """Return the good rows of an ObsPack, NOAA, ICOS, OpenGHG, AGAGE, GCWerks or CSV file.

    Parameters
    ----------
    path
        The file, whose format is told from its content.
    **layout
        The fields of `Layout`. The networks' files need none, except `species` for a file of several gases.

    Returns
    -------
    pandas.DataFrame
        The columns are site, time (the start, in UTC), duration, value, std, height, lat and lon. `attrs` holds
        `units`, `species`, `left_out` (the count of the other rows by reason) and any stated calibration `scale`.
    """
    known = [field.name for field in fields(Layout)]
    if unknown := [key for key in layout if key not in known]:
        raise InputError(f"{unknown[0]!r} is not a key of a layout. {suggestion(unknown[0], known)}")
    records = read(path, chosen := Layout(**layout))
    check_matched({Path(path): records})
    if chosen.species:
        Gas(chosen.species).check(records.species, path)
    records.frame.attrs.update(units=records.units, species=records.species, left_out=dict(records.left_out))
    if records.scale:
        records.frame.attrs["scale"] = records.scale
    return records.frame
