"""Scenarios equal their own separate runs, and share what they can."""

import re
import shutil
import tomllib
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import fipsdask as fd
from fipsdask.errors import InputError, StoreExistsError
from fipsdask.pipeline import stages
from fipsdask.pipeline.run import Run
from fipsdask.readers import netcdf
from fipsdask.readers.footprint_files.catalog import File
from fipsdask.solvers.statistics.reducer import Reducer
from tests.pipeline.changes import RUNS, write_files
from tests.pipeline.test_every_key import settings_of
from tests.towers import HOURS, Campaign, gridded

FARMS = {"files": "farms.nc", "std": "50%", "length": "50km"}
OBSERVATIONS = {"files": "obs.csv", "units": "ppb"}
MAIN = {
    "output": "result",
    "species": "ch4",
    "method": "state",
    "footprints": [{"files": "feet/*.nc"}],
    "observations": [OBSERVATIONS | {"hours": [0, 23]}],
    "sectors": {"farms": FARMS, "old.bogs": {"files": "bogs.nc", "state": "fixed"}},
    "background": {"value": "1.9 ppm"},
    "errors": {"std": "4 ppb"},
    "totals": {"nations": {"mask": "mask.nc"}},
}
FACTOR = {"prior": "lognorm", "s": 0.5}
BOGS = {"old.bogs": MAIN["sectors"]["old.bogs"]}
# Each scenario's keys, and the whole sections of a separate run that means the same.
CASES = {
    "loose": ({"sectors": {"farms": {"std": "100%"}}}, {"sectors": {"farms": FARMS | {"std": "100%"}, **BOGS}}),
    "gamma": ({"gamma": 0.3},) * 2,
    "other inventory": (
        {"sectors": {"farms": {"files": "bogs.nc"}}},
        {"sectors": {"farms": FARMS | {"files": "bogs.nc"}, **BOGS}},
    ),
    "coarse": (
        {"sectors": {"farms": {"coarsen": 2}}, "state": {"step": "1D"}},
        {"sectors": {"farms": FARMS | {"coarsen": 2}, **BOGS}, "state": {"step": "1D"}},
    ),
    "errors": ({"errors": {"timescale": "1D"}}, {"errors": {"std": "4 ppb", "timescale": "1D"}}),
    "unknown": ({"errors": {"unknown": FACTOR}}, {"errors": {"std": "4 ppb", "unknown": FACTOR}}),
    "hill": ({"sites": "Hill"},) * 2,
    "town files": ({"footprints": [{"files": "feet/*_30_foot.nc"}]},) * 2,
    "hours": ({"observations": [OBSERVATIONS | {"hours": [1, 12]}]},) * 2,
    "less": (
        {"remove": ["sectors.old.bogs", "sectors.farms.length"]},
        {"sectors": {"farms": {"files": "farms.nc", "std": "50%"}}},
    ),
}


@pytest.fixture(autouse=True)
def _in_this_process(request, monkeypatch):
    """Only the test that has `drawn` in its name pays for maps and a report."""
    if "drawn" not in request.node.name:
        monkeypatch.setattr("fipsdask.pipeline.products.results.report", lambda *_, **__: {})
        monkeypatch.setattr("fipsdask.pipeline.products.paris.write", lambda *_: [])
        monkeypatch.setattr("fipsdask.pipeline.products.fluxie.files", lambda *_: {})
    monkeypatch.setattr(Run, "client", SimpleNamespace(as_current=nullcontext))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    campaign = Campaign(tmp_path_factory.mktemp("campaign")).write()
    bogs = 1e-6 * campaign.flux[::-6] * np.linspace(0.1, 1, 6)
    campaign.save(gridded("flux", bogs, "mol/m2/s", HOURS[::6]), "bogs.nc")
    return campaign.folder


@pytest.fixture
def folder(files, tmp_path):
    return shutil.copytree(files, tmp_path / "study")


@pytest.fixture
def work(monkeypatch):
    """Count the footprints that are read, the files that are opened, the passes over H, and the solves."""
    counts = SimpleNamespace(read=Counter(), opened=Counter(), reduced=Counter(), solved=Counter())

    def count(owner, name, counter, key):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda first, *rest: counter.update([key(first)]) or original(first, *rest))

    count(File, "read", counts.read, lambda file: file.path)
    count(netcdf, "opened", counts.opened, lambda path: Path(path).name)
    count(Reducer, "add", counts.reduced, lambda _: next(reversed(counts.solved), ""))
    count(stages, "solve", counts.solved, lambda job: job.settings.scenario)
    return counts


def run(folder, scenarios=None, **keys):
    with Run(fd.Study(MAIN | keys | {"scenarios": scenarios}, folder)) as started:
        started.publish()
        return started.tables()


