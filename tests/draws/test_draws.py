import numpy as np
import pytest
from dask.callbacks import Callback

import fipsdask as fd
from fipsdask.draws import reduction
from fipsdask.solvers.gaussian.state.solution import StateSolution
from tests.solvers.problems import towers


@pytest.fixture(scope="module")
def posterior():
    return fd.solve(towers()[0])


def test_draws_are_lazy_and_no_chunk_holds_them_all(posterior):
    W, tasks = fd.aggregate.sum(posterior.space, by="t"), []
    with Callback(pretask=lambda key, *_: tasks.append(key)):
        draws = posterior.draws(100, seed=1)
        lazy = [draws.data, (W @ draws).data, draws["flux"].data]
    assert not tasks
    assert [array.shape for array in lazy] == [(100, posterior.space.size), (100, 9), (100, 9, 3, 4)]
    assert all(array.chunksize[0] < 100 for array in lazy)


@pytest.mark.parametrize("through_files", [False, True])
def test_quantiles_of_elements_and_totals_come_from_one_generation(posterior, through_files, monkeypatch):
    if through_files:
        monkeypatch.setattr(reduction, "INLINE_TOTAL_BYTES", 0)
        monkeypatch.setattr(reduction, "SLAB_BYTES", 20_000)
    W, levels = fd.aggregate.sum(posterior.space, by="t"), [0.025, 0.5, 1.0]
    everything, made, deviates = posterior.draws(301, seed=1).data.compute(), [], StateSolution.deviates
    monkeypatch.setattr(
        StateSolution, "deviates", lambda self, noise: made.append(noise.count) or deviates(self, noise)
    )
    draws = posterior.draws(301, seed=1, chunk=37)
    cells, totals = fd.quantiles([draws, W @ draws], levels)
    assert sum(made) == 301
    assert totals.index.equals(W.rows.index)
    np.testing.assert_allclose(cells, np.quantile(everything, levels, axis=0).T, atol=1e-12)
    np.testing.assert_allclose(totals, np.quantile(everything @ W.dense().T, levels, axis=0).T, atol=1e-11)


@pytest.mark.parametrize("arguments", [(0,), (2.5,), (10, -1), (10, 1, 0)])
def test_bad_counts_seeds_and_chunks_are_refused(posterior, arguments):
    with pytest.raises(fd.InputError, match="whole number"):
        posterior.draws(*arguments)


def test_percentages_are_not_taken_for_quantiles(posterior):
    with pytest.raises(fd.InputError, match="between 0 and 1"):
        posterior.draws(10).quantile([2.5, 97.5])
