"""Runs whose inputs and output are in a bucket, on workers that share no disk with each other or the client."""

import json
import re
import signal
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from uuid import uuid4

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
import zarr
from pyarrow import parquet
from typer.testing import CliRunner

import fipsdask as fd
from fipsdask import readers
from fipsdask.cli import app
from fipsdask.pipeline import bucket
from fipsdask.readers.paths import expand
from fipsdask.runtime import leases
from tests.buckets import assert_no_keys, assert_tidy, upload, versions
from tests.imi_files import posterior_mean, write_imi
from tests.towers import HOURS, LAT, LON, SITES, Campaign, elements

MORE = '[draws]\ncount = 20\n[scenarios.loose.sectors.farms]\nstd = "100%"\n[cluster]\n'
# A run that is killed as it is about to call a function.
KILLED = """
import os, pkgutil, signal, sys
import fipsdask as fd
setattr(pkgutil.resolve_name(sys.argv[2]), sys.argv[3], lambda *_: os.kill(os.getpid(), signal.SIGKILL))
with fd.Run(sys.argv[1]) as run:
    run.publish()
"""


def command(*arguments, code=0):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == code, done.output
    assert_no_keys(done.output)
    return done.output


def published(given):
    with fd.Run(given) as run:
        run.publish()
    return run.tables()


def kill(file, owner, function):
    assert subprocess.run([sys.executable, "-c", KILLED, file, owner, function]).returncode == -signal.SIGKILL


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, table in expected.items():
        pd.testing.assert_frame_equal(found[name], table, rtol=1e-9)


@pytest.fixture
def url():
    return f"s3://stores/{uuid4().hex}/my [1] study"


@pytest.fixture
def cluster(apart):
    return f'address = "{apart.scheduler.address}"\n'


def test_a_run_from_bucket_to_bucket_is_the_local_run_and_reads_only_what_is_new(s3, cluster, url, tmp_path):
    (folder := tmp_path / "inputs").mkdir()
    campaign = Campaign(folder).write()
    local = campaign.run_file(MORE + "workers = 1\ndashboard = false\n")
    text = re.sub(r'(?m)^(files|mask|output) = "', rf'\1 = "{url}/', local.read_text()).partition("workers")[0]
    (file := tmp_path / "remote.toml").write_text(text + cluster)
    upload(s3, folder, url)
    s3.rm_file(late := f"{url}/{campaign.paths[-1].relative_to(folder)}")
    output = f"{url}/result"
    assert "state" in command("plan", file)
    assert "There are no results" in command("status", file)
    assert not versions(s3, output)

    assert output in command("run", file)
    assert re.search(f"Its report is {re.escape(output)}/report.html(?s:.*)are up to date", command("status", file))
    first = versions(s3, output)
    assert "Nothing has changed" in command("run", file)
    assert {name for name, _ in versions(s3, output).items() ^ first.items()} == {".fipsdask/status.json"}

    s3.pipe_file(late, campaign.paths[-1].read_bytes())
    assert "out of date" in command("status", file)
    kill(file, "fipsdask.pipeline.stages", "publish")
    killed = versions(s3, output)
    found, last = published(file), versions(s3, output)
    assert not [name for name in last.keys() - killed.keys() if re.search("(problem.zarr|statistics)/part-", name)]
    parts = [name for name in last.keys() - first.keys() if re.fullmatch(r"problem.zarr/part-\w+/zarr.json", name)]
    read = [json.loads(s3.cat_file(f"{output}/{name}"))["attributes"]["content"]["files"] for name in parts]
    assert list(map(len, read)) == [1]

    assert_same(found, published(local))
    assert {"nations", "scenarios/loose/nations"} <= found.keys()
    assert {path.name for path in (folder / "result").glob("[!.]*.*") if path.is_file()} <= last.keys()
    assert fd.verify(f"{output}/posterior.zarr")
    assert s3.info(f"{output}/report.html", refresh=True)["ContentType"] == "text/html"
    assert_tidy(s3, output)
    assert_no_keys(*(s3.cat_file(f"{output}/{name}") for name in last))


def as_parquet(campaign):
    """Replace the footprints by the same in PYSTILT's form."""
    grid = {"crs": "+proj=longlat"}
    for axis, centres, step in (("x", LON, 0.352), ("y", LAT, 0.234)):
        grid |= {f"{axis}min": centres[0] - step / 2, f"{axis}max": centres[-1] + step / 2, f"{axis}res": step}
    for path, foot, (site, time) in zip(campaign.paths, campaign.feet, campaign.receptors, strict=True):
        seen = foot[campaign.seen(time)]
        layer, y, x = np.int16(seen.nonzero())
        table = pa.table({"layer": layer - len(seen), "y": y, "x": x, "foot": seen[layer, y, x]})
        release = dict(zip(["longitude", "latitude", "height"], SITES[site], strict=True), time=time.isoformat())
        about = {"runtraj:release": release, "stilt:layers": [*range(-len(seen), 0)], "stilt:footprint": {"grid": grid}}
        table = table.replace_schema_metadata({key: json.dumps(own) for key, own in about.items()})
        parquet.write_table(table, path.with_name(path.name.replace("_foot.nc", ".parquet")))
        path.unlink()


