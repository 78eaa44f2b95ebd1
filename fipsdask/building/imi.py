"""The problem of a run file's [imi] section."""

from dataclasses import fields
from pathlib import Path

from fipsdask.api import Problem
from fipsdask.building.built import Built
from fipsdask.building.unknowns import with_unknown
from fipsdask.config.assembled import Imi
from fipsdask.readers.imi import Errors, read_run
from fipsdask.readers.imi_output import Files


def build(settings: Imi, workdir: Path | None = None) -> Built:
    """A compressed K is unpacked under `workdir`."""
    errors = Errors(**{field.name: getattr(settings, field.name) for field in fields(Errors)})
    run = read_run(settings.folder, errors, workdir)
    arguments = dict(run.arguments)
    flux = with_unknown(arguments["prior_cov"]["flux"], settings.prior_error_factor, "prior_error_factor")
    arguments["prior_cov"] = arguments["prior_cov"] | {"flux": flux}
    arguments["obs_cov"] = with_unknown(arguments["obs_cov"], settings.obs_error_factor, "obs_error_factor")
    left_out = {("observations", reason): count for reason, count in run.left_out.items()}
    return Built(Problem(**arguments), left_out, "ppb", run.notes)


def state_vector_path(settings: Imi) -> Path:
    return Files.find(settings.folder).state_vector
