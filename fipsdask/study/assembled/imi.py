"""The problem of a run file's [imi] section."""

from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from fipsdask.problem import Problem
from fipsdask.readers.imi_problem import read_run
from fipsdask.readers.imi_run.errors import Choices
from fipsdask.runtime.places import Store
from fipsdask.store.checkpoints import NO_CHECKPOINTS, Checkpoints
from fipsdask.study.assembled.imi_emissions import emissions_of
from fipsdask.study.built import Built
from fipsdask.study.settings.schema import Settings
from fipsdask.study.unknowns import with_bounds, with_tails, with_unknown


def build(settings: Settings, workdir: Store | None = None, checkpoints: Checkpoints = NO_CHECKPOINTS) -> Built:
    """A compressed K is unpacked under `workdir`. The `checkpoints` spare opening orbit files that were seen before."""
    section = settings.imi
    assert section is not None
    keys: dict[str, Any] = dict(section) | {"start": settings.state.start, "end": settings.state.end}
    keys["gamma"] = settings.gamma if "gamma" in settings.model_fields_set else None
    choices = Choices(**{field.name: keys[field.name] for field in fields(Choices)})
    adjust = partial(with_unknown, settings=section.prior_error_factor, name="prior_error_factor")
    run = read_run(section.folder, choices, workdir, checkpoints, adjust)
    obs_cov = with_unknown(run.arguments["obs_cov"], section.obs_error_factor, "obs_error_factor")
    prior_cov = dict(run.arguments["prior_cov"])
    prior_cov["flux"] = with_bounds(prior_cov["flux"], section.lower, section.upper)
    problem = Problem(**{**run.arguments, "prior_cov": prior_cov, "obs_cov": with_tails(obs_cov, section.student_df)})
    emissions, notes = emissions_of(run, problem.prior, settings)
    of_interest = np.arange(len(problem.prior)) < run.domain.of_interest
    return Built(problem, run.left_out, "ppb", [*run.notes, *notes], emissions, gamma=run.gamma, interest=of_interest)