@pytest.mark.parametrize("suffix", [".nc", ".parquet"])
def test_the_example_in_the_docs(s3, apart, tmp_path, suffix):
    page = (Path(__file__).parents[2] / "docs/object-storage.md").read_text("utf-8")
    text = re.search(r"(?s)```toml\n(.*?)```", page)[1].replace("tcp://127.0.0.1:8786", apart.scheduler.address)
    (file := tmp_path / "run.toml").write_text(text.replace("*.nc", f"*{suffix}"))
    campaign = Campaign(tmp_path).write()
    if suffix == ".parquet":
        as_parquet(campaign)
    for name in {"inversions", "inventories"} - set(s3.ls("")):
        s3.call_s3("create_bucket", Bucket=name)
    upload(s3, tmp_path / "feet", "s3://inversions/uk/footprints")
    s3.put_file(tmp_path / "obs.csv", "s3://inversions/uk/observations/obs.csv")
    s3.put_file(tmp_path / "farms.nc", "s3://inventories/farms.nc")
    s3.put_file(tmp_path / "mask.nc", "s3://inventories/countries.nc")
    assert "Nothing has changed" not in command("run", file)
    assert b"</html>" in s3.cat_file(re.search(r"aws s3 cp (\S+)", page)[1])
    cells = elements(HOURS.month, np.arange(len(LAT) * len(LON)).reshape(len(LAT), len(LON)))
    _, mean, covariance, _ = campaign.answer(campaign.flux[..., None] * cells, 0.5)
    table = fd.Run(file).tables()["countries"]
    np.testing.assert_allclose(table["posterior_mean"], mean, rtol=1e-5)
    np.testing.assert_allclose(table["posterior_std"], np.diag(covariance) ** 0.5, rtol=1e-5)


@pytest.fixture
def small(s3, cluster, url, tmp_path):
    """Return what writes the run file of a stored problem whose one element has the posterior mean given."""

    def write(mean, more=""):
        state, rows = (fd.Space({name: pd.RangeIndex(1, name=name)}) for name in ("flux", "y"))
        unit, forward = fd.Independent(), fd.Operator(np.eye(1), rows, state)
        problem = fd.Problem(fd.Vector([0.0], state), unit, fd.Vector([2.0 * mean], rows), unit, forward)
        problem.to_zarr(f"{url}/{mean}.zarr", overwrite=True)
        text = f'problem = "{url}/{mean}.zarr"\noutput = "{url}/result"\n{more}\n[cluster]\n{cluster}'
        (file := tmp_path / "run.toml").write_text(text)
        return file

    return write


def test_a_second_run_is_refused_and_users_objects_are_kept(s3, small, url):
    file = small(1, f'workdir = "{url}/work"')
    with fd.Run(file):
        assert "Another run is writing to s3://" in command("run", file, code=75)
        assert "Running since" in command("status", file)
    s3.pipe_file(f"{url}/result/total.csv", b"mine")
    with pytest.raises(fd.StoreExistsError, match=r"result/total\.csv exists and is no result"):
        published(file)
    s3.rm_file(f"{url}/result/total.csv")
    s3.pipe_file(f"{url}/result/mine.csv", b"mine")
    published(small(1, f'workdir = "{url}/work"\n[aggregates.old]\n[aggregates.edited]'))
    s3.pipe_file(f"{url}/result/edited.csv", b"mine")
    published(small(2))
    tables = {name for name in versions(s3, f"{url}/result") if name.endswith(".csv")}
    assert tables == {"total.csv", "mine.csv", "edited.csv"}
    assert not [name for name in versions(s3, f"{url}/work") if "scratch" in name]


def test_a_run_that_waits_goes_on_when_the_first_has_ended(small, monkeypatch):
    def note_refusal(path):
        if answer := is_held(path):
            was_refused.set()
        return answer

    file, was_refused, is_held = small(1), Event(), leases.is_held
    with ThreadPoolExecutor(1) as pool:
        with fd.Run(file):
            monkeypatch.setattr(leases, "is_held", note_refusal)
            second = pool.submit(command, "run", file, "--wait")
            assert was_refused.wait(60)
            assert not second.done()
        second.result()
    assert fd.Run(file).tables()["total"]["posterior_mean"].item() == pytest.approx(1)


@pytest.mark.parametrize(("step", "mean"), [("_commit", 1), ("_settle", 2)], ids=["before the commit", "after it"])
def test_a_killed_run_leaves_the_old_results_or_the_new_and_resumes(s3, small, url, step, mean):
    published(small(1))
    file = small(2)
    kill(file, "fipsdask.pipeline.bucket:BucketOutput", step)
    assert "was killed" in command("status", file)
    ledger = json.loads(s3.cat_file(f"{url}/result/{bucket.LEDGER}"))
    posterior = fd.open_posterior(f"{url}/result/{ledger['pending'] or 'posterior.zarr'}", workdir=f"{url}/work")
    assert posterior.mean.values == pytest.approx([mean])
    assert fd.Run(file).tables()["total"]["posterior_mean"].item() == pytest.approx(mean)
    assert published(file)["total"]["posterior_mean"].item() == pytest.approx(2)
    assert_tidy(s3, f"{url}/result")


