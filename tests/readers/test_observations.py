"""Observations in CSV files and instrument tables."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fipsdask.errors import InputError
from fipsdask.readers.observation_files.formats import observations

CLEAN = "site,time,value,std\nTAC,2014-07-01 12:00,396.5,0.25\nMHD,2014-07-13 13:30,401.25,\n"
TIMES = pd.to_datetime(["2014-07-01 12:00", "2014-07-13 13:30"]).tolist()
PICARRO = """Created:  6 Jan 22 08:30 GMT
     -      -    -     ch4   ch4     co2   co2
  date   time type       C stdev       C stdev
140630 000430  air     nan   nan  396.87 0.047
140630 000530  std 1888.13 0.169  380.00 0.018
140630 000630  air 1888.07 0.184     nan   nan
"""


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("observations") / "tower.csv"

    def read(text, **layout):
        path.write_bytes(text.encode())
        return observations(path, **layout)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("site,time,value,std", "Site, TIME ,Value,Std"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        "The value by site and time\n\n" + CLEAN + ",,,\n# end\n",
        "# " + CLEAN,
        "The value and std by site, time, lat and lon\n" + CLEAN,
        CLEAN + CLEAN.partition("\n")[0].replace("site", "\ufeffsite"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("0.25", "0.25,,").replace("\nMHD", "\n\n# MHD,2014-07-13 13:00,1,1\nMHD"),
        CLEAN.replace("std", "std,note")
        .replace("0.25", '0.25, "wet,\nand ""cold"""')
        .replace("25,\n", '25,,5" of rain\n'),
        'site time value std\nTAC "2014-07-01 12:00" 396.5 0.25\n  MHD\t"2014-07-13 13:30"   401.25 NA\n',
        CLEAN.replace("\nMHD", "\nsite,time,value,std\nMHD"),
        CLEAN.replace("2014-07-01", "01/07/2014").replace("2014-07-13", "13/07/2014"),
        CLEAN.replace("2014-07-01 12:00", "7/1/2014 12:00 PM").replace("2014-07-13 13:30", "7/13/2014 1:30 PM"),
        CLEAN.replace("2014-07-01", "1 Jul 2014").replace("2014-07-13 13:30", "2014-07-13T15:30+02:00"),
        CLEAN.replace("401.25,", "401.25,-9.99"),
        CLEAN.replace("401.25,", "401.25,NA"),
        CLEAN.replace("time", "Date,Time").replace(" ", ","),
        CLEAN.replace("time", "yr,month,day,hr,min").replace("-", ",").replace(" ", ",").replace(":", ","),
        CLEAN.replace("time", "time (UTC+12)").replace("01 12:00", "01 24:00").replace("13 13:30", "14 01:30"),
        CLEAN.replace("site", "tz,site")
        .replace("\n", "\nUTC-1,", 2)
        .replace("12:00", "11:00")
        .replace("13:30", "12:30"),
    ],
)
def test_a_file_as_users_save_it_reads_like_a_clean_one(read, text):
    expected = pd.DataFrame(
        {
            "site": ["TAC", "MHD"],
            "time": np.array(TIMES, "datetime64[ns]"),
            "duration": np.zeros(2, "timedelta64[ns]"),
            "value": [396.5, 401.25],
            "std": [0.25, np.nan],
        }
    ).assign(height=np.nan, lat=np.nan, lon=np.nan)
    found = read(text)
    pd.testing.assert_frame_equal(found, expected)
    assert found.attrs == {"units": None, "species": None, "left_out": {}}


def test_the_table_can_be_edited(read):
    table = read("site,time,value,std,lat\nTAC,2014-07-01 12:00,396.5,0.25,52.5\nMHD,2014-07-13 13:30,401,1,53.3\n")
    for column in table:
        table.loc[0, column] = table.loc[1, column]
    assert table.duplicated().tolist() == [False, True]


def test_a_nan_in_an_unrelated_column_drops_nothing(read):
    columns = {"time": ["date", "time"], "value": "co2 C", "std": "co2 stdev"}
    found = read(PICARRO, columns=columns, time_format="%y%m%d %H%M%S", keep={"type": "air"})
    assert found[["site", "time", "value", "std"]].to_numpy().tolist() == [
        ["tower", pd.Timestamp("2014-06-30 00:04:30"), 396.87, 0.047]
    ]
    assert found.attrs["left_out"] == {"other type": 1, "no value": 1}


def test_a_header_of_two_rows_for_one_gas(read):
    found = read("- co2 co2\ntime C stdev\n2014-07-01 396.5 0.1\n", columns={"value": "co2 C"})
    assert found["value"].tolist() == [396.5]


