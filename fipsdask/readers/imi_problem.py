"""A run of the Integrated Methane Inversion (IMI), as a Problem in ppb."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fipsdask.errors import InputError
from fipsdask.model.covariances.correlation import Independent
from fipsdask.model.covariances.covariance import CovarianceModel
from fipsdask.model.labels import counted
from fipsdask.model.operators.matrices import zeros
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector
from fipsdask.problem import Problem
from fipsdask.readers.imi_run import ensemble
from fipsdask.readers.imi_run.domain import Domain
from fipsdask.readers.imi_run.domain import state_vector as state_vector
from fipsdask.readers.imi_run.errors import Choices, Hyperparameters, log_std, members
from fipsdask.readers.imi_run.folder import BACKGROUND, Folder, within
from fipsdask.readers.imi_run.merged import main_name, read_merged
from fipsdask.readers.imi_run.orbits import read_orbits, with_references
from fipsdask.readers.imi_run.prior import RunPrior
from fipsdask.readers.imi_run.rows import SuperObservations
from fipsdask.readers.matrix_files import npz
from fipsdask.readers.paths import as_path
from fipsdask.store.checkpoints import NO_CHECKPOINTS, Checkpoints

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImiRun:
    arguments: Mapping[str, Any]  # of a Problem, whose errors do not hold gamma
    gamma: float
    folder: Folder
    domain: Domain
    period: tuple[datetime | None, datetime | None]
    left_out: Mapping[tuple[str, str], int]  # by what it is, and the reason
    notes: list[str]


def imi(
    folder: str | os.PathLike[str],
    prior_error: float | None = None,
    obs_error: float | None = None,
    boundary_error: float | None = None,
    oh_error: float | None = None,
    retrieval_correlation: float = Choices.retrieval_correlation,
    transport_error: float = Choices.transport_error,
    workdir: npz.Workdir = None,
    *,
    buffer_error: float | None = None,
    gamma: float | None = None,
    lognormal: bool | None = None,
    start: str | date | None = None,
    end: str | date | None = None,
) -> Problem:
    """Read the inversion of an IMI run. K is never loaded whole.

    An argument that is None is taken from the run's config, or else is IMI's default.

    Parameters
    ----------
    folder : path
        The run's folder or, for a Kalman filter, one period's.
    prior_error, buffer_error : float, optional
        The std of an emission scale factor in the region of interest, and in the buffer. It is never a geometric one.
    obs_error : float, optional
        The std of one retrieval, in ppb.
    boundary_error : float, optional
        The std of a boundary offset, in ppb.
    oh_error : float, optional
        The std of an OH scale factor, before IMI's weight tightens it.
    retrieval_correlation, transport_error : float
        The two numbers that set how much better a mean of retrievals is than one.
    workdir : path, optional
        Where a compressed K is unpacked.
    gamma : float, optional
        The weight of the observations. Their variances are divided by it, so do not give it to `solve` again.
    lognormal : bool, optional
        Whether the scale factors of the region of interest have a lognormal prior.
    start, end : date or str, optional
        The period of the orbits to use. The end is not part of it.

    Returns
    -------
    Problem
        Its observations are the block `xch4`, in ppb. Its state has the block `flux` and, where the run has them,
        `buffer`, `boundary` and `oh`.

    Examples
    --------
    The first lines stand in for IMI, and write one orbit that has two observations and sees three elements.

    >>> import pickle
    >>> from pathlib import Path
    >>> table = np.array([[1870.0, 1862.0, -103.0, 31.0, 5.0], [1866.0, 1861.0, -102.0, 32.0, 8.0]])
    >>> _ = Path("orbit_GCtoSatellite.pkl").write_bytes(pickle.dumps({"obs_GC": table, "K": np.full((2, 3), 1e-8)}))
    >>> cells = {"lat": [28.0, 32.0, 36.0], "lon": [-105.0, -100.0]}
    >>> xr.DataArray([[1, 1], [2, 2], [3, 3]], cells, name="StateVector").to_netcdf("StateVector.nc")
    >>> fd.readers.imi(".", obs_error=20).shape
    (2, 3)
    """
    first, last = (None if time is None else pd.Timestamp(str(time)).to_pydatetime() for time in (start, end))
    errors = prior_error, obs_error, boundary_error, oh_error, retrieval_correlation, transport_error, buffer_error
    run = read_run(as_path(folder), Choices(*errors, gamma, lognormal, first, last), workdir)
    for (what, reason), count in run.left_out.items():
        logger.info("Left out %s of the %s: %s", f"{count:,}", what, reason)
    for note in run.notes:
        logger.info("%s", note)
    return Problem(**{**run.arguments, "obs_cov": run.arguments["obs_cov"].with_std(run.gamma**-0.5)})


def read_run(
    path: Path,
    choices: Choices,
    workdir: npz.Workdir = None,
    checkpoints: Checkpoints = NO_CHECKPOINTS,
    adjust: Callable[[CovarianceModel], CovarianceModel] = lambda model: model,
) -> ImiRun:
    """The `checkpoints` spares opening orbit files that were seen before. `adjust` changes the covariance of `flux`."""
    folder = Folder.open(path)
    domain, config = Domain.read(folder), folder.config
    start, end = choices.start or folder.period[0], choices.end or folder.period[1]
    if start and end and end <= start:
        raise InputError(f"The period of {path} ends at {end}, which is not after its start, {start}. Change one.")
    left_out = {}
    if folder.is_merged:
        rows, source = read_merged(folder, domain.elements, choices, workdir), "the npz files, which have no dates"
    else:
        current = within(folder.orbits, start, end)
        orbits = with_references(current, folder)
        left_out["orbit files", "outside the period"] = len(folder.orbits) - len(current)
        left_out["orbit files", "not in the reference run"] = len(current) - len(orbits)
        rows, source = read_orbits(orbits, folder, domain, choices, checkpoints), counted(len(orbits), "orbit file")
    height, width = rows.forward.shape
    prior = RunPrior.read(folder, domain, width if height else None)
    notes = [f"K was read from {source}. Its columns were taken for {_columns(prior)}."]

    # The simulation holds K x at the state that it was run with, which has OH at its prior in either case.
    has_emissions = not _is_background(rows, folder)
    with np.errstate(invalid="ignore"):
        at_prior = rows.simulated + (0 if has_emissions else rows.digest[:, 0])
        offset = at_prior - rows.digest[:, 0] - rows.digest[:, rows.digest.shape[1] - prior.hemispheres :].sum(axis=1)
    if not has_emissions:
        notes.append("The run had LognormalErrors, so its simulation was taken for a background with no emissions.")

    errors, *others = listed = members(config, choices, prior.edges > 0, prior.hemispheres > 0)
    if others:
        errors, cost = ensemble.best_member(listed, rows, rows.observed - at_prior, prior)
        logger.warning(
            "The config lists %d sets of errors. This is the result of the one whose J_A/n, %.2f, is closest to 1, "
            "and no mean over them: %s.", len(listed), cost, ", ".join(_stated(errors, prior)),
        )  # fmt: skip
        notes.append(f"Of the config's {len(listed)} sets of errors, the one with J_A/n closest to 1 is used.")
    std = rows.std(errors.obs_error)
    used, faults = rows.usable(std)
    rows.check_units(used, path)
    left_out |= {("observations", reason): count for reason, count in faults.items()}

    is_lognormal = config.is_lognormal if choices.lognormal is None else choices.lognormal
    state, labels = prior.space(is_lognormal), Space({"xch4": rows.labels})
    arguments = {
        "prior": Vector(prior.mean, state),
        "prior_cov": prior.models(errors, is_lognormal, adjust),
        "obs": Vector(np.where(used, rows.observed, np.nan), labels),
        "obs_cov": Independent().with_std(std),
        "forward": Operator(rows.forward if height else zeros(0, state.size), labels, state),
        "offset": np.where(used, offset, np.nan),
    }
    notes += _settings(folder, errors, prior, is_lognormal)
    left_out = {key: count for key, count in left_out.items() if count}
    return ImiRun(arguments, errors.gamma, folder, domain, (start, end), left_out, notes)


def _is_background(rows: SuperObservations, folder: Folder) -> bool:
    """Whether the simulation had no emissions. IMI keeps its orbit files when LognormalErrors is switched off."""
    if folder.is_merged or folder.is_lognormal_run:
        return True
    path = folder.find(*BACKGROUND)
    return path is not None and bool(np.isin(rows.simulated, npz.load(path, main_name(path))).mean() > 0.5)


def _columns(prior: RunPrior) -> str:
    domain = prior.domain
    counts = {
        "emission scale factor": domain.of_interest,
        "buffer scale factor": domain.elements - domain.of_interest,
        "boundary offset": prior.edges,
        "OH scale factor": prior.hemispheres,
    }
    return ", then ".join(counted(count, noun) for noun, count in counts.items() if count)


def _stated(errors: Hyperparameters, prior: RunPrior) -> list[str]:
    idle = {"boundary_error": not prior.edges, "oh_error": not prior.hemispheres}
    return [f"{name} = {value:.4g}" for name, value in vars(errors).items() if value is not None and not idle.get(name)]


def _settings(folder: Folder, errors: Hyperparameters, prior: RunPrior, is_lognormal: bool) -> Iterator[str]:
    stated = ", ".join(_stated(errors, prior))
    if folder.config_file is None:
        yield f"The folder has no config, so IMI's defaults hold where no key is given, with no buffer: {stated}."
    else:
        yield f"The settings are those of {folder.config_file.name} where no key is given: {stated}."
    if is_lognormal:
        yield f"The prior is lognormal, with the geometric std {np.exp(log_std(errors.prior_error)):.4g}."
    if prior.hemispheres:
        yield f"The prior std of OH is {prior.stds(errors)[-1]:.3g}, the one with which IMI finds its means."