def test_a_run_that_lost_its_lease_publishes_nothing(s3, small, url):
    with fd.Run(file := small(1)) as run:
        run.solve()
        s3.rm_file(f"{url}/result/.fipsdask/lock")
        with fd.Run(file), pytest.raises(fd.BusyError, match="lost"):
            run.publish()
    assert not run.tables()


def test_workers_that_share_nothing_are_told_to_use_urls(small, url):
    file = small(1)
    file.write_text(file.read_text().replace(f"{url}/result", "result"))
    with pytest.raises(fd.ClusterError, match="give s3:// URLs for 'output'"):
        published(file)


def test_patterns_match_what_they_match_in_a_folder(s3, url, tmp_path):
    for name in ("a.nc", "b.csv", ".c.nc", "x/a1.nc", "x/y/A2.NC", "x2/a3.nc", ".z/a4.nc"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    upload(s3, tmp_path, url)
    for pattern in ("", "/x", "/a.nc", "/*", "/*.nc", "/**/a*.nc", "/x*/a[13].nc", "/*/*/*", "/x/**"):
        local, remote = (expand(f"{root}{pattern}", (".nc",)) for root in (tmp_path, url))
        assert [file.read_bytes() for file in remote] == [file.read_bytes() for file in local]
    with pytest.raises(fd.InputError, match=r"No file is found at s3://stores/.*/a\.csv"):
        expand(f"{url}/a.csv")
    with pytest.raises(fd.InputError, match=r"^s3://stores/.*/a\.nc cannot be read"):
        readers.regions(f"{url}/a.nc")


@pytest.mark.parametrize("name", ["H.nc", "H.npz", "packed.npz", "labelled.zarr", "bare.zarr"])
def test_matrices_are_read_by_workers(s3, apart, url, tmp_path, name):
    H = np.random.default_rng(0).random((6, 3))
    (data := xr.Dataset({"H": (("obs", "state"), H)})).to_netcdf(tmp_path / "H.nc")
    data.to_zarr(tmp_path / "labelled.zarr", consolidated=False)
    zarr.create_array(tmp_path / "bare.zarr", data=H, chunks=(2, 3))
    np.savez(tmp_path / "H.npz", H=H)
    np.savez_compressed(tmp_path / "packed.npz", H=H)
    upload(s3, tmp_path, url)
    with apart.as_current():
        forward, unit = readers.operator(f"{url}/{name}", workdir=f"{url}/work"), fd.Independent()
        prior, obs = fd.Vector(np.zeros(3), forward.cols), fd.Vector(np.ones(6), forward.rows)
        mean = fd.solve(fd.Problem(prior, unit, obs, unit, forward), workdir=f"{url}/work").mean.values
    np.testing.assert_allclose(mean, np.linalg.solve(np.eye(3) + H.T @ H, H.sum(axis=0)))


def test_a_study_with_objects_runs_on_a_local_cluster(s3, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = tomllib.loads(
        Campaign(tmp_path).write().run_file(sector='std = "50%"\nbasis = "auto"\nregions = 4').read_text()
    )
    keys["observations"][0]["files"] = pd.read_csv(tmp_path / "obs.csv")
    keys["sectors"]["farms"]["files"] = xr.load_dataset(tmp_path / "farms.nc")
    keys["cluster"] = {"workers": 1, "dashboard": False}
    before = set(tmp_path.iterdir())
    found = published(study := fd.Study(keys | {"output": url}, tmp_path))
    assert set(tmp_path.iterdir()) == before
    with fd.Run(study) as again:
        assert again.is_current
    assert_same(found, published(fd.Study(keys, tmp_path)))
    assert_tidy(s3, url)


@pytest.mark.parametrize("form", ["orbits", "npz"])
def test_a_study_reads_an_imi_folder(s3, apart, url, tmp_path, form):
    run = write_imi(tmp_path, form, save=np.savez_compressed)
    upload(s3, tmp_path, url)
    with apart.as_current():
        study = fd.Study({"imi": {"folder": url, "lognormal": False}, "workdir": f"{url}-work"})
        mean = fd.solve(study.problem(), gamma=study.gamma, workdir=f"{url}-work").mean.values
    np.testing.assert_allclose(mean, posterior_mean(run), rtol=1e-6)


def test_a_table_in_a_bucket_goes_with_an_output_in_a_folder_and_is_never_replaced(s3, url, tmp_path):
    s3.pipe_file(f"{url}/total.csv", b"x,y\n1,2\n2,4\n3,7\n")
    keys = {"regression": {"table": f"{url}/total.csv", "response": "y", "predictors": ["x"], "noise_std": 1}}
    with fd.Run(fd.Study(keys | {"output": "result"}, tmp_path)) as run:
        assert run.plan.method
    with (
        pytest.raises(fd.InputError, match="would change the input s3://"),
        fd.Run(fd.Study(keys | {"output": url})) as run,
    ):
        assert run.plan.method