@pytest.mark.parametrize(("stamp", "minutes"), [("start", 0), ("middle", 30), ("end", 60)])
def test_stamps_become_starts(read, stamp, minutes):
    found = read(CLEAN, stamp=stamp, duration="1h")
    assert found["time"].tolist() == [time - pd.Timedelta(minutes=minutes) for time in TIMES]
    assert set(found["duration"]) == {pd.Timedelta("1h")}


def test_a_site_key_names_the_rows_that_are_kept(read):
    assert read(CLEAN, site="one", keep={"site": "MHD"})[["site", "value"]].to_numpy().tolist() == [["one", 401.25]]


def test_dates_in_words_read_as_their_iso_forms(read):
    times = pd.date_range("2014-04-30", periods=200, freq="7h")
    for form in ("%b %d %Y %I:%M %p", "%d %B %Y %H:%M", "%Y-%m-%d %I:%M %p"):
        assert read("time;value\n" + "".join(times.strftime(f"{form};1\n")))["time"].tolist() == times.tolist()


def test_a_column_of_hours_joins_its_dates_once_named(read):
    found = read("date,hour,value\n2014-07-01,5,1\n2014-07-01,13,1\n", columns={"time": ["date", "hour"]})
    assert found["time"].dt.hour.tolist() == [5, 13]


@pytest.mark.parametrize(
    ("header", "rows", "layout", "expected"),
    [
        ("time,tz", ["{} 12:00,Etc/GMT+7", "{} 12:00,+01:00", "{} 12:00Z,MST"], {}, ["19:00", "11:00", "12:00"]),
        ("time,tz", ["{} 12:00,UTC\N{MINUS SIGN}7", "{} 12:00,Europe/London"], {}, ["19:00", "11:00"]),
        ("time (UTC),tz", ["{} 12:00,UTC-7"], {}, ["12:00"]),
        ("time,tz", ["{} 12:00,UTC-7", "{} 13:00,CET"], {"timezone": "UTC"}, ["12:00", "13:00"]),
        ("date,hhmm", ["{},5", "{},1230"], {"columns": {"time": ["date", "hhmm"]}}, ["00:05", "12:30"]),
        ("date,hours", ["{},24"], {"columns": {"time": "date"}}, ["00:00"]),
        ("time,time_decimal", ["{},2014.49", "{},2014.5"], {}, ["00:00", "00:00"]),
        ("year,month,day,hour,min,n,max", ["2014,7,1,12,30,1,2"], {}, ["12:30"]),
        ("year,month,day,hour,min,max", ["2014,7,1,12,30,40"], {}, ["12:00"]),
        ("year,month,day,hour,n,min", ["2014,7,1,12,1,30"], {}, ["12:00"]),
    ],
)
def test_times_from_several_columns(read, header, rows, layout, expected):
    text = f"{header},value\n" + "".join(f"{row.format('2014-07-01')},1\n" for row in rows)
    assert read(text, **layout)["time"].dt.strftime("%H:%M").tolist() == expected


def test_the_timezone_applies_only_to_stamps_without_one(read):
    found = read("time,value\n2014-07-01 13:00,1\n2014-07-01T12:00Z,2\n2014-01-01,3\n", timezone="Europe/London")
    assert found["time"].tolist() == [TIMES[0], TIMES[0], pd.Timestamp("2014-01-01")]


def test_time_in_parts_and_units_in_the_header(read):
    found = read("Year,Month,Day,Hour,co2 (ppm),std [ppb]\n2014,6,30,24,400,250\n", columns={"value": "co2"})
    assert (found["time"][0], found["std"][0], found.attrs["units"]) == (pd.Timestamp("2014-07-01"), 0.25, "ppm")


def test_a_file_with_no_good_row_is_empty_and_counted(read):
    found = read(CLEAN, missing=[396.5, 401.25])
    assert found.empty
    assert found.dtypes.equals(read(CLEAN).dtypes)
    assert found.attrs["left_out"] == {"no value": 2}


def test_a_keep_that_matches_nothing_shows_what_there_is(read):
    with pytest.raises(InputError, match=r"tower\.csv has no row whose 'site' is 'RGL', only 'TAC', 'MHD'"):
        read(CLEAN, keep={"site": "RGL"})


