import re

import numpy as np
import pytest

import fipsdask as fd

AGGREGATES = """
aggregates.total = {}
aggregates.flux.blocks = "flux"
aggregates.cells.by = "cell"
aggregates.times.by = "time"
aggregates.months.frequency = "MS"
aggregates.grid.by = ["time", "cell"]
aggregates.sites.by = "site"
"""
UNITS = """
aggregates.large = { blocks = "flux", units = "Tg/yr" }
aggregates.small = { blocks = "flux", units = "Gg/yr" }
aggregates.herds = { blocks = "flux", units = "cows" }
"""
YEARS = np.array([0, 7, 35]) / 365.25
GROWTH = np.polyfit(YEARS, [0, 2, 4], 1)[0]


def of_the_prior(job):
    """Return the last derived quantity, with the prior mean as the only draw. `grid` is then 1, 0, 3, 2, 5, 4."""
    known = {name: (W @ job.problem.prior).values[None] for name, W in job.aggregates.items()}
    for name, quantity in job.derived.items():
        known[name] = quantity.of_chunks(*(known[of] for of, _ in quantity.operands))
    return known["d"][0], job.derived["d"].space


@pytest.mark.parametrize(
    ("keys", "expected", "levels"),
    [
        ("difference = [{ of = 'cells', cell = 'A' }, { of = 'cells', cell = '=1+1' }]", [-3], "aggregate"),
        ("difference = ['times', { of = 'times', time = 2024-01-20 }]", [-4, 0, 4], "time"),
        ("difference = [{ of = 'grid', time = '2024-02-17T00:00' }, 'cells']", [-4, -2], "cell"),
        ("difference = ['flux', { of = 'sites', site = 7.0 }]", [9], "aggregate"),
        ("difference = ['total', 'total']", [0, 0], "aggregate"),
        ("ratio = ['times', 'grid']", [1, np.inf, 5 / 3, 5 / 2, 9 / 5, 9 / 4], "time cell"),
        ("ratio = ['cells', { of = 'total', block = 'bias' }]\nfactor = 2", [3, 2], "cell"),
        ("share = 'cells'", [0.6, 0.4], "cell"),
        ("share = 'grid'\nover = 'cell'", [1, 0, 3 / 5, 2 / 5, 5 / 9, 4 / 9], "time cell"),
        ("share = 'total'\nover = 'block'", [15 / 21, 6 / 21], "aggregate"),
        ("maximum = 'grid'\nover = 'Time'", [5, 4], "cell"),
        ("maximum = 'total'\nover = 'block'", [15], "aggregate"),
        ("minimum = 'grid'", [0], "aggregate"),
        ("trend = 'grid'", [GROWTH, GROWTH], "cell"),
        ("exceedance = 'times'\nabove = 5", [0, 0, 1], "time"),
        ("exceedance = 'times'\nabove = 1\nbelow = 9", [0, 1, 0], "time"),
        ("exceedance = 'later'\nbelow = 0.5\n[derived.later]\nshare = 'cells'", [0, 1], "cell"),
    ],
)
def test_arithmetic_and_labels(job, keys, expected, levels):
    values, space = of_the_prior(job(f"{AGGREGATES}[derived.d]\n{keys}"))
    assert values == pytest.approx(expected)
    assert space.index.names == ["block", *levels.split()]


def test_aggregates_are_converted_to_the_units_of_the_first(job):
    assert of_the_prior(job(f"{UNITS}derived.d.sum = ['large', 'small']"))[0] == pytest.approx([15.015])
    assert of_the_prior(job(f"{UNITS}derived.d.ratio = ['large', 'small']"))[0] == pytest.approx([1000])
    assert of_the_prior(job(f"{UNITS}derived.d.ratio = ['large', 'herds']"))[0] == pytest.approx([1])
    with pytest.raises(fd.InputError, match="'cows' cannot be converted to 'Tg/yr', so the two have no difference"):
        job(f"{UNITS}derived.d.difference = ['large', 'herds']")


