import re

import pytest

import fipsdask as fd
from fipsdask.study.tables.aggregates import build

TABLE = "time,region,area\n2024-01-13,N,1.5\n2024-01-20,N,2\n2024-02-17,S,3\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama = 2", "Unknown key 'gama'. Did you mean 'gamma'?"),
        ("[draws]\ngamma = 2", "It belongs at the top"),
        ("gamma = nan", "'gamma' must be a finite number"),
        ("[draws]\ncount = true", "'draws.count' must be a whole number, not true"),
        ("[draws]\nquantiles = [97.5]", "0.975 for 97.5%, not 97.5"),
        ("[cluster]\nmemory = 2", "'cluster.memory' must be a size with its unit"),
        ("method = state\n", "line 3"),
        ("[aggregates]\nby = 'time'", "must be a section, [aggregates.NAME]"),
        ("[aggregates.'../x']", "becomes a file's name"),
        ("[aggregates.a]\n[aggregates.A]", "Both [aggregates.a] and [aggregates.A] would write A.csv"),
        ("[aggregates.Checks]\n[checks]", "Rename [aggregates.Checks]"),
        ("gamma_sweep = [1, 0]", "'gamma_sweep' must be greater than 0, not 0"),
        ("tolerance = 1", "'tolerance' must be less than 1"),
        ("[prediction]\nnoise = 'yes'", "must be true or false"),
        ("[checks]\nstatistics = 'median'", "must be 'mean', 'std', 'min' or 'max', not \"median\""),
        ("[cross_validation]", "needs groups to hold out"),
        ("[cross_validation]\nby = 'sight'", "In [cross_validation]: 'by' names 'sight'"),
        ("[calibration]\nlevels = 95", "0.975 for 97.5%, not 95"),
        ("[calibration]\naggregates = 'totl'", "Did you mean 'total'?"),
        ("[aggregates.a]\nby = 'tiem'", "Did you mean 'time'?"),
        ("[aggregates.a]\nfrequency = 'monthly'", '"1 month" or "1 year", not "monthly"'),
        ("[aggregates.a]\nby = 'time'\nblocks = ['flux', 'bias']", "block 'bias'"),
    ],
)
def test_faults_are_named(job, text, message):
    with pytest.raises(fd.InputError, match=re.escape(message)):
        job(text)


@pytest.fixture
def totals(settings, problem, tmp_path):
    def of_prior(keys="table = 't.csv'\nby = 'region'\nweights = 'area'", table=TABLE):
        (tmp_path / "t.csv").write_text(table, "utf-8")
        W = build(settings(f"[aggregates.a]\n{keys}").aggregates["a"], problem.prior.space)
        return list((W @ problem.prior).values)

    return of_prior


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", [15, 6]),
        ("blocks = 'bias'\nfactor = 2", [12]),
        ("frequency = 'MS'\nstatistic = 'mean'", [1.5, 4.5]),
        ("by = ['time', 'cell']\nfrequency = 'MS'", [4, 2, 5, 4]),
        ("table = 't.csv'\nweights = 'area'", [38.5]),
    ],
)
def test_aggregates(totals, keys, expected):
    assert totals(keys) == expected


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        "time\tregion\tarea\n1/13/2024\t\u00c9\t1.5\n1/20/2024\tE\u0301\t2\n2/17/2024\t\u00d6\t3\n",
        "\ufeffAreas, 2024\n\n" + TABLE.upper().replace("\n", "\r\n,,\r\n"),
        "Time;Region;Area\n13.01.2024;N;1,5\n20.01.2024; N ;2\n17 Feb 2024;S;3\n03.02.2024;S;9\n",
    ],
)
def test_tables_as_users_save_them(totals, table):
    assert totals(table=table) == [11.5, 27]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2024-01-13", "01/02/2024", "line 2: '01/02/2024'"),
        ("1.5", '"1,234"', "thousands separator"),
        ("1.5", "1,5", "line 2: the cells"),
        ("N,2", "n,2", "only in case"),
        ("01-20", "01-13", "line 3: the row repeats"),
        ("time", "date", "no header"),
    ],
)
def test_ambiguous_tables_are_refused(totals, old, new, message):
    with pytest.raises(fd.InputError, match=message):
        totals(table=TABLE.replace(old, new))
