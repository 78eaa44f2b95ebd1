import errno
import re
import shutil
from base64 import b64decode
from pathlib import Path
from xml.etree import ElementTree

import pytest

import fipsdask as fd
from fipsdask.pipeline.output import FolderOutput


def test_tables_hold_every_digit_and_no_formula(run, problem, table):
    run("gamma = 2\n[aggregates.a]\nby = 'cell'\n[draws]\nquantiles = 0.5")
    found = table("a")
    assert " ".join(found) == "block cell prior_mean posterior_mean prior_std posterior_std reduction q0.5"
    assert list(found.cell) == ["'=1+1", "a"]
    expected = fd.aggregate.sum(problem.prior.space, "cell") @ fd.solve(problem, gamma=2).mean
    assert list(found.posterior_mean) == pytest.approx(expected.values, rel=1e-12)


def test_labels_are_no_markup(run, tmp_path, capsys):
    (tmp_path / "t.csv").write_text("site,name\n7,[bold]x\x1b[2J\n")
    run("[aggregates.a]\ntable = 't.csv'\nby = ['site', 'name']")
    assert r"[bold]x\x1b[2J" in capsys.readouterr().out


def test_a_run_replaces_only_its_own_results(run, tmp_path, caplog):
    first = run("[aggregates.a]\n[aggregates.gone]\n[aggregates.edited]")
    for name in ("mine", "edited"):
        (tmp_path / f"result/{name}.csv").write_text("notes")
    second = run("gamma = 3\n[aggregates.a]")
    assert second.pop("a") != first["a"]
    assert second == {"mine": "notes", "edited": "notes"}
    assert "edited.csv" in caplog.text
    with pytest.raises(fd.StoreExistsError, match="never replaced"):
        run("[aggregates.mine]")
    with pytest.raises(fd.InputError, match="would change the input"):
        run("[aggregates.a]\ntable = 'result/a.csv'")


def test_a_failed_run_leaves_the_earlier_results(run, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    first = run("")
    monkeypatch.setattr(fd.Posterior, "to_zarr", full_disk)
    with pytest.raises(OSError, match="No space"):
        run("[aggregates.other]")
    assert [path.read_text() for path in (tmp_path / "result").rglob("*.csv")] == [first["total"]]


@pytest.mark.parametrize("has_links", [True, False])
def test_a_first_run_that_is_killed_as_it_publishes_does_not_block_the_next(problem, tmp_path, monkeypatch, has_links):
    folder, moments, rename = tmp_path / "out", [], Path.replace

    def copying(self, target):
        rename(self, target)
        if ".fipsdask-drafts" not in Path(target).parts:
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments)), symlinks=True))

    def unsupported(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        if not has_links:
            patch.setattr(Path, "symlink_to", unsupported)
        FolderOutput(folder, ()).publish(fd.solve(problem), {"a.csv": Path.touch})
    assert len(moments) >= 3
    for output in (FolderOutput(moment, ()) for moment in moments):
        output.check((), ())
        output.recover()
        output.check(["a"])


def test_a_report_is_drawn_with_labels_as_text(run, vague, tmp_path):
    (tmp_path / "t.csv").write_text("cell,name\na,<b>x</b>\n=1+1,$x^$\n")
    run("[aggregates.a]\ntable = 't.csv'\nby = 'name'", vague)
    page = (tmp_path / "result/report.html").read_text("utf-8")
    assert "<td>&lt;b&gt;x&lt;/b&gt;</td>" in page
    assert "<b>" not in page
    totals, *others = (ElementTree.fromstring(b64decode(code)) for code in re.findall(r'base64,([^"]+)', page))
    assert {"<b>x</b>", "$x^$"} <= set(totals.itertext())
    assert len(others) == 5  # each of three figures is laid out for a page and for a phone


def test_arviz_opens_the_draws_of_the_tables(run, uncertain, table, tmp_path):
    import arviz

    run("[aggregates.a]\nby = 'cell'\n[aggregates.flux]\nfrequency = 'MS'\n[derived.s]\nshare = 'a'", uncertain)
    with arviz.from_netcdf(tmp_path / "result/draws.nc") as opened:
        data = opened.load()
    assert set(data.children) == {"posterior", "prior", "posterior_predictive", "observed_data"}
    assert set(data.posterior) == {"a", "flux", "s", "sigma", "flux_", "bias"}
    assert data.posterior.a.median(["chain", "draw"]).values == pytest.approx(table("a")["q0.5"].values)
    assert data.prior.a.std(["chain", "draw"]).values == pytest.approx(table("a").prior_std.values, rel=0.1)
    assert list(data.observed_data.y.values) == list(uncertain.obs.values)
    run("")
    assert not (tmp_path / "result/draws.nc").exists()