def assert_equal(table, other):
    pd.testing.assert_frame_equal(table, other, rtol=1e-7, atol=1e-12)


@pytest.mark.slow
def test_each_scenario_equals_its_separate_run_and_footprints_are_read_once(folder, work):
    found = run(folder, {name: changes for name, (changes, _) in CASES.items()})
    # A few of the footprints are also sampled for the plan.
    assert len(work.read) == 12 and set(work.read.values()) == {1, 2} and work.read.total() <= 12 + 6
    assert work.opened["mask.nc"] == 1
    assert {"loose", "gamma"}.isdisjoint(work.reduced) and {None, "errors"} <= set(work.reduced)
    compared, means = found["scenarios"].set_index("scenario"), set()
    for name, (_, whole) in {"(main)": ({}, {}), **CASES}.items():
        alone, prefix = run(folder, output=f"alone/{name}", **whole), f"scenarios/{name}/" * (name in CASES)
        assert name not in CASES or {key for key in found if key.startswith(prefix)} == {prefix + key for key in alone}
        for key, table in alone.items():
            assert_equal(found[prefix + key], table)
        columns = ["prior_mean", "prior_std", "posterior_mean", "posterior_std"]
        np.testing.assert_allclose(compared.loc[name, columns].to_numpy(float), alone["nations"][columns], rtol=1e-7)
        change = alone["nations"]["posterior_mean"] - found["nations"]["posterior_mean"]
        np.testing.assert_allclose(compared.loc[name, "change"], change, atol=1e-10)
        means.add(round(alone["nations"]["posterior_mean"][0], 9))
    assert len(means) == len(CASES) + 1  # or a scenario that was ignored would pass


@pytest.mark.slow
def test_a_rerun_solves_only_what_changed_and_removes_only_its_own_files(folder, work):
    scenarios = {name: CASES[name][0] for name in ("loose", "other inventory", "gamma")}
    first = run(folder, scenarios)
    work.solved.clear()
    assert run(folder, scenarios).keys() == first.keys() and not work.solved
    (mine := folder / "result/scenarios/gamma/notes.txt").write_text("mine")
    work.read.clear()
    scenarios = {"other inventory": scenarios["other inventory"] | {"gamma": 2}, "loose": scenarios["loose"]}
    second = run(folder, scenarios)
    assert list(work.solved) == [None, "other inventory"] and work.read.total() <= 3
    assert_equal(second["scenarios/loose/nations"], first["scenarios/loose/nations"])
    assert not second["scenarios/other inventory/nations"].equals(first["scenarios/other inventory/nations"])
    assert list(mine.parent.iterdir()) == [mine]
    mine.unlink(), mine.parent.rmdir()

    # An input that only a scenario has, and a kept table that was damaged.
    shutil.copy(folder / "farms.nc", folder / "more.nc")
    scenarios["more"] = {"sectors": {"farms": {"files": "more.nc"}}}
    run(folder, scenarios)
    shutil.copy(folder / "bogs.nc", folder / "more.nc")
    (folder / "result/.fipsdask/scenarios/loose/tables/nations.csv").write_text("damaged")
    third = run(folder, scenarios)
    assert_equal(third["scenarios/more/nations"], first["scenarios/other inventory/nations"])
    assert_equal(third["scenarios/loose/nations"], first["scenarios/loose/nations"])
    assert not [name for name in run(folder) if name.startswith("scenarios")]
    assert not (folder / "result/scenarios").exists() and not list(folder.glob("result/.fipsdask/scenarios/*"))


def test_a_failing_scenario_leaves_the_earlier_results(folder, monkeypatch):
    run(folder, {"a": {"gamma": 2}})
    before = {path: path.read_bytes() for path in folder.glob("result/**/*.csv") if ".fipsdask" not in path.parts}
    solve = stages.solve

    def failing(job):
        if job.settings.scenario == "b":
            raise fd.SolveError("No luck.")
        return solve(job)

    monkeypatch.setattr(stages, "solve", failing)
    with pytest.raises(fd.SolveError, match=r"^In \[scenarios.b\]: No luck"):
        run(folder, {"a": {"gamma": 3}, "b": {}}, gamma=4)
    assert {path: path.read_bytes() for path in before} == before and not (folder / "result/scenarios/b").exists()


@pytest.mark.parametrize("mine", ["scenarios", "scenarios/a", "scenarios/a/nations.csv", "scenarios.csv"])
def test_a_users_file_is_never_replaced(folder, work, mine):
    (path := folder / "result" / mine).parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(StoreExistsError, match=re.escape(str(path))):
        run(folder, {"a": {}})
    assert path.read_text() == "mine" and work.read.total() <= 3


