"""Every method, from NAME's footprints in a bucket to a report there, while workers die and S3 misbehaves."""

import os
from collections import Counter
from contextlib import ExitStack
from itertools import count, cycle
from uuid import uuid4

import numpy as np
import pytest

import fipsdask as fd
from tests.buckets import assert_no_keys, assert_tidy, cluster_apart, upload, worker_apart
from tests.clusters import until
from tests.proxy import TROUBLES, proxy_to
from tests.study.towers_of_name import Towers

INPUTS = "s3://stores/inputs"
# Enough elements that blocks, tiles and draws are objects, where fewer would travel in the graph.
FINE = {"sector": {"coarsen": 1, "timescale": "1D"}, "state": {"step": "12h"}}
UNKNOWN = {"prior": "lognorm", "s": 0.3}
CASES = {
    **{method: FINE | {"method": method} for method in ("state", "observation", "sequential", "iterative")},
    "lognormal": {"sector": {"lognormal": True}},
    "an unknown": {"errors": {"std": "4 ppb", "unknown": UNKNOWN}},
    "an unknown for each site": {"errors": {"std": "4 ppb", "unknown": UNKNOWN | {"by": "site"}}},
}
# Of a total's std, by which two runs may differ. Chains differ by their Monte Carlo errors.
TOLERANCES = dict.fromkeys(CASES, 1e-4) | {"lognormal": 0.3, "an unknown for each site": 0.3}


@pytest.fixture(scope="module")
def towers(s3, tmp_path_factory):
    towers = Towers(tmp_path_factory.mktemp("towers"))
    upload(s3, towers.folder, INPUTS)
    return towers


@pytest.fixture(scope="module")
def local(towers):
    """The mean and the std of each case's totals, from a folder and in this process."""

    def totals(keys):
        study = fd.Study(towers.keys(**keys), towers.folder)
        posterior, W = fd.solve(study.problem(), keys.get("method", "auto")), study.weights("all")
        mean = (W @ posterior.mean).values + study.constant("all").values
        return mean, np.diag(posterior.cov(W).dense()) ** 0.5

    return {case: totals(keys) for case, keys in CASES.items()}


class Mishaps:
    """Spoils some requests of the client and the workers, and can kill the worker that makes one."""

    def __init__(self):
        self.endpoint, self.seen = os.environ["AWS_ENDPOINT_URL"], Counter()
        self.requests, self.troubles = count(), cycle(TROUBLES)
        self.fatal, self.killed = [], []  # the first worker to get an object with such a name dies

    def spoil(self, *_):
        self.seen[trouble := next(self.troubles) if next(self.requests) % 61 == 0 else None] += 1
        return trouble

    def add_worker(self, stack, address, disk):
        def choose(method, path):
            if method == "GET" and "?" not in path and any(name in path for name in self.fatal):
                self.fatal.clear()
                self.killed.append(worker)
                worker.kill()
            return self.spoil()

        own = stack.enter_context(proxy_to(self.endpoint, choose))
        worker = stack.enter_context(worker_apart(address, disk, "2GB", AWS_ENDPOINT_URL=own.url))


@pytest.fixture(scope="module")
def cluster(local, tmp_path_factory):
    """A client with its mishaps, and what brings it back to two workers."""
    disk, mishaps = tmp_path_factory.getbasetemp(), Mishaps()
    with ExitStack() as stack:
        own = stack.enter_context(proxy_to(mishaps.endpoint, mishaps.spoil))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("AWS_ENDPOINT_URL", own.url)
        client = stack.enter_context(cluster_apart(disk, 0))

        def refill():
            for _ in range(2 - len(client.nthreads())):
                mishaps.add_worker(stack, client.scheduler.address, disk)
            until(lambda: len(client.nthreads()) == 2, 90)

        yield client, mishaps, refill


@pytest.mark.parametrize("case", CASES)
def test_a_run_gives_the_local_answer_though_a_worker_dies_and_requests_fail(s3, towers, local, cluster, case):
    client, mishaps, refill = cluster
    refill()
    keys, output = towers.keys(**CASES[case]), f"s3://stores/{uuid4().hex}"
    for section in (keys["footprints"], keys["observations"], *keys["sectors"].values()):
        section["files"] = f"{INPUTS}/{section['files']}"
    keys |= {"output": output, "draws": {"count": 100}, "cluster": {"address": client.scheduler.address}}
    mishaps.seen.clear()
    with fd.Run(fd.Study(keys)) as run:
        run.ingest()
        mishaps.fatal[:] = ["forward-"]
        run.publish()
        assert run.plan.method == keys.get("method", run.plan.method)
    assert mishaps.killed.pop().wait() == -9
    assert all(mishaps.seen[trouble] for trouble in TROUBLES)

    (mean, std), table = local[case], run.tables()["all"]
    np.testing.assert_allclose((table["posterior_mean"] - mean) / std, 0, atol=TOLERANCES[case])
    np.testing.assert_allclose(table["posterior_std"], std, rtol=TOLERANCES[case])
    assert fd.verify(f"{output}/posterior.zarr")
    assert_no_keys(report := s3.cat_file(f"{output}/report.html"))
    assert b"</html>" in report
    assert_tidy(s3, output)
