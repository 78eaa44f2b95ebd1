"""Files laid out as PYSTILT's releases write them."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from pyarrow import parquet

import fipsdask as fd
from fipsdask.readers.footprint_files import pystilt
from fipsdask.readers.footprint_files.catalog import File
from fipsdask.study.footprints.receptors import check_layers
from fipsdask.units import Gas

TIME = pd.Timestamp("2024-07-15 18:00")
GRID = {"xmin": -112, "xmax": -111.695, "xres": 0.1, "ymin": 40.45, "ymax": 40.65, "yres": 0.1, "crs": "+proj=longlat"}
PLACE = {"time": TIME.isoformat(), "longitude": -111.85, "latitude": 40.5}
NAME = "202407151800_-111.85_40.5_5.parquet"
# The names of the receptor's key, of its height, of the list of layers, and of their column.
EARLIER = ("stilt:receptor", "altitude", "stilt:hours", "hour")
LATER = ("runtraj:release", "height", "stilt:layers", "layer")


def save(path, names=LATER, layers=(-3, -1), place=None, **settings):
    """Write 1 in the south-west cell of the first layer, and 2 in the north-east cell of the last."""
    cells = (
        {names[3]: [layers[0], layers[-1]], "y": [0, 1], "x": [0, 2]}
        if layers
        else {key: [] for key in [names[3], *"yx"]}
    )
    table = pa.table(
        {key: np.int16(own) for key, own in cells.items()} | {"foot": np.float32([1, 2][: len(cells["y"])])}
    )
    about = {names[0]: place or PLACE | {names[1]: 5.0}, names[2]: layers, "stilt:footprint": {"grid": GRID} | settings}
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table.replace_schema_metadata({key: json.dumps(own) for key, own in about.items()}), path)


def entries(H):
    row = pd.Series(H.dense()[0], H.cols["flux"])
    return {(round((time - TIME) / pd.Timedelta("1h")), *cell): own for (time, *cell), own in row[row != 0].items()}


@pytest.mark.parametrize("names", [EARLIER, LATER])
def test_an_output_folder(tmp_path, names):
    save(tmp_path / "footprint/settings=a/date=2024-07-15" / NAME, names)
    later = PLACE | {"time": "2024-07-15T19:00:00", names[1]: 5}
    save(tmp_path / "footprint/settings=a/date=2024-07-15" / NAME.replace("1800", "1900"), names, (), later)
    save(tmp_path / "particles/settings=a/date=2024-07-15" / NAME, names)
    H = fd.readers.footprints(tmp_path, units="ppb/(umol/m2/s)")
    assert entries(H) == {(-3, 40.5, -111.95): 1000, (-1, 40.6, -111.75): 2000}
    assert list(H.rows["obs"].unique("site")) == ["-111.85_40.5_5"]
    assert H.dense().sum(axis=1).tolist() == [3000, 0]


def test_layers_last_as_long_as_the_settings_say(tmp_path):
    save(tmp_path / NAME, tres="2h")
    first, last = (40.5, -111.95), (40.6, -111.75)
    assert entries(fd.readers.footprints(tmp_path)) == {
        (-6, *first): 0.5,
        (-5, *first): 0.5,
        (-2, *last): 1,
        (-1, *last): 1,
    }


def test_a_netcdf_file_of_any_name(tmp_path):
    about = {
        "stilt_release": json.dumps(PLACE | {"height": 1500, "height_ref": "msl"}),
        "stilt_footprint": '{"tres": "1D"}',
    }
    axes = {"time": [TIME - pd.Timedelta("1D")], "lat": [40.5, 40.6], "lon": [1.0, 1.1]}
    xr.DataArray(np.full((1, 2, 2), 24.0), axes, name="foot", attrs=about).to_netcdf(tmp_path / "mine.nc")
    H = fd.readers.footprints(tmp_path)
    assert list(H.rows["obs"]) == [("-111.85_40.5_1500msl", TIME)]
    np.testing.assert_allclose(H.dense(), np.ones((1, 96)))


def test_a_projected_grid(tmp_path):
    limits = {"xmin": 4e5, "xmax": 403e3, "xres": 1e3, "ymin": 45e5, "ymax": 4502e3, "yres": 1e3, "crs": "EPSG:32612"}
    save(tmp_path / NAME, grid=limits)
    assert entries(fd.readers.footprints(tmp_path)) == {(-3, 4500500, 400500): 1, (-1, 4501500, 402500): 2}


def test_a_renamed_file_is_refused(tmp_path):
    save(tmp_path / NAME.replace("1800", "1200"))
    with pytest.raises(fd.InputError, match=r"1200_.*holds the footprint of 2024-07-15T18"):
        fd.readers.footprints(tmp_path)


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([{"kind": "pressure_weighting"}], "made without averaging_kernel"),
        ([{"kind": "first_order_lifetime", "lifetime_hours": 4}], "decays with a lifetime of 4 hours"),
    ],
)
def test_transforms_must_suit_the_run(tmp_path, transforms, message):
    path = tmp_path / NAME.replace("_5.", "_X0-3000.")
    save(path, place=PLACE | {"bottom": 0, "top": 3000}, transforms=transforms)
    with pytest.raises(fd.InputError, match=message):
        check_layers(pystilt.read(path, time := TIME.to_datetime64()), Gas("ch4"), File(path, 1, time))
