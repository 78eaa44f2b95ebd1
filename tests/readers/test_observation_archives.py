"""Observations as GCWerks, OpenGHG, AGAGE and ICOS's flask laboratory write them, read without layout keys."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from fipsdask.errors import InputError
from fipsdask.pipeline.record import of_inputs
from fipsdask.readers.observation_files.conventions import scale_key
from fipsdask.readers.observation_files.formats import observations
from fipsdask.study.observations.series import read_series
from fipsdask.study.settings.loading import load
from fipsdask.study.settings.measurements import Observations
from fipsdask.units import Gas

TIMES = pd.date_range("2020-01-01 01:00", periods=3, freq="h")
CHROMATOGRAPH = """Created:  2 Mar 21 10:00 GMT
capegrim-medusa
     Scale:  --   -- --  -- --  --   -- --  -- --     --   SIO-05   --   SIO-07   --
      Unit:  --   -- --  -- --  --   -- --  -- --     --      ppt   --      ppt   --
       Year  yyyy mm dd  hh mi  ryyy rm rd  rh ri  Inlet      SF6 Flag   HFC-23 Flag
2020.000114  2020 01 01  01 10  2020 01 01  01 35  75m_4   10.100 -HB-   31.000 F-B-
2020.000228  2020 01 01  02 10  2020 01 01  02 35    10m   19.000 F-B-   32.000 --B-
2020.002900  2020 01 02  01 10  2020 01 02  01 35    10m   10.300 --P-      nan --B-
2020.003000  2020 01 02  02 10  2020 01 02  02 35 window   55.000 --B-   77.000 --B-
"""
PRECISIONS = """# Created:  2 Mar 21 10:00 GMT
#          HFC-23         SF6
# Date        s   n       s   n
 200101   0.200   9   0.030   9
 200102   0.400   9     nan   1
"""
ANALYSER = """Created:  2 Mar 21 10:00 GMT
     -      -    -    -      ch4   ch4 ch4     co2   co2 co2
  date   time type port        C stdev   N       C stdev   N