def test_a_trend_along_numbers_from_a_table(job, tmp_path):
    (tmp_path / "t.csv").write_text("time,day\n2024-01-13,8\n2024-01-20,9\n2024-02-17,10\n")
    text = "aggregates.a = { table = 't.csv', by = 'day' }\nderived.d = { trend = 'a', along = 'day' }"
    assert of_the_prior(job(text))[0] == pytest.approx([4])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            "share = 'cels'",
            "In [derived.d]: There is no aggregate, derived quantity or Unknown 'cels'. Did you mean 'cells'?",
        ),
        ("share = { of = 'grid', cel = 'a' }", "Did you mean 'cell'?"),
        ("share = { of = 'grid', time = 2024-01-21 }", "no label '2024-01-21'. Did you mean '2024-01-20'?"),
        ("share = { of = 'total', block = 'flx' }", "Did you mean 'flux'?"),
        ("share = { cell = 'a' }", "must be a name in quotes, or a name and labels"),
        ("share = 'cells'\nover = 'time'", "There is no level 'time'"),
        ("share = 'cells'\nalong = 'time'", "'along', which 'share' does not take"),
        ("share = 'cells'\ntrend = 'times'", "exactly one of the keys"),
        ("diference = ['cells', 'cells']", "Did you mean 'difference'?"),
        ("ratio = 'cells'", "must list two quantities"),
        ("ratio = ['cells', 'times']", "'cells' has the levels ['cell'], but 'times' has ['time']"),
        ("ratio = ['times', 'months']", "'times' has 3 labels that 'months' lacks: (2024-01-13)"),
        ("ratio = ['cells', 'total']", "Pick one block of each"),
        ("trend = 'cells'", "needs one level of times"),
        ("trend = 'cells'\nalong = 'cell'", "runs along numbers or times"),
        ("trend = 'sites'\nalong = 'site'", "needs two values of 'site'"),
        ("exceedance = 'cells'", "needs a threshold"),
        ("exceedance = 'cells'\nabove = 2\nbelow = 1", "swap the two"),
        ("share = 'e'\n[derived.e]\nshare = 'd'", "'d' needs 'e' needs 'd'"),
        ("share = 'cells'\n[derived.Cells]\nshare = 'd'", "Both [aggregates.cells] and [derived.Cells]"),
    ],
)
def test_faults_are_found_before_the_run(job, keys, message):
    with pytest.raises(fd.InputError, match=re.escape(message)):
        job(f"{AGGREGATES}[derived.d]\n{keys}")


def test_every_table_comes_from_the_same_draws(run, table, vague, capsys, monkeypatch):
    generations, draws = [], fd.Posterior.draws
    monkeypatch.setattr(fd.Posterior, "draws", lambda *given: generations.append(draws(*given)) or generations[-1])
    run(
        """
        aggregates.cells.by = "cell"
        derived.signal.ratio = ["cells", "sigma"]
        derived.strong = { exceedance = "signal", above = 7 }
        draws = { count = 200, quantiles = 0.9 }
        """,
        vague,
    )
    (states,) = generations
    cells = states["flux"].sum("time").compute()
    signal = (cells / states["sigma"]).to_numpy()
    assert list(table("cells")["q0.9"]) == pytest.approx(np.quantile(cells, 0.9, axis=0))
    found = table("signal")
    assert list(found.cell) == ["'=1+1", "a"]
    assert list(found["mean"]) == pytest.approx(signal.mean(axis=0))
    assert list(found["std"]) == pytest.approx(signal.std(axis=0, ddof=1))
    assert list(found["q0.9"]) == pytest.approx(np.quantile(signal, 0.9, axis=0))
    assert list(found.mean_error) == pytest.approx(signal.std(axis=0) / np.sqrt(200), rel=0.3)
    chances = (signal > 7).mean(axis=0)
    assert list(table("strong")["mean"]) == pytest.approx(chances)
    assert re.search(rf"=1\+1 +{chances[0]:.3f} ± 0\.0", capsys.readouterr().out)
