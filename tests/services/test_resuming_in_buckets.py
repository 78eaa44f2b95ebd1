"""Workers that share no disk keep iterations and draws in a bucket, and find them there."""

import numpy as np

import fipsdask as fd
from fipsdask.runtime.places import locate
from tests.inference.test_resuming import ROWS, SMOOTH, STATE, UNIT, H, Y


def test_iterations_and_draws_are_kept_in_a_bucket(apart):
    def keep_every_step():
        from fipsdask.store import unfinished

        unfinished.LEAST_SECONDS, unfinished.BYTES_PER_SECOND = 0, np.inf

    def forbid_iterating():
        from fipsdask.linalg import krylov

        krylov.orthonormal = None

    def draws():
        """So small a gamma takes few iterations."""
        posterior = fd.solve(fd.open_problem("s3://stores/resumed"), "iterative", 1e-4, "s3://stores/work")
        return posterior.draws(4, 0, 2).data.compute()

    fd.Problem(fd.Vector(1.0, STATE), SMOOTH, fd.Vector(Y, ROWS), UNIT, fd.Operator(H, ROWS, STATE)).to_zarr(
        "s3://stores/resumed"
    )
    apart.run(keep_every_step)
    first = draws()
    (kept,) = locate("s3://stores/work").glob("fipsdask-checkpoints-*")
    assert sorted(stage.name for stage in (kept / "unfinished").iterdir()) == ["draws", "iterations"]
    apart.run(forbid_iterating)
    np.testing.assert_array_equal(draws(), first)