200101 010030  air    9  1900.10 0.200  19  410.10 0.040  19
200101 010130  std    1  1800.00 0.100  19  380.00 0.010  19
200101 010230  air    8      nan   nan nan  410.30 0.060  19
"""
FLASKS = """# STATION CODE: CBW
# PARAMETER: CH4
# TIME INTERVAL: integrated sampling
# MEASUREMENT UNIT: ppb
# TIME ZONE: UTC +1
# MEASUREMENT SCALE: 7: Unknown; 12: WMO X2004A
#Site;SamplingHeight;SamplingStart;SamplingEnd;ch4;Stdev;CombUnc;Flag
CBW;207;2020-01-01T01:00:00Z;2020-01-01T01:30:00Z;2001.5;0.3;0.9;O
CBW;207;2020-01-01T02:00:00Z;2020-01-01T03:00:00Z;2002.5;0.4;-999.990;R
CBW;207;2020-01-01T03:00:00Z;2020-01-01T04:00:00Z;2500.0;0.4;0.9;K
"""


def written(path, text):
    path.write_text(text)
    return path


def archive(path, attrs=None, value="ch4", **more):
    values = {value: ("time", [1900.0, 1901.0, 1902.0], {"units": "1e-9"})}
    more = {name: own if isinstance(own, tuple) else ("time", own) for name, own in more.items()}
    xr.Dataset(values | more, {"time": TIMES}, attrs).to_netcdf(path)
    return path


def run(*sections, gas="ch4", unit="ppb"):
    sections = [Observations.model_construct(**section | {"files": [str(section["files"])]}) for section in sections]
    return read_series(sections, unit, Gas(gas))[:2]


def test_a_chromatograph_has_flags_and_precisions_for_each_gas(tmp_path):
    path = written(tmp_path / "capegrim-medusa.20.C", CHROMATOGRAPH)
    written(tmp_path / "capegrim-medusa.20.precisions.C", PRECISIONS)
    found = observations(path, species="sf6")
    assert found[["site", "value", "std", "height"]].to_numpy().tolist() == [
        ["CGO", 10.1, 0.03, 75],
        ["CGO", 10.3, 0.03, 10],
    ]
    assert (found["time"][0], found["duration"][0]) == (TIMES[0], pd.Timedelta("20min"))
    left_out = {"flagged": 1, "inlet of no stated height": 1}
    assert found.attrs == {"units": "ppt", "species": "SF6", "scale": "SIO-05", "left_out": left_out}
    assert run({"files": tmp_path / "*.C"}, gas="hfc23", unit="ppt")[0][["value", "std"]].values.tolist() == [[32, 0.2]]
    with pytest.raises(InputError, match=r"20\.C holds the gases \['SF6', 'HFC-23'\]"):
        observations(path)
    with pytest.raises(InputError, match="holds SF6, HFC-23, but the species is 'ch4'"):
        observations(path, species="ch4")


def test_new_precisions_make_a_run_out_of_date(tmp_path):
    table = written(tmp_path / "a.C", CHROMATOGRAPH)
    text = (Path(__file__).parents[2] / "pipelines/tower.toml").read_text()
    settings = load(written(tmp_path / "run.toml", re.sub(r"tacolneston/tac\..*dat", table.name, text)))
    before = of_inputs(settings)
    assert of_inputs(settings) == before
    written(tmp_path / "a.precisions.C", PRECISIONS)
    assert of_inputs(settings) != before


def test_inlets_that_nothing_tells_apart_are_not_mixed(tmp_path):
    path = written(tmp_path / "a.C", CHROMATOGRAPH.replace("75m_4", "air").replace("10m", "air"))
    with pytest.raises(InputError, match=r"'window'.*differs from 'air'"):
        observations(path, species="sf6")
    assert observations(path, species="sf6", keep={"Inlet": "air"})["value"].tolist() == [10.1, 10.3]
    with pytest.raises(InputError, match=r"'8'.*differs from '9'"):
        observations(written(tmp_path / "a.dat", ANALYSER), species="co2")


def test_an_analyser_gives_air_only_and_names_its_inlet(tmp_path):
    found = observations(written(tmp_path / "tac.picarro.1minute.100m.dat", ANALYSER), species="Methane")
    assert found.iloc[:, :6].to_numpy().tolist() == [["TAC", TIMES[0], pd.Timedelta("1min"), 1900.1, 0.2, 100]]
    assert found.attrs == {"units": "ppb", "species": "ch4", "left_out": {"other type": 1, "no value": 1}}


@pytest.mark.parametrize(("keys", "seconds"), [({}, 0), ({"stamp": "start"}, 30), ({"stamp": "end"}, -30)])
def test_an_analysers_stamp_is_the_middle_unless_the_user_says(tmp_path, keys, seconds):
    path = written(tmp_path / "tac.picarro.1minute.100m.dat", ANALYSER)
    expected = [TIMES[0] + pd.Timedelta(seconds=seconds)]
    assert observations(path, species="ch4", **keys)["time"].tolist() == expected
    assert run({"files": path, **keys})[0]["time"].tolist() == expected


def test_icos_flasks_have_their_own_intervals(tmp_path):
    found = observations(written(tmp_path / "flasks.CH4", FLASKS))
    assert found[["time", "duration", "value", "std"]].to_numpy().tolist() == [
        [TIMES[0], pd.Timedelta("30min"), 2001.5, 0.9],
        [TIMES[1], pd.Timedelta("1h"), 2002.5, 0.4],
    ]
    assert found.attrs["scale"] == "WMO X2004A"


def test_openghg_states_its_site_inlet_period_and_errors(tmp_path):
    attrs = {"site": "tac", "inlet": "185m", "sampling_period": "60.0", "station_latitude": 52.5, "scale": "TU1987"}
    path = archive(tmp_path / "a.nc", attrs, ch4_repeatability=[3, 3, np.nan], ch4_variability=[4, np.nan, np.nan])
    found = observations(path)
    assert found.iloc[0, :7].tolist() == ["tac", TIMES[0], pd.Timedelta("1min"), 1900, 5, 185, 52.5]
    np.testing.assert_array_equal(found["std"], [5, 3, np.nan])
    with pytest.raises(InputError, match=r"a\.nc holds ch4, but the species is 'co2'"):
        observations(path, species="co2")


def test_agage_changes_inlet_and_period_by_row(tmp_path):
    attrs = {"site_code": "CGO", "species": "ch4"}
    found = observations(archive(tmp_path / "a.nc", attrs, "mf", inlet_height=[70, 70, 80], sampling_period=[1, 1, 60]))
    assert found["height"].tolist() == [70, 70, 80]
    assert found["duration"].dt.total_seconds().tolist() == [1, 1, 60]


@pytest.mark.parametrize(
    "flags",
    [
        {"status_flag": [0, 1, 0], "integration_flag": [1, 1, 1]},
        {"ch4_status_flag": [0, 1, 0], "co2_status_flag": [1, 0, 0]},
        {"ch4_quality_flag": [0, 1, 0]},
        {"qc_flag": ["O", "K", "U"]},
        {"flag": ("time", [1, 0, 1], {"flag_values": [0, 1], "flag_meanings": "not_good good"})},
        {"qc": ("time", [1, 2, 1], {"comment": "1 = valid, 2 = invalid"})},
        {"qc": ("time", [0, 1, 0], {"comment": "bad=1 good=0"})},
        {"flag_ch4": ("time", [2, 0, 2], {"comment": "Flags: 0 bad, 2 good"}), "flag_co2": [1, 1, 1]},
        {"QC Flags": ["O", "N", "U"]},
        {"qual_flag": ("time", [1, 0, 1], {"description": "1 = good, 0 = bad"})},
        {"type": ["air", "std", "air"]},
    ],
)
@pytest.mark.parametrize("layout", [{}, {"columns": {"value": "ch4"}}])
def test_netcdf_flags_are_obeyed(tmp_path, flags, layout):
    assert observations(archive(tmp_path / "a.nc", **flags), **layout)["value"].tolist() == [1900, 1902]


@pytest.mark.parametrize("value", ["xch4", "ch4_dry", "mf"])
@pytest.mark.parametrize(
    "flags",
    [
        {"status_flag": [0, 1, 0]},
        {"ch4_status_flag": [0, 1, 0]},
        {"flag": ["O", "N", "U"]},
        {"flag": ("time", [1, 0, 1], {"comment": "0 = bad, 1 = good"})},
        {"flag": ("time", [1, 2, 1], {"flag_values": [1, 2], "flag_meanings": "good suspect"})},
    ],
)
def test_flags_are_obeyed_whatever_the_values_are_called(tmp_path, value, flags):
    path = archive(tmp_path / "a.nc", {"species": "ch4"} if value == "mf" else {}, value, **flags)
    found = observations(path, columns={"value": value})
    assert (found["value"].tolist(), found.attrs["species"]) == ([1900, 1902], "ch4")


@pytest.mark.parametrize("value", ["ch4", "xch4"])
def test_zero_is_not_taken_for_good_against_the_file(tmp_path, value):
    flag = {f"{value}_quality_flag": ("time", [1, 0, 1], {"comment": "0 = bad, 1 = best"})}
    with pytest.raises(InputError, match="does not say which are good"):
        observations(archive(tmp_path / "a.nc", value=value, **flag))


def test_flags_of_unknown_meaning_are_asked_for(tmp_path):
    path = archive(tmp_path / "a.nc", flag=[1, 2, 1])
    with pytest.raises(InputError, match=r"a\.nc has the flags \['1', '2'\] in 'flag'"):
        observations(path)
    assert observations(path, good_flags=[2])["value"].tolist() == [1901]


@given(st.lists(st.integers(0, 10**12), min_size=1, max_size=5), st.sampled_from(["seconds", "hours", "days"]))
def test_times_keep_their_milliseconds(tmp_path_factory, milliseconds, unit):
    counts = np.array(milliseconds) / (pd.Timedelta(1, unit) / pd.Timedelta("1ms"))
    time = ("time", counts, {"units": f"{unit} since 2000-01-01 01:00 +01:00"})
    path = tmp_path_factory.getbasetemp() / "times.nc"
    xr.Dataset({"ch4": ("time", np.ones(len(counts)))}, {"time": time}).to_netcdf(path)
    assert observations(path)["time"].tolist() == pd.to_datetime(milliseconds, unit="ms", origin="2000").tolist()


def test_a_table_states_its_gas_by_a_column_or_by_its_name(tmp_path):
    path = written(tmp_path / "a.csv", "time,species,value\n2020-01-01,CO2,410\n2020-01-01,CH4,1900\n")
    assert observations(path, species="methane")["value"].tolist() == [1900]
    path = written(tmp_path / "c.csv", "time,CO2/ppm,ch4_ppb,ch4_std_ppm\n2020-01-01,410,1900,0.002\n")
    assert observations(path, species="co2").attrs["units"] == "ppm"
    assert observations(path, species="ch4")[["value", "std"]].to_numpy().tolist() == [[1900, pytest.approx(2)]]
    path = written(tmp_path / "b.csv", "time,co2,ch4_dry\n2020-01-01,410,1900\n")
    assert observations(path, species="co2")["value"].tolist() == [410]
    with pytest.raises(InputError, match=r"b\.csv holds ch4, but the species is 'co2'"):
        observations(path, species="co2", columns={"value": "ch4_dry"})


def test_keep_must_match_in_some_file_of_a_section(tmp_path):
    archive(tmp_path / "a.nc", {"site": "a"}, inlet_height=[10, 10, 10])
    archive(tmp_path / "b.nc", {"site": "b"}, inlet_height=[10, 50, 50])
    rows, left_out = run({"files": tmp_path / "*.nc", "keep": {"inlet_height": [50]}})
    assert (rows["site"].tolist(), left_out) == (["b", "b"], {"other inlet_height": 4})
    with pytest.raises(InputError, match=r"a\.nc has no row whose 'inlet_height' is '5', only '10'"):
        run({"files": tmp_path / "*.nc", "keep": {"inlet_height": [5]}})


def test_calibration_scales_are_not_mixed_unasked(tmp_path):
    for site, scale in {"a": "WMO-CH4-X2004A", "b": "NOAA 2004A", "c": "TU1987"}.items():
        archive(tmp_path / f"{site}.nc", {"site": site, "calibration_scale": scale})
    assert len(run({"files": tmp_path / "[ab].nc"})[0]) == 6
    with pytest.raises(InputError, match=r"'NOAA 2004A', and .*c\.nc on 'TU1987'"):
        run({"files": tmp_path / "*.nc"})
    assert len(run({"files": tmp_path / "[ab].nc"}, {"files": tmp_path / "c.nc", "scale": "WMO X2004A"})[0]) == 9
    assert scale_key("WMO CO2 X2019") != scale_key("WMO-X2007")


def test_a_background_series_shares_the_scale_of_the_observations(tmp_path):
    series = Observations.model_construct(files=[str(archive(tmp_path / "a.nc", {"calibration_scale": "TU1987"}))])
    with pytest.raises(InputError, match=r"tower\.nc is on .* 'WMO X2004A', and .*a\.nc on 'TU1987'"):
        read_series([series], "ppb", Gas("ch4"), {Path("tower.nc"): "WMO X2004A"})


def test_a_units_key_does_not_override_one_file(tmp_path):
    archive(tmp_path / "a.nc", {"site": "a"})
    written(tmp_path / "b.csv", "site,time,value\nb,2020-01-01,1.9\n")
    with pytest.raises(InputError, match=r"a\.nc states '1e-9'"):
        run({"files": tmp_path / "*", "units": "ppm"})
