"""Observations in the formats of ObsPack, NOAA and ICOS, and the real samples."""

from contextlib import suppress
from pathlib import Path

import netCDF4
import numpy as np
import pandas as pd
import pytest

from fipsdask.errors import InputError
from fipsdask.readers.observation_files.formats import observations
from fipsdask.units import ratio

DATA = Path(__file__).parents[3] / "shared/data"
real = pytest.mark.skipif(not DATA.is_dir(), reason="The sample files are not in ../shared/data.")
NOON = pd.Timestamp("2020-01-01 12:00")
HOUR = pd.Timedelta("1h")


def obspack(path, stamp="beginning", form="NETCDF4", **more):
    """Write five rows at noon: two good ones at two heights, one flagged, one filled and one NaN."""
    numbers = {
        "time": [NOON.timestamp()] * 5,
        "value": [1900, 1910, 1920, -999.999, np.nan],
        "value_unc": [0.5, -1e34, 1, 1, 1],
        "intake_height": [10.3, 100, 100, 100, 100],
        "temperature": [np.nan] * 5,
    }
    with netCDF4.Dataset(path, "w", format=form) as file:
        file.setncatts({"site_code": "TAC", "dataset_parameter": "ch4", "site_latitude": 52.5})
        file.createDimension("obs", 5)
        file.createDimension("chars", 3)
        flags = np.array([list(flag) for flag in ("...", ".X.", "N..", "...", "...")], "S1")
        file.createVariable("qcflag", "S1", ("obs", "chars"))[:] = flags
        for name, values in (numbers | more).items():
            file.createVariable(name, "f8" if "time" in name else "f4", "obs", fill_value=-1e34)[:] = values
            if name.endswith("time"):
                file[name].units = "seconds since 1970-01-01T00:00:00Z"
        file["time"].comment = f"POSIX time. Time-averaged values are reported at the {stamp} of the interval."
        file["value"].units = "nanomol mol-1"
    return path


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_obspack_keeps_repeated_times_and_rows_with_unrelated_nans(tmp_path, form):
    found = observations(obspack(tmp_path / "a.nc", form=form))
    expected = [[1900, 0.5, 10.3, 52.5, np.nan], [1910, np.nan, 100, 52.5, np.nan]]
    np.testing.assert_allclose(found[["value", "std", "height", "lat", "lon"]], expected)
    assert found[["site", "time"]].to_numpy().tolist() == [["TAC", NOON]] * 2
    assert found.attrs == {"units": "nanomol mol-1", "species": "ch4", "left_out": {"flagged": 1, "no value": 2}}
    assert observations(tmp_path / "a.nc", keep={"intake_height": 10.3})["value"].tolist() == [1900]
    assert observations(tmp_path / "a.nc", good_flags=["none"]).attrs["left_out"] == {"flagged": 5}


@pytest.mark.parametrize(
    ("stamp", "more", "layout", "start", "duration"),
    [
        ("beginning", {"time_interval": [3600] * 5}, {}, NOON, HOUR),
        ("middle", {"time_interval": [3600] * 5}, {}, NOON - HOUR / 2, HOUR),
        ("middle", {"start_time": [NOON.timestamp() - 1800] * 5}, {}, NOON - HOUR / 2, HOUR),
        ("middle", {}, {"duration": HOUR}, NOON - HOUR / 2, HOUR),
        ("middle", {}, {}, NOON, 0 * HOUR),
    ],
)
def test_midpoints_are_not_read_as_starts(tmp_path, stamp, more, layout, start, duration):
    found = observations(obspack(tmp_path / "a.nc", stamp, **more), **layout)
    assert (found["time"][0], found["duration"][0]) == (start, duration)


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_truncated_netcdf_file_is_named(tmp_path, form):
    path = obspack(tmp_path / "cut.nc", form=form)
    path.write_bytes(path.read_bytes()[:-70])
    with pytest.raises(InputError, match=r"cut\.nc cannot be read"):
        observations(path)


@pytest.mark.parametrize("extra", ["variables", "mode", "flags"])
def test_a_whole_classic_file_is_not_taken_for_a_truncated_one(tmp_path, extra):
    expected = observations(path := obspack(tmp_path / "a.nc", form="NETCDF3_CLASSIC"))
    with netCDF4.Dataset(path, "a") as file:
        if extra == "flags":
            file.createVariable(extra, "i2", [file.createDimension("record").name])[:] = [1, 2, 3]
        else:
            file.setncattr(extra, "text")
    pd.testing.assert_frame_equal(observations(path), expected)


