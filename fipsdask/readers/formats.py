"""Read a file of observations in any of the known formats."""

from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from fipsdask.errors import InputError
from fipsdask.model.names import suggestion
from fipsdask.readers import icos, noaa, obspack, tabular
from fipsdask.readers.delimited import read_lines
from fipsdask.readers.records import Layout, Records

NETCDF_STARTS = (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")
TEXT_READERS = {"icos": icos.read, "noaa": noaa.read, "csv": tabular.read_csv}
PLAIN = Layout()


def read(path: str | PathLike[str], layout: Layout = PLAIN) -> Records:
    """Return the good rows of a file, and a count of the others. The format is told from its content."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            is_netcdf = file.read(4) in NETCDF_STARTS
        if layout.format == "obspack" or (is_netcdf and not layout.format):
            return obspack.read(path, layout)
        lines = read_lines(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its path and permissions.") from None
    kind = layout.format or ("icos" if icos.recognises(lines) else "noaa" if noaa.recognises(lines) else "csv")
    return TEXT_READERS[kind](path, lines, layout)


def observations(path: str | PathLike[str], **layout: Any) -> pd.DataFrame:
    """Return the good rows of an ObsPack, NOAA, ICOS or CSV file. The keywords are the fields of `Layout`.

    The columns are site, time (the start, in UTC), duration, value, std, height, lat and lon. `attrs` holds `units`,
    `species` and `left_out`, the count of the other rows by reason.
    """
    known = [field.name for field in fields(Layout)]
    if unknown := [key for key in layout if key not in known]:
        raise InputError(f"{unknown[0]!r} is not a key of a layout. {suggestion(unknown[0], known)}")
    records = read(path, Layout(**layout))
    records.frame.attrs.update(units=records.units, species=records.species, left_out=dict(records.left_out))
    return records.frame
