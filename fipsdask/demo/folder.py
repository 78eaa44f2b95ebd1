"""The demo's files. Each is written only if it is missing, so users' edits stay."""

from importlib.resources import files
from pathlib import Path

import numpy as np

from fipsdask.demo.methane import World
from fipsdask.errors import StoreExistsError
from fipsdask.model.vector import Vector
from fipsdask.pipeline.job import Job
from fipsdask.store.manifest import check_free


def write(world: World, folder: Path) -> Path:
    """Write the problem, the table of its cells and the run file, and return the run file's path."""
    folder.mkdir(exist_ok=True)
    store = folder / "problem.zarr"
    if check_free(store, "problem", overwrite=True) is None:
        world.problem.to_zarr(store)
    texts = {
        "cells.csv": world.cells.to_csv(lineterminator="\n"),
        "run.toml": (files(__package__) / "run.toml").read_text(encoding="utf-8"),
    }
    for name, text in texts.items():
        if not (folder / name).exists():
            (folder / name).write_text(text, encoding="utf-8")
    return folder / "run.toml"


def truth_of(job: Job, world: World) -> dict[str, Vector]:
    """Return the true value of each aggregate, once it is clear that the job is about this world."""
    found, made = job.problem.obs.values, world.problem.obs.values
    if found.shape != made.shape or not np.allclose(found, made):
        raise StoreExistsError(
            f"{job.settings.problem} is not the demo's problem, and is left as it is. "
            "Solve it with 'fipsdask run', or start the demo in another folder."
        )
    return {name: W @ world.truth for name, W in job.aggregates.items()}
