import numpy as np

from fipsdask.pipeline.job import checkpoints_of
from fipsdask.pipeline.stages import publish, solve
from fipsdask.store import unfinished


def test_a_run_keeps_its_iterations_until_it_has_published(job, monkeypatch):
    monkeypatch.setattr(unfinished, "LEAST_SECONDS", 0)
    monkeypatch.setattr(unfinished, "BYTES_PER_SECOND", np.inf)
    prepared = job('method = "iterative"')
    posterior, folder = solve(prepared), checkpoints_of(prepared.settings) / unfinished.FOLDER
    assert list(folder.glob("iterations/*/*/part-*"))
    publish(prepared, posterior)
    assert not list(folder.iterdir())
