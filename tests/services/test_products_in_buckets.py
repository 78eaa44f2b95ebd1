"""A run that samples through products, on workers that share no disk."""

import numpy as np

import fipsdask as fd
from tests.buckets import cluster_apart
from tests.inference.test_products import problem


def test_a_run_gives_the_gaussian_answer_where_the_bounds_are_far(s3, tmp_path):
    problem(fd.Bounded(fd.Independent(), -100), 4, 100, 60).to_zarr(store := "s3://stores/products.zarr")
    exact = fd.solve(problem(fd.Independent(), 4, 100, 60))
    with cluster_apart(tmp_path, memory="2GB") as client:
        keys = {"problem": store, "method": "iterative", "effective_size": 100, "draws": {"count": 40}}
        keys |= {"output": "s3://stores/products", "cluster": {"address": client.scheduler.address}}
        with fd.Run(fd.Study(keys)) as run:
            run.publish()
    found = fd.open_posterior("s3://stores/products/posterior.zarr")
    assert found.is_sampled and found.method == "iterative"
    assert (np.abs(found.mean.values - exact.mean.values) < 0.45 * exact.variances.values**0.5).all()