def test_no_file_is_left_open(tmp_path, monkeypatch):
    path = obspack(tmp_path / "a.nc")
    opened, dataset = [], netCDF4.Dataset
    # Holding each dataset keeps the garbage collector from closing it.
    monkeypatch.setattr(netCDF4, "Dataset", lambda *a, **k: opened.append(dataset(*a, **k)) or opened[-1])
    observations(path)
    with suppress(InputError):
        observations(path, columns={"std": "absent"})
    assert {file.isopen() for file in opened} == {False}


def test_noaa_text_with_a_header_row(tmp_path):
    (tmp_path / "a.txt").write_text(
        "# header_lines : 5\n# dataset_parameter : co2\n# value:units : micromol mol-1\n"
        "# time_components:comment : Values are reported at the middle of the averaging interval.\n"
        "site_code year month day hour minute second time time_interval value value_std_dev longitude qcflag\n"
        "MLO 2020 1 1 12 30 0 1577881800 3600 412.5 -99.99 -99.99 ..P\n"
        "MLO 2020 1 1 13 30 0 1577885400 3600 -999.99 0.1 -99.99 ...\n"
        "MLO 2020 1 1 14 30 0 1577889000 3600 500.0 0.1 -99.99 *..\n"
    )
    found = observations(tmp_path / "a.txt")
    assert found[["site", "time", "duration", "value", "lon"]].to_numpy().tolist() == [
        ["MLO", NOON, HOUR, 412.5, -99.99]
    ]
    assert found["std"].isna().all()
    assert found.attrs == {"units": "micromol mol-1", "species": "co2", "left_out": {"flagged": 1, "no value": 1}}


def test_icos_flags_and_position(tmp_path):
    rows = [f"MHD;24;2020;01;01;12;00;2020.0;{400 + k};-9.990;{flag};" for k, flag in enumerate("OUNK")]
    (tmp_path / "a.CO2").write_text(
        "# LONGITUDE: 9.9 W\n# PARAMETER: CO2\n# TIME INTERVAL: hourly\n# MEASUREMENT UNIT: µmol.mol-¹\n"
        "#Site;SamplingHeight;Year;Month;Day;Hour;Minute;DecimalDate;co2;Stdev;Flag;QcBias\n" + "\n".join(rows),
        encoding="utf-8",
    )
    found = observations(tmp_path / "a.CO2")
    assert found[["time", "duration", "value", "height", "lon"]].to_numpy().tolist() == [
        [NOON, HOUR, value, 24, -9.9] for value in (400, 401)
    ]
    assert (ratio(found.attrs["units"], "ppm"), found.attrs["left_out"]) == (1, {"flagged": 2})


@real
def test_the_real_network_files():
    icos = observations(DATA / "observations/ICOS_ATC_L2_L2-2024.1_RGL_90.0_CTS.CH4")
    assert (len(icos), icos.attrs["left_out"], ratio(icos.attrs["units"], "ppb")) == (13, {"flagged": 36}, 1)
    pack = observations(DATA / "observations/ch4_esp_surface-flask_2_representative.nc")
    assert (len(pack), pack["time"][0]) == (109, pd.Timestamp("1993-06-17 00:12:30"))
    assert pack["value"].mean() * ratio(pack.attrs["units"], "ppb") == pytest.approx(1828.01, abs=0.005)
    noaa = observations(DATA / "observations/ch4_scsn06_surface-flask_1_ccgg_event.txt")
    assert noaa.iloc[0].tolist() == ["SCS", pd.Timestamp("1991-07-05 17:00"), 0 * HOUR, 1713.21, 2.4, 20, 6.05, 107.98]
    assert (len(noaa), noaa.attrs["units"], noaa.attrs["species"]) == (10, "ppb", "ch4")


@real
def test_the_real_picarro_table():
    found = observations(
        DATA / "tacolneston/tac.picarro.1minute.100m.201407.dat",
        columns={"time": ["date", "time"], "value": "co2 C", "std": "co2 stdev"},
        time_format="%y%m%d %H%M%S",
    )
    hourly = found.set_index("time")["value"].resample("1h").mean()["2014-07-01":"2014-07-04 00:00"]
    assert (len(hourly), hourly.iloc[0], hourly.mean()) == pytest.approx((73, 396.4478, 396.3159), abs=5e-5)
    assert len(found) + sum(found.attrs["left_out"].values()) == 15409