def test_all_are_checked_before_footprints_are_read(folder, work):
    with pytest.raises(InputError, match=r"^In \[scenarios.last\]: In \[sectors.farms\]: .*absent.nc"):
        run(folder, {"first": {"gamma": 2}, "last": {"sectors": {"farms": {"files": "absent.nc"}}}})
    assert work.read.total() <= 3 and not work.solved


@pytest.mark.parametrize(
    ("scenarios", "words"),
    [
        ({"a": {"sectors": {"farms": {"lenght": "1km"}}}}, r"In \[scenarios.a\]: Unknown key .* mean 'length'"),
        ({"a": {"sectors": {"farms": {"state": "fixed"}}}}, r"is fixed, so remove .* remove = \["),
        ({"a": {"observations": {"hours": [1, 2]}}}, "'observations.files' is missing.* replaces the whole list"),
        ({"a": {"remove": "sectors.frams"}}, "no 'sectors.frams' to remove. Did you mean 'sectors.farms'"),
        ({"a": {"remove": "observations.hours"}}, "cannot reach into the list"),
        ({"a": {"remove": [1]}}, "must list keys"),
        ({"a": {"output": "x"}}, "same for the whole run"),
        ({"a": {"scenarios": {"b": {}}}}, "same for the whole run"),
        ({"gamma": 2}, "must be a section"),
        (["a"], "must hold sections"),
        ({"a": {}, "A": {}}, "would share a folder"),
        *(({name: {}}, "becomes a folder") for name in ("..", "a/b", "a.", "a ", "", "NUL", "(main)", 1)),
        ({f"s{k}": {} for k in range(1001)}, "limit is 1,000"),
    ],
)
def test_faults_are_refused_at_once(scenarios, words):
    with pytest.raises(InputError, match=words):
        fd.Study(MAIN | {"scenarios": scenarios})


def test_a_study_gives_each_scenario_as_a_study(folder, work):
    observations = {"observations": [OBSERVATIONS | {"files": pd.read_csv(folder / "obs.csv")}]}
    automatic = {"files": "farms.nc", "std": 0.5, "basis": "auto", "regions": 5}
    cases = {
        "coarse": CASES["coarse"],
        "frame": (observations,) * 2,
        "auto": ({"remove": "sectors", "sectors": {"all": automatic}}, {"sectors": {"all": automatic}}),
    }
    study = fd.Study(MAIN | {"scenarios": {name: changes for name, (changes, _) in cases.items()}}, folder)
    problems = {name: own.problem() for name, own in study.scenarios.items()}
    assert study.problem().shape[0] and work.read.total() <= 3 + 12 + 12  # samples, the choice of regions, and H
    for name, (_, whole) in cases.items():
        alone = fd.Study(MAIN | whole, folder)
        found = study.scenarios[name].weights("nations") @ fd.solve(problems[name]).mean
        np.testing.assert_allclose(found.values, (alone.weights("nations") @ fd.solve(alone.problem()).mean).values)
    with pytest.raises(InputError, match="needs a folder"):  # or it would replace the main results
        Run(study.scenarios["coarse"])


@pytest.mark.slow
def test_every_kind_of_problem_has_scenarios(tmp_path):
    write_files(tmp_path)
    for kind, changes in {
        "problem": {"problem": "b/problem.zarr"},
        "imi": {"imi.prior_error": 0.9},
        "matrices": {"matrices.forward": "G"},
        "regression": {"regression.prior_std": 0.1},
    }.items():
        tables = []
        for k, more in enumerate([changes, {f"scenarios.a.{key}": value for key, value in changes.items()}]):
            with Run(settings_of(tmp_path, RUNS[kind] | more | {"output": f"{kind}{k}"})) as started:
                started.publish()
                tables.append(started.tables())
        assert_equal(tables[1]["scenarios/a/total"], tables[0]["total"])
        assert not tables[1]["total"].equals(tables[0]["total"])
        assert fd.verify(tmp_path / f"{kind}1/posterior.zarr")


@pytest.mark.slow
def test_the_example_of_the_docs_is_drawn(folder):
    page = (Path(__file__).parents[2] / "docs/scenarios.md").read_text("utf-8")
    text = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)[0]
    shutil.copy(folder / "bogs.nc", folder / "other_farms.nc")
    (folder / "run.toml").write_text(text, "utf-8")
    names = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names)
    assert set(names["tables"]["scenarios"]["scenario"]) == {"(main)", *tomllib.loads(text)["scenarios"]}
    np.testing.assert_allclose(names["total"], names["tables"]["scenarios/loose/nations"]["posterior_mean"])
    assert "Totals by scenario" in (folder / "result/report.html").read_text("utf-8")