@given(
    st.lists(
        st.tuples(
            st.floats(-50, 1e4) | st.sampled_from(["", "nan", "-999.99", "-1e34", "inf", "-77.0"]),
            st.sampled_from(["0", "0.0", "1"]),
            st.sampled_from(["2014-07-01T12:00", ""]),
        ),
        min_size=1,
    )
)
def test_every_row_is_kept_or_counted(read, rows):
    text = "value,flag,time\n" + "\n".join(",".join(map(str, row)) for row in rows)
    found = read(text, good_flags=["0"], missing=[-77])
    assert found["value"].tolist() == [v for v, flag, time in rows if isinstance(v, float) and flag != "1" and time]
    assert len(found) + sum(found.attrs["left_out"].values()) == len(rows)


@pytest.mark.parametrize(
    ("text", "layout", "message"),
    [
        ("", {}, "tower.csv has no header"),
        ("time,value\n", {}, "tower.csv has no rows"),
        (CLEAN[:-6], {}, "tower.csv, line 3.*cut short"),
        ('time,value,note\n2014-07-01,1,"wet\n2014-07-02,2,dry\n', {}, "line 2.*unclosed quote"),
        ('time,value,note\n2014-07-01,1,"wet\n2014-07-02,2,"dry\n', {}, "line 2.*unclosed quote"),
        ('time,value,note\n2014-07-01,1,"very\nwet"\n\n2014-07-02,x,dry\n', {}, "line 5: 'x'"),
        ("Title\n\ntime,value\n2014-07-01,1\n2014-07-02,x\n", {}, "line 5: 'x'"),
        ("time,value\n2014-07-01,1,5\n2014-07-02,2,5\n", {}, "line 2.*do not fit"),
        ("time,value,\n2014-07-01,1,5\n", {}, "line 2.*do not fit"),
        ("time,value,value\n2014-07-01,1,2\n", {}, "repeats a name"),
        (CLEAN.replace("396.5", "<5"), {}, "line 2: '<5'.*not a number"),
        (CLEAN.replace("MHD", ""), {}, "line 3.*names no site"),
        (CLEAN, {"columns": {"std": "sdt"}}, "no column 'sdt'. Choose from.*'std'"),
        (PICARRO, {"columns": {"value": "co2"}}, "Choose from.*'co2 C'"),
        ("time,value\n01/07/2014,1\n", {}, "another order.*time_format"),
        ("time,value\n12:30,1\n", {}, "not a date"),
        ("time,value\n2014.5,1\n", {}, "not a date"),
        ("time,value\n2014-31-01,1\n", {}, "not a time"),
        ("time,value\n12:30,1\n", {"time_format": "%H:%M"}, "no year"),
        ("time,value\n140630 430,1\n", {"time_format": "%y%m%d %H%M%S"}, "leading zeros"),
        ("year,month,day,hour,value\n2014,7,1,1230,1\n", {}, "'1230'.*is no hour"),
        ("date,time,value\n2014-07-01,1230,1\n", {}, "not a date"),
        ("time,value\n2014-10-26 01:30,1\n", {"timezone": "Europe/London"}, "skip or repeat"),
        ("time,value,flag\n2014-07-01,1,B\n", {}, "good_flags"),
        ("time,value,units\n2014-07-01,1,ppm\n2014-07-02,1,ppb\n", {}, "line 3: 'ppb'.*differs"),
        ("date,hour,value\n2014-07-01,5,1\n2014-07-01,6,1\n", {}, r'columns.time = \["date", "hour"\]'),
        ("time_local,value\n2014-07-01,1\n", {"columns": {"time": "time_local"}}, "Give their zone"),
        ("time,tz,value\n2014-07-01,MST,1\n", {}, "Give their zone"),
        ("time,tz,value\n2014-07-01,UTC+5.5,1\n", {}, "Give their zone"),
        ("time UTC+5.5,value\n2014-07-01,1\n", {"columns": {"time": "time UTC+5.5"}}, "Give their zone"),
        ("date,start_time,value\n2014-07-01,12:00,1\n2014-07-02,13:00,1\n", {}, "If that holds the time of day"),
        ("date,hr,value\n2014-07-01,5,1\n2014-07-01,6,1\n", {"columns": {"time": "date"}}, "If that holds the time"),
        (CLEAN, {"site": "TAC"}, "would merge"),
        (CLEAN, {"good_flags": ["O"]}, "has no flags"),
        (CLEAN, {"stamp": "end"}, "Give their length"),
        (CLEAN, {"duration": 60}, "not a length of time"),
        (CLEAN, {"timezone": "Nowhere"}, "timezone 'Nowhere'"),
        (CLEAN, {"stamps": "end"}, "Did you mean 'stamp'"),
    ],
)
def test_what_is_unclear_is_refused(read, text, layout, message):
    with pytest.raises(InputError, match=message):
        read(text, **layout)


def test_an_absent_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv cannot be read"):
        observations(tmp_path / "absent.csv")
